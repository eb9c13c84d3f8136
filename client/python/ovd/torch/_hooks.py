"""Putting the shim's kernels in the place of aten's."""

import functools

from torch import Tensor

from ovd.torch import _native, _ops
from ovd.torch._rms_norm import Gradients, plain_gradients


def _cpu_rms_norm_backward(
    dy: Tensor, x: Tensor, shape: list[int], rstd: Tensor, weight: Tensor | None, wanted: list[bool]
) -> Gradients:
    dx, dweight = plain_gradients(dy, x, len(shape), rstd, weight, wanted)
    return (
        None if dx is None else dx.to(x.dtype).contiguous(),
        None if dweight is None or weight is None else dweight.to(weight.dtype),
    )


@functools.cache
def _supply_cpu_backward() -> object:
    """
    Once the forward op has a CPU kernel, autograd calls a backward op that has none. This one stays
    for good, since a graph may outlive disable().
    """
    aten = _ops.Library("aten", "IMPL")
    aten.impl("_fused_rms_norm_backward", _cpu_rms_norm_backward, "CPU")
    return aten


def enable() -> None:
    """
    Offers each call of aten::_fused_rms_norm and aten::_grouped_mm to ovd, and leaves to PyTorch
    those that it declines. No other thread may be running those ops meanwhile.
    """
    if native := _native.load():
        _supply_cpu_backward()
        native.set_hooks(True)


def disable() -> None:
    """Undoes enable(). Patched modules and ovd.torch's own functions go on using ovd."""
    if native := _native.loaded():
        native.set_hooks(False)
