"""
The RMSNorm overrides beside aten, torch.compile and Liger-Kernel. Run it with the build's python
folder and tests on PYTHONPATH.
"""

import argparse
import json
import statistics
from pathlib import Path

import torch
from replay import GIB, REPLAYS, Graph, cells, lead, microseconds, sets_for
from rms_norm_peers import CONTENDERS, EPS, FORMULAS
from torch_timing import GPU, serving

import ovd.torch

DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}

# Looser than the op's bounds, since some peers round twice.
BOUNDS = {"bf16": 1e-2, "f16": 2e-3, "f32": 1e-4}

WIDTHS = [
    *("262144x128", "65536x896", "32768x1024", "16384x2880", "8192x4096", "32768x4096"),
    *("8192x4099", "8192x5120", "16384x7168", "8192x12288", "16384x16384", "4096x65536"),
    *("1024x262144", "8192x4096:f16", "8192x16384:f16"),
    *("32768x1024:f32", "8192x4096:f32", "4096x16384:f32"),
]
SHAPES = {
    "forward": ["1x4096", "64x7168", *WIDTHS, "1x268435456"],
    "residual": ["32768x1024", "16384x2880", "8192x4096", "16384x7168", "8192x16384"],
    "backward": WIDTHS,
}


def draw(name, m, n, dtype, weight):
    x = torch.randn(m, n, dtype=dtype, device="cuda")
    if name == "forward":
        return x, weight
    if name == "residual":
        return x, weight, torch.randn_like(x)
    rstd = torch.rsqrt(x.float().square().mean(-1, keepdim=True) + EPS)
    return x, weight, torch.randn_like(x), rstd


def least_bytes(name, m, n, dtype):
    """A lone row that outgrows L2 is read twice, and its weight is as large."""
    tensors = {"forward": 4 if n > 1 << 25 else 2, "residual": 4, "backward": 3}[name]
    return tensors * m * n * dtype.itemsize


def exact(name, inputs):
    x, weight, *rest = (each.double() for each in inputs)
    if name == "backward":
        return FORMULAS[name](x, weight, *rest)
    h = x + rest[0] if rest else x
    return (h * torch.rsqrt(h.square().mean(-1, keepdim=True) + EPS) * weight, h)[: 1 + len(rest)]


def error(outputs, expected):
    """Of the worst row."""
    pairs = zip(outputs, expected, strict=True)
    return torch.stack([((a - b).norm(dim=-1) / b.norm(dim=-1)).max() for a, b in pairs]).max()


def time_call(function, sets):
    graph = Graph(function, sets)
    return statistics.median(graph.time() for _ in range(REPLAYS))


def contend(function, sets, expected, bound):
    """A time, or a word for why there is none."""
    if function is None:
        return "absent"
    try:
        outputs = function(*sets[0])
    except RuntimeError as refusal:
        print(f"  ({str(refusal).splitlines()[0][:90]})")
        return "refuses"
    return time_call(function, sets) if error(outputs, expected) <= bound else "wrong"


def measure(name, shape, contenders):
    sizes, _, word = shape.partition(":")
    m, n = map(int, sizes.split("x"))
    word = word or "bf16"
    moved = least_bytes(name, m, n, DTYPES[word])
    weight = torch.randn(n, dtype=DTYPES[word], device="cuda")
    sets = [draw(name, m, n, DTYPES[word], weight) for _ in range(sets_for(moved))]
    expected = exact(name, sets[0])
    ovd.torch.stats(reset=True)
    times = {
        who: contend(CONTENDERS[who](name), sets, expected, BOUNDS[word]) for who in contenders
    }
    op = "rms_norm_backward" if name == "backward" else "rms_norm"
    stats = ovd.torch.stats()[op]
    assert (list(stats["served_by"]), stats["reasons"]) == ([f"{op}.cuda"], {}), stats
    return {"pass": name, "m": m, "n": n, "dtype": word, "bytes": moved, "us": times}


def run(name, shapes, contenders, rate):
    print(f"\n{name:24}", *(f"{who:>13}" for who in contenders), "  of copy    lead")
    results = []
    for shape in shapes or SHAPES[name]:
        result = measure(name, shape, contenders)
        share = result["bytes"] / rate / result["us"]["ovd"]
        print(f"{shape:24}", *cells(result), f"{share:9.1%} {lead(result):7.2f}", flush=True)
        results.append(result)
    print(f"geometric mean of the lead: {statistics.geometric_mean(map(lead, results)):.2f}")
    return results


def copy_rate():
    """In bytes a microsecond, counting reads and writes."""
    source, target = torch.randn(2, GIB // 4, device="cuda")
    times = [microseconds(lambda: target.copy_(source)) for _ in range(REPLAYS)]
    return 2 * GIB / statistics.median(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", metavar="MxN[:DTYPE]")
    parser.add_argument("--passes", nargs="+", choices=SHAPES, default=SHAPES)
    peers = [who for who in CONTENDERS if who != "ovd"]
    parser.add_argument("--peers", nargs="*", choices=peers, default=peers)
    parser.add_argument("--json", type=Path, help="a file for chart_rms_norm.py")
    args = parser.parse_args()
    if not GPU:
        print("rms_norm beside other libraries: skipped, as there is no GPU")
        return

    card, rate = torch.cuda.get_device_name(), copy_rate()
    with serving(first_call="wait"):
        print(f"It copies {rate / 1e3:.0f} GB/s. Times in us.")
        results = [
            result
            for name in args.passes
            for result in run(name, args.shapes, [*args.peers, "ovd"], rate)
        ]
    if args.json:
        args.json.write_text(json.dumps({"card": card, "rate": rate, "results": results}))


if __name__ == "__main__":
    main()
