"""Carries out a norm module's plan, with ovd's op where it serves."""

import torch
from torch import Tensor, nn

from ovd.torch import _ops
from ovd.torch._norms import overwrites
from ovd.torch._norms.plan import Plan, apply
from ovd.torch._rms_norm import INPUTS, fake

_SCHEMA = f"({INPUTS}, ScalarType out_dtype) -> (Tensor, Tensor)"
# It gives None for a call that ovd declines.
_offer = _ops.direct(_ops.define("offer_rms_norm", _SCHEMA, fake, has_gradients=True))
_offer_or_stock = _ops.direct(_ops.define("module_rms_norm", _SCHEMA, fake, has_gradients=True))


def _places(x: Tensor) -> list[int]:
    """Each dimension's place in memory, from the outermost. The last one counts as innermost."""
    strides = x.stride()[:-1]
    places = [0] * len(strides)
    for i in range(len(strides)):
        for j in range(i):
            places[j if strides[j] < strides[i] else i] += 1
    return [*places, len(strides)]


def serve(
    module: nn.Module, x: Tensor, plan: Plan, tensors: dict[str, Tensor]
) -> Tensor | str | None:
    """
    Returns the result, or why the call bypasses ovd, or None if ovd declines it. The result is
    contiguous.
    """
    operand, options, tail, _ = plan
    weight, copied = None, []
    if operand is not None:
        weight = tensors[operand.name]
        if operand.steps:
            weight = apply(operand.steps, weight, tensors)
    may_recompute = _ops.may_recompute()
    if may_recompute:
        overwrites.watch_for_recomputation(module, x)
    if torch.is_grad_enabled() and (
        x.requires_grad or (weight is not None and weight.requires_grad)
    ):
        if x.is_inference():
            return "its input was made in inference mode"
        if overwrites.needs_copies(module):
            copied = [x] if weight is None else [x, weight]
            x, weight = overwrites.copy_of(x), None if weight is None else weight.clone()
    # Under a checkpoint, use the op that never returns None. Both runs then save the same tensors,
    # even after a denial, and round a declined call alike, even if only one of them records
    # gradients.
    y: Tensor | None = (_offer_or_stock if may_recompute else _offer)(x, weight, *options)[0]
    if y is None:
        return None
    if copied:
        overwrites.watch(module, copied, y)
    return apply(tail, y, tensors) if tail else y


def serve_permuted(
    module: nn.Module, x: Tensor, plan: Plan, tensors: dict[str, Tensor]
) -> Tensor | str | None:
    """The module's own output keeps x's order in memory, and views of it may rely on that."""
    places = _places(x)
    ordered = x.permute([places.index(place) for place in range(x.dim())])
    y = serve(module, ordered, plan._replace(tail=()) if plan.tail else plan, tensors)
    return apply(plan.tail, y.permute(places), tensors) if isinstance(y, Tensor) else y
