"""Defines the ops of torch.ops.ovd. The shim supplies their kernels."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from ovd.torch import _native

Library: Any = torch.library.Library
_unpack_dual: Any = forward_ad.unpack_dual
# Every call uses these, and looking a name up in torch takes as long as calling it.
_graph_task = torch._C._current_graph_task_id
_has_forward_gradients = torch._C._is_fwd_grad_enabled
_saving_hooks = torch._C._autograd._top_saved_tensors_default_hooks
library = Library("ovd", "DEF")
DEVICES = ("cpu", "cuda") if torch.version.cuda else ("cpu",)


def define(name: str, schema: str, fake: Callable[..., Any], has_gradients: bool = False) -> Any:
    """
    Defines an op. Its first kernel loads the shim, whose kernels then replace that one. With
    `has_gradients`, the shim has its autograd kernel too.
    """
    library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    op = getattr(torch.ops.ovd, name).default

    def load_and_call(*args: Any) -> Any:
        for arg in args:
            if isinstance(arg, torch.Tensor) and (
                arg.device.type not in (*DEVICES, "meta")
                or arg.layout != torch.strided
                or arg.is_quantized
                or arg.is_nested
            ):
                raise ValueError(
                    f"ovd: {name}: a tensor is {arg.layout}, of {arg.dtype}, on {arg.device}: "
                    f"expected a plain one on {' or '.join(DEVICES)}"
                )
        _native.require()
        # The dispatcher that torch.compile uses has remembered this kernel.
        op._dispatch_cache.clear()
        return op(*args)

    def checked_fake(*args: Any) -> Any:
        # One meta tensor is enough to send a call here, and real tensors would get no result.
        if len({arg.is_meta for arg in args if isinstance(arg, torch.Tensor)}) > 1:
            raise ValueError(f"ovd: {name}: some tensors are on the meta device, and some are not")
        return fake(*args)

    library.impl(name, load_and_call, "CompositeExplicitAutograd")
    if has_gradients:
        library.impl(name, load_and_call, "Autograd")
    torch.library.register_fake(op, checked_fake, lib=library)
    return op


def direct(op: Any) -> Callable[..., Any]:
    """The op as a function that takes less of the host's time, if it is given every argument."""
    call: Callable[..., Any]

    def first_call(*args: Any) -> Any:
        nonlocal call
        if not (native := _native.loaded()):
            return op(*args)
        call = native.shim.ovd_torch_new_direct_call(op.name().encode(), ctypes.py_object(op))
        return call(*args)

    def run(*args: Any) -> Any:
        return op(*args) if is_dynamo_compiling() else call(*args)

    call = first_call
    return run


def refuse_tangents(name: str, *tensors: torch.Tensor | None) -> None:
    """Raises for forward-mode AD, where PyTorch would silently take the derivative to be zero."""
    if forward_ad._current_level >= 0 and any(
        each is not None and _unpack_dual(each).tangent is not None for each in tensors
    ):
        raise NotImplementedError(f"ovd: {name} has no forward-mode derivative")


def is_observed() -> bool:
    """Whether a transform, tracer or dispatch mode is active. Those must see PyTorch's own ops."""
    if torch.compiler.is_compiling():
        # Releases that have this flag may trace is_exporting() as True under torch.compile too.
        return bool(getattr(torch.compiler, "_is_exporting_flag", torch.compiler.is_exporting()))
    return bool(
        torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._get_tracing_state()
        or forward_ad._current_level >= 0
    )


def may_recompute() -> bool:
    """Whether this may be a checkpoint's first or second run. shim/steps.cpp has the reasons."""
    return (
        _graph_task() >= 0 or not _has_forward_gradients() or _saving_hooks(False) is not None
    ) and not torch.is_inference_mode_enabled()
