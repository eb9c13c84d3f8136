"""
prenorm_gemm beside DeepGEMM. Run it with the build's python folder and tests on PYTHONPATH.
"""

import argparse
import importlib.util
import math
import statistics

import torch
from replay import Graph, alternate, cells, lead, sets_for
from torch_timing import GPU, serving

import ovd.torch

N, SPLITS, BOUND = 24, 16, 1e-3
TABLES = {
    "usual": ["13x7168", "137x28672", "4096x7168", "8192x28672"],
    "between": ["1x28672", "512x7168", "1500x16384", "5000x28672", "34000x7168"],
}


def deep_gemm(splits):
    """A function of (a, b), or a word for why there is none. Summing the splits is timed too."""
    if not importlib.util.find_spec("deep_gemm"):
        return "absent"
    import deep_gemm as library

    # Its calls may then overlap, which is its best case.
    library.set_pdl(True)
    outer = (splits,) if splits else ()

    def multiply(a, b):
        out, sqr_sum = b.new_empty(*outer, len(a), len(b)), b.new_empty(*outer, len(a))
        library.tf32_hc_prenorm_gemm(a, b, out, sqr_sum, splits)
        return (out.sum(0), sqr_sum.sum(0)) if splits else (out, sqr_sum)

    return multiply


def draw(m, k):
    return torch.randn(m, k, dtype=torch.bfloat16, device="cuda"), torch.randn(N, k, device="cuda")


def error(results, a, b):
    """The worse output's, against fp64."""
    a = a.double()
    exact = a @ b.double().T, a.square().sum(-1)
    return max(
        ((got - due).norm() / due.norm()).item() for got, due in zip(results, exact, strict=True)
    )


def contend(function, sets):
    if isinstance(function, str):
        return function
    return Graph(function, sets) if error(function(*sets[0]), *sets[0]) <= BOUND else "wrong"


def measure(text, contenders):
    m, k = map(int, text.split("x"))
    least_bytes = 2 * m * k + 4 * N * k + 4 * m * (N + 1)
    sets = [draw(m, k) for _ in range(sets_for(least_bytes))]
    ovd.torch.stats(reset=True)
    graphs = {who: contend(function, sets) for who, function in contenders.items()}
    served_by = ovd.torch.stats()["prenorm_gemm"]["served_by"]
    result = {"us": alternate(graphs)}
    rate = least_bytes / result["us"]["ovd"] / 1e3
    print(f"{text:14}", *cells(result), f"{rate:6.0f} {lead(result):6.3f}", *served_by, flush=True)
    return lead(result)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", metavar="MxK")
    args = parser.parse_args()
    if not GPU:
        print("prenorm_gemm beside other libraries: skipped, as there is no GPU")
        return

    contenders = {
        "DeepGEMM": deep_gemm(None),
        f"{SPLITS} splits": deep_gemm(SPLITS),
        "ovd": ovd.torch.prenorm_gemm,
    }
    with serving(first_call="wait"):
        print(f"Times in us, with n = {N}.")
        for name, shapes in ({"": args.shapes} if args.shapes else TABLES).items():
            print(f"\n{name:14}", *(f"{who:>13}" for who in contenders), "  GB/s   lead")
            leads = [measure(text, contenders) for text in shapes]
            if not any(map(math.isnan, leads)):
                print(f"geometric mean of the lead: {statistics.geometric_mean(leads):.3f}")


if __name__ == "__main__":
    main()
