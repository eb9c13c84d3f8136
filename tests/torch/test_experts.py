"""The "ovd" experts implementation, against a loop over the experts in f64."""

import copy
import itertools
import warnings
from types import SimpleNamespace

import pytest
import torch
import torch.utils.checkpoint
from torch import nn
from transformers.activations import ACT2FN
from transformers.integrations.moe import use_experts_implementation

import ovd.torch
from harness import both_backends
from harness.shim import TOLERANCE, assert_near, counts, is_hopper, qwen3_moe, train

pytestmark = pytest.mark.filterwarnings("ignore:.*no new shape")

EXPERTS, TOP_K, WIDTH, INNER, TOKENS = 6, 3, 64, 32, 37
BF16, F16, F32, F64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
GATES = ("silu", "gelu", "own", "none")


@pytest.fixture
def shared_options():
    """Calls do not wait, so that warm() has all of a step's kernels compiled at once."""
    return {"allow_slower": True}


@pytest.fixture(autouse=True)
def _registered():
    ovd.torch.register_experts()


def make(device, dtype, gate="silu", bias=False, transposed=False):
    has_gate = gate != "none"
    first = "gate_up_proj" if has_gate else "up_proj"
    shapes = {first: (INNER * (1 + has_gate), WIDTH), "down_proj": (WIDTH, INNER)}

    @use_experts_implementation(has_gate=has_gate, has_bias=bias, is_transposed=transposed)
    class Experts(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.num_experts, self.act_fn = EXPERTS, ACT2FN["silu" if gate == "silu" else "gelu"]
            for name, (n, k) in shapes.items():
                weight = torch.randn(EXPERTS, *((k, n) if transposed else (n, k))) / k**0.5
                setattr(self, name, nn.Parameter(weight))
                if bias:
                    setattr(self, f"{name}_bias", nn.Parameter(torch.randn(EXPERTS, n)))

        def linear(self, name, expert, x):
            weight = getattr(self, name)[expert]
            y = x @ (weight if transposed else weight.T)
            return y + getattr(self, f"{name}_bias")[expert] if bias else y

        def forward(self, x, index, weights):
            out = 0
            for expert in range(EXPERTS):
                inner = self.linear(first, expert, x)
                inner = self._apply_gate(inner) if has_gate else self.act_fn(inner)
                share = (weights * (index == expert)).sum(1, keepdim=True)
                out = out + share * self.linear("down_proj", expert, inner)
            return out

    if gate == "own":
        # It is not zero at zero.
        Experts._apply_gate = lambda _, rows: rows[:, ::2].sigmoid() * (rows[:, 1::2] + 1)
    return Experts(SimpleNamespace(_experts_implementation="ovd")).to(device, dtype)


def inputs(device, dtype, tokens=TOKENS, elsewhere=0.0):
    """Expert 2 gets no token. That share of the slots is for another rank."""
    scores = torch.rand(tokens, EXPERTS, device=device)
    scores[:, 2] = 0
    weights, index = scores.topk(TOP_K)
    index = index.masked_fill(torch.rand_like(weights) < elsewhere, EXPERTS)
    x, dy = torch.randn(2, tokens, WIDTH, device=device, dtype=dtype)
    return x.clone().requires_grad_(), index, weights.to(dtype).requires_grad_(), dy


def step(module, x, index, weights, dy):
    out = module(x, index, weights)
    return out, *torch.autograd.grad(out, (x, weights, *module.parameters()), dy)


def exact_step(module, x, index, weights, dy):
    module = copy.deepcopy(module).to(F64)
    module.config._experts_implementation = "eager"
    return step(module, x.double(), index, weights.double(), dy.double())


def assert_right(results, module, given, dtype):
    for got, exact in zip(results, exact_step(module, *given), strict=True):
        assert_near(got, exact, dtype, slack=3)


def warm(work):
    assert ovd.torch.warm(work)
    ovd.torch.stats(reset=True)


def assert_products(device, count):
    """No host override is shipped."""
    if device == "cuda" and is_hopper():
        assert ovd.torch.stats()["grouped_gemm"]["served_by"] == {"grouped_gemm.hopper": count}
    assert counts("grouped_gemm")["leased" if device == "cuda" else "stock"] == count


@pytest.mark.parametrize(
    ("backend", "gate", "bias", "transposed"),
    [("host", *options) for options in itertools.product(GATES, [False, True], [False, True])]
    + [
        pytest.param("cuda", *options, marks=pytest.mark.gpu)
        for options in [("silu", False, False), ("own", True, True)]
    ],
)
@pytest.mark.parametrize("elsewhere", [0.0, 0.4, 1.0])
def test_outputs_and_gradients(serving, device, gate, bias, transposed, elsewhere):
    dtype = BF16 if device == "cuda" else F32
    module = make(device, dtype, gate, bias, transposed)
    given = inputs(device, dtype, elsewhere=elsewhere)
    warm(lambda: step(module, *given))
    results = step(module, *given)
    assert_products(device, 6)
    assert_right(results, module, given, dtype)
    assert all(gradient.is_contiguous() for gradient in results[3:])
    assert all(map(torch.equal, results, step(module, *given)))
    with torch.no_grad():
        assert torch.equal(module(*given[:3]), results[0])


@pytest.fixture
def empty_is_nan():
    torch.use_deterministic_algorithms(True, warn_only=True)
    with warnings.catch_warnings(action="ignore"):
        yield
    torch.use_deterministic_algorithms(False)


@both_backends
@pytest.mark.parametrize("dtype", [BF16, F16, F32])
@pytest.mark.parametrize("tokens", [2, 400])
def test_with_no_daemon_pytorch_computes_it(use, empty_is_nan, device, dtype, tokens):
    module, given = make(device, dtype, bias=True), inputs(device, dtype, tokens, elsewhere=0.4)
    assert_right(step(module, *given), module, given, dtype)
    assert counts("grouped_gemm") == {"stock": 6, "no_daemon": 6}


def test_a_declined_product_is_not_offered_again_by_the_hook(hooked):
    step(make("cpu", F32), *inputs("cpu", F32))
    assert counts("grouped_gemm") == {"stock": 6, "unsupported": 6}


@both_backends
def test_no_tokens(use, device):
    module = make(device, BF16, bias=True)
    out, dx, dweights, *gradients = step(module, *inputs(device, BF16, tokens=0))
    assert (out.shape, dx.shape, dweights.shape) == ((0, WIDTH), (0, WIDTH), (0, TOP_K))
    assert not any(gradient.any() for gradient in gradients)


def test_frozen_experts_cost_no_products(use):
    module, given = make("cpu", F32).requires_grad_(False), inputs("cpu", F32)
    module(*given[:3]).sum().backward()
    assert counts("grouped_gemm")["stock"] == 4


@both_backends
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize(("x_dtype", "weight_dtype"), [(F32, BF16), (BF16, F32), (F32, F32)])
def test_autocast(use, device, bias, x_dtype, weight_dtype):
    module, given = make(device, weight_dtype, bias=bias), inputs(device, x_dtype)
    with torch.autocast(device, BF16):
        results = step(module, *given)
    assert results[0].dtype == x_dtype
    assert_right(results, module, given, BF16)


def test_autocast_does_not_round_around_a_bias(use):
    module, given = make("cpu", F32, bias=True), inputs("cpu", F32)[:3]
    with torch.autocast("cpu", BF16):
        out = module(*given)
    assert torch.equal(out, module(*given))


def test_second_derivatives(use):
    module, (x, index, weights, dy) = make("cpu", F32), inputs("cpu", F32, elsewhere=0.2)

    def second():
        wrt = (x, weights, *module.parameters())
        first = torch.autograd.grad(module(x, index, weights).square(), wrt, dy, create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in first), wrt)

    ours = second()
    module.config._experts_implementation = "eager"
    for got, wanted in zip(ours, second(), strict=True):
        assert_near(got, wanted)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(use, reentrant):
    module, given = make("cpu", F32), inputs("cpu", F32)
    x, index, weights, dy = given
    out = torch.utils.checkpoint.checkpoint(module, x, index, weights, use_reentrant=reentrant)
    out.backward(dy)
    gradients = (each.grad for each in (x, weights, *module.parameters()))
    assert_right((out, *gradients), module, given, F32)


def test_an_exported_graph_does_not_need_ovd(use):
    module, given = make("cpu", BF16), inputs("cpu", BF16)[:3]
    exported = torch.export.export(module, given)
    assert "ops.ovd" not in exported.graph_module.code
    assert_near(exported.module()(*given), module(*given), slack=3)


@both_backends
@pytest.mark.parametrize("options", [("silu", False, False), ("own", True, True)], ids=str)
def test_compiles_whole_with_any_token_count(serving, device, options):
    torch.compiler.reset()
    module = make(device, BF16, *options)
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens, stance in [(TOKENS, "default"), (TOKENS + 2, "fail_on_recompile")]:
        given = inputs(device, BF16, tokens, elsewhere=0.2)
        warm(lambda given=given: step(module, *given))
        with torch.compiler.set_stance(stance):
            results = step(compiled, *given)
        assert_products(device, 6)
        assert_right(results, module, given, BF16)


def test_inductor_compiles_it(use):
    module, given = make("cpu", F32), inputs("cpu", F32, elsewhere=0.2)
    assert_right(step(torch.compile(module, fullgraph=True), *given), module, given, F32)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "route"), [(BF16, "leased"), (BF16, "stock"), (F16, "reference")], ids=str
)
def test_a_graph_replays_with_new_routing(request, use, dtype, route):
    if route == "leased":
        request.getfixturevalue("serving")
    elif route == "stock" and not is_hopper():
        pytest.skip("aten's kernel for this GPU may read the offsets on the host")
    with torch.cuda.stream(torch.cuda.Stream()):
        module, given = make("cuda", dtype), inputs("cuda", dtype)
        ovd.torch.warm(lambda: step(module, *given))
    ovd.torch.stats(reset=True)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step(module, *given)
    assert counts("grouped_gemm")[route] == 6
    for old, new in zip(given, inputs("cuda", dtype, elsewhere=0.3), strict=True):
        old.detach().copy_(new.detach())
    graph.replay()
    assert_right(results, module, given, dtype)


@pytest.mark.gpu(sm=90)
def test_a_qwen3_moe_of_real_sizes_trains_as_stock_does(serving):
    stock = qwen3_moe("cuda", layers=2)
    model = copy.deepcopy(stock)
    ids = torch.randint(model.config.vocab_size, (2, 1024), device="cuda")
    wanted = train(stock, ids, steps=5)
    assert wanted[-1] < wanted[0] - 0.3

    assert len(ovd.torch.patch(model).experts) == 2
    warm(lambda: model(ids, labels=ids).loss.backward())
    model.zero_grad()
    assert train(model, ids, steps=5) == pytest.approx(wanted, abs=TOLERANCE[BF16] * wanted[0])
    assert_products("cuda", 5 * 2 * 6)
