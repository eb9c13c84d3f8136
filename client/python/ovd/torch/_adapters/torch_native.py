"""Guards each override in PyTorch's torch._native registry, against the kernel that it replaced.

Since PyTorch 2.13, the registry keeps a list of overrides for each op and dispatch key, and
installs a router for the enabled ones whenever that list or its filters change. This adapter stands
in that one path. So it sees overrides that come later, and never decides which are enabled.
"""

import dataclasses
import functools
import hashlib
import math
import re
import warnings
from contextlib import ExitStack
from types import ModuleType
from typing import Any

import torch

from ovd.torch._adapters import patching
from ovd.torch._guard.guard import guard_library
from ovd.torch._guard.records import Function

# The namespace (after PyTorch 2.14), the op and the dispatch key.
Key = tuple[str, ...]

_INSTALL = "_register_overrides_from_graph"
_NAME_LENGTH = 63


class _Replaced:
    """The kernel beneath an op's router."""

    def __init__(self, key: Key) -> None:
        self.key = key
        self.kernel: Function | None = None

    def __reduce__(self) -> tuple[type["_Replaced"], tuple[Key]]:
        return type(self), (self.key,)

    def uncover(self, install: Function) -> None:
        """Takes the router away, since PyTorch gives out only an op's topmost kernel."""
        *namespace, op, dispatch_key = self.key
        install(*self.key, [])
        kernel = torch.library.get_kernel(f"{(*namespace, 'aten')[0]}::{op}", dispatch_key)
        key_set = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, dispatch_key))
        self.kernel = functools.partial(kernel.call_boxed, key_set)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.kernel:  # in a worker, which has no use for the router
            self.uncover(getattr(torch._native.registry, _INSTALL))  # type: ignore[attr-defined]
        assert self.kernel
        return self.kernel(*args, **kwargs)


def _initialise_and_run(initialise: Function, impl: Function, *args: Any, **kwargs: Any) -> Any:
    """The job's router does this for itself, but a worker calls no router."""
    initialise()
    return impl(*args, **kwargs)


def _name(node: Any, graph: list[Any]) -> str:
    """Such as aten.bmm.triton. A DSL's later overrides of the op end in .2, .3 and so on."""

    def age(each: Any) -> tuple[float, str]:
        """The registry numbers its nodes. One that a user has made may have any id."""
        number = each.node_id.rpartition("_")[2]
        return int(number) if number.isdecimal() else math.inf, each.node_id

    earlier = sum(each.dsl_name == node.dsl_name and age(each) < age(node) for each in graph)
    name = f"{getattr(node, 'lib_symbol', 'aten')}.{node.op_symbol}.{node.dsl_name}"
    name = re.sub(r"[^A-Za-z0-9_.-]", "_", f"{name}.{earlier + 1}" if earlier else name)
    if len(name) <= _NAME_LENGTH:
        return name
    return f"{name[: _NAME_LENGTH - 7]}.{hashlib.sha256(name.encode()).hexdigest()[:6]}"


_replaced = functools.cache(_Replaced)
_entries: dict[tuple[str, int], tuple[Function, Function]] = {}


def _guard(node: Any, graph: list[Any], key: Key) -> Function:
    kernel = node.impl_fn
    if initialise := getattr(node, "try_initialize_runtime", None):
        kernel = functools.partial(_initialise_and_run, initialise, kernel)
    guarded = guard_library(kernel, _replaced(key), name=_name(node, graph))
    is_grad_enabled, set_grad_enabled = torch.is_grad_enabled, torch._C._set_grad_enabled

    def entry(*args: Any, **kwargs: Any) -> Any:
        # An override runs beneath autograd, though its tensors may still require gradients.
        if not is_grad_enabled():
            return guarded(*args, **kwargs)
        set_grad_enabled(False)
        try:
            return guarded(*args, **kwargs)
        finally:
            set_grad_enabled(True)

    return entry


def _guarded_copy(node: Any, graph: list[Any], key: Key) -> Any:
    if node.unconditional_override:  # it defines the op, so it has replaced nothing
        return node
    # Holding impl_fn keeps its id from being used again.
    place = node.node_id, id(node.impl_fn)
    if place not in _entries:
        _entries[place] = node.impl_fn, _guard(node, graph, key)
    return dataclasses.replace(node, impl_fn=_entries[place][1])


def _reinstall(registry: Any) -> None:
    """Installs again the overrides that are in force, and no others."""
    for key, graph in list(registry._graphs.items()):
        defined = registry._defined_native_ops
        if nodes := [node for node in graph if node.active and node.node_id in defined]:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Warning only once for all operators")
                getattr(registry, _INSTALL)(*key, nodes)


def _patch(registry: ModuleType, undo: ExitStack) -> None:
    if "impl_fn" not in registry._OverrideNode.__dataclass_fields__:
        # PyTorch 2.12 has a registry of another design, and ships no overrides in it.
        if registry._graphs:
            raise TypeError("its overrides have no impl_fn")
        return
    install = getattr(registry, _INSTALL)

    def install_guarded(*args: Any, **options: Any) -> None:
        key, nodes = args[:-1], args[-1]
        copies = [_guarded_copy(node, registry._graphs.get(key, nodes), key) for node in nodes]
        if any(copy is not node for copy, node in zip(copies, nodes, strict=True)):
            _replaced(key).uncover(install)
        install(*key, copies, **options)
        for node, copy in zip(nodes, copies, strict=True):
            node.active = copy.active

    with ExitStack() as changes:
        changes.callback(_reinstall, registry)
        patching.set_attribute(registry, _INSTALL, install_guarded, changes)
        _reinstall(registry)
        undo.push(changes.pop_all())


MODULES = {"torch._native.registry": _patch}
