"""The inputs of one row of the grouped GEMM benchmark, and the check of its result."""

import itertools
import math
import random

import torch

ROUNDING, CAPACITY, BLOCK = 128, 512, 128
OPTIONS = ("f16", "block", "row", "accumulate", "b-row", "scale-row", "fast")

# Three deviations reach the end of e4m3's range, about as a block's largest element does.
FP8_MAX, FP8_DEVIATION = 448, 150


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
    groups do not divide. The options are f16, or block or row for e4m3 with that scaling;
    accumulate; b-row and scale-row, for a row-major b or scale_a; and fast, which lets aten sum FP8
    products without promoting them.
    """

    def __init__(self, text):
        self.form, sizing, grouping, others, *options = text.split()
        if self.form not in ("m", "k", "n", "masked") or set(options) - set(OPTIONS):
            raise ValueError(f"'{text}': expected form m, k, n or masked, and options of {OPTIONS}")
        groups, self.mean = map(int, grouping.split("x"))
        self.others = [int(size) for size in others.split("x")]
        self.dtype = torch.float16 if "f16" in options else torch.bfloat16
        self.accumulate, self.b_row = "accumulate" in options, "b-row" in options
        self.scaling = next((each for each in ("block", "row") if each in options), None)
        self.scale_row, self.fast = "scale-row" in options, "fast" in options
        if self.scaling and self.form == "n":
            raise ValueError(f"'{text}': expected form m, k or masked with {self.scaling}")
        self.sizes = group_sizes(sizing, groups, self.mean)
        self.counts = torch.tensor(self.sizes, dtype=torch.int32, device="cuda")
        self.offs = self.counts.cumsum(0, dtype=torch.int32)
        self.flop = 2 * sum(self.sizes) * math.prod(self.others)

    def least_bytes(self):
        tokens, (first, second) = sum(self.sizes), self.others
        read, written = 1 if self.scaling else 2, 8 if self.accumulate else 2
        if self.form == "k":
            return len(self.sizes) * first * second * written + tokens * (first + second) * read
        weights = sum(map(bool, self.sizes)) * first * second
        return (weights + tokens * second) * read + tokens * first * written

    def draw(self):
        """a, b and out, and in FP8 scale_a and scale_b."""
        a, b, out = self.draw_matrices()
        if not self.scaling:
            return a, b, out
        if self.form == "k":
            a, b = a.contiguous(), b.T.contiguous().T
        a, b = (
            x.mul_(FP8_DEVIATION).clamp_(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn) for x in (a, b)
        )
        return a, b, out, *self.draw_scales(a, b)

    def draw_scales(self, a, b):
        """Laid out as the peers need them."""
        groups, (*outer, m, k), n = len(self.sizes), a.shape, b.shape[-1]
        deep, wide = math.ceil(k / BLOCK), math.ceil(n / BLOCK)

        def scales(*sizes):
            return (torch.randn(sizes, device="cuda") / 4).exp() / FP8_DEVIATION

        if self.scaling == "row" and self.form == "k":
            return scales(groups * m), scales(groups * n)
        if self.scaling == "row":
            return scales(*outer, m), scales(groups, n)
        scale_a = scales(*outer, m, deep) if self.scale_row else scales(*outer, deep, m).mT
        return scale_a, scales(deep, n) if self.form == "k" else scales(groups, wide, deep).mT

    def draw_matrices(self):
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

    def error(self, out, a, b, *scales):
        """Of the worst row against fp64."""
        if self.form == "n":
            a, b, out = b.T, a.mT, out.T
        if self.form == "masked":
            a, out = self.packed(a), self.packed(out) if out.dim() == 3 else out
            scales = scales and (self.packed(scales[0]), scales[1])
        errors = []
        for group, ends in enumerate(itertools.pairwise([0, *itertools.accumulate(self.sizes)])):
            part = slice(*ends)
            if self.form == "k":
                got, left, right = out[group], a[:, part].double(), b[part].double()
            else:
                got, left, right = out[part], a[part].double(), b[group].double()
            if scales:
                self.scale(left, right, group, part, *scales)
            exact = left @ right
            errors.append((got - exact).norm(dim=-1) / exact.norm(dim=-1).clamp(min=1e-30))
        return torch.cat(errors).max().item()

    def scale(self, left, right, group, part, scale_a, scale_b):
        """Multiplies one group's operands by their scales."""
        (m, k), n = left.shape, right.shape[1]
        terms, columns = (torch.arange(size, device="cuda") for size in (k, n))
        if self.scaling == "row":
            left *= (scale_a.view(-1, m)[group] if self.form == "k" else scale_a[part])[:, None]
            right *= scale_b.view(-1, n)[group]
        elif self.form == "k":
            left *= scale_a[:, (part.start + terms) // BLOCK]
            right *= scale_b[(part.start + terms) // BLOCK]
        else:
            left *= scale_a[part][:, terms // BLOCK]
            right *= scale_b[group][terms // BLOCK][:, columns // BLOCK]
