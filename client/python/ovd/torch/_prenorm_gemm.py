"""prenorm_gemm as a PyTorch function, and the op behind it."""

import torch
from torch import Tensor

from ovd.torch import _ops


def _fake(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    return (
        a.new_empty((a.shape[0], b.shape[0]), dtype=torch.float32),
        a.new_empty(a.shape[0], dtype=torch.float32),
    )


_run = _ops.direct(
    _ops.define(
        "prenorm_gemm", "(Tensor a, Tensor b) -> (Tensor, Tensor)", _fake, has_gradients=True
    )
)


def prenorm_gemm(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """
    a @ b.T in TF32 or better, and the sum of the squares in each row of a, both in float32.

    a is bfloat16 [..., K] and b is float32 [N, K], so the results are [..., N] and [...]. Where no
    override serves, ovd's reference does.
    """
    _ops.refuse_tangents("prenorm_gemm", a, b)
    if a.dim() == 0:
        raise ValueError("ovd: prenorm_gemm: tensor 'a' has no dimensions")
    if a.dim() == 2:
        results: tuple[Tensor, Tensor] = _run(a, b)
        return results
    out, sqr_sum = _run(a.unsqueeze(0).flatten(0, -2), b)
    return out.view(*a.shape[:-1], b.shape[0]), sqr_sum.view(a.shape[:-1])
