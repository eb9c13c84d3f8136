"""cloudpickle, extended to Triton's kernels, PyTorch's ops, extensions and guards."""

import contextlib
import ctypes
import functools
import importlib
import importlib.util
import io
import marshal
import operator
import sys
import threading
from collections import defaultdict
from collections.abc import Iterator
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import cloudpickle  # type: ignore[import-untyped]
import torch

from ovd.torch._guard.functions import function_source, origin, wrappers
from ovd.torch._guard.records import Function


class _Call:
    """Is unpickled as the result of a call."""

    def __init__(self, function: Function, *args: object) -> None:
        self._call = function, args

    def __reduce__(self) -> tuple[Function, tuple[object, ...]]:
        return self._call


def cell_of(function: FunctionType, name: str) -> object:
    """Is unpickled as the cell of one of a function's free variables."""
    index = function.__code__.co_freevars.index(name)
    return _Call(operator.getitem, _Call(getattr, function, "__closure__"), index)


def _find(module: str, path: str) -> Any:
    found = operator.attrgetter(path)(importlib.import_module(module))
    return pair.kernel if (pair := wrappers.guarded_pair(found)) else found


def _same(value: object) -> object:
    return value


def _typed_storage(storage: Any, dtype: torch.dtype) -> Any:
    """PyTorch can unpickle only typed storages, so an untyped one arrives as one of bytes."""
    untyped = getattr(storage, "_untyped_storage", storage)
    return torch.storage.TypedStorage(wrap_storage=untyped, dtype=dtype, _internal=True)  # type: ignore[no-untyped-call]


def _inherited_apply(cls: Any) -> Any:
    return vars(torch.autograd.Function)["apply"].__get__(None, cls)


def _find_op(path: str, _definition: object) -> Any:
    return operator.attrgetter(path)(torch.ops)


def _define_op(name: str, schema: str, function: Function) -> Any:
    namespace, _, name = name.partition("::")
    return wrappers.CustomOp(namespace, name, schema, function)


def _fill_op(definition: Any, functions: dict[str, Any]) -> None:
    for device, kernel in functions.pop("kernels").items():
        definition.register_kernel(device, kernel)
    for device, dtype in functions.pop("casts").items():
        if dtype:
            definition.register_autocast(device, dtype)
    vars(definition).update(functions)


def _fill_kernel(kernel: Any, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
    settings, used_globals = state
    vars(kernel).update(settings)
    if hasattr(kernel, "configs"):
        kernel.cache = {}
    if used_globals:
        kernel.fn.__globals__.update(used_globals)
    if "_src" in settings:
        # Triton's constructor would read the source again, from a file that may have changed.
        vars(kernel).update(
            __globals__=kernel.fn.__globals__,
            _hash_lock=threading.RLock(),
            hash=None,
            used_global_vals={},
        )
    if hasattr(kernel, "create_binder"):
        vars(kernel).update(device_caches=defaultdict(kernel.create_binder), kernel=None)


def _load_extension(name: str, file: str) -> ModuleType:
    spec: Any = importlib.util.spec_from_file_location(name, file)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _fill_library(library: ctypes.CDLL, prototypes: dict[str, Any]) -> None:
    for name, (argtypes, restype) in prototypes.items():
        function = getattr(library, name)
        function.argtypes, function.restype = argtypes, restype


def _cached(function: Function, parameters: dict[str, Any]) -> Function:
    return functools.lru_cache(**parameters)(function)  # type: ignore[no-any-return]


def _compile(function: Function, options: dict[str, Any]) -> Any:
    return torch.compile(function, **options)


@contextlib.contextmanager
def _by_value(name: str | None) -> Iterator[None]:
    """cloudpickle takes any module in sys.modules to be importable, unless it is told otherwise."""
    module = sys.modules.get(name or "")
    if not module or module.__name__ in cloudpickle.list_registry_pickle_by_value():
        yield
        return
    cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # another thread has done it
            cloudpickle.unregister_pickle_by_value(module)


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """`last` is the object that was being pickled, if dump() raises."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.last: object = None
        self.source_files: set[str] = set()
        self._importable = functools.cache(origin.is_importable)
        # Each cell that has been met, and the empty one that is sent for it.
        self._cells: dict[int, tuple[CellType, CellType]] = {}

    def reducer_override(self, value: Any) -> Any:
        self.last = value
        if pair := wrappers.guarded_pair(value):
            return _same, (pair.kernel,)
        if isinstance(value, MethodType) and (plain := wrappers.unadapted(value)) is not value:
            return _same, (plain,)
        if compiled := wrappers.compiled_function(value):
            return _compile, compiled
        if isinstance(value, FunctionType):
            return self._function(value)
        if type(value) is torch.storage.TypedStorage:
            # Each view of a tensor has its own, and PyTorch would send the bytes for each.
            return _typed_storage, (value._untyped_storage, value.dtype)
        if type(value) is torch.UntypedStorage:
            return _typed_storage(value, torch.uint8).__reduce__()
        if isinstance(value, CodeType):
            # cloudpickle may drop the file's name, which stacks and compilers need.
            self.source_files.add(value.co_filename)
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, type):
            if wrappers.is_pointer_type(value):
                return ctypes.POINTER, (vars(value)["_type_"],)
            with _by_value(None if self._importable(value.__module__) else value.__module__):
                return super().reducer_override(value)
        if isinstance(value, ModuleType):
            return self._module(value)
        if wrappers.is_apply(value):
            return _inherited_apply, (value.__self__,)
        if isinstance(value, BuiltinFunctionType):
            module = origin.module_of(value)
            if module and origin.is_extension(module) and not origin.release(module.__name__):
                return getattr, (module, value.__name__)
        elif isinstance(value, wrappers.Operator):
            return _find_op, (str(value), wrappers.op_definition(value))
        elif isinstance(value, wrappers.ScriptFunction):
            return torch.jit.load, (_Call(io.BytesIO, value.save_to_buffer()),)
        elif isinstance(value, ctypes.CDLL):
            prototypes = wrappers.prototypes(value)
            return type(value), (value._name,), prototypes, None, None, _fill_library
        elif callable(value) or wrappers.is_kernel(value):
            return self._wrapper(value)
        return NotImplemented

    def _function(self, function: FunctionType) -> Any:
        adapted = function.__globals__.get(function.__name__)
        if adapted is not function and wrappers.unadapted(adapted) is function:
            return _same, (adapted,)  # a worker imports it, and adapts nothing
        with _by_value(None if self._importable(function.__module__) else function.__module__):
            reduced = super().reducer_override(function)
        if reduced is NotImplemented:
            return reduced
        make, (code, namespace, *others, _), (attributes, slots), *rest = reduced
        # cloudpickle would give each function its own copy of a variable that they share.
        cells = (
            self._cells.setdefault(id(c), (c, CellType()))[1] for c in function.__closure__ or ()
        )
        others.append(tuple(cells) or None)
        module = function.__globals__.get("__name__")
        if self._importable(module) and vars(sys.modules[str(module)]) is function.__globals__:
            # A closure or a decorated function shares its globals with the rest of its module.
            namespace, slots["__globals__"] = _Call(vars, sys.modules[str(module)]), {}
        else:
            slots["__globals__"] |= _imports_in_heading(function)
        # cloudpickle has given the function's own dict, which must not change.
        attributes = {name: each for name, each in attributes.items() if name != "__ovd_guard__"}
        if dsl := attributes.pop("_dsl_object", None):
            # The CuTe DSL keeps its compiler on a function that it has compiled.
            attributes["_dsl_cls"] = type(dsl)
        return make, (code, namespace, *others), (attributes, slots), *rest

    def _module(self, module: ModuleType) -> Any:
        if isinstance(module, torch._ops._OpNamespace):
            return _find_op, (module.name, None)
        if self._importable(module.__name__):
            return importlib.import_module, (module.__name__,)
        if origin.is_extension(module):
            return _load_extension, (module.__name__, module.__file__)
        names = {n: v for n, v in vars(module).items() if not n.startswith(("__", "@"))}
        return ModuleType, (module.__name__,), names

    def _wrapper(self, value: Any) -> Any:
        name = wrappers.importable_name(value)
        # The user's Triton kernels go with their source, which may since have been edited.
        if name and (origin.release(name[0]) or not wrappers.is_kernel(value)):
            return _find, name
        if wrappers.is_kernel(value):
            state = wrappers.kernel_settings(value), wrappers.kernel_globals(value)
            return object.__new__, (type(value),), state, None, None, _fill_kernel
        if isinstance(value, wrappers.CustomOp):
            definition = value._qualname, value._schema, value._init_fn
            return _define_op, definition, wrappers.op_functions(value), None, None, _fill_op
        if isinstance(value, functools._lru_cache_wrapper):
            return _cached, (value.__wrapped__, value.cache_parameters())
        return NotImplemented


def _imports_in_heading(function: FunctionType) -> dict[str, Any]:
    """What decorators and annotations name, for a compiler that runs the definition again."""
    found = {}
    for name in function_source.heading_names(function):
        value = function.__globals__.get(name)
        module = value.__name__ if isinstance(value, ModuleType) else None
        if origin.release(module or (wrappers.importable_name(value) or [None])[0]):
            found[name] = value
    return found


def dumps(value: object) -> bytes:
    """For pickle.loads in a worker, where classes are the same objects as in its pair."""
    file = io.BytesIO()
    Pickler(file).dump(value)
    return file.getvalue()
