"""The values that a module's code read while it was probed. A verdict lasts while they do."""

import copy
import enum
import functools
import inspect
from collections.abc import Callable
from operator import attrgetter
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

_SCALARS = (int, float, str, bytes, type(None), enum.Enum, torch.dtype, torch.device)
_CODE = (FunctionType, BuiltinFunctionType, functools._lru_cache_wrapper)
PLAIN_TENSORS = (nn.Parameter, Tensor)
_MAX_ITEMS = 64
_ABSENT = object()

Getter = Callable[[Any], object]


def is_plain(value: object) -> bool:
    """Whether comparing the value with a copy shows any change that could matter."""
    if type(value) is dict:
        value = list(value.items())
    if type(value) in (tuple, list, set, frozenset, torch.Size):
        return len(value) <= _MAX_ITEMS and all(map(is_plain, value))  # type: ignore[arg-type, call-overload]
    if isinstance(value, type):
        # A job may keep its settings in a class of its own.
        return value.__module__.partition(".")[0] in ("builtins", "torch")
    return isinstance(value, _SCALARS + _CODE)


def runs_code(owner: object, name: str) -> bool:
    """
    Whether reading the attribute would run the job's Python. That might cache a value, or import a
    module, before the job is ready for it.
    """
    found = inspect.getattr_static(owner, name, _ABSENT)
    if found is _ABSENT:
        fallback = inspect.getattr_static(owner, "__getattr__", None)
        return fallback not in (None, nn.Module.__getattr__)
    getter = inspect.getattr_static(type(found), "__get__", None)
    return isinstance(found, property) or isinstance(getter, FunctionType)


def _is_absent(path: str, module: nn.Module) -> bool:
    try:
        attrgetter(path)(module)
    except AttributeError:
        return True
    return False


class Settings:
    def __init__(self) -> None:
        self._attributes: dict[str, object] = {}
        self._checks: list[tuple[Getter, object]] = []
        self._tensors: list[tuple[str, type[Tensor], torch.dtype, torch.Size]] = []
        # A reason not to serve, if one of the tensors is of a subclass such as DTensor.
        self.subclass = ""

    def add(self, getter: Getter, value: object) -> None:
        """`getter` takes the module."""
        self._checks.append((getter, copy.deepcopy(value)))

    def add_attribute(self, path: str, value: object) -> None:
        self._attributes[path] = value

    def add_absent(self, path: str) -> None:
        self.add(functools.partial(_is_absent, path), True)

    def add_tensor(self, name: str, tensor: Tensor) -> None:
        self._tensors.append((name, type(tensor), tensor.dtype, tensor.shape))
        if type(tensor) not in PLAIN_TENSORS:
            self.subclass = f"its {name} is a {type(tensor).__name__}"

    def finish(self) -> None:
        """Makes one check of all the attributes, since every call of the module pays for it."""
        if values := tuple(self._attributes.values()):
            self.add(attrgetter(*self._attributes), values if len(values) > 1 else values[0])

    def match(self, module: nn.Module) -> dict[str, Tensor] | None:
        """The module's tensors that the code reads, or None if any setting differs."""
        tensors = {}
        try:
            for getter, value in self._checks:
                if getter(module) != value:
                    return None
            for name, kind, dtype, shape in self._tensors:
                # Module.__getattr__ is slow. Wrappers such as DataParallel move weights elsewhere.
                tensor: Any = module._parameters.get(name)
                if tensor is None:
                    tensor = getattr(module, name)
                if type(tensor) is not kind or tensor.dtype is not dtype or tensor.shape != shape:
                    return None
                tensors[name] = tensor
        except Exception:
            # A setting has gone, or has become something that cannot be compared.
            return None
        return tensors
