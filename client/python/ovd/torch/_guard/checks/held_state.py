"""Notices that a function changes tensors that it holds, such as a batch norm's statistics."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch

from ovd.torch._guard.calls.arguments import leaves
from ovd.torch._guard.data.dispatch_mode import DispatchMode


def _storages(value: object) -> list[torch.UntypedStorage]:
    tensors = (each for each in leaves((value,), {}) if isinstance(each, torch.Tensor))
    return [each.untyped_storage() for each in tensors if each.layout == torch.strided]


class HeldState(DispatchMode):
    """Watches one call, which is given these leaves."""

    def __init__(self, arguments: Sequence[Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._given = set(_storages(list(arguments)))
        self._made: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._written: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._held: set[weakref.ref[torch.UntypedStorage]] = set()

    def has_changed(self) -> bool:
        """Whether it wrote to one, or put a new one in its place. Drop the call's result first."""
        return bool(self._written or (self._made and any(each() is None for each in self._held)))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not isinstance(func, torch._ops.OpOverload):
            return result
        parameters = {each.name: each for each in func._schema.arguments}
        named = dict(zip(parameters, args, strict=False), **(kwargs or {}))
        used = set()
        for name, value in named.items():
            alias = parameters[name].alias_info
            # The schemas of batch norms leave these writes out.
            is_statistic = name.startswith("running_") and named.get("training")
            for storage in _storages(value):
                used.add(storage)
                if storage not in self._given and storage not in self._made:
                    self._held.add(weakref.ref(storage))
                    if is_statistic or (alias and alias.is_write):
                        self._written.add(storage)
        self._made.update(each for each in _storages(result) if each not in used)
        return result
