"""
Follows the Python of a module's code, line by line. It notes the variables that the code reads, and
stops it before any side effect, and before it learns anything that a verdict cannot depend on.
"""

import dis
import functools
import itertools
import math
import os
import sys
from collections.abc import Callable
from operator import attrgetter
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any, NoReturn

import torch
from torch import Tensor

from ovd.torch._norms.refusal import WRITES, Refusal
from ovd.torch._norms.settings import Settings, is_plain, runs_code

_TORCH = os.path.dirname(torch.__file__) + os.sep
# PyTorch's code that only leads to tensor ops, or reads what a verdict's conditions fix.
_TRUSTED_FILES = (
    os.path.dirname(__file__) + os.sep,
    *(_TORCH + name for name in ("_tensor.py", "functional.py", "nn/functional.py", "_VF.py")),
    *(_TORCH + name for name in ("amp/autocast_mode.py", "cuda/amp/autocast_mode.py")),
)
_WRAPPERS = os.path.join(os.path.dirname(__file__), "forward.py")
_TRUSTED_NAMES = {"is_tensor", "is_compiling", "is_scripting", "is_tracing"}
_PURE_BUILTINS = (
    *(isinstance, issubclass, callable, getattr, hasattr, len, min, max, abs, any, all, pow),
    *(torch.is_autocast_enabled, torch.get_autocast_dtype),
)
_STORES = {
    f"{verb}_{target}"
    for verb in ("STORE", "DELETE")
    for target in ("ATTR", "GLOBAL", "SUBSCR", "SLICE")
}
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")


@functools.cache
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]


def _is_pure(builtin: Any) -> bool:
    """Tensor ops count as pure here, since the recorder judges them."""
    owner, name = builtin.__self__, builtin.__name__
    return (
        builtin in _PURE_BUILTINS
        or owner is math
        or isinstance(owner, Tensor | str)
        or (type(owner) is dict and name == "get")
        or getattr(torch._C._VariableFunctions, name, None) is builtin
    )


class CodeWatch:
    def __init__(self, stock: type, settings: Settings) -> None:
        self._stock, self._settings = stock, settings
        self._functions: dict[CodeType, FunctionType] = {}
        self._class_attributes: set[tuple[type, str]] = set()
        self._frames: set[FrameType] = set()
        self._globals: dict[int, tuple[dict[str, Any], dict[str, object]]] = {}
        self.refusal: Refusal | None = None

    def refuse(self, reason: str) -> NoReturn:
        self.refusal = self.refusal or Refusal(reason)
        raise self.refusal

    def meet(self, value: object) -> None:
        """A frame does not know its function, which has the cells of its closure."""
        while isinstance(value, FunctionType) and value.__code__ not in self._functions:
            self._functions[value.__code__] = value
            value = getattr(value, "__wrapped__", None)

    def enter(self, function: Any, *args: object) -> Any:
        """Calls a function of the module's."""
        self.meet(function)
        return function(*args)

    def run(self, function: Any, *args: object) -> Any:
        """This takes over the thread's tracing and profiling, so it needs a thread of its own."""
        sys.setprofile(self._on_builtin)
        sys.settrace(self._on_call)
        try:
            return self.enter(function, *args)
        finally:
            sys.settrace(None)
            sys.setprofile(None)
            self._frames.clear()
            for namespace, values in self._globals.values():
                # One function that reads them all is the cheapest check.
                getter = eval(f"lambda _ovd: ({', '.join(values)},)", namespace)
                self._settings.add(getter, tuple(values.values()))

    def _on_builtin(self, frame: FrameType, event: str, builtin: Any) -> None:
        if event == "c_call" and frame in self._frames and not _is_pure(builtin):
            self.refuse(f"it calls {builtin.__name__}")

    def _on_call(self, frame: FrameType, event: str, _: object) -> Callable[..., Any] | None:
        code, caller = frame.f_code, frame.f_back
        if caller is None or not (
            caller in self._frames
            or caller.f_code is CodeWatch.enter.__code__
            or caller.f_code.co_name == "decorate_autocast"
        ):
            return None
        if code.co_filename == _WRAPPERS:
            self.refuse("its class's forward has been wrapped since it was patched")
        if code.co_filename.startswith(_TRUSTED_FILES):
            return None
        if code.co_filename.startswith(_TORCH) and code is not torch.nn.RMSNorm.forward.__code__:
            if code.co_name in _TRUSTED_NAMES:
                return None
            self.refuse(f"it calls {frame.f_globals['__name__']}.{code.co_name}")
        function = self._functions.get(code)
        if function and not is_plain((function.__defaults__, function.__kwdefaults__)):
            self.refuse(f"it uses a default argument of {code.co_name}")
        self._frames.add(frame)
        return self._on_line

    def _on_line(self, frame: FrameType, event: str, _: object) -> Callable[..., Any]:
        if event != "line":
            return self._on_line
        code, instructions = frame.f_code, _instructions(frame.f_code)
        line = [
            (index, each)
            for index, each in enumerate(instructions)
            if each.positions and each.positions.lineno == frame.f_lineno
        ]
        for _, each in line:
            is_free = each.opname.endswith("_DEREF") and each.argval in code.co_freevars
            if each.opname in _STORES or (is_free and not each.opname.startswith("LOAD")):
                self.refuse(WRITES)
            if each.opname == "IMPORT_NAME":
                self.refuse(f"it imports {each.argval}")
        for index, each in line:
            loads = itertools.takewhile(
                lambda later: later.opname in _ATTRIBUTE_LOADS, instructions[index + 1 :]
            )
            names = [each.argval, *(later.argval for later in loads)]
            if each.opname == "LOAD_GLOBAL":
                self._read_global(frame.f_globals, names)
            elif each.opname == "LOAD_DEREF" and each.argval in code.co_freevars:
                self._read_cell(code, names)
            elif each.opname in _ATTRIBUTE_LOADS and instructions[index - 1].argval != "self":
                self._read_class_attribute(each.argval)
        return self._on_line

    def _resolve(self, value: object, names: list[str]) -> tuple[list[str], object]:
        """Follows attributes from the variable names[0], until it has a value that it can watch."""
        used = 1
        while used < len(names) and (callable(value) or not is_plain(value)):
            if runs_code(value, names[used]):
                self.refuse(f"it uses {'.'.join(names[: used + 1])}")
            if not hasattr(value, names[used]):
                break
            value, used = getattr(value, names[used]), used + 1
        # The attributes of the module's own classes are watched however they are reached.
        if not is_plain(value) and not any(value is base for base in self._stock.__mro__):
            self.refuse(f"it uses {'.'.join(names[:used])}")
        self.meet(value)
        return names[:used], value

    def _read_global(self, namespace: dict[str, Any], names: list[str]) -> None:
        if names[0] in namespace:
            path, value = self._resolve(namespace[names[0]], names)
            values = self._globals.setdefault(id(namespace), (namespace, {}))[1]
            values[".".join(path)] = value

    def _read_cell(self, code: CodeType, names: list[str]) -> None:
        if code not in self._functions:
            self.refuse(f"it uses {names[0]}")
        cell = (self._functions[code].__closure__ or ())[code.co_freevars.index(names[0])]
        path, value = self._resolve(cell.cell_contents, names)
        getter = attrgetter(".".join(["cell_contents", *path[1:]]))
        self._settings.add(lambda _: getter(cell), value)

    def _read_class_attribute(self, name: str) -> None:
        """type(self) and super() reach these without asking the module."""
        for base in self._stock.__mro__:
            if name in vars(base) and base not in torch.nn.Module.__mro__:
                self.watch_class_attribute(base, name)

    def watch_class_attribute(self, owner: type, name: str) -> None:
        value = getattr(owner, name)
        self.meet(getattr(value, "__func__", value))
        if (owner, name) in self._class_attributes:
            return
        self._class_attributes.add((owner, name))
        if is_plain(value) or isinstance(value, property):
            self._settings.add(lambda _: getattr(owner, name), value)
        elif not isinstance(value, MethodType):
            self.refuse(f"it uses {owner.__name__}.{name}")
