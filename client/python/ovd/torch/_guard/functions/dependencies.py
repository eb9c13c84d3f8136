"""
Follows a kernel through the user's own code, to all that decides what it computes.

Installed packages are not entered: their versions stand for them. Variables that the code itself
changes are caches and counters, whose contents depend on what has run, and are left out.
"""

import argparse
import ast
import contextlib
import ctypes
import dataclasses
import enum
import functools
import hashlib
import importlib.util
import numbers
import operator
import re
import sys
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import torch

from ovd.torch._guard.functions import bytecode, origin, wrappers

# A variable: the id of the dict, cell or object that holds it, and its name.
Place = tuple[int, str]
Parts = Iterator[tuple[str, Any]]

PLAIN: Any = (
    type(None),
    str,
    bytes,
    numbers.Number,
    range,
    slice,
    torch.dtype,
    torch.layout,
    torch.memory_format,
    operator.attrgetter,
    operator.itemgetter,
    re.Pattern,
)
_GPU_NAME = re.compile(r"cuda:\d+")
CALLED_UNNAMED = {"__call__", "forward", "backward", "setup_context"}
# With these, code reads attributes that it does not name.
READS_ALL = frozenset({"__dict__", "asdict", "astuple", "vars"})
_CONSTRUCTORS = {"__init__", "__post_init__", "__new__"}
# Python calls special methods that the code does not name. A kernel has no use for these.
_UNUSED_METHODS = re.compile(
    r"__(repr|str|eq|hash|del|replace|\w+state|reduce\w*|setattr|delattr|init_subclass)__"
)
_CLASS_BOOKKEEPING = {"_abc_impl", "_backward_cls"}
# How many objects of installed classes are entered, one inside another.
FOREIGN_DEPTH = 3
# Adapters hold references and choose among a library's kernels, as a user's code does.
_ADAPTERS = "ovd.torch._adapters"


def is_own(module: str | None) -> bool:
    return origin.release(module) is None or str(module).startswith(_ADAPTERS)


def cells(function: FunctionType) -> dict[str, Any]:
    """The values of a function's free variables, without those that are not yet assigned."""
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            found[name] = cell.cell_contents
    return found


def tensor_type(tensor: torch.Tensor) -> tuple[object, ...]:
    """What counts of a tensor that the functions hold. shim/guard_watch.cpp compares the same."""
    shape = None if torch.nn.parameter.is_lazy(tensor) else tensor.shape
    return tensor.dtype, str(shape), tensor.device.type, tensor.requires_grad


def imported_modules(function: FunctionType) -> Iterator[str]:
    return _imports(
        bytecode.summary(wrappers.written_code(function)), function.__globals__.get("__package__")
    )


def _imports(code: bytecode.Summary, package: str | None) -> Iterator[str]:
    """What is imported from one of the user's packages may be a module too."""
    for level, module, names in code.imports:
        with contextlib.suppress(ImportError):
            module = importlib.util.resolve_name("." * level + module, package)
            yield module
            yield from (f"{module}.{name}" for name in names if is_own(module))


def _members(value: object) -> dict[str, Any]:
    """An object's attributes, with its submodules and those of its class."""
    own = wrappers.attributes(value)
    return {**vars(type(value)), **own.get("_modules", {}), **own}


def _file_digest(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return path


def _follow(function: FunctionType, path: bytecode.Path) -> list[tuple[Place, Any]]:
    """Each step of a path, as far as it leads through modules and objects' own attributes."""
    name, free = path[0], function.__code__.co_freevars
    if name in free:
        holder, values = (function.__closure__ or ())[free.index(name)], cells(function)
    else:
        holder, values = function.__globals__, function.__globals__  # type: ignore[assignment]
    if name not in values or name in ("__file__", "__name__"):
        return []
    steps = [((id(holder), name), values[name])]
    for name in path[1:]:
        value = steps[-1][1]
        if isinstance(value, type(torch.ops) | torch._ops._OpNamespace):
            if not hasattr(value, name):
                break
            steps.append(((id(value), name), getattr(value, name)))
        elif isinstance(value, ModuleType) and name in vars(value):
            if value is not torch and not is_own(value.__name__):
                break
            if value is torch and name != "ops":
                break
            steps.append(((id(vars(value)), name), vars(value)[name]))
        elif not callable(value) and name in wrappers.attributes(value):
            steps.append(((id(value), name), wrappers.attributes(value)[name]))
        else:
            break
    return steps


def _patches(name: str) -> Iterator[tuple[object, str, object]]:
    """The user's functions in an installed module and its classes, each after its place."""
    module = sys.modules.get(name)
    values = wrappers.attributes(module).values()
    classes = [each for each in values if issubclass(type(each), type) and each.__module__ == name]
    for holder in [module, *classes] if module else []:
        for key, value in list(vars(holder).items()):
            if wrappers.is_users_code(value):
                yield holder, key, value


class Dependencies:
    """All that `root` depends on. The digest is the same in each process that has the same code."""

    def __init__(self, root: object) -> None:
        # The variables that the code changes, and the paths from self that each class's methods do.
        self._changing: set[Place] = set()
        self._assigned: defaultdict[str, set[bytecode.Path]] = defaultdict(set)
        # As in bytecode.Summary, of all the code that a call can run.
        self.names: set[str] = set()
        self.indexed: set[str] = set()
        self.used_whole: set[str] = set()
        # The first walk finds those. So it enters only the methods that the code names.
        self._is_first = True
        self._unnamed: list[tuple[type | None, str, object]] = []
        # The classes of the objects that methods are bound to, and of all the others.
        self._bound: set[type] = set()
        self._held: set[type] = set()
        self._walk(root)
        self._is_first = False
        self.digest = self._walk(root)

    def can_read(self, cls: type, name: str) -> bool:
        """Whether a call may use this member of a class."""
        if name in _CONSTRUCTORS:
            return cls.__name__ in self.names or name in self.names
        if name in CALLED_UNNAMED:
            # If one method of a module is the kernel, its forward() is the kernel's caller.
            return name in self.names or cls in self._held or cls not in self._bound
        if name.startswith("__"):
            return isinstance(vars(cls)[name], FunctionType) and not _UNUSED_METHODS.match(name)
        return name in self.names

    def is_changing(self, holder: object, name: str) -> bool:
        """Whether the code changes a variable or an attribute, or the item "[key]" of a dict."""
        return (id(holder), name) in self._changing or (name,) in self._assigned_in(holder)

    def changed_names(self) -> set[str]:
        """The names of the variables that the code changes, and of those that lead to them."""
        assigned = (name for paths in self._assigned.values() for path in paths for name in path)
        return {name.strip("[]") for name in (*assigned, *(name for _, name in self._changing))}

    def _assigned_in(self, holder: object) -> set[bytecode.Path]:
        classes = (holder if isinstance(holder, type) else type(holder)).__mro__
        return {path for each in classes for path in self._assigned.get(each.__qualname__, ())}

    def _newly_named(self) -> list[tuple[str, object, int]]:
        members, self._unnamed, found = self._unnamed, [], []
        for cls, name, value in members:
            if self.can_read(cls, name) if cls else name in self.names or name in CALLED_UNNAMED:
                found.append((name, value, 0))
            else:
                self._unnamed.append((cls, name, value))
        return found

    def _walk(self, root: object) -> str:
        self.functions: list[FunctionType] = []
        self.globals: dict[Place, Any] = {}
        # The values of the variables that the code changes.
        self.run_state: list[object] = []
        # Where the user has put code of their own into an installed package, and that code.
        self.patches: list[tuple[object, str, object]] = []
        self.class_attributes: list[tuple[type, str, Any]] = []
        self.installed: set[str] = set()
        self.operators: list[Any] = []
        self.tensors: list[torch.Tensor] = []
        self.modules: list[torch.nn.Module] = []
        self._imported: set[str] = set()
        digest = hashlib.sha256()
        # Holding each object keeps its id from being used again.
        seen: dict[int, tuple[int, object]] = {}
        waiting = deque([("", root, 0)])
        while waiting:
            label, value, self._depth = waiting.popleft()
            value = wrappers.unadapted(value)
            if self._is_first:
                (self._bound if label == "self" else self._held).update(type(value).__mro__)
            if isinstance(value, str) and _GPU_NAME.fullmatch(value):
                text = "a GPU"  # each rank has another index
            elif isinstance(value, PLAIN) and not isinstance(value, enum.Enum):
                text = hex(value) if type(value) is int else repr(value)
            elif id(value) in seen:
                text = f"as {seen[id(value)][0]}"
            else:
                if not isinstance(value, tuple | frozenset):
                    seen[id(value)] = len(seen), value
                parts = list(self._parts(value))
                waiting.extend((name, part, self._depth) for name, part in parts)
                text = f"{type(value).__name__} of {len(parts)}"
            digest.update(ascii((label, text)).encode())
            if self._is_first and not waiting:
                waiting.extend(self._newly_named())
        return digest.hexdigest()

    def _parts(self, value: Any) -> Parts:
        if pair := wrappers.guarded_pair(value):
            yield "kernel", pair.kernel
        elif compiled := wrappers.compiled_function(value):
            yield "compiled", compiled
        elif isinstance(value, FunctionType):
            yield from self._function(value)
        elif isinstance(value, type):
            yield from self._class(value)
        elif isinstance(value, ModuleType):
            yield from self._module(str(vars(value).get("__name__")), value)
            yield from self._variables(value)
        elif isinstance(value, MethodType | BuiltinFunctionType):
            yield "function", getattr(value, "__func__", value.__name__)
            yield "self", value.__self__
            if isinstance(value, BuiltinFunctionType) and value.__module__:
                yield from self._module(value.__module__, origin.module_of(value))
        elif isinstance(value, torch.Tensor):
            self.tensors.append(value)
            yield "tensor", tensor_type(value)
        elif isinstance(value, torch.device):
            yield "type", value.type  # each rank has another index
        elif isinstance(value, enum.Enum):
            yield value.name, value.value
        elif isinstance(value, dict | MappingProxyType):
            for key, item in list(value.items()):
                if not isinstance(key, str) or (id(value), f"[{key}]") not in self._changing:
                    yield "item", (key, item)
        elif isinstance(value, list | tuple | deque):
            yield from (("item", item) for item in list(value))
        elif isinstance(value, set | frozenset):
            plain = sorted(repr(item) for item in value if isinstance(item, PLAIN))
            others = (item for item in value if not isinstance(item, PLAIN))
            yield "items", (plain, sorted(Dependencies(item).digest for item in others))
        elif isinstance(value, wrappers.Operator | wrappers.CustomOp):
            yield from self._operator(value)
        elif wrappers.is_kernel(value):
            yield from self._kernel(value)
        elif isinstance(value, functools.partial | functools.partialmethod):
            yield "partial", (value.func, value.args, value.keywords)
        elif isinstance(value, operator.methodcaller):
            yield "call", value.__reduce__()
        elif type(value).__module__ == "numpy" and hasattr(value, "tobytes"):
            yield (
                "array",
                (str(value.dtype), value.shape, value.item() if value.size == 1 else None),
            )
        elif isinstance(value, staticmethod | classmethod):
            yield "function", value.__func__
        elif isinstance(value, property):
            yield "function", value.fget
        elif isinstance(value, wrappers.ScriptFunction):
            yield "script", re.sub(r" # .*", "", str(value.inlined_graph))
        elif isinstance(value, ctypes.CDLL):
            yield "library", _file_digest(value._name or "")
        else:
            yield from self._instance(value)

    def _release(self, module: str) -> Parts:
        is_new = module not in self.installed
        self.installed.add(module)
        yield module, origin.release(module)
        # Profilers and debuggers patch these, perhaps in one rank only.
        if is_new and origin.release(module) != "python" and module.split(".")[0] != "torch":
            for holder, name, value in _patches(module):
                self.patches.append((holder, name, value))
                yield name, value

    def _function(self, function: FunctionType) -> Parts:
        code = bytecode.summary(wrappers.written_code(function))
        module = function.__globals__.get("__name__")
        yield "code", code.digest
        if not is_own(module):
            yield from self._release(str(module))
            yield f"{module}.{function.__code__.co_qualname}", None
            # A decorator or a factory of an installed package may hold the user's function.
            if not wrappers.importable_name(function) or is_own(function.__module__):
                for name, value in cells(function).items():
                    if (name,) in code.writes:
                        self.run_state.append(value)
                    else:
                        yield name, value
            return
        self.functions.append(function)
        yield "defaults", (function.__defaults__, function.__kwdefaults__)
        public = {name: value for name, value in vars(function).items() if name[0] != "_"}
        yield from self._kept(function, public)
        if self._is_first:
            self.names |= code.names
            self.indexed |= code.indexed
            self.used_whole |= code.used_whole
        owner, _, method = function.__code__.co_qualname.rpartition(".")
        for path in code.writes:
            if path[0] in ("self", "cls") and len(path) > 1:
                if self._is_first and method not in _CONSTRUCTORS:
                    self._assigned[owner].add(path[1:])
            elif steps := _follow(function, path):
                place, value = steps[-1]
                if len(steps) < len(path):
                    place = id(value), path[len(steps)]
                if not isinstance(value, ModuleType):
                    self._changing |= {place} if self._is_first else set()
                    is_inside = len(steps) < len(path) and not isinstance(value, dict)
                    self.run_state.append(
                        wrappers.attributes(value).get(place[1]) if is_inside else value
                    )
        for path in code.reads:
            steps = _follow(function, path)
            if steps and not any(place in self._changing for place, _ in steps):
                self.globals.update(steps)
                yield ".".join(path), steps[-1][1]
        for name in imported_modules(function):
            yield from self._module(name)
            yield from self._variables(sys.modules.get(name))

    def _variables(self, module: ModuleType | None) -> Parts:
        """Those that the code names, in a module that it has whole. The job may have set them."""
        if module and not origin.release(vars(module).get("__name__")):
            for name in sorted(self.names.intersection(vars(module))):
                place, value = (id(vars(module)), name), vars(module)[name]
                if not name.startswith("__") and place not in self._changing:
                    self.globals[place] = value
                    yield name, value

    def _module(self, name: str, module: ModuleType | None = None) -> Parts:
        """A whole module. It is read from its file, since it may not have been imported yet."""
        if not is_own(name):
            yield from self._release(name)
        elif module and origin.is_extension(module):
            yield name, _file_digest(str(module.__file__))
        elif name not in self._imported and name != "__main__":
            self._imported.add(name)
            spec = getattr(module, "__spec__", None) or origin.find_spec(name)
            if spec and spec.origin and spec.origin.endswith(".py"):
                with contextlib.suppress(OSError, SyntaxError), open(spec.origin, "rb") as file:
                    code = bytecode.summary(compile(file.read(), "", "exec", dont_inherit=True))
                    yield name, code.digest
                    self.names |= code.names if self._is_first else set()
                    for each in _imports(code, spec.parent):
                        yield from self._module(each)
            elif spec and spec.origin:
                yield name, _file_digest(spec.origin)

    def _kept(self, holder: object, values: Mapping[str, Any]) -> Parts:
        assigned = self._assigned_in(holder)
        is_users = isinstance(holder, FunctionType) or (
            not isinstance(holder, type) and is_own(type(holder).__module__)
        )
        waits_for_name = self._is_first and is_users
        for path in assigned:
            # In `self.options.calls += 1`, the other options still count.
            if len(path) > 1:
                self._note_change(holder, path)
        for name, value in sorted(values.items()):
            if (id(holder), name) in self._changing or (name,) in assigned:
                self.run_state.append(value)
            elif waits_for_name and isinstance(value, FunctionType | MethodType):
                self._unnamed.append((None, name, value))
            else:
                yield name, value

    def _note_change(self, holder: object, path: bytecode.Path) -> None:
        while len(path) > 1 and path[0] in (members := _members(holder)):
            holder, path = members[path[0]], path[1:]
        self._changing.add((id(holder), path[0]))
        self.run_state += [holder] if isinstance(holder, dict) else []

    def _class(self, cls: type) -> Parts:
        if not is_own(cls.__module__):
            yield f"{cls.__module__}.{cls.__qualname__}", None
            yield from self._release(cls.__module__)
            return
        yield "bases", cls.__bases__
        members = {
            name: value
            for name, value in vars(cls).items()
            if name not in _CLASS_BOOKKEEPING
            and (not name.startswith("__") or isinstance(value, FunctionType | staticmethod))
        }
        for name, value in self._kept(cls, members):
            self.class_attributes.append((cls, name, value))
            if self._is_first:
                self._unnamed.append((cls, name, value))
            else:
                yield name, value

    def _operator(self, op: Any) -> Parts:
        definition = op if isinstance(op, wrappers.CustomOp) else wrappers.op_definition(op)
        self.operators.append(definition or op)
        if definition:
            yield definition._qualname, wrappers.op_functions(definition)
            return
        yield str(op), None
        for module in wrappers.op_modules(op):
            yield from self._module(module, sys.modules.get(module))

    def _kernel(self, kernel: Any) -> Parts:
        if tree := wrappers.kernel_tree(kernel):
            yield "source", ast.dump(tree)
            settings = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")
            yield "settings", [getattr(kernel, name, None) for name in settings]
            yield "function", kernel.fn
            if is_own(kernel.fn.__module__):
                for name, value in wrappers.kernel_globals(kernel).items():
                    if not isinstance(value, ModuleType):
                        yield name, value
        else:
            yield from sorted(wrappers.kernel_settings(kernel).items())

    def _is_read_only_by_name(self, value: object) -> bool:
        """A module or a method's self is seldom given to code that is not entered."""
        cls, bases = type(value), (object, torch.nn.Module)
        return (
            (cls in self._bound or isinstance(value, torch.nn.Module))
            and all(each in bases or is_own(each.__module__) for each in cls.__mro__)
            and self.names.isdisjoint({*READS_ALL, "getattr"})
        )

    def _instance(self, value: Any) -> Parts:
        cls, values = type(value), wrappers.attributes(value)
        yield "class", cls
        if "__name__" in vars(cls) and callable(value):
            # A function of C, such as torch.Tensor.add or a ufunc.
            yield "name", getattr(value, "__name__", None)
        if isinstance(value, CodeType):
            yield "code", bytecode.summary(value).digest
        if dataclasses.is_dataclass(value) or is_own(cls.__module__):
            slots = [name for each in cls.__mro__ for name in vars(each).get("__slots__", ())]
            values |= {name: getattr(value, name, None) for name in slots if name[:2] != "__"}
        elif origin.release(cls.__module__) == "python":
            if not isinstance(value, SimpleNamespace | argparse.Namespace):
                values = {name: values[name] for name in ("__wrapped__", "func") if name in values}
        elif not isinstance(value, torch.nn.Module):
            self._depth += 1
            values = {
                name: each
                for name, each in values.items()
                if self._depth <= FOREIGN_DEPTH and (not name.startswith("_") or callable(each))
            }
        if isinstance(value, torch.nn.Module):
            self.modules += [value] if "_modules" in values else []
            # Hooks are kept under numbers that depend on how many the process has made.
            for name in [name for name in values if "hook" in name and name.startswith("_")]:
                hooks = values.pop(name)
                if name in ("_forward_hooks", "_forward_pre_hooks"):
                    values[name] = list(hooks.values())
        if not self._is_first and self._is_read_only_by_name(value):
            # So layers that differ only in an index share their proofs.
            unread = values.keys() - self.names
            for name in [n for n in unread if isinstance(values[n], (*PLAIN, torch.Tensor))]:
                del values[name]
        computed = [
            n for n in values if isinstance(getattr(cls, n, None), functools.cached_property)
        ]
        yield from self._kept(value, {n: v for n, v in values.items() if n not in computed})
