"""rms_norm as a PyTorch op, with its gradients."""

from typing import Any

import torch
from torch import Tensor

from ovd.torch import _ops

SCHEMA = (
    "(Tensor x, Tensor? weight, float eps, float weight_offset, bool round_before_weight, "
    "ScalarType out_dtype) -> (Tensor, Tensor)"
)
Gradients = tuple[Tensor | None, Tensor | None]


def fake(x: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    rstd = x.new_empty((*x.shape[:-1], 1), dtype=torch.float32)
    return x.new_empty(x.shape, dtype=options[-1]), rstd


def _rstd(x: Tensor, eps: float) -> Tensor:
    return torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


_run = _ops.define("rms_norm", SCHEMA, fake)
_aten_backward = torch.ops.aten._fused_rms_norm_backward.default
_stock_backward = _ops.define(
    "stock_rms_norm_backward",
    "(Tensor dy, Tensor x, int[] shape, Tensor rstd, Tensor? weight, bool[2] wanted)"
    " -> (Tensor, Tensor)",
    lambda *args: _aten_backward(*args),
)


def plain_gradients(
    dy: Tensor, x: Tensor, dims: int, rstd: Tensor, weight: Tensor | None, wanted: list[bool]
) -> Gradients:
    """In rstd's dtype, for a norm over the last `dims` dimensions."""
    dy, u = dy.to(rstd.dtype), x * rstd
    dx = dweight = None
    if wanted[0]:
        g = dy if weight is None else dy * weight
        mean = (g * u).mean(tuple(range(-dims, 0)), keepdim=True)
        dx = rstd * (g - u * mean)
    if wanted[1] and weight is not None:
        dweight = (dy * u).sum_to_size(weight.shape)
    return dx, dweight


def save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, weight, ctx.eps, ctx.offset = inputs[:4]
    ctx.save_for_backward(x, weight, output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def backward(ctx: Any, dy: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    """Autograd casts each gradient to its input's dtype."""
    if dy is None:
        return (None,) * 6
    x, weight, rstd = ctx.saved_tensors
    wanted = [ctx.needs_input_grad[0], weight is not None and ctx.needs_input_grad[1]]
    if ctx.offset:
        weight = weight.float() + ctx.offset
    if torch.is_grad_enabled():
        # For a second derivative, rstd must be seen to depend on x.
        gradients = plain_gradients(dy, x, 1, _rstd(x.float(), ctx.eps), weight, wanted)
    elif not x.is_cuda or x.numel() == 0:
        gradients = plain_gradients(dy, x, 1, rstd, weight, wanted)
    else:
        if dy.dtype != x.dtype or (weight is not None and weight.dtype != x.dtype):
            dy, x, weight = dy.float(), x.float(), None if weight is None else weight.float()
        # A compiler can fuse aten's op. Run eagerly, that may reach an override of PyTorch's own.
        fused = _stock_backward if type(dy) is Tensor else _aten_backward
        gradients = fused(dy.contiguous(), x.contiguous(), x.shape[-1:], rstd, weight, wanted)
    return (*gradients, None, None, None, None)


torch.library.register_autograd(_run, backward, setup_context=save, lib=_ops.library)


def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """
    x * rsqrt(mean(x * x) + eps) * (weight + weight_offset), over the last dimension.

    `round_before_weight` rounds to x's dtype before the weight is applied. `out_dtype` is x's or
    torch.float32. Where no override serves, ovd's reference does.
    """
    _ops.refuse_tangents("rms_norm", x, weight)
    y: Tensor = _run(x, weight, eps, weight_offset, round_before_weight, out_dtype or x.dtype)[0]
    return y
