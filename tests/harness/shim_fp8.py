"""Random FP8 grouped products in PyTorch's tensors, with their exact results."""

import torch

import ovd.torch
from harness.shim import FP8, assert_near, exact_gemm

BLOCK = 128


def _per_element(scale, dim, size):
    return scale.repeat_interleave(BLOCK, dim).narrow(dim, 0, size)


class Product:
    """Both operands are K-major. `ends` are the offsets, and without them there are two groups."""

    def __init__(self, device, form, scaling, m, n, k, ends=None):
        self.form, self.scaling, self.ends = form, scaling, ends
        self.groups = len(ends) if ends else 2
        a_groups = () if form in ("m", "k") else (self.groups,)
        b_groups = () if form in ("n", "k") else (self.groups,)
        if scaling == "row":
            repeats = self.groups if form == "k" else 1
            shapes = (*a_groups, repeats * m), (*b_groups, repeats * n)
        elif form == "k":
            shapes = (m, k // BLOCK), (k // BLOCK, n)
        else:
            k_blocks, n_blocks = -(-k // BLOCK), -(-n // BLOCK)
            shapes = (*a_groups, m, k_blocks), (*b_groups, k_blocks, n_blocks)
        self.a = torch.empty(*a_groups, m, k, device=device, dtype=FP8)
        self.b = torch.empty(*b_groups, n, k, device=device, dtype=FP8).mT
        self.scale_a, self.scale_b = (torch.empty(shape, device=device) for shape in shapes)
        self.offs = ends and torch.tensor(ends, dtype=torch.int32, device=device)
        self.refill()

    def refill(self):
        for operand in (self.a, self.b):
            operand.copy_(torch.randn(operand.shape, device=operand.device))
        for scale in (self.scale_a, self.scale_b):
            scale.uniform_(0.25, 2)

    def run(self, **options):
        scales = {"scale_a": self.scale_a, "scale_b": self.scale_b}
        return ovd.torch.grouped_gemm(self.a, self.b, self.offs, **scales | options)

    def exact(self):
        a, b, scale_a, scale_b = (t.double() for t in (self.a, self.b, self.scale_a, self.scale_b))
        if self.scaling == "block":
            scale_a = _per_element(scale_a, -1, a.shape[-1])
            scale_b = _per_element(scale_b, -2, b.shape[-2])
            if self.form != "k":
                scale_b = _per_element(scale_b, -1, b.shape[-1])
            return exact_gemm(a * scale_a, b * scale_b, self.ends)
        if self.form == "k":
            scales = scale_a.view(self.groups, -1, 1) * scale_b.view(self.groups, 1, -1)
            return exact_gemm(a, b, self.ends) * scales
        return exact_gemm(a * scale_a.unsqueeze(-1), b * scale_b.unsqueeze(-2), self.ends)

    def check(self, out, start=0):
        """Group by group where out has groups, so that an empty one must be exactly `start`."""
        exact = self.exact() + start
        assert out.shape == exact.shape
        for got, wanted in zip(out, exact, strict=True) if out.dim() == 3 else [(out, exact)]:
            assert_near(got, wanted, FP8)
