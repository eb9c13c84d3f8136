"""The inputs of one row of the grouped GEMM benchmark, and the check of its result."""

import itertools
import math
import random

import torch

ROUNDING, CAPACITY = 128, 512
OPTIONS = ("f16", "accumulate", "b-row")


def group_sizes(sizing, groups, mean):
    draws = random.Random(groups * mean)
    drawn = [mean * draws.uniform(0.7, 1.3) for _ in range(groups)]
    falling = [1 / (group + 1) for group in range(groups)]
    return {
        "equal": [mean] * groups,
        "drawn": [round(size) for size in drawn],
        "rounded": [math.ceil(size / ROUNDING) * ROUNDING for size in drawn],
        "skewed": [round(groups * mean * share / sum(falling)) for share in falling],
    }[sizing]


class Case:
    """
    From "FORM SIZING GROUPSxMEAN AxB [OPTION...]", where A and B are the two of m, n and k that the
    groups do not divide.
    """

    def __init__(self, text):
        self.form, sizing, grouping, others, *options = text.split()
        if self.form not in ("m", "k", "n", "masked") or set(options) - set(OPTIONS):
            raise ValueError(f"'{text}': expected form m, k, n or masked, and options of {OPTIONS}")
        groups, self.mean = map(int, grouping.split("x"))
        self.others = [int(size) for size in others.split("x")]
        self.dtype = torch.float16 if "f16" in options else torch.bfloat16
        self.accumulate, self.b_row = "accumulate" in options, "b-row" in options
        self.sizes = group_sizes(sizing, groups, self.mean)
        self.counts = torch.tensor(self.sizes, dtype=torch.int32, device="cuda")
        self.offs = self.counts.cumsum(0, dtype=torch.int32)
        self.flop = 2 * sum(self.sizes) * math.prod(self.others)

    def least_bytes(self):
        each_group = math.prod(self.others) * (8 if self.accumulate else 2)
        groups = len(self.sizes) if self.form == "k" else sum(map(bool, self.sizes))
        return groups * each_group + 2 * sum(self.sizes) * sum(self.others)

    def draw(self):
        """a, b and out."""
        groups, total, (first, second) = len(self.sizes), sum(self.sizes), self.others

        def normal(*sizes):
            return torch.randn(sizes, dtype=self.dtype, device="cuda")

        def with_out(a, b, *sizes):
            return a, b, a.new_zeros(sizes, dtype=torch.float32 if self.accumulate else None)

        if self.form == "k":
            return with_out(normal(total, first).T, normal(total, second), groups, first, second)
        if self.form == "n":
            return with_out(normal(groups, first, second), normal(total, second).T, first, total)
        b = normal(groups, second, first) if self.b_row else normal(groups, first, second).mT
        rows = (total,) if self.form == "m" else (groups, max(CAPACITY, *self.sizes))
        return with_out(normal(*rows, second), b, *rows, first)

    def packed(self, masked):
        return torch.cat([rows[:size] for rows, size in zip(masked, self.sizes, strict=True)])

    def error(self, a, b, out):
        """Of the worst row against fp64."""
        if self.form == "n":
            a, b, out = b.T, a.mT, out.T
        if self.form == "masked":
            a, out = self.packed(a), self.packed(out) if out.dim() == 3 else out
        errors = []
        for group, ends in enumerate(itertools.pairwise([0, *itertools.accumulate(self.sizes)])):
            part = slice(*ends)
            if self.form == "k":
                got, exact = out[group], a[:, part].double() @ b[part].double()
            else:
                got, exact = out[part], a[part].double() @ b[group].double()
            errors.append((got - exact).norm(dim=-1) / exact.norm(dim=-1).clamp(min=1e-30))
        return torch.cat(errors).max().item()
