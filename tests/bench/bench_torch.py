"""
The PyTorch shim beside stock PyTorch: the host's time for a call, aten's grouped GEMM, and a Llama.
Run it with the build's python folder and tests on PYTHONPATH. Arguments name the parts to run.
"""

import sys
import warnings

import torch
import torch.nn.functional as F
import transformers
from torch_timing import DEVICE, GPU, medians, serving, trainer

import ovd.torch


def compare(work, switch_on, switch_off, rounds, **options):
    """The median seconds a call, stock and with ovd."""
    return medians(work, [switch_off, switch_on], rounds, **options)


def row(name, stock, ours, unit, op="rms_norm"):
    stats = ovd.torch.stats(reset=True)[op]
    routes = ", ".join(f"{key} {n}" for key, n in stats.items() if isinstance(n, int) and n)
    print(f"{name:44} {stock / unit:9.2f} {ours / unit:9.2f} {ours / stock:7.2f}  {routes}")


def heading(title):
    print(f"\n{title:44} {'stock':>9} {'ovd':>9} {'ratio':>7}  calls")


def calls(daemon):
    heading("F.rms_norm, 64 x 4096, host time in us")
    x = torch.randn(64, 4096, device=DEVICE, dtype=torch.bfloat16)
    weight = torch.randn_like(x[0])

    def measure(name):
        # Few enough calls that the GPU's queue never fills.
        times = compare(
            lambda: F.rms_norm(x, (4096,), weight, 1e-6),
            ovd.torch.enable,
            ovd.torch.disable,
            rounds=100 if GPU and name != "isolated" else 10,
            calls=200 if GPU else 20,
            to_the_end=False,
        )
        row(name, *times, 1e-6)

    measure("leased")
    daemon.change(run="isolated")
    measure("isolated")
    daemon.change(run="auto", use="reference")
    measure("declined by the policy")
    daemon.change(use="auto")
    ovd.torch.connect(daemon.folder / "none.sock")
    with warnings.catch_warnings(action="ignore"):
        measure("no daemon")
    ovd.torch.connect(daemon.socket)


def functions(_):
    heading("ovd.torch's functions, host time in us")
    options = {"device": DEVICE, "dtype": torch.bfloat16}
    x, residual, dy = torch.randn(3, 64, 4096, **options).unbind()
    x, weight = x.clone(), torch.randn(4096, **options)
    a, b = torch.randn(64, 256, **options), torch.randn(4, 256, 256, **options).mT
    offs = torch.arange(16, 65, 16, device=DEVICE, dtype=torch.int32)
    narrow = torch.randn(24, 256, device=DEVICE)
    wide_a = a.float()

    def measure(name, stock, ours, op="rms_norm"):
        chosen = {}
        ovd.torch.warm(ours)
        switches = [lambda each=each: chosen.update(work=each) for each in (stock, ours)]
        rounds, calls = (60, 200) if GPU else (10, 20)
        row(
            name,
            *medians(lambda: chosen["work"](), switches, rounds, calls=calls, to_the_end=False),
            1e-6,
            op,
        )

    norms = (lambda: F.rms_norm(x, (4096,), weight, 1e-6), lambda: ovd.torch.rms_norm(x, weight))
    products = (lambda: torch._grouped_mm(a, b, offs), lambda: ovd.torch.grouped_gemm(a, b, offs))
    measure("rms_norm", *norms)
    with torch.inference_mode():
        measure("rms_norm, in inference mode", *norms)
    measure(
        "rms_norm with a residual",
        lambda: F.rms_norm(x + residual, (4096,), weight, 1e-6),
        lambda: ovd.torch.rms_norm(x, weight, residual=residual),
    )
    measure("grouped_gemm", *products, "grouped_gemm")
    measure(
        "prenorm_gemm, against its product alone",
        lambda: F.linear(wide_a, narrow),
        lambda: ovd.torch.prenorm_gemm(a, narrow),
        "prenorm_gemm",
    )
    for leaf in (x, weight, a, b):
        leaf.requires_grad_()
    measure("rms_norm, recorded by autograd", *norms)
    measure("grouped_gemm, recorded by autograd", *products, "grouped_gemm")
    measure(
        "rms_norm and its backward pass",
        *(lambda norm=norm: torch.autograd.grad(norm(), (x, weight), dy) for norm in norms),
    )


def grouped_mm(daemon):
    if not GPU:
        return
    heading("torch._grouped_mm, time in us")
    for dtype, groups, rows, n, k in [
        (torch.bfloat16, 64, 16, 1024, 2048),
        (torch.float16, 64, 16, 1024, 2048),
        (torch.float16, 8, 16, 14336, 4096),
        (torch.float16, 32, 256, 2048, 2048),
        (torch.float16, 32, 480, 2048, 2048),
        (torch.float16, 8, 4096, 4096, 2048),
    ]:
        a = torch.randn(groups * rows, k, device=DEVICE, dtype=dtype)
        b = torch.randn(groups, n, k, device=DEVICE, dtype=dtype).mT
        offs = rows * torch.arange(1, groups + 1, device=DEVICE, dtype=torch.int32)

        def work(a=a, b=b, offs=offs):
            return torch._grouped_mm(a, b, offs)

        times = compare(work, ovd.torch.enable, ovd.torch.disable, rounds=9, calls=10)
        row(f"{dtype}, {groups} x {rows}, n={n} k={k}", *times, 1e-6, "grouped_gemm")


def declined(daemon):
    """The weight gradient of Qwen3-235B's experts, when no override may serve it."""
    if not GPU:
        return
    heading("ovd.torch.grouped_gemm, declined, time in us")
    groups, rows = 128, 256
    a = torch.randn(groups * rows, 3072, device=DEVICE, dtype=torch.bfloat16).mT
    b = torch.randn(groups * rows, 4096, device=DEVICE, dtype=torch.bfloat16)
    offs = rows * torch.arange(1, groups + 1, device=DEVICE, dtype=torch.int32)
    chosen = []
    ovd.torch.disable()
    daemon.change(use="reference")
    times = compare(
        lambda: chosen[-1](a, b, offs),
        lambda: chosen.append(ovd.torch.grouped_gemm),
        lambda: chosen.append(torch._grouped_mm),
        rounds=9,
        calls=10,
    )
    row(f"form k, {groups} x {rows}, m=3072 n=4096", *times, 1e-6, "grouped_gemm")
    daemon.change(use="auto")


def make_llama():
    width, layers, batch, tokens = (2048, 16, 4, 1024) if GPU else (256, 2, 2, 64)
    heading(f"Llama, {layers} layers of {width}, time in ms")
    config = transformers.LlamaConfig(
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=width // 64,
        num_key_value_heads=width // 256,
    )
    with torch.device(DEVICE):
        model = transformers.LlamaForCausalLM(config).to(torch.bfloat16)
        ids = torch.randint(config.vocab_size, (batch, tokens))
    return model, ids


def llama(daemon):
    model, ids = make_llama()

    def generate():
        model.generate(ids[:1, :32], min_new_tokens=32, max_new_tokens=32, do_sample=False)

    turns = (lambda: ovd.torch.patch(model), lambda: ovd.torch.unpatch(model))
    row(f"a training step on {ids.numel()} tokens", *compare(trainer(model, ids), *turns, 9), 1e-3)
    model.eval()
    row("generating, for each of 32 tokens", *compare(generate, *turns, 5), 32e-3)


def main():
    parts = {part.__name__: part for part in (calls, functions, grouped_mm, declined, llama)}
    with serving(first_call="wait") as daemon:
        for name in sys.argv[1:] or parts:
            parts[name](daemon)


if __name__ == "__main__":
    main()
