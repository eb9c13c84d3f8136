"""quack's functions in aten's ops."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ovd.torch._adapters.precision import widen


def rmsnorm_fwd(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    residual_dtype: torch.dtype | None = None,
    eps: float = 1e-6,
    store_rstd: bool = False,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """As in quack, nothing that is computed here has a gradient."""
    with torch.no_grad():
        y, total = _add_and_normalise(x, weight, bias, residual, out_dtype, residual_dtype, eps)
        rstd = None
        if store_rstd:
            rstd = torch.rsqrt(widen(_sum(x, residual)).square().mean(-1) + eps)
    return y, total, rstd


def rmsnorm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    residual_dtype: torch.dtype | None = None,
    eps: float = 1e-6,
    prenorm: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    if residual is not None:
        residual = residual.reshape(x.shape).contiguous()
    dense = x.contiguous()
    y, total = _add_and_normalise(dense, weight, bias, residual, out_dtype, residual_dtype, eps)
    if prenorm and residual is None and total.dtype == x.dtype and x.stride(-1) == 1:
        total = x.reshape(-1, x.shape[-1]).reshape(x.shape)  # quack gives a view if it can
    return (y, total) if prenorm else y


def _sum(x: Tensor, residual: Tensor | None) -> Tensor:
    return x if residual is None else widen(x) + residual


def _add_and_normalise(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    out_dtype: torch.dtype | None,
    residual_dtype: torch.dtype | None,
    eps: float,
) -> tuple[Tensor, Tensor]:
    out_dtype = out_dtype or x.dtype
    if residual is not None:
        # quack's backward pass sees only the rounded sum, so its gradients are no better than this.
        x = total = _sum(x, residual).to(residual.dtype)
    else:
        total = x.to(residual_dtype or x.dtype)
    is_plain = weight is None or (weight.dim() == 1 and weight.dtype == x.dtype)
    if is_plain and bias is None and out_dtype == x.dtype:
        # One kernel, with no wide copy of x.
        return F.rms_norm(x, x.shape[-1:], weight, eps).to(out_dtype), total
    y = F.rms_norm(widen(x), x.shape[-1:], None, eps)
    y = y if weight is None else y * weight
    return (y if bias is None else y + bias).to(out_dtype), total


def softmax(x: Tensor) -> Tensor:
    return x.softmax(-1).to(x.dtype)


def cross_entropy(
    x: Tensor,
    target: Tensor,
    lse_partial: None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    inplace_backward: bool = False,
) -> Tensor:
    return F.cross_entropy(widen(x), target.long(), ignore_index=ignore_index, reduction=reduction)


def make_valid_cross_entropy(
    x: Tensor,
    target: Tensor,
    lse_partial: None = None,
    ignore_index: int = -100,
    *_: Any,
    **_options: Any,
) -> None:
    target.copy_(target.where(target == ignore_index, target.clamp(0, x.shape[1] - 1)))
