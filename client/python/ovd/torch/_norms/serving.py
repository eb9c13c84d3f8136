"""Carries out a norm module's plan, with ovd's op where it serves."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ovd.torch import _ops
from ovd.torch._norms import overwrites
from ovd.torch._norms.plan import F32, Plan, apply
from ovd.torch._rms_norm import INPUTS, fake
from ovd.torch._rms_norm_backward import backward, save

_SCHEMA = f"({INPUTS}, ScalarType out_dtype) -> (Tensor, Tensor)"
_offer: Callable[..., tuple[Tensor | None, Tensor | None]] = _ops.define(
    "offer_rms_norm", _SCHEMA, fake
)._op
_offer_or_stock: Callable[..., tuple[Tensor, Tensor]] = _ops.define(
    "module_rms_norm", _SCHEMA, fake
)
_ops.library.impl("offer_rms_norm", torch.library.fallthrough_kernel, "Autograd")
torch.library.register_autograd(
    "ovd::module_rms_norm", backward, setup_context=save, lib=_ops.library
)


class _Served(torch.autograd.Function):
    """Attaches an output that has already been computed to the autograd graph."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, eps: float, offset: float, outputs: Any
    ) -> Any:
        ctx.eps, ctx.offset, ctx.bias_dtype = eps, offset, None
        ctx.save_for_backward(x, weight, outputs[1])
        return outputs[0]

    backward = staticmethod(backward)


# Function.apply is this, after some slow preparation for torch.func, under which nothing is served.
_attach: Callable[..., Tensor] = super(torch.autograd.Function, _Served).apply
# Every call uses these, and looking a name up in torch takes as long as calling it.
_is_grad_enabled = torch.is_grad_enabled
_graph_task = torch._C._current_graph_task_id
_has_forward_gradients = torch._C._is_fwd_grad_enabled
_saving_hooks = torch._C._autograd._top_saved_tensors_default_hooks


def _places(x: Tensor) -> list[int]:
    """Each dimension's place in memory, from the outermost. The last one counts as innermost."""
    strides = x.stride()[:-1]
    places = [0] * len(strides)
    for i in range(len(strides)):
        for j in range(i):
            places[j if strides[j] < strides[i] else i] += 1
    return [*places, len(strides)]


def _may_recompute() -> bool:
    """Whether this may be a checkpoint's first or second run. shim/steps.cpp has the reasons."""
    return (
        _graph_task() >= 0 or not _has_forward_gradients() or _saving_hooks(False) is not None
    ) and not torch.is_inference_mode_enabled()


def serve(
    module: nn.Module, x: Tensor, plan: Plan, tensors: dict[str, Tensor]
) -> Tensor | str | None:
    """
    Returns the result, or why the call bypasses ovd, or None if ovd declines it. The result is
    contiguous.
    """
    operand, options, tail, _ = plan
    weight, saved = None, x
    if operand is not None:
        weight = tensors[operand.name]
        if operand.steps:
            weight = apply(operand.steps, weight, tensors)
    learns = _is_grad_enabled() and (
        x.requires_grad or (weight is not None and weight.requires_grad)
    )
    if learns:
        if x.is_inference():
            return "its input was made in inference mode"
        if x.dtype is not F32 or not x.requires_grad:
            saved = overwrites.safe_to_save(module, x)
    # Under a checkpoint, use the op that never returns None. Both runs then save the same tensors,
    # even after a denial, and round a declined call alike, even if only one of them records
    # gradients.
    if _may_recompute():
        y = _offer_or_stock(saved, weight, *options)[0]
    else:
        outputs = _offer(x, weight, *options)
        if outputs[0] is None:
            return None
        # y is passed inside a tuple. If it were an input, autograd would return a view of it.
        y = _attach(saved, weight, options[0], options[1], outputs) if learns else outputs[0]
    if saved is not x:
        overwrites.watch(module, x, y)
    return apply(tail, y, tensors) if tail else y


def serve_permuted(
    module: nn.Module, x: Tensor, plan: Plan, tensors: dict[str, Tensor]
) -> Tensor | str | None:
    """The module's own output keeps x's order in memory, and views of it may rely on that."""
    places = _places(x)
    ordered = x.permute([places.index(place) for place in range(x.dim())])
    y = serve(module, ordered, plan._replace(tail=()) if plan.tail else plan, tensors)
    return apply(plan.tail, y.permute(places), tensors) if isinstance(y, Tensor) else y
