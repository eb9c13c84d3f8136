"""
The gradients of the shim's norm ops. Each op takes the first few of (x, weight, eps, weight_offset,
round_before_weight, out_dtype, bias, residual), and gives those of (y, rstd, residual_out).
"""

from typing import Any

import torch
from torch import Tensor

from ovd.torch import _ops

Gradients = tuple[Tensor | None, ...]
_BIAS, _RESIDUAL = 6, 7


def _fake(dy: Tensor, x: Tensor, *rest: Any) -> Gradients:
    dx, *dtypes = rest[-3:]
    sums = (None if dtype is None else x.new_empty(x.shape[-1:], dtype=dtype) for dtype in dtypes)
    return x.new_empty(x.shape) if dx else None, *sums


_offer_or_stock = _ops.define(
    "rms_norm_backward",
    "(Tensor dy, Tensor x, Tensor rstd, Tensor? weight, Tensor? dresidual, float weight_offset, "
    "bool dx, ScalarType? dweight, ScalarType? dbias) -> (Tensor, Tensor, Tensor)",
    _fake,
)


def save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, weight, ctx.eps, ctx.offset = inputs[:4]
    bias = inputs[_BIAS] if len(inputs) > _BIAS else None
    ctx.bias_dtype = None if bias is None else bias.dtype
    ctx.save_for_backward(output[2] if len(inputs) > _RESIDUAL else x, weight, output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiable(
    ctx: Any, dy: Tensor, x: Tensor, weight: Tensor | None, dresidual: Tensor | None
) -> Gradients:
    """
    The gradients in PyTorch ops, for create_graph. rstd is computed again, so that autograd sees it
    depend on x. Autograd casts the results.
    """
    dy, x = dy.float(), x.float()
    rstd = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + ctx.eps)
    u = x * rstd
    g = dy if weight is None else dy * (weight.float() + ctx.offset)
    dx = rstd * (g - u * (g * u).mean(-1, keepdim=True))
    return (
        dx if dresidual is None else dx + dresidual,
        (dy * u).sum_to_size(x.shape[-1:]) if ctx.needs_input_grad[1] else None,
        None if ctx.bias_dtype is None else dy.sum_to_size(x.shape[-1:]),
    )


def backward(
    ctx: Any, dy: Tensor | None, _: Any = None, dresidual: Tensor | None = None
) -> Gradients:
    needs = ctx.needs_input_grad
    needs_bias = len(needs) > _BIAS and needs[_BIAS]
    needs_residual = len(needs) > _RESIDUAL and needs[_RESIDUAL]
    dx, dweight, dbias = dresidual, None, None
    if dy is not None:
        x, weight, rstd = ctx.saved_tensors
        if torch.is_grad_enabled():
            dx, dweight, dbias = _differentiable(ctx, dy, x, weight, dresidual)
        else:
            wanted = (
                needs[0] or needs_residual,
                weight.dtype if needs[1] else None,
                ctx.bias_dtype if needs_bias else None,
            )
            dx, dweight, dbias = _offer_or_stock(
                dy, x, rstd, weight, dresidual, ctx.offset, *wanted
            )
    return (dx, dweight, None, None, None, None, dbias, dx)[: len(needs)]
