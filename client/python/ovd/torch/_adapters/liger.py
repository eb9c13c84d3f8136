"""Guards Liger-Kernel's autograd functions, which its modules and monkey patches all call."""

import functools
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ovd.torch._adapters import liger_references as references
from ovd.torch._adapters import patching
from ovd.torch._guard.guard import guard_library
from ovd.torch._guard.records import INCOMING_GRADIENTS, Function


def _rms_norm(kernel: Function) -> Function:
    guard = functools.partial(guard_library, kernel, references.rms_norm, name="liger.rms_norm")
    over_dy, beside_dy = guard(overwrites=(INCOMING_GRADIENTS,)), guard()

    def choose(
        X: Tensor,
        W: Tensor | None,
        eps: float,
        offset: float = 0.0,
        casting_mode: str = "llama",
        in_place: bool = True,
        row_mode: bool | None = None,
    ) -> Function:
        if casting_mode not in ("llama", "gemma"):
            return kernel
        return over_dy if in_place else beside_dy

    return choose


def _swiglu(kernel: Function) -> Function:
    guarded = guard_library(kernel, references.swiglu, name="liger.swiglu", overwrites=("a", "b"))
    return lambda *_, **_options: guarded


def _rope(kernel: Function) -> Function:
    guarded = guard_library(
        kernel,
        references.rope,
        name="liger.rope",
        # Liger compiles a kernel for each batch size, so each is a class of its own.
        tokens={"q": 2, "k": 2, "cos": -2, "sin": -2},
        overwrites=("q", "k", INCOMING_GRADIENTS),
    )

    def choose(q: Tensor, k: Tensor, cos: Tensor, *_: Any, **_options: Any) -> Function:
        sizes = cos.shape
        return guarded if len(sizes) < 4 and sizes[-2] == q.shape[-2] else kernel

    return choose


def _fused_linear_cross_entropy(kernel: Function) -> Function:
    guard = functools.partial(
        guard_library,
        kernel,
        references.fused_linear_cross_entropy,
        name="liger.fused_linear_cross_entropy",
        tokens={"_input": 0, "target": 0},
        make_valid=references.make_valid_cross_entropy,
    )
    # Liger adds up the weight's gradient in the weight's dtype, and rounds it after each of up to
    # hundreds of chunks.
    by_dtype = {
        dtype: guard(tolerance=8 * torch.finfo(dtype).eps)
        for dtype in (torch.bfloat16, torch.float16, torch.float32)
    }

    def choose(*args: Any, **kwargs: Any) -> Function:
        # Liger passes all by position. The statistics that these three flags ask for have no
        # gradients, and two rest on an argmax, which rounding can change.
        if kwargs or any(args[10:11] + args[13:15]):
            return kernel
        return by_dtype.get(args[1].dtype, kernel)

    return choose


# How to guard each kind of function, its reference, and how many parameters it must have.
_Kind = tuple[Callable[[Function], Function], Function, int]
_RMS_NORM: _Kind = _rms_norm, references.rms_norm, 6
_SWIGLU: _Kind = _swiglu, references.swiglu, 2
_ROPE: _Kind = _rope, references.rope, 6
# With fewer, it has fewer results too.
_CROSS_ENTROPY: _Kind = _fused_linear_cross_entropy, references.fused_linear_cross_entropy, 15

_EVERY_BACK_END = {
    "rms_norm": ("LigerRMSNormFunction", _RMS_NORM),
    "swiglu": ("LigerSiLUMulFunction", _SWIGLU),
    "rope": ("LigerRopeFunction", _ROPE),
    "fused_linear_cross_entropy": ("LigerFusedLinearCrossEntropyFunction", _CROSS_ENTROPY),
}
# By their modules in liger_kernel.ops.
_FUNCTIONS = {
    **{
        back_end + module: function
        for back_end in ("", "cutedsl.ops.", "cutile.ops.")
        for module, function in _EVERY_BACK_END.items()
    },
    "cutedsl.ops.swiglu": ("LigerSiLUMulCuteDSLFunction", _SWIGLU),
    "backends._cutedsl.rms_norm": ("_LigerRMSNormCuTeDSLFunction", _RMS_NORM),
    "backends._cutedsl.swiglu": ("_LigerSwiGLUCuTeDSLFunction", _SWIGLU),
    "backends._cutedsl.rope": ("_LigerRopeCuTeDSLFunction", _ROPE),
}
# The modules through which models reach those.
_CALLERS = (
    *(f"transformers.{name}" for name in ("rms_norm", "swiglu", "functional")),
    *(f"ops.backends._triton.{name}" for name in ("rms_norm", "swiglu", "rope")),
)

_routers: dict[type, patching.Router] = {}
_entries: dict[type, Function] = {}


def _plain_apply(function: Any, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():
        return function.apply(*args, **kwargs)
    return super(function, function).apply(*args, **kwargs)


def _patch_function(name: str, kind: _Kind, module: ModuleType, undo: ExitStack) -> None:
    function, (make_chooser, reference, least) = getattr(module, name), kind
    _, *parameters = inspect.signature(function.forward).parameters.values()
    patching.check_parameters(name, parameters, reference, least)
    if "apply" in vars(function):
        raise TypeError(f"{name} has an apply() of its own")
    if function not in _entries:
        kernel = functools.partial(_plain_apply, function)
        vars(kernel)["__ovd_direct__"] = super(function, function).apply
        _routers[function] = patching.Router(make_chooser(kernel))
        _entries[function] = patching.entry_point(kernel, _routers[function])
    entry, router, switch = _entries[function], _routers[function], patching.switch

    def apply(cls: type, *args: Any, **kwargs: Any) -> Any:
        # A subclass computes something else.
        if cls is not function or not switch.is_on:
            return super(function, cls).apply(*args, **kwargs)
        if router.is_compiling():
            return entry(*args, **kwargs)
        return router.last_guard.call_if_known(args, kwargs, router.route)

    vars(apply)["__ovd_apply_of__"] = function
    patching.rebind({function.apply: entry}, undo)
    patching.set_attribute(function, "apply", classmethod(apply), undo)


class _StandIn:
    """Takes an autograd function's place in its callers. Dynamo ignores a replaced apply()."""

    def __init__(self, function: type) -> None:
        self._function, self.apply = function, _entries[function]

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_function"), name)


def _patch_caller(module: ModuleType, undo: ExitStack) -> None:
    for name, value in list(vars(module).items()):
        if type(value) is type(torch.autograd.Function) and value in _entries:
            patching.set_attribute(module, name, _StandIn(value), undo)


MODULES: dict[str, Callable[[ModuleType, ExitStack], None]] = {
    **{
        f"liger_kernel.ops.{module}": functools.partial(_patch_function, *function)
        for module, function in _FUNCTIONS.items()
    },
    **{f"liger_kernel.{module}": _patch_caller for module in _CALLERS},
}
