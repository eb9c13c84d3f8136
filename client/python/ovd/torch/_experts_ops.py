"""
The steps of a mixture of experts, each with a gradient that makes few passes over memory.

A slot is one of a token's top_k choices, numbered token * top_k + choice. A row is a slot's place
once the slots are sorted by expert, and `order` gives each row's slot. Function.apply costs as much
as a launch, so each step goes round it when autograd is off.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ovd.torch import _ops

# Up to here launches cost more than bytes. A scatter is one launch, but moves rows more slowly than
# a gather, which first needs the inverse of the order.
_SCATTER_MAX_ROWS = 1024


def _fake(a: Tensor, b: Tensor, offs: Tensor) -> Tensor:
    groups = offs.shape if b.dim() == 2 else ()
    return a.new_empty((*groups, a.shape[0], b.shape[-1]))


_mm: Callable[..., Tensor] = _ops.define(
    "experts_mm", "(Tensor a, Tensor b, Tensor offs) -> Tensor", _fake
)
_ops.library.impl("experts_mm", torch.library.fallthrough_kernel, "Autograd")


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, offs: Tensor) -> Tensor:
        needs_da, needs_db = ctx.needs_input_grad[:2]
        ctx.save_for_backward(a if needs_db else None, b if needs_da else None, offs)
        ctx.form_k, ctx.by_columns = b.dim() == 2, b.stride(-1) != 1
        return _mm(a, b, offs)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        a, b, offs = ctx.saved_tensors
        dy = dy.contiguous()
        da = db = None
        if b is not None:
            da = product(b, dy.mT, offs).mT if ctx.form_k else product(dy, b.mT, offs)
        if a is not None:
            # In b's own layout, or autograd would copy it.
            flipped = ctx.by_columns and not ctx.form_k
            db = product(dy.mT, a, offs).mT if flipped else product(a.mT, dy, offs)
        return da, db, None


def product(a: Tensor, b: Tensor, offs: Tensor) -> Tensor:
    """A grouped product of form m or k. Rows past the last offset are ignored, and give zeros."""
    run: Callable[..., Tensor] = _Product.apply if torch.is_grad_enabled() else _mm
    return run(a, b, offs)


def _spread(x: Tensor, order: Tensor, top_k: int) -> Tensor:
    return x.index_select(0, torch.floor_divide(order, top_k))


def _collect(rows: Tensor, order: Tensor, top_k: int) -> Tensor:
    count, width = rows.shape
    # Compiled, the gather becomes part of the sum.
    if not torch.compiler.is_compiling() and count <= _SCATTER_MAX_ROWS:
        slots = torch.empty_like(rows).index_copy_(0, order, rows)
    else:
        places = torch.arange(count, device=order.device)
        slots = rows.index_select(0, torch.empty_like(order).scatter_(0, order, places))
    # It adds in f32 and rounds once. Naming the dtype keeps autocast from widening the result.
    return slots.view(count // top_k, top_k, width).sum(1, dtype=rows.dtype)


class _Spread(torch.autograd.Function):
    """Autograd's own gradient of a gather adds atomically, or sorts again."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor, top_k: int) -> Tensor:
        ctx.save_for_backward(order)
        ctx.top_k = top_k
        return _spread(x, order, top_k)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return collect(dy, ctx.saved_tensors[0], ctx.top_k), None, None


class _Collect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, top_k: int) -> Tensor:
        ctx.save_for_backward(order)
        ctx.top_k = top_k
        return _collect(rows, order, top_k)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return spread(dy, ctx.saved_tensors[0], ctx.top_k), None, None


def spread(x: Tensor, order: Tensor, top_k: int) -> Tensor:
    """For each row, a copy of its token."""
    run: Callable[..., Tensor] = _Spread.apply if torch.is_grad_enabled() else _spread
    return run(x, order, top_k)


def collect(rows: Tensor, order: Tensor, top_k: int) -> Tensor:
    """For each token, the sum of its rows."""
    run: Callable[..., Tensor] = _Collect.apply if torch.is_grad_enabled() else _collect
    return run(rows, order, top_k)


def _factors(gate_up: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    gate, up = gate_up.chunk(2, 1)
    return F.silu(gate), up * scale


class _ScaledSwiGLU(torch.autograd.Function):
    """Writes the two halves of its gradient side by side, where autograd would join them."""

    @staticmethod
    def forward(ctx: Any, gate_up: Tensor, scale: Tensor) -> Tensor:
        active, scaled = _factors(gate_up, scale)
        ctx.save_for_backward(gate_up, scale, active, scaled)
        return active * scaled

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        gate_up, scale, active, scaled = ctx.saved_tensors
        if torch.is_grad_enabled():
            # create_graph is set, and neither the saved factors nor `out` have derivatives.
            inputs = [
                x if x.requires_grad else x.detach().requires_grad_() for x in (gate_up, scale)
            ]
            return torch.autograd.grad(torch.mul(*_factors(*inputs)), inputs, dy, create_graph=True)
        d_gate_up = torch.empty_like(gate_up)
        (gate, up), (d_gate, d_up) = gate_up.chunk(2, 1), d_gate_up.chunk(2, 1)
        torch.ops.aten.silu_backward.grad_input(dy * scaled, gate, grad_input=d_gate)
        d_scaled = dy * active
        torch.mul(d_scaled, scale, out=d_up)
        d_scale = d_scaled.mul_(up).sum(1, keepdim=True) if ctx.needs_input_grad[1] else None
        return d_gate_up, d_scale


def scaled_swiglu(gate_up: Tensor, scale: Tensor) -> Tensor:
    """silu(gate) * up * scale, for rows that hold gate and then up, and a column of scales."""
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        run: Callable[..., Tensor] = _ScaledSwiGLU.apply
        return run(gate_up, scale)
    return torch.mul(*_factors(gate_up, scale))
