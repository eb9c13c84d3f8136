"""The jobs that bench_guard.py runs in processes of their own, and what its parts share."""

import sys
import time

import torch
import triton
import triton.language as tl

import ovd.torch


@triton.jit
def double_rows(x, y, n, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    places = tl.program_id(0).to(tl.int64) * n + columns
    tl.store(y + places, 2 * tl.load(x + places, columns < n), columns < n)


def double(x):
    y, (m, n) = torch.empty_like(x), x.shape
    double_rows[(m,)](x, y, n, triton.next_power_of_2(n))
    return y


def double_reference(x):
    return 2 * x


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return double(x)

    @staticmethod
    def backward(ctx, dy):
        return double(dy.contiguous())


def trained_double(x):
    return Double.apply(x)


def same(x):
    return x


def counts(name, reset=False):
    stats = ovd.torch.stats(reset).get(name, {})
    found = {key: n for key, n in stats.items() if isinstance(n, int) and n}
    return ", ".join(f"{key} {n}" for key, n in (found | stats.get("reasons", {})).items())


def print_denials(daemon):
    for denial in daemon.ovctl.json("deny", "list"):
        print(f"denied: {denial['override']}: {denial['reason']}: {denial['detail']}")


def timed(title, work, device):
    start = time.perf_counter()
    result = work()
    if device == "cuda":
        torch.cuda.synchronize()
    print(f"  {title}: {time.perf_counter() - start:.2f} s")
    return result


def proof(device):
    """Each width is a class of its own, with a compile of its own."""
    guarded = ovd.torch.guard(double, double_reference)
    rows = 256 if device == "cuda" else 2
    inputs = [torch.randn(rows, n, device=device) for n in (128, 256, 512, 1024, 2048)]
    pauses = {"the first class": 0, "another, in the same worker": 0, "another, in a new one": 3}
    for x, (title, seconds) in zip(inputs, pauses.items(), strict=False):
        time.sleep(seconds)  # an idle worker leaves
        timed(title, lambda x=x: ovd.torch.warm(lambda: guarded(x)), device)
    print(f"  {counts('double')}")
    for x in inputs[3:]:
        timed("a first call with no guard", lambda x=x: double(x), device)


def norm_error(y, x, weight, eps=1e-6):
    """The largest error, as a share of the largest element. Rows may be too long to widen whole."""
    parts = list(zip(*(each.split(1 << 24, -1) for each in (y, x, weight)), strict=True))
    squares = sum(part.double().square().sum(-1, keepdim=True) for _, part, _ in parts)
    scale = (squares / x.shape[-1] + eps).rsqrt()
    error = max((y - x * scale * weight).abs().max() for y, x, weight in parts)
    return float(error / y.abs().max())


def long_compile(device):
    from quack.rmsnorm import rmsnorm_fwd

    ovd.torch.enable()
    for sizes in ((8192, 4096), (1, 1 << 28)):
        x = torch.randn(sizes, device=device, dtype=torch.bfloat16)
        weight = torch.randn_like(x[0])
        for turn in ("first", "second"):
            y, *_ = timed(f"{sizes}, {turn} call", lambda x=x, w=weight: rmsnorm_fwd(x, w), device)
            served = counts("quack.rmsnorm_fwd", reset=True)
            print(f"    {served}; error {norm_error(y, x, weight):.1e}")
            if turn == "first" and not timed("  its verdict", ovd.torch.warm, device):
                sys.exit("there is no verdict, so a second call might compile in this process")


if __name__ == "__main__":
    {"proof": proof, "long_compile": long_compile}[sys.argv[1]](sys.argv[2])
