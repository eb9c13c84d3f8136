"""Sends a kernel and its reference to a worker, so that it tries the code that the job has."""

import contextlib
import copy
import enum
import functools
import importlib
import io
import json
import linecache
import pickle
import sys
from collections import deque
from collections.abc import Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch

from ovd.torch._guard.functions import bytecode, origin, pickling, wrappers
from ovd.torch._guard.functions.dependencies import Dependencies, cells
from ovd.torch._guard.records import GuardError, Pair

# What is sent in place of an object, in a tuple, by the id of that object.
Emptied = dict[int, tuple[object]]


class _Checker(pickling.Pickler):
    """Pickles no tensor."""

    def persistent_id(self, value: object) -> object:
        return "tensor" if type(value) in (torch.Tensor, torch.nn.Parameter) else None


def _can_be_sent(value: object) -> bool:
    try:
        _Checker(io.BytesIO()).dump(value)
    except Exception:
        return False
    return True


def _emptied(needs: Dependencies) -> Emptied:
    """A cache may hold compiled kernels, which cannot be sent. The worker fills its own."""
    found: Emptied = {}
    for key, cache in {id(each): each for each in needs.run_state}.items():
        if _can_be_sent(cache):
            continue
        empty = copy.copy(cache) if isinstance(cache, dict | list | set) else None
        if empty:
            empty.clear()
        found[key] = (empty,)
    return found


class _Sender(_Checker):
    def __init__(self, file: io.BytesIO, emptied: Emptied, with_tensors: bool) -> None:
        super().__init__(file)
        self._emptied, self._with_tensors = emptied, with_tensors

    def persistent_id(self, value: object) -> object:
        emptied = self._emptied.get(id(value))
        return emptied if emptied or self._with_tensors else super().persistent_id(value)


class _Receiver(pickle.Unpickler):
    def persistent_load(self, emptied: tuple[object]) -> object:
        return emptied[0]


def _members(value: Any) -> Iterator[tuple[str, Any]]:
    """What is pickled with a value. Each text describes a member, and has {} for the value."""
    if pair := wrappers.guarded_pair(value):
        yield "{}", pair.kernel
    elif isinstance(value, FunctionType):
        owner = value.__name__
        for name, *_ in bytecode.summary(value.__code__).reads:
            if name in value.__globals__ and name not in value.__code__.co_freevars:
                yield f"{owner}'s global variable {name}", value.__globals__[name]
        yield from ((f"{owner}'s variable {name}", each) for name, each in cells(value).items())
        names = reversed(value.__code__.co_varnames[: value.__code__.co_argcount])
        defaults = dict(zip(names, reversed(value.__defaults__ or ()), strict=False))
        for name, each in (defaults | (value.__kwdefaults__ or {})).items():
            yield f"{owner}'s default for {name}", each
    elif isinstance(value, MethodType):
        yield from (("{}", value.__self__), ("{}", value.__func__))
    elif isinstance(value, staticmethod | classmethod):
        yield "{}", value.__func__
    elif isinstance(value, functools.partial):
        yield from (("{}", value.func), ("{}.args", value.args), ("{}.keywords", value.keywords))
    elif isinstance(value, dict):
        yield from ((f"{{}}[{key!r}]", each) for key, each in value.items())
    elif isinstance(value, list | tuple | set | frozenset):
        yield from ((f"{{}}[{index}]", each) for index, each in enumerate(value))
    if isinstance(value, ModuleType) and origin.is_importable(value.__name__):
        return
    if not isinstance(value, type):
        yield "{}", type(value)
    yield from ((f"{{}}.{name}", each) for name, each in wrappers.attributes(value).items())


def _where(pair: Pair, culprit: object) -> str:
    """The shortest way from a pair to an object, in words."""
    waiting: deque[tuple[str, Any]] = deque(
        [("the kernel", pair.kernel), ("the reference", pair.reference)]
    )
    waiting.append(("make_valid", pair.options.make_valid))
    seen = {}
    while waiting:
        text, value = waiting.popleft()
        if value is culprit:
            return text
        if id(value) not in seen and not wrappers.importable_name(value):
            seen[id(value)] = value
            waiting.extend((form.replace("{}", text, 1), each) for form, each in _members(value))
    return "an object that the kernel or its reference holds"


def _missing_op(pair: Pair, op: str) -> GuardError:
    return GuardError(
        f"ovd: {pair.name}: torch.ops.{op} cannot be sent to a trial worker: define it with "
        "torch.library.custom_op, or in a module that can be imported"
    )


def _op_modules(pair: Pair, needs: Dependencies) -> list[str]:
    found = []
    for op in needs.operators:
        for module in [] if isinstance(op, wrappers.CustomOp) else wrappers.op_modules(op):
            if not origin.is_importable(module):
                raise _missing_op(pair, str(op))
            found.append(module)
    return found


def _module_state(needs: Dependencies, emptied: Emptied) -> list[tuple[object, str, object]]:
    """
    A worker imports the user's modules afresh. The job may have assigned to their variables since
    it did, or their files may have been edited. These assignments restore what the job has.
    """
    modules = {
        id(vars(module)): module
        for module in list(sys.modules.values())
        if type(module) is ModuleType
    }
    imported = [
        function
        for function in needs.functions
        if not origin.release(function.__module__) and wrappers.importable_name(function)
    ]
    assignments: list[tuple[object, str, object]] = [
        (function, name, getattr(function, name))
        for function in imported
        for name in ("__code__", "__defaults__", "__kwdefaults__", *vars(function))
        if name[0] != "_" or name not in vars(function)
    ]
    assignments += [
        (cls, name, value)
        for cls, name, value in needs.class_attributes
        if wrappers.importable_name(cls) and not issubclass(cls, enum.Enum)
        if isinstance(value, FunctionType | staticmethod) or not hasattr(type(value), "__get__")
    ]
    assignments += [
        (pickling.cell_of(function, name), "cell_contents", value)
        for function in imported
        for name, value in cells(function).items()
        if not callable(value)
    ]
    assignments += needs.patches
    for (holder, name), value in needs.globals.items():
        module = modules.get(holder)
        if module and not origin.release(module.__name__) and origin.is_importable(module.__name__):
            assignments.append((module, name, value))
    sendable = []
    for assignment in assignments:
        # What cannot be pickled, such as a lock, keeps the value that the import gives it.
        with contextlib.suppress(Exception):
            _Sender(io.BytesIO(), emptied, with_tensors=False).dump(assignment)
            sendable.append(assignment)
    return sendable


def _lines(file: str) -> list[str]:
    if file == "<string>" and sys.argv[:1] == ["-c"]:
        return sys.orig_argv[-len(sys.argv)].splitlines(keepends=True)
    return [] if origin.release_of_file(file) else linecache.getlines(file)


def _custom_ops(needs: Dependencies) -> list[Any]:
    """Code reaches these through torch.ops, so the pair itself may not hold them."""
    return [op for op in needs.operators if isinstance(op, wrappers.CustomOp)]


def _dump(pickler: pickling.Pickler, pair: Pair, needs: Dependencies, state: object = ()) -> None:
    """In one pickle, so that what the pair shares with a module stays shared."""
    try:
        pickler.dump((_custom_ops(needs), pair, state))
    except Exception as error:
        raise GuardError(
            f"ovd: {pair.name}: {_where(pair, pickler.last)}, a {type(pickler.last).__name__}, "
            f"cannot be sent to a trial worker: {error}"
        ) from error


def check(pair: Pair) -> None:
    """Raises a GuardError that names what cannot be sent. It copies no tensor."""
    needs = Dependencies(pair)
    # An object that is there before the first call may be one that the kernel cannot make again.
    containers = {key: each for key, each in _emptied(needs).items() if each[0] is not None}
    _dump(_Sender(io.BytesIO(), containers, with_tensors=False), pair, needs)
    _op_modules(pair, needs)


def dumps(pair: Pair) -> bytes:
    """Raises a GuardError that names what cannot be sent."""
    needs, body = Dependencies(pair), io.BytesIO()
    emptied = _emptied(needs)
    pickler = _Sender(body, emptied, with_tensors=True)
    _dump(pickler, pair, needs, _module_state(needs, emptied))
    op_modules = _op_modules(pair, needs)
    installed = needs.installed | set(filter(origin.release, op_modules))
    header = {
        "installed": sorted(name for name in installed if origin.release(name) != "python"),
        "ops": [str(op) for op in needs.operators if op not in _custom_ops(needs)],
        "op_modules": op_modules,
        "libraries": sorted(torch.ops.loaded_libraries) if needs.operators else [],
        "path": [each for each in sys.path if isinstance(each, str)],
        # For tracebacks, and for compilers that read source. A notebook's is in no file.
        "sources": {file: _lines(file) for file in pickler.source_files},
    }
    return b"".join([json.dumps(header).encode(), b"\n", body.getbuffer()])


def modules(sent: bytes) -> list[str]:
    """
    The installed modules that a pair uses. The user's own are left to the worker, since importing
    one may start CUDA, as a tensor among its globals would.
    """
    return list(json.loads(io.BytesIO(sent).readline())["installed"])


def loads(sent: bytes) -> Pair:
    """In a worker. This starts CUDA if the pair holds a tensor that is on a GPU."""
    file = io.BytesIO(sent)
    header = json.loads(file.readline())
    sys.path[:] = dict.fromkeys([*header["path"], *sys.path])
    importlib.invalidate_caches()
    for name, lines in header["sources"].items():
        if lines:
            linecache.cache[name] = (sum(map(len, lines)), None, lines, name)
    for name in header["installed"]:
        # The code may import it only on a path that it never takes.
        with contextlib.suppress(Exception):
            importlib.import_module(name)
    for name in header["op_modules"]:
        importlib.import_module(name)
    for library in header["libraries"]:
        torch.ops.load_library(library)  # type: ignore[no-untyped-call]
    loaded: tuple[object, Pair, list[tuple[object, str, object]]] = _Receiver(file).load()
    _, pair, assignments = loaded
    for assignment in assignments:
        setattr(*assignment)
    for op in header["ops"]:
        namespace, name, *_ = op.split(".")
        if not hasattr(getattr(torch.ops, namespace), name):
            raise _missing_op(pair, op)
    return pair
