"""What the tests and benchmarks of the PyTorch shim share. Only they can import this."""

import torch

import ovd.torch

FP8, TF32 = torch.float8_e4m3fn, "tf32"
TOLERANCE = {torch.float32: 1e-5, torch.float16: 1e-3, TF32: 1e-3, torch.bfloat16: 4e-3, FP8: 6e-3}


def _routes(stats):
    routes = {key: calls for key, calls in stats.items() if isinstance(calls, int) and calls}
    return routes | stats["reasons"]


def counts(op="rms_norm"):
    """The routes that calls have taken since this was last asked, with the reasons under theirs."""
    return _routes(ovd.torch.stats(reset=True)[op])


def served_by(op):
    """The kernels that have served since the counts were last asked for."""
    return ovd.torch.stats(reset=True)[op]["served_by"]


def norm_counts():
    """counts() of the norm and of its backward pass."""
    stats = ovd.torch.stats(reset=True)
    return _routes(stats["rms_norm"]), _routes(stats["rms_norm_backward"])


def exact_norm(x, weight=None, eps=1e-6, dims=1):
    x = x.double()
    y = x * (x.square().mean(tuple(range(-dims, 0)), keepdim=True) + eps).rsqrt()
    return y if weight is None else y * weight.double()


def exact_add_norm(x, residual, weight=None, bias=None):
    """y and the sum. That is rounded to x's dtype, but its gradient is not."""
    h = x.double() + residual.double()
    h = h + (h.to(x.dtype) - h).detach()
    y = exact_norm(h, weight)
    return y if bias is None else y + bias.double(), h


def exact_gemm(a, b, ends=None):
    a, b = a.double(), b.double()
    if ends is None:
        return a @ b
    spans = [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]
    if a.dim() == b.dim():
        return torch.stack([a[:, span] @ b[span] for span in spans])
    if a.dim() == 3:
        return exact_gemm(b.mT, a.mT, ends).mT
    rest = a.new_zeros(len(a) - ends[-1], b.shape[-1])
    return torch.cat([*(a[span] @ b[g] for g, span in enumerate(spans)), rest])


def exact_prenorm(a, b):
    a = a.double()
    return a @ b.double().T, a.square().sum(-1)


def assert_near(got, exact, dtype=None, slack=1):
    assert got.shape == exact.shape
    error = (got.double() - exact.double()).norm()
    assert error <= slack * TOLERANCE[dtype or got.dtype] * exact.double().norm()


def assert_prenorm_near(results, a, b):
    (out, sqr_sum), (exact_out, exact_sqr_sum) = results, exact_prenorm(a, b)
    assert out.dtype == sqr_sum.dtype == torch.float32
    assert_near(out, exact_out, TF32)
    assert_near(sqr_sum, exact_sqr_sum)


def assert_same_gradients(got, exact, inputs, slack=2):
    dy = torch.randn_like(got)
    wanted = torch.autograd.grad(exact, inputs, dy.to(exact.dtype))
    for mine, theirs in zip(torch.autograd.grad(got, inputs, dy), wanted, strict=True):
        assert mine.dtype == theirs.dtype
        assert_near(mine, theirs, max(got.dtype, inputs[0].dtype, key=TOLERANCE.get), slack)


def leaves(device, dtype, *shapes):
    return [torch.randn(shape, device=device, dtype=dtype, requires_grad=True) for shape in shapes]


def capture(work):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = work()
    return graph, outputs


def is_hopper():
    return torch.cuda.get_device_capability() == (9, 0)


def qwen3_moe(device, layers, **changes):
    """A random model in bf16 with the layers of Qwen3-30B-A3B, and a small vocabulary."""
    import transformers

    sizes = {
        "vocab_size": 4096,
        "hidden_size": 2048,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    }
    config = transformers.Qwen3MoeConfig(num_hidden_layers=layers, **sizes | changes)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def train(model, ids, steps):
    """The loss at each step."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    losses = []
    for _ in range(steps):
        loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses
