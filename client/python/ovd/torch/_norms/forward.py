"""The forward method of a norm that ovd knows of. It serves a call, or counts it as a bypass."""

import functools
import sys
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch._C._dynamo import eval_frame
from torch.autograd import forward_ad
from torch.nn.utils import parametrize
from torch.utils._device import DeviceContext

from ovd.torch import _bypasses, _late_start, _ops
from ovd.torch._norms.candidates import calls_aten
from ovd.torch._norms.refusal import CAPTURED, ROUNDING
from ovd.torch._norms.serving import serve, serve_permuted
from ovd.torch._norms.verdicts import verdicts_of

Method = Callable[..., Any]
_Action = eval_frame._FrameAction

_COMPILED = "it is compiled"
_COMPILED_ADVICE = (
    "Leave compiled norms as they are: the compiler fuses them with their neighbours."
)
_OBSERVED = "it runs under torch.export, a tracer, torch.func or a dispatch or function mode"
_NOT_POSITIONAL = "its input is not its one positional argument"
_ADVICE = {
    CAPTURED: "Run the model once before the capture, with the same dtypes and modes.",
    ROUNDING: "Compute the norm in f32, from x.float(), and round only its result.",
    _NOT_POSITIONAL: "Call the module with its input alone, and without a keyword.",
}
# enable() guards these libraries' kernels, and stats() counts their calls.
_GUARDED = ("liger_kernel.", "quack.")
# Every call uses these, and looking a name up in torch takes as long as calling it.
_shim_for_call = _late_start.shim_for_call
_is_compiling = torch.compiler.is_compiling
_has_transform = torch._C._are_functorch_transforms_active
_dispatch_modes = torch._C._len_torch_dispatch_stack
_function_modes = torch._C._len_torch_function_stack
_tracer = torch._C._get_tracing_state
_is_any_autocast_enabled = torch._C._is_any_autocast_enabled
# Not None in a compiled function, even in the parts that the compiler leaves to Python.
_compiler_callback: Callable[[], object] = eval_frame.get_eval_frame_callback


def _is_hooked() -> bool:
    """aten has no kernel of its own for the CPU, so one there is the hook of enable()."""
    return torch._C._dispatch_has_kernel_for_dispatch_key("aten::_fused_rms_norm", "CPU")


def _is_guarded(module: nn.Module) -> bool:
    return str(getattr(module.forward, "__module__", "")).startswith(_GUARDED)


def _has_function_mode() -> bool:
    """Apart from that of `with torch.device`, which changes nothing that a norm computes."""
    modes = torch.overrides._get_current_function_mode_stack()  # type: ignore[no-untyped-call]
    return any(type(mode) is not DeviceContext for mode in modes)


def _autocast() -> tuple[object, object]:
    enabled, dtype = torch.is_autocast_enabled, torch.get_autocast_dtype
    return enabled("cuda") and dtype("cuda"), enabled("cpu") and dtype("cpu")


def _wraps(own: Method) -> Callable[[Method], Method]:
    """
    The compiler traces through a wrapper. But where it starts afresh, as after a graph break, it
    must start at the module's own code, so as to have the frames and caches that it would have. It
    has other rules for PyTorch's own code, which it knows by the name of its file.
    """

    def decorate(wrapper: Method) -> Method:
        if own is nn.RMSNorm.forward:
            wrapper.__code__ = wrapper.__code__.replace(co_filename=own.__code__.co_filename)
        strategy = eval_frame._FrameExecStrategy(_Action.SKIP, _Action.DEFAULT)
        eval_frame.set_code_exec_strategy(wrapper.__code__, strategy)
        return functools.update_wrapper(wrapper, own, updated=())

    return decorate


def _is_reentered() -> bool:
    """
    Whether the calling wrapper is already running for its module. A job may take the wrapper for
    its class's method, and replace that with a function which calls the wrapper.
    """
    inner = sys._getframe(1)
    return any(
        outer.f_code is inner.f_code and outer.f_locals["self"] is inner.f_locals["self"]
        for outer, _ in traceback.walk_stack(inner.f_back)
    )


def _counter(stock: type) -> Callable[[str], None]:
    name, reaches_hook = stock.__name__, calls_aten(stock)

    def count(why: str) -> None:
        if not (reaches_hook and _is_hooked()):
            _bypasses.count("rms_norm", name, why, _ADVICE.get(why, ""))

    return count


def _count_compiled(name: str) -> None:
    if _is_compiling() and _ops.is_observed():
        _bypasses.count("rms_norm", name, _OBSERVED)
    else:
        _bypasses.count("rms_norm", name, _COMPILED, _COMPILED_ADVICE)


eval_frame.set_code_exec_strategy(
    _count_compiled.__code__, eval_frame._FrameExecStrategy(_Action.SKIP, _Action.SKIP)
)


def counting(stock: type[nn.Module], method: str, reason: str) -> Method:
    """Wraps a method of a norm that is left to its own code."""
    name, count, own = stock.__name__, _counter(stock), getattr(stock, method)

    @_wraps(own)
    def counted(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if _is_compiling() or _compiler_callback() is not None:
            _count_compiled(name)
        elif getattr(stock, method) is not own and _is_reentered():
            return own(self, *args, **kwargs)
        elif not (_is_guarded(self) and _is_hooked()):
            count(reason)
        return getattr(stock, method)(self, *args, **kwargs)

    return counted


def _offer(stock: Any) -> Callable[[nn.Module, Any], Tensor | str | None]:
    find, is_atens = verdicts_of(stock).find, stock.forward is nn.RMSNorm.forward

    def offer(module: nn.Module, x: Any) -> Tensor | str | None:
        """The result, or why the call bypasses ovd, or None if the shim counts the call."""
        # The hook does the same in less time.
        if is_atens and _is_hooked():
            return None
        if type(x) is not Tensor:
            return _OBSERVED if _ops.is_observed() else f"its input is a {type(x).__name__}"
        # This is _ops.is_observed(), without the part for the compiler, which takes time.
        if (
            _has_transform()
            or _dispatch_modes()
            or _tracer()
            or forward_ad._current_level >= 0
            or (_function_modes() and _has_function_mode())
        ):
            return _OBSERVED
        try:
            shape, is_contiguous = x.shape, x.is_contiguous()
            width = shape[-1]
            if not is_contiguous and (x.stride(-1) != 1 or 0 in x.stride()):
                return "its input's rows have gaps"
        except (IndexError, RuntimeError):
            return "its input is a scalar, or is nested or sparse"
        autocast = _is_any_autocast_enabled() and _autocast()
        verdict, tensors = find(
            module, (x.device, x.dtype, len(shape), width, module.training, autocast)
        )
        plan = verdict.plan
        if plan is None:
            return verdict.reason
        if plan.calls_aten and _is_hooked():
            return None
        if verdict.settings.subclass:
            return verdict.settings.subclass
        if is_contiguous or plan.calls_aten:
            return serve(module, x, plan, tensors)
        return serve_permuted(module, x, plan, tensors)

    return offer


def serving(stock: type[nn.Module]) -> Method:
    """The forward method of a patched norm."""
    name, count, offer, own = stock.__name__, _counter(stock), _offer(stock), stock.forward

    def parametrized(module: nn.Module, x: Any) -> Any:
        """A parametrization may have effects, so it must run once however the call ends."""
        with parametrize.cached():
            y = offer(module, x)
            if isinstance(y, str):
                count(y)
            return y if isinstance(y, Tensor) else stock.forward(module, x)

    @_wraps(own)
    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if _is_compiling() or _compiler_callback() is not None:
            _count_compiled(name)
        elif stock.forward is not own and _is_reentered():
            return own(self, *args, **kwargs)
        elif _shim_for_call("rms_norm") is None:
            pass
        elif kwargs or len(args) != 1:
            count(_NOT_POSITIONAL)
        elif "parametrizations" in self._modules:
            return parametrized(self, args[0])
        else:
            y = offer(self, args[0])
            if type(y) is str:
                count(y)
            elif y is not None:
                return y
        return stock.forward(self, *args, **kwargs)

    return forward
