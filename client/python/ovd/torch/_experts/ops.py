"""
The steps of a mixture of experts, each with a gradient that makes few passes over memory.

A slot is one of a token's top_k choices, numbered token * top_k + choice. A row is a slot's place
once the slots are sorted by expert, and `order` gives each row's slot. Function.apply costs as much
as a launch, so each step bypasses it when autograd is off.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ovd.torch import _ops

# Up to this many rows, launches cost more than memory traffic. A scatter is one launch, but moves
# rows more slowly than a gather, which first needs the inverse of the order.
_FEW_ROWS = 1024
# The most elements of a weighted sum's terms that are held in f32 at once.
_PIECE_MAX_ELEMENTS = 1 << 24


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Skips a cast that would do nothing, since decoding is limited by host time."""
    return x if x.dtype == dtype else x.to(dtype)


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
            # Compute db in b's own layout, or autograd would copy it.
            flipped = ctx.by_columns and not ctx.form_k
            db = product(dy.mT, a, offs).mT if flipped else product(a.mT, dy, offs)
        return da, db, None


def product(a: Tensor, b: Tensor, offs: Tensor) -> Tensor:
    """A grouped product of form m or k. Rows past the last offset are ignored, and give zeros."""
    run: Callable[..., Tensor] = _Product.apply if torch.is_grad_enabled() else _mm
    return run(a, b, offs)


def _scale_rows(scale: Tensor, a: Tensor, factor: Tensor | None, dtype: torch.dtype) -> Tensor:
    scaled = a * scale
    return cast(scaled if factor is None else scaled.mul_(factor), dtype)


class _ScaledProduct(torch.autograd.Function):
    """
    Autograd would scale a's gradient after the product, which could overflow first. This scales
    before the product in both directions.
    """

    @staticmethod
    def forward(
        ctx: Any, scale: Tensor, a: Tensor, factor: Tensor | None, b: Tensor, offs: Tensor
    ) -> Tensor:
        needs_db = ctx.needs_input_grad[3]
        rows = _scale_rows(scale, a, factor, b.dtype)
        # The rows are computed again if their factors must be kept anyway.
        if any(ctx.needs_input_grad[1:3]) and (needs_db or factor is not None):
            ctx.save_for_backward(scale, a, factor, None, b, offs)
        else:
            ctx.save_for_backward(scale, None, None, rows if needs_db else None, b, offs)
        return _mm(rows, b, offs)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        scale, a, factor, rows, b, offs = ctx.saved_tensors
        dy = dy.contiguous()
        da = dfactor = db = None
        if ctx.needs_input_grad[3]:
            rows = _scale_rows(scale, a, factor, b.dtype) if rows is None else rows
            flipped = b.stride(-1) != 1
            db = product(dy.mT, rows, offs).mT if flipped else product(rows.mT, dy, offs)
            del rows
        if any(ctx.needs_input_grad[1:3]):
            da = product(dy * scale, b.mT, offs)
            if factor is not None:
                dfactor = da * a
                da = da * factor if torch.is_grad_enabled() else da.mul_(factor)
        return None, da, dfactor, db, None


def scaled_product(
    scale: Tensor, a: Tensor, factor: Tensor | None, b: Tensor, offs: Tensor
) -> Tensor:
    """product(a * scale * factor, b, offs) of form m. `scale` is a column, and has no gradient."""
    if torch.is_grad_enabled():
        run: Callable[..., Tensor] = _ScaledProduct.apply
        return run(scale, a, factor, b, offs)
    return _mm(_scale_rows(scale, a, factor, b.dtype), b, offs)


def _spread(x: Tensor, order: Tensor, top_k: int) -> Tensor:
    return x.index_select(0, torch.floor_divide(order, top_k))


def _unsort(rows: Tensor, order: Tensor) -> Tensor:
    count = rows.shape[0]
    # Under torch.compile, always gather, which is fused into the sum that follows.
    if not torch.compiler.is_compiling() and count <= _FEW_ROWS:
        return torch.empty_like(rows).index_copy_(0, order, rows)
    places = torch.arange(count, device=order.device)
    return rows.index_select(0, torch.empty_like(order).scatter_(0, order, places))


def _collect(rows: Tensor, order: Tensor, top_k: int) -> Tensor:
    count, width = rows.shape
    # It adds in f32 and rounds once. Naming the dtype keeps autocast from widening the result.
    return _unsort(rows, order).view(count // top_k, top_k, width).sum(1, dtype=rows.dtype)


class _Unsort(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor) -> Tensor:
        ctx.save_for_backward(order)
        return _unsort(rows, order)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return dy.index_select(0, ctx.saved_tensors[0]), None


class _Spread(torch.autograd.Function):
    """This exists because autograd's own gradient of a gather adds atomically, or sorts again."""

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


def unsort(rows: Tensor, order: Tensor) -> Tensor:
    """The rows in the order of their slots."""
    run: Callable[..., Tensor] = _Unsort.apply if torch.is_grad_enabled() else _unsort
    return run(rows, order)


def weighted_sum(slots: Tensor, weights: Tensor, dtype: torch.dtype) -> Tensor:
    """For each token, the sum of its slots times their weights, computed in the weights' dtype."""

    def add(terms: Tensor, factors: Tensor) -> Tensor:
        return cast((terms * factors).sum(1, dtype=factors.dtype), dtype)

    terms, factors = slots.view(*weights.shape, slots.shape[1]), weights.unsqueeze(2)
    if weights.dtype == slots.dtype or torch.compiler.is_compiling() or len(slots) <= _FEW_ROWS:
        return add(terms, factors)
    # In eight pieces or more, the wider terms and their gradients take less room than the slots.
    pieces = max(8, slots.numel() // _PIECE_MAX_ELEMENTS)
    return torch.cat(list(map(add, terms.chunk(pieces), factors.chunk(pieces))))


def _bias_rows(bias: Tensor, chosen: Tensor) -> Tensor:
    return F.pad(bias, (0, 0, 0, 1)).index_select(0, chosen.clamp(max=bias.shape[0]))


class _BiasRows(torch.autograd.Function):
    """Sums each expert's rows with a product, where autograd's gradient would add atomically."""

    @staticmethod
    def forward(ctx: Any, bias: Tensor, chosen: Tensor) -> Tensor:
        ctx.save_for_backward(chosen)
        ctx.experts = bias.shape[0]
        return _bias_rows(bias, chosen)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (chosen,) = ctx.saved_tensors
        members = (torch.arange(ctx.experts, device=dy.device)[:, None] == chosen).to(dy.dtype)
        # Zero times NaN is NaN, so a product would carry one row's NaN to every expert. Elements
        # that are not finite are left out of the sum, and counted in a second product.
        with torch.autocast(dy.device.type, enabled=False):
            finite = dy.nan_to_num(0.0, 0.0, 0.0)
            sums = members @ finite
            left_out = members @ finite.detach().ne_(dy.detach())
        return sums.masked_fill(left_out > 0, torch.nan), None


def bias_rows(bias: Tensor, chosen: Tensor) -> Tensor:
    """For each row, the bias of its expert, or zeros if that is past the last."""
    run: Callable[..., Tensor] = _BiasRows.apply if torch.is_grad_enabled() else _bias_rows
    return run(bias, chosen)
