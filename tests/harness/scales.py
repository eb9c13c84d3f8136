"""The scales of a grouped_gemm call in e4m3: their sizes, and which go with which elements."""

import numpy as np

BLOCK = 128


def usual_scaling(form):
    return "row" if form == "n" else "block"


def scale_sizes(form, scaling, g, m, n, k):
    """Those of scale_a and of scale_b."""
    if form == "k":
        return ([g * m], [g * n]) if scaling == "row" else ([m, k // BLOCK], [k // BLOCK, n])
    a = [m] if form == "m" else [g, m]
    if scaling == "row":
        return a, [n] if form == "n" else [g, n]
    return [*a, -(-k // BLOCK)], [g, -(-k // BLOCK), -(-n // BLOCK)]


def scale_parts(form, scaling, g, in_a, in_b, m, n):
    """The indices of group g's scales, from those of its parts of a and b."""
    if form == "k" and scaling == "row":
        return slice(g * m, (g + 1) * m), slice(g * n, (g + 1) * n)
    if form == "k":
        blocks = slice(in_b[0].start // BLOCK, in_b[0].stop // BLOCK)
        return (slice(None), blocks), blocks
    return in_a, in_b[-1]


def scaled(form, left, right, scale_a, scale_b):
    """One group's two matrices, times their scales."""
    if scale_a.ndim == 1:
        return left * scale_a[:, None], right * scale_b
    blocks = np.arange(right.shape[0]) // BLOCK
    columns = np.arange(right.shape[1]) // (1 if form == "k" else BLOCK)
    return left * scale_a[:, blocks], right * scale_b[:, columns][blocks]
