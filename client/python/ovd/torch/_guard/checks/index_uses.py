"""Watches what a reference does with its integer arguments, to learn what values are valid."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ovd.torch._guard.calls.arguments import leaves
from ovd.torch._guard.data.dispatch_mode import DispatchMode
from ovd.torch._guard.data.variations import INDEX_DTYPES, Use

_STRUCTURING = re.compile(r"cumsum|diff|sort|repeat_interleave|bucketize|split|unique|segment")
_INDEX_PARAMETERS = ("index", "indices", "target")
# Comparisons, with the number for which each tells the sign.
_SIGN_TESTS = {"lt": 0, "ge": 0, "gt": -1, "le": -1}


def _tensors(value: object) -> Iterator[Tensor]:
    found = (each for each in leaves((value,), {}) if isinstance(each, Tensor))
    return (each for each in found if each.layout == torch.strided)


def _overwrites(op: str, named: Mapping[str, Any]) -> bool:
    if op == "scatter":
        return "src" in named and "reduce" not in named
    is_put = op.endswith(("put", "put_impl"))
    return op == "index_copy" or (is_put and not named.get("accumulate"))


def _note(use: Use, op: str, parameter: str, named: Mapping[str, Any]) -> None:
    use.is_read = True
    other = named.get("other")
    if _STRUCTURING.search(op) or parameter == "offsets":
        use.is_structured = True
    elif parameter in _INDEX_PARAMETERS or op in ("one_hot", "bincount"):
        use.is_index = True
        use.must_be_distinct |= _overwrites(op, named)
        if "ignore_index" in named:
            use.ignored.add(named["ignore_index"])
        if (padding := named.get("padding_idx")) is not None and padding >= 0:
            use.ignored.add(padding)
    elif type(other) is int:
        use.is_sign_tested |= _SIGN_TESTS.get(op) == other
        if op in ("eq", "ne"):
            use.compared.add(other)


class IndexUses(DispatchMode):
    """`uses` has an entry for each leaf of the arguments that holds integers."""

    def __init__(self, arguments: Sequence[Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.uses: dict[int, Use] = {}
        # The inputs that each storage's values follow from. An entry keeps its id from reuse.
        self._sources: dict[int, tuple[torch.UntypedStorage, set[int]]] = {}
        for leaf, tensor in enumerate(arguments):
            if isinstance(tensor, Tensor) and not (
                tensor.is_floating_point() or tensor.is_complex()
            ):
                self.uses[leaf] = Use()
                self._add_sources(tensor, {leaf})

    def _add_sources(self, tensor: Tensor, sources: set[int]) -> None:
        storage = tensor.untyped_storage()
        self._sources.setdefault(id(storage), (storage, set()))[1].update(sources)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not self.uses or not isinstance(func, torch._ops.OpOverload):
            return result
        parameters, op = func._schema.arguments, func._schema.name.partition("::")[2].strip("_")
        named = {each.name: each.default_value for each in parameters if each.has_default_value()}
        named |= dict(zip((each.name for each in parameters), args, strict=False), **(kwargs or {}))
        sources: set[int] = set()
        for parameter, value in named.items():
            for tensor in _tensors(value):
                for leaf in self._sources.get(id(tensor.untyped_storage()), (None, ()))[1]:
                    _note(self.uses[leaf], op, parameter, named)
                    sources.add(leaf)
        for tensor in _tensors(result) if sources else ():
            if tensor.dtype in INDEX_DTYPES:
                self._add_sources(tensor, sources)
        return result
