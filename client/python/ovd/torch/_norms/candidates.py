"""Picks the modules that may be RMS norms, without running them. Only the probe says which are."""

import functools
import inspect
import re
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import nn

_RMS_NAME = re.compile(r"rms\w*norm|(?<![a-z])rms(?![a-z])|l2_?norm|scale_?norm", re.IGNORECASE)
_ROOTS = {"rsqrt", "rsqrt_", "sqrt", "sqrt_"}
_MEANS = {"mean", "sum"}
_MAX_TENSORS = 3
# What a global named rms_norm is, if the code means aten's. None stands for an attribute.
_ATEN = (None, torch.rms_norm, nn.functional.rms_norm)
_CALLS_ATEN = "aten::rms_norm"


@functools.cache
def _names(kind: type) -> frozenset[str]:
    """The names in forward, and in the methods and neighbouring functions that it leads to."""
    names: set[str] = set()
    seen: set[object] = set()
    bases = [base for base in kind.__mro__ if base not in nn.Module.__mro__]
    waiting = [vars(base).get("forward") for base in bases]
    while waiting:
        function = waiting.pop()
        function = getattr(function, "__func__", function)
        if not isinstance(function, FunctionType) or function in seen:
            continue
        seen.add(function)
        waiting.append(vars(function).get("__wrapped__"))
        code = function.__code__
        inner = (each for each in code.co_consts if isinstance(each, CodeType))
        for name in (name for each in (code, *inner) for name in each.co_names):
            waiting += (vars(base).get(name) for base in bases)
            helper = function.__globals__.get(name)
            names.add(name)
            if name == "rms_norm" and helper in _ATEN and not hasattr(kind, name):
                names.add(_CALLS_ATEN)
            if isinstance(helper, FunctionType) and (
                helper.__globals__ is function.__globals__ or "norm" in name.lower()
            ):
                waiting.append(helper)
    return frozenset(names)


def calls_aten(kind: type) -> bool:
    """Whether the class's code appears to call aten's rms_norm, which ovd's hook counts."""
    names = _names(kind)
    return _CALLS_ATEN in names and not names & _ROOTS


@functools.cache
def is_named_rms(kind: type) -> bool:
    return any(_RMS_NAME.search(base.__name__) for base in kind.__mro__)


@functools.cache
def _has_the_maths(kind: type) -> bool:
    names = _names(kind)
    if "rms_norm" in names:
        return True
    return bool(names & _MEANS) and bool(names & _ROOTS or "norm" in kind.__name__.lower())


def is_candidate(module: nn.Module, kind: type) -> bool:
    """`kind` is the module's class before any patching."""
    if is_named_rms(kind):
        # One that only arranges other modules is no norm itself.
        return not module._modules or "parametrizations" in module._modules or _has_the_maths(kind)
    tensors = [*module._parameters.values(), *module._buffers.values()]
    return (
        not module._modules
        and len(tensors) <= _MAX_TENSORS
        and _has_the_maths(kind)
        and all(each is None or each.dim() <= 1 for each in tensors)
    )


@functools.cache
def takes_more_inputs(kind: Any) -> bool:
    parameters = inspect.signature(kind.forward).parameters.values()
    return sum(each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in parameters) > 2
