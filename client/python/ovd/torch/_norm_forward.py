"""The forward pass of a patched norm module: ovd where it serves, and otherwise PyTorch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ovd.torch import _native, _ops
from ovd.torch._rms_norm import INPUTS, fake
from ovd.torch._rms_norm_backward import backward, save

_SCHEMA = f"({INPUTS}, ScalarType out_dtype) -> (Tensor, Tensor)"
_offer: Callable[..., tuple[Tensor | None, Tensor | None]] = _ops.define(
    "offer_rms_norm", _SCHEMA, fake
)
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


_attach: Callable[..., Tensor] = _Served.apply
_PLAIN_WEIGHTS = (torch.nn.Parameter, Tensor, type(None))
_SERVED_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def _has_daemon(for_gpu: bool) -> bool:
    return _native.require().has_daemon("cuda" if for_gpu else "host")


# This is what torch.compiler.assume_constant_result does. Calling that would import the compiler,
# which takes seconds.
vars(_has_daemon)["_dynamo_marked_constant"] = True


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
    return not torch.is_inference_mode_enabled() and bool(
        torch._C._current_graph_task_id() >= 0
        or not torch._C._is_fwd_grad_enabled()
        or torch._C._autograd._top_saved_tensors_default_hooks(False)
    )


def _serve(
    x: Tensor, weight: Tensor | None, eps: float, offset: float, *rest: Any
) -> Tensor | None:
    learns = torch.is_grad_enabled() and (
        x.requires_grad or (weight is not None and weight.requires_grad)
    )
    if torch.compiler.is_compiling():
        # The compiler cannot fuse ovd's op, so with no daemon the module's own code is faster.
        return _offer_or_stock(x, weight, eps, offset, *rest)[0] if _has_daemon(x.is_cuda) else None
    if learns and x.is_inference():
        return None
    # Under a checkpoint, use the op that never returns None. Both runs then save the same tensors,
    # even after a denial, and round a declined call alike, even if only one of them records
    # gradients.
    if _may_recompute():
        return _offer_or_stock(x, weight, eps, offset, *rest)[0]
    outputs = _offer(x, weight, eps, offset, *rest)
    if learns and outputs[0] is not None:
        # y is passed inside a tuple. If it were an input, autograd would return a view of it.
        return _attach(x, weight, eps, offset, outputs)
    return outputs[0]


def module_rms_norm(
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    weight_offset: float,
    round_before_weight: bool,
    out_dtype: torch.dtype,
) -> Tensor | None:
    """
    Returns None if the module must run its own code. `x` must be a plain Tensor, and the shim
    loaded.
    """
    if (
        type(weight) not in _PLAIN_WEIGHTS
        or x.dim() == 0
        or x.dtype not in _SERVED_DTYPES
        or out_dtype not in _SERVED_DTYPES
        or not (x.is_cuda or x.is_cpu)
        or _ops.is_observed()
    ):
        return None
    options = (weight, eps, weight_offset, round_before_weight, out_dtype)
    if x.is_contiguous():
        return _serve(x, *options)
    # The module's own output keeps x's order in memory, and views of it may rely on that.
    if x.stride(-1) != 1 or any(stride == 0 for stride in x.stride()):
        return None
    places = _places(x)
    y = _serve(x.permute([places.index(place) for place in range(x.dim())]), *options)
    return None if y is None else y.permute(places)
