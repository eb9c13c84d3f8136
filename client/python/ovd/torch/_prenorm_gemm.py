"""prenorm_gemm as a PyTorch op, with its gradients."""

from typing import Any

import torch
from torch import Tensor

from ovd.torch import _ops


def _fake(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    return (
        a.new_empty((a.shape[0], b.shape[0]), dtype=torch.float32),
        a.new_empty(a.shape[0], dtype=torch.float32),
    )


_run = _ops.define("prenorm_gemm", "(Tensor a, Tensor b) -> (Tensor, Tensor)", _fake)


def _save(ctx: Any, inputs: tuple[Tensor, Tensor], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, d_out: Tensor, d_sqr_sum: Tensor) -> tuple[Tensor | None, Tensor | None]:
    a, b = ctx.saved_tensors
    needs_da, needs_db = ctx.needs_input_grad
    da = db = None
    # Not a.device.type, which may be "meta", for which there is no autocast.
    with torch.autocast("cuda" if a.is_cuda else "cpu", enabled=False):
        if needs_da:
            da = torch.addcmul(d_out @ b, a, d_sqr_sum[:, None], value=2).to(a.dtype)
        if needs_db:
            db = d_out.mT @ a.float()
    return da, db


torch.library.register_autograd(_run, _backward, setup_context=_save, lib=_ops.library)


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
