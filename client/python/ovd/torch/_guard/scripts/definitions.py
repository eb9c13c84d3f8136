"""Writes Python source that makes a kernel or a reference again, in a process without ovd."""

import ast
import base64
import builtins
import copyreg
import ctypes
import dataclasses
import enum
import functools
import inspect
import keyword
import marshal
import math
import os
import re
import sys
import textwrap
from collections.abc import Callable, Iterable
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch

from ovd.torch._guard.checks.variables import dense
from ovd.torch._guard.functions import bytecode, function_source, origin, wrappers
from ovd.torch._guard.functions.dependencies import cells, is_own

_METHOD_KINDS = {staticmethod: "@staticmethod\n", classmethod: "@classmethod\n"}


@dataclasses.dataclass
class Expression:
    """A value that is already source."""

    text: str


class Definitions:
    """
    The user's own code is included, and installed packages are imported. With `includes` false,
    the user's modules are imported too. `tensor` writes an expression for a similar tensor.
    """

    def __init__(
        self, taken: Iterable[str], tensor: Callable[[torch.Tensor], str], includes: bool
    ) -> None:
        self.imports: dict[str, None] = {}
        self.folders: dict[str, None] = {}
        self._statements: list[str] = []
        self._tensor, self._includes = tensor, includes
        self._taken = {*taken, *keyword.kwlist}
        self._names: dict[object, tuple[str, object]] = {id(torch): ("torch", torch)}
        # What has a name and no definition yet. A function's body needs no more than the name.
        self._undefined: dict[str, object] = {}
        self._module_attributes: dict[tuple[str, str], object] = {}

    def source(self) -> str:
        done: set[tuple[str, str]] = set()
        while self._undefined or self._module_attributes.keys() - done:
            for name in list(self._undefined):
                self._define(name)
            for (module, name), value in list(self._module_attributes.items()):
                if (module, name) not in done:
                    done.add((module, name))
                    self._statements.append(f"{self._define(module)}.{name} = {self.text(value)}")
        return "\n\n\n".join(self._statements)

    def _name(self, value: object, wanted: str) -> str:
        while pair := wrappers.guarded_pair(value):
            value = pair.kernel
        is_constant = isinstance(value, int | float | str | bytes | tuple | None)
        key = (wanted, id(value)) if is_constant else id(value)
        if key not in self._names:
            base = name = re.sub(r"\W", "", wanted) or "value"
            while name in self._taken:
                name = f"{base}_{len(self._names)}" if name == base else f"{name}_"
            self._taken.add(name)
            self._names[key] = name, value
            self._undefined[name] = value
        return self._names[key][0]

    def _define(self, name: str) -> str:
        if name in self._undefined and (
            statement := self._statement(name, self._undefined.pop(name))
        ):
            self._statements.append(statement)
        return name

    def text(self, value: Any) -> str:
        """An expression for a value. What it needs is defined first."""
        if isinstance(value, torch.Tensor | ctypes.CDLL):
            return self._define(self._name(value, "held"))
        if wrappers.is_pointer_type(value):
            return self._call("ctypes.POINTER", value._type_)
        if id(value) in self._names:
            return self._define(self._names[id(value)][0])
        if isinstance(value, type) and value.__module__ == "builtins":
            return value.__name__
        if isinstance(
            value, FunctionType | type | ModuleType | wrappers.CustomOp | torch.nn.Module
        ):
            name = getattr(value, "__name__", type(value).__name__.lower()).rpartition(".")[2]
            return self._define(self._name(value, "function" if name == "<lambda>" else name))
        if wrappers.is_kernel(value) or (callable(value) and wrappers.importable_name(value)):
            inner = wrappers.innermost(value)
            return self._define(self._name(value, getattr(inner, "__name__", "function")))
        return self._expression(value)

    def _call(self, function: object, *args: object, **kwargs: object) -> str:
        given = [*map(self.text, args), *(f"{k}={self.text(v)}" for k, v in kwargs.items())]
        return (
            f"{function if isinstance(function, str) else self.text(function)}({', '.join(given)})"
        )

    def _expression(self, value: Any) -> str:
        cls = type(value)
        if isinstance(value, Expression):
            return value.text
        if cls is float and not math.isfinite(value):
            return f"float('{value}')"
        if cls in (type(None), bool, int, float, complex, str, bytes, range, slice):
            return repr(value)
        if isinstance(value, torch.dtype | torch.memory_format | torch.Size):
            return repr(value)
        if isinstance(value, torch.device):
            return f"torch.device({value.type!r})"
        if isinstance(value, torch.Tensor):
            return self._tensor(value)
        if (array := dense(value)) is not None:
            return f"{self._tensor(array)}.numpy()"
        if isinstance(value, enum.Enum):
            return self._call(cls, value.value)
        if cls is list:
            return f"[{', '.join(map(self.text, value))}]"
        if cls is tuple:
            return f"({', '.join(map(self.text, value))}{',' * (len(value) == 1)})"
        if cls is dict:
            return f"{{{', '.join(f'{self.text(k)}: {self.text(v)}' for k, v in value.items())}}}"
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return self._call(cls, *value)
        if compiled := wrappers.compiled_function(value):
            return self._call("torch.compile", compiled[0], **compiled[1])
        if isinstance(value, wrappers.Operator):
            if definition := wrappers.op_definition(value):
                self.text(definition)
            else:
                self.imports |= {f"import {name}": None for name in wrappers.op_modules(value)}
            return f"torch.ops.{value}"
        if isinstance(value, MethodType | BuiltinFunctionType):
            is_method = isinstance(value, MethodType) or not value.__module__
            holder = value.__self__ if is_method else origin.module_of(value)
            if isinstance(value, MethodType) and not isinstance(holder, type | torch.nn.Module):
                self._name(holder, "instance")  # so that two of its methods share it
            return f"{self.text(holder)}.{value.__name__}"
        if isinstance(value, wrappers.ScriptFunction):
            return f"torch.jit.CompilationUnit({value.code!r}).{value.name}"
        if isinstance(value, functools.partial):
            return self._call(cls, value.func, *value.args, **value.keywords)
        if isinstance(value, functools._lru_cache_wrapper):
            return self._call(functools.cache, value.__wrapped__)
        if cls.__module__.startswith("triton.") and cls.__name__ == "Config":
            options = {k: v for k, v in vars(value).items() if v is not None}
            return self._call(cls, options.pop("kwargs"), **options)
        if cls.__module__.startswith("triton.") and cls.__name__ in ("constexpr", "dtype"):
            return self._call(cls, value.value if cls.__name__ == "constexpr" else value.name)
        return self._object(value)

    def _object(self, value: Any) -> str:
        """Follows pickle's protocol, in source."""
        is_usual = not any(
            {"__reduce__", "__reduce_ex__"} & {*vars(each)} for each in type(value).__mro__[:-1]
        )
        if isinstance(value, torch.nn.Module) and is_usual:
            defaults = vars(torch.nn.Module())
            own = {k: v for k, v in vars(value).items() if k not in defaults or v != defaults[k]}
            return self._call("restore", type(value), own)
        try:
            reduced: Any = value.__reduce_ex__(2)
        except TypeError:
            if type(value).__module__ == "_thread":
                self.imports["import threading"] = None
                return "threading.RLock()"
            raise
        if isinstance(reduced, str):
            return f"{self.text(sys.modules[value.__module__])}.{reduced}"
        make, args, state, items, pairs = (reduced + (None,) * 3)[:5]
        if items or pairs:
            return self._call(make, *args, list(items or pairs))
        if make is copyreg.__newobj__ or isinstance(value, SimpleNamespace):  # type: ignore[attr-defined]
            state = {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else state
            return self._call("restore", type(value), state or {})
        return self._call(make, *args)

    def _import(self, name: str, module: str, path: str = "") -> str:
        first, _, rest = path.partition(".")
        if not origin.release(module):
            self._add_folder(module)
        if not path:
            alias = "" if name == module else f" as {name}"
            self.imports[f"import {module}{alias}"] = None
        elif rest:
            self.imports[f"import {module}"] = None
            return f"{name} = {module}.{path}"
        else:
            self.imports[f"from {module} import {first}{f' as {name}' * (name != first)}"] = None
        return ""

    def _add_folder(self, module: str) -> None:
        spec = origin.find_spec(module.partition(".")[0])
        if spec and spec.origin:
            folder = os.path.dirname(spec.origin)
            self.folders[os.path.dirname(folder) if spec.parent else folder] = None

    def _is_imported(self, module: str) -> bool:
        return not is_own(module) or (not self._includes and origin.is_importable(module))

    def _statement(self, name: str, value: Any) -> str:
        if isinstance(value, ModuleType):
            if origin.is_extension(value) and not origin.is_importable(value.__name__):
                self.folders[os.path.dirname(str(value.__file__))] = None
            if self._is_imported(value.__name__) or origin.is_extension(value):
                return self._import(name, value.__name__)
            return f"{name} = {self.text(SimpleNamespace)}()"
        found = (
            wrappers.importable_name(value)
            if callable(value) or wrappers.is_kernel(value)
            else None
        )
        if found and self._is_imported(found[0]):
            return self._import(name, *found)
        if isinstance(value, type):
            return self._class(name, value)
        if isinstance(value, ctypes.CDLL):
            lines = [f"{name} = {self._call(type(value), value._name)}"]
            for key, prototype in wrappers.prototypes(value).items():
                lines.append(
                    f"{name}.{key}.argtypes, {name}.{key}.restype = {self.text(prototype)}"
                )
            return "\n".join(lines)
        if isinstance(value, wrappers.CustomOp):
            return self._custom_op(name, value)
        if wrappers.is_kernel(value):
            return self._kernel(name, value)
        if isinstance(value, FunctionType) and not wrappers.compiled_function(value):
            return self._function(name, value)
        # A parameter may have an attribute such as `main_grad`.
        own = vars(value).items() if isinstance(value, torch.Tensor) else ()
        lines = [
            f"{name}.{key} = {self.text(each)}" for key, each in own if dense(each) is not None
        ]
        return "\n".join([f"{name} = {self._expression(value)}", *lines])

    def _decorator(self, node: ast.expr, wrapper: FunctionType, known: dict[str, Any]) -> bool:
        """Finds what a decorator names. A worker has only the globals that the body uses."""
        if re.match(r"([\w.]*\bguard|staticmethod|classmethod)\b", ast.unparse(node)):
            return False
        for name in {each.id for each in ast.walk(node) if isinstance(each, ast.Name)} - {*known}:
            parts = wrapper.__globals__["__name__"].split(".")
            packages = [".".join(parts[:end]) for end in range(len(parts), 0, -1)]
            holders = [sys.modules, *(vars(sys.modules[each]) for each in packages), vars(builtins)]
            known[name] = next(holder[name] for holder in holders if name in holder)
        return True

    def _function(self, name: str, function: FunctionType, is_triton: bool = False) -> str:
        wrapper = function
        if not is_own(function.__globals__.get("__name__")):
            function = inspect.unwrap(function)
        known = {**function.__globals__, **cells(function)}
        code = bytecode.summary(function.__code__)
        for level, module, _ in code.imports:
            if not level and not origin.release(module):
                self._add_folder(module)
        node = function_source.find(function)
        if node is None:
            return self._compiled_code(name, function, known)
        node.name = name
        node.decorator_list = [
            each
            for each in node.decorator_list
            if wrapper is not function and self._decorator(each, wrapper, known)
        ]
        if not is_triton and wrapper is function:
            function_source.drop_annotations(node)
        node.args.defaults, node.args.kw_defaults = [], [None] * len(node.args.kwonlyargs)
        used = [
            each for each in function_source.outer_names(node, function.__code__) if each in known
        ]
        names = {each: self._name(known[each], each) for each in used}
        for each in used:
            if names[each] in function.__code__.co_varnames:
                names[each] = self._name(Expression(self._define(names[each])), each)
        for part in (node.args, *node.decorator_list):
            for inner in ast.walk(part):
                if isinstance(inner, ast.Name) and inner.id in names:
                    self._define(names[inner.id])
        self._note_reads(code, known, names)
        function_source.Renamer(names).visit(node)
        node.args.defaults = [ast.Name(self.text(each)) for each in function.__defaults__ or ()]
        defaults = function.__kwdefaults__ or {}
        node.args.kw_defaults = [
            ast.Name(self.text(defaults[each.arg])) if each.arg in defaults else None
            for each in node.args.kwonlyargs
        ]
        return ast.unparse(ast.fix_missing_locations(node))

    def _note_reads(
        self, code: bytecode.Summary, known: dict[str, Any], names: dict[str, str]
    ) -> None:
        """Makes what the code reaches through modules: their attributes, submodules and ops."""
        for first, *attributes in (path for path in code.reads if path[0] in names):
            value, name = known[first], names[first]
            for attribute in attributes:
                if not isinstance(value, ModuleType) or not hasattr(value, attribute):
                    break
                module, value = value, getattr(value, attribute)
                if isinstance(value, wrappers.Operator):
                    self._expression(value)
                elif type(module) is not ModuleType:
                    continue
                elif not self._is_imported(module.__name__) and not origin.is_extension(module):
                    self._module_attributes[name, attribute] = value
                    name = self._name(value, attribute) if isinstance(value, ModuleType) else name
                elif type(value) is ModuleType and module is not torch:
                    self.imports[f"import {value.__name__}"] = None

    def _compiled_code(self, name: str, function: FunctionType, known: dict[str, Any]) -> str:
        code = function.__code__
        used = {path[0] for path in bytecode.summary(code).reads} & {*known}
        variables = {each: known[each] for each in sorted(used) if known[each] is not function}
        data = base64.b64encode(marshal.dumps(code)).decode()
        version = ".".join(map(str, sys.version_info[:2]))
        call = self._call(
            "from_code", data, variables, function.__defaults__, function.__kwdefaults__
        )
        return (
            f"# This function has no source. It is bytecode for Python {version}.\n{name} = {call}"
        )

    def _class(self, name: str, cls: Any) -> str:
        if issubclass(cls, enum.Enum):
            members = {each.name: each.value for each in cls}
            base = enum.IntEnum if issubclass(cls, int) else enum.Enum
            return f"{name} = {self._call(base, cls.__name__, members)}"
        if issubclass(cls, tuple) and hasattr(cls, "_fields"):
            self.imports["import collections"] = None
            return f"{name} = collections.namedtuple({cls.__name__!r}, {cls._fields!r})"
        lines = [f"{each}: object" for each in getattr(cls, "__dataclass_fields__", ())]
        head = f"@{self.text(dataclasses.dataclass)}\n" * bool(lines)
        for key, member in vars(cls).items():
            function = getattr(member, "fget", None) or getattr(member, "__func__", member)
            if isinstance(function, FunctionType):
                if not (head and key.startswith("__") and key not in ("__call__", "__post_init__")):
                    kind = "@property\n" * isinstance(member, property)
                    lines.append(
                        _METHOD_KINDS.get(type(member), kind) + self._function(key, function)
                    )
            elif not key.startswith(("__", "_abc_", "_backward_cls")):
                lines += [f"{key} = {self.text(member)}"] * (not inspect.ismemberdescriptor(member))
        body = textwrap.indent("\n\n".join(lines) or "pass", "    ")
        return f"{head}class {name}({', '.join(map(self.text, cls.__bases__))}):\n{body}"

    def _kernel(self, name: str, kernel: Any) -> str:
        settings = wrappers.kernel_settings(kernel)
        package = sys.modules[type(kernel).__module__]
        if "configs" in settings:
            options = {key: settings.get(key) for key in ("reset_to_zero", "restore_value")}
            if kernel.early_config_prune:
                options["prune_configs_by"] = {"early_config_prune": kernel.early_config_prune}
            # Only the configuration that was tried shows the fault.
            tried = [kernel.best_config] if hasattr(kernel, "best_config") else kernel.configs
            options = {key: value for key, value in options.items() if value}
            decorator = self._call(package.autotune, tried, kernel.keys, **options)
        elif "values" in settings:
            decorator = self._call(package.heuristics, kernel.values)
        else:
            triton = self.text(sys.modules["triton"])
            if type(kernel).__name__ == "ConstexprFunction":
                decorator = f"{triton}.constexpr_function"
            else:
                keys = ("do_not_specialize", "do_not_specialize_on_alignment", "noinline")
                options = {key: settings[key] for key in keys if settings.get(key)}
                decorator = self._call(f"{triton}.jit", **options).removesuffix("()")
            return f"@{decorator}\n{self._function(name, kernel.fn, is_triton=True)}"
        inner = self._kernel if wrappers.is_kernel(kernel.fn) else self._function
        return f"@{decorator}\n{inner(name, kernel.fn)}"

    def _custom_op(self, name: str, op: Any) -> str:
        functions = wrappers.op_functions(op)
        definition = self._call(
            "torch.library.CustomOpDef", op._namespace, op._name, op._schema, op._init_fn
        )
        lines = [f"{name} = {definition}"]
        for device, kernel in functions["kernels"].items():
            lines.append(self._call(f"{name}.register_kernel", device, kernel))
        if backward := functions["_backward_fn"]:
            setup = functions["_setup_context_fn"]
            lines.append(self._call(f"{name}.register_autograd", backward, setup_context=setup))
        return "\n".join(lines)
