"""Recognises the objects that wrap a function: guards, Triton's kernels, autotuners, custom ops."""

import ast
import ctypes
import functools
import inspect
import re
import sys
import textwrap
import weakref
from types import CodeType, FunctionType, MethodType
from typing import Any

import torch

from ovd.torch._guard.functions import origin
from ovd.torch._guard.picklable import Copyable
from ovd.torch._guard.records import Pair

# The attributes in which Triton's and quack's objects keep what they have compiled and measured.
_RUN_STATE = frozenset(
    {"ASTSource", "CompiledKernel", "__globals__", "_hash_lock", "bench_time", "best_config"}
    | {"cache", "compile", "configs_timings", "device_caches", "do_bench", "hash", "kernel"}
    | {"nargs", "restore_copies", "used_global_vals"}
)
_KERNEL_MODULES = ("triton.runtime.", "quack.autotuner")
_BUILT_IN_OPS = ("aten", "prim", "prims", "ovd")

Operator = torch._ops.OpOverload | torch._ops.OpOverloadPacket
ScriptFunction: Any = torch._C.ScriptFunction
CustomOp = torch._library.custom_ops.CustomOpDef

_written_code: weakref.WeakKeyDictionary[FunctionType, CodeType] = weakref.WeakKeyDictionary()


def attributes(value: object) -> dict[str, Any]:
    """An object's own attributes, read without running any of its code."""
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        return {}


def guarded_pair(value: object) -> Pair | None:
    """The pair of a guard. functools.wraps copies the mark to functions that only call one."""
    found = attributes(value) if isinstance(value, FunctionType | Copyable) else {}
    mark = found.get("__ovd_guard__")
    if mark is None or mark is attributes(found.get("__wrapped__")).get("__ovd_guard__"):
        return None
    pair: Pair = mark.pair
    return pair


def unadapted(value: Any) -> Any:
    """The library's own function, if an adapter has put `value` in its place. Otherwise `value`."""
    if isinstance(value, MethodType):
        adapted = attributes(value.__func__).get("__ovd_apply_of__")
        return super(adapted, value.__self__).apply if adapted else value
    # The mark names its function, since functools.wraps copies it to others.
    marked, plain = attributes(value).get("__ovd_adapted__", (None, None))
    return plain if marked is value else value


def is_users_code(value: object) -> bool:
    """Whether this is a function, or a wrapper of one, that no installed package has defined."""
    while isinstance(value, staticmethod | classmethod | functools.partial):
        value = value.func if isinstance(value, functools.partial) else value.__func__
    function = innermost(value)
    module = function.__globals__.get("__name__") if type(function) is FunctionType else None
    return module in sys.modules and not origin.release(module)


def is_rewritten(function: FunctionType) -> bool:
    """The CuTe DSL replaces a function's code when it first compiles it."""
    return "_decorator_location" in vars(function)


def written_code(function: FunctionType) -> CodeType:
    """For a function that is rewritten, this is the first code that was seen."""
    if not is_rewritten(function):
        return function.__code__
    return _written_code.setdefault(function, function.__code__)


def is_apply(value: object) -> bool:
    """Whether this is autograd.Function's own `apply`, bound to a subclass."""
    return isinstance(value, MethodType) and value.__func__ is getattr(
        torch.autograd.Function.apply, "__func__", None
    )


def is_kernel(value: object) -> bool:
    """Whether this is a Triton function, or an autotuner or heuristics around a function."""
    classes = type(value).__mro__
    return any(str(each.__module__).startswith(_KERNEL_MODULES) for each in classes) and (
        "fn" in attributes(value)
    )


def is_config(value: object) -> bool:
    """Whether this is one of an autotuner's configurations."""
    return "kwargs" in attributes(value) and type(value).__module__.startswith(_KERNEL_MODULES)


def kernel_settings(kernel: object) -> dict[str, Any]:
    return {name: value for name, value in attributes(kernel).items() if name not in _RUN_STATE}


def innermost(value: Any) -> Any:
    while is_kernel(value):
        value = value.fn
    return value


def kernel_tree(kernel: Any) -> ast.AST | None:
    """The source of a function that Triton compiles or interprets, without its decorators."""
    if not isinstance(kernel.fn, FunctionType) or hasattr(kernel, "configs"):
        return None
    try:
        source = attributes(kernel).get("_src") or textwrap.dedent(inspect.getsource(kernel.fn))
        tree: Any = ast.parse(source).body[0]
    except (OSError, SyntaxError):
        return None
    tree.decorator_list = []
    tree.body = tree.body[ast.get_docstring(tree) is not None :]
    return tree  # type: ignore[no-any-return]


def kernel_globals(kernel: Any) -> dict[str, Any]:
    """Triton evaluates annotations and defaults again, whose names are in no bytecode."""
    tree = kernel_tree(kernel)
    if tree is None:
        return {}
    names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    names -= {*kernel.fn.__code__.co_varnames, *kernel.fn.__code__.co_freevars}
    return {name: kernel.fn.__globals__[name] for name in sorted(names & {*kernel.fn.__globals__})}


def importable_name(value: Any) -> tuple[str, str] | None:
    """The module and the attribute path under which another process finds this very object."""
    inner = value._init_fn if isinstance(value, CustomOp) else innermost(value)
    try:
        module, path = inner.__module__, inner.__qualname__
    except Exception:
        return None
    if not isinstance(module, str) or not isinstance(path, str):
        return None
    found: Any = sys.modules.get(module)
    for name in path.split("."):
        found = getattr(found, name, None)
    while found is not value and is_kernel(found):
        found, path = found.fn, f"{path}.fn"
    return (module, path) if found is value and origin.is_importable(module) else None


def op_name(op: Any) -> str:
    return str(op._name if isinstance(op, torch._ops.OpOverload) else op._qualified_op_name)


def op_definition(op: Any) -> Any:
    """The result of torch.library.custom_op that defined an op, or None."""
    return torch._library.custom_ops.OPDEFS.get(op_name(op))


def op_functions(definition: Any) -> dict[str, Any]:
    """What a custom op was given: its kernel for each device type, and its other functions."""
    kernels = {
        device: inspect.getclosurevars(inspect.unwrap(wrapper)).nonlocals["fn"]
        for device, wrapper in definition._backend_fns.items()
    }
    names = ("_abstract_fn", "_backward_fn", "_setup_context_fn")
    casts = getattr(definition, "_autocast_dtype", None) or {
        each: getattr(definition, f"_autocast_{each}_dtype", None) for each in ("cpu", "cuda")
    }
    return {"kernels": kernels, "casts": casts} | {n: getattr(definition, n) for n in names}


def op_modules(op: Any) -> list[str]:
    """The modules that register an op which torch.library.custom_op did not define."""
    namespace = op_name(op).partition("::")[0]
    if namespace in _BUILT_IN_OPS:
        return []
    files = re.findall(r"registered at (.+?\.py):\d+", torch._C._dispatch_dump(op_name(op)))
    modules = {origin.module_at(file) or "__main__" for file in files}
    # C++ registers its ops when it is loaded, and by custom has their namespace in its name.
    modules |= {name for name in list(sys.modules) if namespace in name.split(".")[:2]}
    return sorted(name for name in modules if name.partition(".")[0] != "torch")


def prototypes(library: ctypes.CDLL) -> dict[str, Any]:
    """The types of the arguments and the result, for each function that has been looked up."""
    functions = {name: each for name, each in vars(library).items() if not name.startswith("_")}
    return {name: (each.argtypes, each.restype) for name, each in functions.items()}


def is_pointer_type(value: object) -> bool:
    return isinstance(value, type) and ctypes._Pointer in value.__bases__


def compiled_function(value: object) -> tuple[Any, dict[str, Any]] | None:
    """For a result of torch.compile: the function, and the options that compile it again."""
    found = attributes(value)
    if isinstance(value, torch.nn.Module) and "dynamo_ctx" in found:
        function, context = value._orig_mod, found["dynamo_ctx"]
    elif isinstance(value, FunctionType) and found.get("_torchdynamo_wrapper_id") == id(value):
        function = found["_torchdynamo_orig_callable"]
        context = inspect.getclosurevars(value).nonlocals.get("self")
    else:
        return None
    backend: Any = getattr(context, "callback", None)
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend
    if not hasattr(backend, "compiler_name"):
        return None
    backend = attributes(backend)
    options = {"dynamic": backend["dynamic"]}
    if "config" in backend:
        options["options"] = backend["config"]
    else:
        options |= {"backend": backend["compiler_fn"], **backend["kwargs"]}
    return function, options
