"""
grouped_gemm beside aten and DeepGEMM. Run it with the build's python folder and tests on
PYTHONPATH.
"""

import argparse
import math
import statistics

import torch
from grouped_gemm_cases import Case
from grouped_gemm_peers import CONTENDERS
from replay import Graph, alternate, cells, lead, sets_for
from torch_timing import GPU, serving

import ovd.torch

BOUNDS = {torch.bfloat16: 4e-3, torch.float16: 1e-3}
FP8_BOUND = 6e-3

FORWARD = ["4x8192 6144x7168", "8x4096 7168x3072", "8x4096 4096x2048", "128x256 1536x2048"]
MASKED = ["128x4 1536x2048", "32x20 4096x4096", "32x192 4096x2048", "32x192 6144x7168"]
GRADIENT = ["8x4096 4096x7168", "16x2048 7168x2048"]
TABLES = {
    "padded": [
        *(f"m rounded {sizes}" for sizes in FORWARD),
        *(f"masked drawn {sizes}" for sizes in MASKED),
        *(
            f"k {sizes}{mode}"
            for sizes in ("equal 8x128 768x2048", *(f"rounded {sizes}" for sizes in GRADIENT))
            for mode in ("", " accumulate")
        ),
    ],
    "ragged": [
        f"{form} {sizing} {sizes}"
        for form, table in (("m", FORWARD), ("k", GRADIENT))
        for sizes in table
        for sizing in ("drawn", "skewed")
    ],
    "others": [
        "m rounded 8x4096 4096x2048 b-row",
        "m drawn 8x4096 4096x2048 f16",
        "n rounded 8x4096 4096x2048",
        "m drawn 128x1024 2048x768",
        "m rounded 64x600 2880x2880",
        "m drawn 8x100 1024x4096",
        "m equal 8x1 1536x2048",
        "masked drawn 64x64 2048x5120",
        "k drawn 128x1024 1536x2048",
    ],
    "block": [
        *(f"m rounded {sizes} block" for sizes in FORWARD),
        *(f"masked drawn {sizes} block" for sizes in MASKED),
        "k equal 8x128 768x2048 block accumulate",
        *(f"k rounded {sizes} block accumulate" for sizes in GRADIENT),
    ],
    "row": [
        *(f"m rounded {sizes} row" for sizes in FORWARD),
        *(f"masked drawn {sizes} row" for sizes in MASKED),
        "k equal 8x128 768x2048 row",
        *(f"k rounded {sizes} row" for sizes in GRADIENT),
    ],
    "fp8-others": [
        "m rounded 16x2048 5120x4096 block",
        "m rounded 64x600 2048x768 block",
        "masked drawn 64x64 2048x5120 block",
        "k rounded 32x512 3072x4096 block accumulate",
        "m rounded 8x4096 4096x2048 block scale-row",
        "m skewed 8x4096 4096x2048 row",
        "m rounded 4x8192 6144x7168 row fast",
        "m rounded 8x4096 4096x2048 row fast",
    ],
}


def contend(function, case, sets):
    """Its graph, or a word for why there is none."""
    if isinstance(function, str):
        return function
    a, b, out, *scales = sets[0]
    error = case.error(function(a, b, out.zero_(), *scales), a, b, *scales)
    if not error <= (FP8_BOUND if scales else BOUNDS[case.dtype]) and not case.fast:
        return "wrong"
    for inputs in sets:
        function(*inputs)
    try:
        return Graph(function, sets)
    except RuntimeError:
        return "no graph"


def measure(text):
    case = Case(text)
    sets = [case.draw() for _ in range(sets_for(case.least_bytes()))]
    ovd.torch.stats(reset=True)
    graphs = {who: contend(make(case), case, sets) for who, make in CONTENDERS.items()}
    served_by = ovd.torch.stats()["grouped_gemm"]["served_by"]
    result = {"us": alternate(graphs)}
    us = result["us"]["ovd"]
    print(
        f"{text:44}",
        *cells(result),
        f"{case.flop / us / 1e6:8.0f} {case.least_bytes() / us / 1e3:6.0f} {lead(result):6.3f}",
        *served_by,
        flush=True,
    )
    return result


def run(name, cases):
    print(f"\n{name:44}", *(f"{who:>13}" for who in CONTENDERS), " TFLOP/s   GB/s   lead")
    leads = [lead(measure(text)) for text in cases]
    if known := [each for each in leads if not math.isnan(each)]:
        print(f"geometric mean of the lead: {statistics.geometric_mean(known):.3f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=Case.__doc__)
    parser.add_argument("--table", action="append", choices=TABLES, help="only this table")
    args = parser.parse_args()
    if not GPU:
        print("grouped_gemm beside other libraries: skipped, as there is no GPU")
        return

    with serving(first_call="wait"):
        print("Times in us.")
        if args.cases:
            run("", args.cases)
        for name in args.table or ([] if args.cases else TABLES):
            run(name, TABLES[name])


if __name__ == "__main__":
    main()
