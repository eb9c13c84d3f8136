"""
The "ovd" experts implementation: it gives each call to ovd's layer, or else to transformers' code.
Importing this imports transformers.
"""

import functools
import threading
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo.comptime import comptime
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from transformers.integrations import moe

from ovd import _core
from ovd.torch import _bypasses, _late_start, _ops
from ovd.torch._experts.choice import Patched, choice_of, default_choice
from ovd.torch._experts.layer import compute, projections
from ovd.torch._experts.probe import dispatchers
from ovd.torch._experts.verdicts import verdict

_Forward = Callable[..., Tensor]

_OP = "experts"
_UNSUPPORTED = "ovd does not take its arguments, its kind of tensors, or the mode that it ran in"
_PLAIN = (nn.Parameter, Tensor)
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
# aten's grouped product takes only rows that start on these boundaries.
_ALIGN_BYTES = 16
# Before PyTorch 2.11, aten's CPU kernel also refuses weights at an unaligned address, as those
# mapped from a file may be.
_CPU_TAKES_ANY_ADDRESS = torch.__version__ >= "2.11"


def _cpu_takes(w_in: Tensor, w_out: Tensor) -> bool:
    return _CPU_TAKES_ANY_ADDRESS or not (
        torch.compiler.is_compiling() or (w_in.data_ptr() | w_out.data_ptr()) % _ALIGN_BYTES
    )


def _takes(x: Tensor, w_in: Tensor, w_out: Tensor) -> bool:
    if not (type(x) in _PLAIN and type(w_in) in _PLAIN and type(w_out) in _PLAIN):
        return False
    dtype, (_, rows, columns) = w_in.dtype, w_out.shape
    return (
        dtype in _DTYPES
        and w_out.dtype == dtype
        and not _ops.is_observed()
        and (x.is_cuda or (x.is_cpu and _cpu_takes(w_in, w_out)))
        and rows * dtype.itemsize % _ALIGN_BYTES == 0
        and columns * dtype.itemsize % _ALIGN_BYTES == 0
    )


@functools.cache
def _warn_once(class_name: str, reason: str) -> None:
    _core.warn(f"ovd leaves {class_name} to transformers: {reason}")


class _EagerConfig:
    _experts_implementation = "eager"

    def __init__(self, config: object) -> None:
        self._config = config

    def __getattr__(self, name: str) -> Any:
        return getattr(self._config, name)


def _inherited_own_code(module: Any, *args: Tensor, **named: Any) -> Tensor:
    """
    Runs the module's own code when both its class and a base class look their implementation up. It
    runs on a view of the module in which both find "eager".
    """
    view = object.__new__(type(module))
    vars(view).update(vars(module), config=_EagerConfig(module.config))
    out: Tensor = dispatchers(type(module))[0](view, *args, **named)
    return out


def _fallback(module: Any) -> _Forward:
    """
    The forward for calls that ovd does not compute. After patch(), that is the implementation which
    was replaced. If the user chose "ovd", it is transformers' default, unless that disagrees with
    the class's own code, which is then used.
    """
    choice, found = choice_of(module.config), verdict(module)
    if found.reason and not isinstance(choice, Patched):
        _warn_once(type(module).__name__, found.reason)
        if not found.default_agrees and (methods := dispatchers(type(module))):
            own: _Forward = methods[0].__wrapped__
            return own if len(methods) == 1 else _inherited_own_code
    name = choice.previous() if isinstance(choice, Patched) else default_choice()
    stock: _Forward = moe.ALL_EXPERTS_FUNCTIONS[name]
    return stock


# torch.compile cannot take a function as a constant. So each fallback is stored here, and the
# compiler gets its attribute's name.
_fallbacks = types.SimpleNamespace()
_traced = threading.local()


def _decision(module: nn.Module) -> tuple[str | None, str]:
    """Why the module has failed its probe, if it has, and its fallback's name in _fallbacks."""
    fallback = _fallback(module)
    name = f"at_{id(fallback)}"
    setattr(_fallbacks, name, fallback)
    return verdict(module).reason, name


def _decide_while_tracing(context: Any) -> None:
    """
    torch.compile runs this while it traces, so it can probe the real module. One graph may serve
    many modules, and their settings may change, so the graph is guarded on a property that makes
    the decision again.
    """
    variable = context.get_local("module")._i_will_not_complain_if_bc_breaks_VariableTracker()
    module = variable.value
    if not hasattr(type(module), "_ovd_decision"):
        type(module)._ovd_decision = property(lambda each: repr(_decision(each)))
    source = AttrSource(variable.source, "_ovd_decision")
    install_guard(source.make_guard(GuardBuilder.EQUALS_MATCH))
    _traced.decision = _decision(module)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _traced_decision(part: int) -> Any:
    return _traced.decision[part]


def experts_forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, **others: Any
) -> Tensor:
    """The forward that transformers calls. A call with extra arguments is left to transformers."""
    tracing = torch.compiler.is_dynamo_compiling()
    if tracing:
        comptime(_decide_while_tracing)
    elif not _late_start.shim_for_call(_OP) and isinstance(
        choice := choice_of(module.config), Patched
    ):
        previous: _Forward = moe.ALL_EXPERTS_FUNCTIONS[choice.previous()]
        return previous(module, hidden_states, top_k_index, top_k_weights, **others)
    reason = _traced_decision(0) if tracing else verdict(module).reason
    if reason is None and not others:
        w_in, w_out = projections(module)
        if _takes(hidden_states, w_in, w_out):
            return compute(module, hidden_states, top_k_index, top_k_weights, w_in, w_out)
    _bypasses.count(_OP, type(module).__name__, reason or _UNSUPPORTED)
    stock: _Forward = getattr(_fallbacks, _traced_decision(1)) if tracing else _fallback(module)
    return stock(module, hidden_states, top_k_index, top_k_weights, **others)
