"""
Lists the settings of a kernel: the places that its code can read and the job can change, such as a
global, an attribute or an item of a list.

The code can read an attribute if its bytecode has that name. Dependencies knows those names, and
which places the code itself changes.
"""

import argparse
import dataclasses
import enum
import functools
import gc
import inspect
import numbers
import sys
from collections import deque
from collections.abc import Callable, Iterator
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import torch

from ovd.torch._guard.functions import bytecode, dependencies, origin, wrappers
from ovd.torch._guard.functions.dependencies import Dependencies

# A larger container is a table, of which only the size is watched.
MOST_ITEMS = 1024
_CONFIG_FIELDS = ("kwargs", "num_warps", "num_stages", "num_ctas", "maxnreg")
_MODULE_MEMBERS = ("_modules", "_parameters", "_buffers")
_MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks")


class Kind(enum.IntEnum):
    """How a place is read. It is Kind in shim/guard_watch.cpp."""

    ITEM, INDEX, CELL, CODE, ATTRIBUTE, DICT_SIZE, LENGTH = range(7)


class Setting(NamedTuple):
    """A value, and its place if that can be assigned to. A size is a value too."""

    # The way from the pair. It stays the same when the objects on it are replaced.
    path: str
    value: Any
    kind: Kind | None = None
    holder: Any = None
    key: Any = None
    # Whether it seldom changes, as code does, or an autotuner's many configurations.
    is_minor: bool = False
    # The class, if `holder` is the dict of one.
    owner: type | None = None


class Description(NamedTuple):
    """Tells a value from others at its path, but for the settings inside it. It holds no object."""

    kind: str  # "code", "size" for a tensor or a container, "int", "float" or "other"
    detail: object


Parts = Iterator[Setting]


def _held_functions(value: object) -> list[object]:
    if isinstance(value, MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, BuiltinFunctionType) and isinstance(value.__self__, type | dict | list):
        return [value.__self__, value.__name__]  # such as a newer PyTorch's Function.apply
    if isinstance(value, staticmethod | classmethod | functools._lru_cache_wrapper):
        return [value.__wrapped__]
    if isinstance(value, property):
        return [value.fget]
    op = wrappers.op_definition(value) if isinstance(value, wrappers.Operator) else value
    if not isinstance(op, wrappers.CustomOp):
        return []
    functions = wrappers.op_functions(op)
    return [
        *functions["kernels"].values(),
        functions["_backward_fn"],
        functions["_setup_context_fn"],
    ]


def _dict_of(value: object) -> dict[str, Any]:
    """The very dict that holds an object's attributes."""
    try:
        found = object.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        return {}
    if type(found) is MappingProxyType:
        (found,) = gc.get_referents(found)
    return found if isinstance(found, dict) else {}


def _is_users(module: str | None) -> bool:
    return origin.release(module) is None


def _items(holder: dict[Any, Any], is_read: Callable[[Any], bool]) -> Parts:
    for key, value in list(holder.items()):
        if is_read(key):
            yield Setting(str(key), value, Kind.ITEM, holder, key)


def _size(holder: Any, path: str = "#") -> Setting:
    return Setting(
        path, len(holder), Kind.DICT_SIZE if isinstance(holder, dict) else Kind.LENGTH, holder
    )


class Settings:
    """Those of `root`, the nearest first. Nothing at or beyond a path that `is_data` is listed."""

    def __init__(self, root: object, is_data: Callable[[str], bool]) -> None:
        self._needs = Dependencies(root)
        self._names = self._needs.names | dependencies.CALLED_UNNAMED
        self.all: list[Setting] = []
        self.tensors: list[torch.Tensor] = self._needs.tensors
        self._values: list[tuple[str, Any, str, bool]] = []

        entered, places = {}, set()
        waiting = deque([(Setting("", root), "", 0)])
        while waiting:
            setting, name, self._depth = waiting.popleft()
            path, value, kind, holder, key, *_ = setting
            if is_data(path) or (kind is not None and (id(holder), kind, key) in places):
                continue
            if kind is not None:
                places.add((id(holder), kind, key))
                self.all.append(setting)
            if kind in (Kind.DICT_SIZE, Kind.LENGTH):
                continue
            parts = self._parts(wrappers.unadapted(value), name)
            self._values.append((path, value, name, parts is None))
            # A dict may have one name under which only some items are read, and another.
            visit = id(value), isinstance(value, dict) and self._is_whole(name)
            if parts and visit not in entered:
                entered[visit] = value
                for part in parts:
                    inner = part._replace(
                        path=f"{path}/{part.path}", is_minor=part.is_minor or setting.is_minor
                    )
                    waiting.append((inner, part.path, self._depth))

    @functools.cached_property
    def descriptions(self) -> dict[str, Description]:
        """Of each value that was reached, by its path."""
        return {each[0]: self._describe(*each[1:]) for each in self._values}

    def _describe(self, value: Any, name: str, is_leaf: bool) -> Description:
        if isinstance(value, torch.Tensor):
            return Description("size", dependencies.tensor_type(value))
        if type(value) is int:
            return Description("int", value)
        if isinstance(value, numbers.Real) and not isinstance(value, numbers.Integral):
            return Description("float", repr(value))
        if isinstance(value, dict | list | tuple) and len(value) <= MOST_ITEMS:
            size = tuple(map(str, value)) if isinstance(value, dict) else len(value)
            return Description("size", size if self._is_whole(name) else None)
        if is_leaf or isinstance(value, dict | list | set | deque):
            is_code = callable(value) or isinstance(value, CodeType)
            return Description("code" if is_code else "other", Dependencies(value).digest)
        return Description("code", type(value).__qualname__)

    def _is_whole(self, name: str) -> bool:
        """Whether a dict of this name may be read by keys that the code does not spell out."""
        return name in self._needs.used_whole or name not in self._needs.indexed

    def _parts(self, value: Any, name: str) -> Parts | None:
        """None for a value that has no settings."""
        if pair := wrappers.guarded_pair(value):
            return iter([Setting("kernel", pair.kernel)])
        if compiled := wrappers.compiled_function(value):
            return iter([Setting("compiled", compiled[0])])
        if isinstance(value, FunctionType):
            if _is_users(value.__globals__.get("__name__")):
                return self._function(value)
            return self._installed_function(value)
        if isinstance(value, type):
            is_plain = _is_users(value.__module__) and not issubclass(value, enum.Enum)
            return self._class(value) if is_plain else None
        if isinstance(value, ModuleType):
            return self._variables(vars(value)) if _is_users(vars(value).get("__name__")) else None
        if isinstance(value, dict | list | tuple) and len(value) <= MOST_ITEMS:
            return self._container(value, name)
        if isinstance(value, dict | list | set | deque):
            return iter([_size(value)])
        if wrappers.is_kernel(value):
            return self._kernel(value)
        if held := _held_functions(value):
            return iter([Setting(str(index), each) for index, each in enumerate(held)])
        if isinstance(value, functools.partial):
            return self._partial(value)
        return self._instance(value) if self._has_settings(value) else None

    def _is_read(self, holder: object, name: object) -> bool:
        return name in self._names and not self._needs.is_changing(holder, str(name))

    def _variables(self, namespace: dict[str, Any], names: set[str] | None = None) -> Parts:
        def is_read(name: str) -> bool:
            is_named = name in (self._names if names is None else names)
            return is_named and not self._needs.is_changing(namespace, name)

        for each in _items(namespace, is_read):
            # A job has no reason to give a module's name to another.
            if not isinstance(each.value, ModuleType):
                yield each
            elif _is_users(vars(each.value).get("__name__")):
                yield Setting(each.path, each.value)

    def _function(self, function: FunctionType) -> Parts:
        written = wrappers.written_code(function)
        code = bytecode.summary(written)
        if wrappers.is_rewritten(function):
            yield Setting("__code__", written)
        else:
            yield Setting("__code__", written, Kind.CODE, function, is_minor=True)
        for name in ("__defaults__", "__kwdefaults__"):
            if defaults := getattr(function, name):
                yield Setting(name, defaults, Kind.ATTRIBUTE, function, name)
        cells = dict(zip(written.co_freevars, function.__closure__ or (), strict=False))
        for name, value in dependencies.cells(function).items():
            if not self._needs.is_changing(cells[name], name):
                yield Setting(name, value, Kind.CELL, cells[name])
        yield from self._variables(
            function.__globals__, {path[0] for path in code.reads} - {*cells}
        )
        yield from _items(vars(function), lambda n: n[0] != "_" and self._is_read(function, n))
        for name in dependencies.imported_modules(function):
            yield from [Setting(name, sys.modules[name])] if name in sys.modules else ()
        for path in code.reads:
            if path[:2] == ("torch", "ops") and path[2:3] != ("aten",) and path[3:]:
                definition = torch._library.custom_ops.OPDEFS.get("::".join(path[2:4]))
                yield Setting(".".join(path), definition)

    def _installed_function(self, function: FunctionType) -> Parts | None:
        """A decorator or a factory of an installed package may hold the user's function."""
        if (
            not function.__closure__
            or origin.release(function.__globals__.get("__name__")) == "ovd"
        ):
            return None
        held = dependencies.cells(function).items()
        return iter(
            [Setting("__code__", function.__code__)]
            + [Setting(name, each) for name, each in held if callable(each)]
        )

    def _class(self, cls: type) -> Parts:
        members = _dict_of(cls)
        read = _items(
            members,
            lambda name: self._needs.can_read(cls, name) and not self._needs.is_changing(cls, name),
        )
        yield from (each._replace(owner=cls) for each in read)
        yield from (Setting(each.__name__, each) for each in cls.__bases__ if each is not object)
        if any(_is_users(each.__module__) for each in cls.__bases__):
            # It may come to hide a base's member.
            yield _size(members)._replace(is_minor=True, owner=cls)

    def _container(self, value: Any, name: str) -> Parts:
        if isinstance(value, tuple):
            yield from (Setting(str(index), each) for index, each in enumerate(value))
            return
        if isinstance(value, list):
            yield _size(value)
            for index, each in enumerate(list(value)):
                yield Setting(str(index), each, Kind.INDEX, value, index, wrappers.is_config(each))
            return
        is_whole = self._is_whole(name)
        yield _size(value)
        yield from _items(
            value,
            lambda key: (
                (is_whole or key in self._names) and not self._needs.is_changing(value, f"[{key}]")
            ),
        )

    def _partial(self, partial: functools.partial[Any]) -> Parts:
        yield from (Setting("func", partial.func), Setting("args", partial.args))
        # An adapter's partial has no keywords for a job to change.
        modules = getattr(partial.func, "__module__", None), type(partial).__module__
        if "ovd" not in map(origin.release, modules):
            yield Setting("**", partial.keywords)

    def _kernel(self, kernel: Any) -> Parts:
        yield Setting("fn", kernel.fn)
        values = _dict_of(kernel)
        # These tell it from another that takes its place.
        for name in ("_src", "do_not_specialize", "keys", "reset_to_zero", "restore_value"):
            yield Setting(name, repr(values.get(name)))
        yield from _items(values, lambda name: name in ("configs", "values"))
        if callable(prune := values.get("early_config_prune")):
            yield Setting("early_config_prune", prune)

    def _has_settings(self, value: object) -> bool:
        cls = type(value)
        if isinstance(value, (*dependencies.PLAIN, torch.Tensor, enum.Enum, wrappers.Operator)):
            return False
        if _is_users(cls.__module__) or isinstance(
            value, SimpleNamespace | argparse.Namespace | torch.nn.Module
        ):
            return True
        self._depth += 1
        is_opaque = origin.release(cls.__module__) in ("python", "ovd") or not _dict_of(value)
        return not is_opaque and self._depth <= dependencies.FOREIGN_DEPTH

    def _instance(self, value: Any) -> Parts:
        cls, values = type(value), _dict_of(value)
        if wrappers.is_config(value):
            yield from _items(values, lambda name: name in _CONFIG_FIELDS)
            return
        yield Setting("__class__", cls)
        written = self._add_installed_names(cls)
        slots = {
            name
            for each in cls.__mro__
            for name, member in vars(each).items()
            if type(member) is MemberDescriptorType and name[:2] != "__" and hasattr(value, name)
        }
        names = {*values, *slots}
        # Code that is not entered may be given the object.
        reads_all = (
            not self._names.isdisjoint(dependencies.READS_ALL)
            or (dataclasses.is_dataclass(cls) and not _is_users(cls.__module__))
            or (not callable(value) and self._names.isdisjoint([*names, *vars(cls)]))
        )
        names = {
            name
            for name in names - written
            if (name in self._names or (reads_all and name[0] != "_"))
            and not self._needs.is_changing(value, name)
            and not isinstance(getattr(cls, name, None), functools.cached_property)
        }
        yield from _items(values, names.__contains__)
        for name in sorted(names & slots):
            yield Setting(name, getattr(value, name), Kind.ATTRIBUTE, value, name)
        if cls.__dictoffset__:
            yield _size(values)  # a new attribute may hide the class's, or a default of getattr()
        if isinstance(value, torch.nn.Module):
            yield from self._module_members(value, values)

    def _module_members(self, module: torch.nn.Module, values: dict[str, Any]) -> Parts:
        for name in _MODULE_MEMBERS:
            members = values.get(name, {})
            if name == "_modules" and hasattr(module, "__len__"):
                yield from _items(values, lambda each: each == "_modules")
            elif hasattr(module, "__len__") or "parameters" in self._names:
                yield Setting(name, members)
            else:
                yield from _items(members, lambda each: self._is_read(module, each))
        for name in _MODULE_HOOKS:
            hooks = values.get(name, {})
            yield _size(hooks, f"#{name}")
            yield Setting(name, tuple(hooks.values()))

    def _add_installed_names(self, cls: type) -> set[str]:
        """Adds the names in the methods of installed bases. Gives the attributes that they set."""
        unread = [
            (name, inspect.unwrap(method))
            for base in cls.__mro__
            if base is not torch.nn.Module and not _is_users(base.__module__)
            for name, member in vars(base).items()
            if isinstance(method := getattr(member, "fget", member), FunctionType)
            and not name.endswith("init__")
        ]
        written = set()
        while found := [each for each in unread if each[0] in self._names]:
            unread = [each for each in unread if each not in found]
            for _, method in found:
                if isinstance(method, FunctionType):
                    code = bytecode.summary(method.__code__)
                    self._names |= code.names - dependencies.READS_ALL
                    written |= {path[1] for path in code.writes if path[0] == "self" and path[1:]}
        return written
