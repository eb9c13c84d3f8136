"""Guards quack's functions where they stand, since jobs bind them with `from quack import`."""

import functools
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from torch import Tensor

from ovd.torch._adapters import patching
from ovd.torch._adapters import quack_references as references
from ovd.torch._guard.guard import guard_library
from ovd.torch._guard.records import Function

_PLAIN_FORWARD = "_ovd_plain_rmsnorm_fwd"


class _Kernel(functools.partial[Any]):
    """A copy of a function's own code. It is sent as the function, which a worker imports."""

    def __reduce__(self) -> Any:
        return inspect.unwrap, (self.func.__globals__[self.func.__name__],)


def _norm(kernel: Function, guard: Function) -> Function:
    by_row, by_head = guard(), guard(tokens={"x": 0, "residual": 0})

    def choose(
        x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, *_: Any, **_kw: Any
    ) -> Function:
        has_heads = (weight is not None and weight.ndim > 1) or (bias is not None and bias.ndim > 1)
        return by_head if has_heads and x.ndim > 2 else by_row  # type: ignore[no-any-return]

    return choose


def _softmax(kernel: Function, guard: Function) -> Function:
    guarded = guard()
    return lambda x: guarded


def _cross_entropy(kernel: Function, guard: Function) -> Function:
    options = {"tokens": {"x": 0, "target": 0}, "make_valid": references.make_valid_cross_entropy}
    over_x, beside_x = guard(**options, overwrites=("x",)), guard(**options)

    def choose(
        x: Tensor,
        target: Tensor,
        lse_partial: Tensor | None = None,
        ignore_index: int = -100,
        reduction: str = "mean",
        inplace_backward: bool = False,
    ) -> Any:
        if lse_partial is not None:
            return kernel
        return over_x if inplace_backward else beside_x

    return choose


_CHOOSERS = {
    "rmsnorm": _norm,
    "rmsnorm_fwd": _norm,
    "softmax": _softmax,
    "cross_entropy": _cross_entropy,
}


@functools.cache
def _prepare(function: Function) -> tuple[Function, Function]:
    """Gives a copy of the function, and what chooses among its guards."""
    name = function.__name__
    reference, plain = getattr(references, name), patching.copy_function(function)
    patching.check_parameters(name, inspect.signature(plain).parameters.values(), reference)
    kernel = _Kernel(plain)
    vars(kernel)["__ovd_direct__"] = plain
    guard = functools.partial(guard_library, kernel, reference, name=f"quack.{name}")
    return plain, _CHOOSERS[name](kernel, guard)


def _patch(name: str, module: ModuleType, undo: ExitStack) -> None:
    function = getattr(module, name)
    patching.redirect(function, *_prepare(function), undo)


def _patch_norms(module: ModuleType, undo: ExitStack) -> None:
    # rmsnorm() reaches rmsnorm_fwd() through this, and one guard is enough.
    forward = module.RMSNormFunction.forward
    vars(module)[_PLAIN_FORWARD] = _prepare(module.rmsnorm_fwd)[0]
    _prepare(module.rmsnorm)
    undo.callback(setattr, forward, "__code__", forward.__code__)
    forward.__code__ = patching.rename_global(forward.__code__, "rmsnorm_fwd", _PLAIN_FORWARD)
    _patch("rmsnorm", module, undo)
    _patch("rmsnorm_fwd", module, undo)


MODULES: dict[str, Callable[[ModuleType, ExitStack], None]] = {
    "quack.rmsnorm": _patch_norms,
    "quack.softmax": functools.partial(_patch, "softmax"),
    "quack.cross_entropy": functools.partial(_patch, "cross_entropy"),
}
