"""Watches what a function's ops do with the tensors that it holds."""

import contextlib
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ovd.torch._guard.calls.arguments import leaves
from ovd.torch._guard.data.dispatch_mode import DispatchMode

Storage = torch.UntypedStorage


def storages(value: object) -> list[Storage]:
    tensors = (each for each in leaves((value,), {}) if isinstance(each, torch.Tensor))
    return [each.untyped_storage() for each in tensors if each.layout == torch.strided]


def _parameters(op: Any, args: Any, kwargs: Any) -> Iterable[tuple[bool, bool, list[Storage]]]:
    """Whether the op writes to each argument, whether it only takes a view, and its memory."""
    schema = {each.name: each for each in op._schema.arguments}
    named = dict(zip(schema, args, strict=False), **(kwargs or {}))
    for name, value in named.items():
        alias = schema[name].alias_info
        # The schemas of batch norms leave these writes out.
        is_statistic = name.startswith("running_") and named.get("training")
        writes = bool(is_statistic or (alias and alias.is_write))
        yield writes, bool(alias) and not writes, storages(value)


class Reads(DispatchMode):
    """Collects the memory that ops compute from."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.storages: weakref.WeakSet[Storage] = weakref.WeakSet()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(func, torch._ops.OpOverload):
            for writes, is_view, memory in _parameters(func, args, kwargs):
                self.storages.update(() if writes or is_view else memory)
        return func(*args, **(kwargs or {}))


class WriteRefused(Exception):
    pass


class _RefuseWrites(DispatchMode):
    def __init__(self, memory: set[Storage]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._storages = memory

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_op, takes_view = isinstance(func, torch._ops.OpOverload), False
        for writes, is_view, memory in _parameters(func, args, kwargs) if is_op else ():
            if not self._storages.isdisjoint(memory):
                if writes:
                    raise WriteRefused
                takes_view |= is_view
        result = func(*args, **(kwargs or {}))
        self._storages.update(storages(result) if takes_view else ())
        return result


class _RefuseNewData(TorchFunctionMode):
    """An assignment to `.data` is no op, so a dispatch mode does not see it."""

    def __init__(self, memory: set[Storage]) -> None:
        self._storages = memory

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_assignment = getattr(func, "__name__", "") == "__set__"
        if is_assignment and not self._storages.isdisjoint(storages(args[0])):
            raise WriteRefused
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def read_only(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    """Raises WriteRefused before a write to one of these, or to a real or fake view of one."""
    memory = set(storages(list(tensors)))
    with contextlib.ExitStack() as stack:
        for mode in (_RefuseNewData, _RefuseWrites) if memory else ():
            stack.enter_context(mode(memory))
        yield
