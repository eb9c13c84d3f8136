"""The ways to put a guard in front of a library's function, and to take it away again."""

import inspect
import sys
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import torch

from ovd.torch._guard.guard import pass_on
from ovd.torch._guard.records import Function

# Something may still hold an entry point after disable(). It then runs the plain kernel.
switch = SimpleNamespace(is_on=False)


class Router:
    """
    Passes each call to what `choose` gives for its arguments: a guard, or else the kernel. A call
    that `last_guard` has served before needs no choice, so `choose` must read no data or state.
    """

    def __init__(self, choose: Function) -> None:
        self.choose, self.is_compiling = choose, torch.compiler.is_dynamo_compiling
        self.last_guard: Any = SimpleNamespace(call_if_known=pass_on)

        def route(*args: Any, **kwargs: Any) -> Any:
            chosen = choose(*args, **kwargs)
            self.last_guard = getattr(chosen, "__ovd_guard__", self.last_guard)
            return chosen(*args, **kwargs)

        self.route = route


def entry_point(kernel: Function, router: Router) -> Function:
    def entry(*args: Any, **kwargs: Any) -> Any:
        if switch.is_on and not router.is_compiling():
            return router.last_guard.call_if_known(args, kwargs, router.route)
        return (router.choose(*args, **kwargs) if switch.is_on else kernel)(*args, **kwargs)

    vars(entry)["__ovd_adapted__"] = entry, kernel
    return entry


def check_parameters(
    name: str, found: Iterable[inspect.Parameter], reference: Function, least: int | None = None
) -> None:
    """Requires the reference's parameters and defaults: all, or the first `least` or more."""
    found, known = list(found), list(inspect.signature(reference).parameters.values())
    if not (least or len(known)) <= len(found) <= len(known) or any(
        theirs.name != ours.name or theirs.default not in (theirs.empty, ours.default)
        for theirs, ours in zip(found, known, strict=False)
    ):
        raise TypeError(f"{name} takes ({', '.join(map(str, found))})")


def set_attribute(owner: object, name: str, value: object, undo: ExitStack) -> None:
    """The undoing spares a value that someone else has set since."""
    before = dict(vars(owner))

    def restore() -> None:
        if vars(owner).get(name) is not value:
            return
        if name in before:
            setattr(owner, name, before[name])
        else:
            delattr(owner, name)

    setattr(owner, name, value)
    undo.callback(restore)


def _rebind(changes: Mapping[Any, Any], spared: ModuleType | None) -> None:
    ids = set(map(id, changes))
    for module in list(sys.modules.values()):
        if module is spared or not issubclass(type(module), ModuleType):
            continue
        # A lazy module would load itself if it were asked for an attribute.
        names = object.__getattribute__(module, "__dict__")
        values = list(names.values())
        # This quickly skips most of thousands of modules. Equal methods may be different objects.
        if ids.isdisjoint(map(id, values)) and MethodType not in set(map(type, values)):
            continue
        for name, value in list(names.items()):
            function = value.__func__ if type(value) is MethodType else value
            if type(function) in (FunctionType, BuiltinFunctionType) and value in changes:
                names[name] = changes[value]


def rebind(changes: Mapping[Any, Any], undo: ExitStack, spared: ModuleType | None = None) -> None:
    """Replaces functions in the globals of every module, where `from ... import` has put them."""
    _rebind(changes, spared)
    undo.callback(_rebind, {new: old for old, new in changes.items()}, spared)


def rename_global(code: CodeType, old: str, new: str) -> CodeType:
    return code.replace(co_names=tuple(new if name == old else name for name in code.co_names))


def copy_function(function: Any) -> Function:
    copy = FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    copy.__kwdefaults__, copy.__annotations__ = function.__kwdefaults__, function.__annotations__
    return copy


# It stands for the global that redirect() gives each copy of _stub's code.
_router: Any = None


def _stub(*args: Any, **kwargs: Any) -> Any:
    if _router.is_compiling():
        return _router.choose(*args, **kwargs)(*args, **kwargs)
    return _router.last_guard.call_if_known(args, kwargs, _router.route)


def redirect(function: Any, plain: Function, choose: Function, undo: ExitStack) -> None:
    """
    Gives a Python function new code, so that every name for it leads to what `choose` gives.
    `plain` is a copy of the function, which inspect.unwrap() and inspect.signature() then find.
    """
    name = f"_ovd_router_{function.__name__}"
    # This stays after disable(), for a call that another thread has begun.
    function.__globals__[name] = Router(choose)
    set_attribute(function, "__wrapped__", plain, undo)
    set_attribute(function, "__ovd_adapted__", (function, plain), undo)
    undo.callback(setattr, function, "__code__", function.__code__)
    function.__code__ = rename_global(_stub.__code__, "_router", name).replace(
        co_name=function.__name__, co_qualname=function.__qualname__
    )
