"""Walks the tuples, lists and dicts of a call's arguments. Whatever else they hold is a leaf."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from ovd.torch._guard.records import Args, Kwargs


def _is_sequence(value: object) -> bool:
    return isinstance(value, tuple | list) and not isinstance(value, torch.Size)


def _walk(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _walk(f"{name}[{key!r}]", item)
    elif _is_sequence(value):
        for index, item in enumerate(value):
            yield from _walk(f"{name}[{index}]", item)
    else:
        yield name, value


def positional_name(position: int, parameters: Sequence[str]) -> str:
    return parameters[position] if position < len(parameters) else f"args[{position}]"


def named_leaves(args: Args, kwargs: Kwargs, parameters: Sequence[str]) -> list[tuple[str, Any]]:
    """Each leaf with its name, such as "x" or "caches[0]", in the order of leaves()."""
    named = [(positional_name(index, parameters), value) for index, value in enumerate(args)]
    return [leaf for name, value in (*named, *kwargs.items()) for leaf in _walk(name, value)]


def _collect(values: Iterable[Any], found: list[Any]) -> list[Any]:
    for value in values:
        if isinstance(value, dict):
            _collect(value.values(), found)
        elif _is_sequence(value):
            _collect(value, found)
        else:
            found.append(value)
    return found


def leaves(args: Args, kwargs: Kwargs) -> list[Any]:
    """Depth first: args, then kwargs. A leaf's index is its place in this list."""
    return _collect((*args, *kwargs.values()), [])


def _replace(value: Any, others: Iterator[Any]) -> Any:
    if isinstance(value, dict):
        replaced = copy.copy(value)
        for key, item in value.items():
            replaced[key] = _replace(item, others)
        return replaced
    if _is_sequence(value):
        items = [_replace(item, others) for item in value]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    return next(others)


def rebuild(args: Args, kwargs: Kwargs, leaves: Iterable[Any]) -> tuple[Args, Kwargs]:
    """The same containers, with other leaves."""
    others = iter(leaves)
    return _replace(tuple(args), others), _replace(kwargs, others)


def outline(value: Any) -> object:
    """The containers of a value without their leaves, as a value whose repr is stable."""
    if isinstance(value, dict):
        return {key: outline(item) for key, item in value.items()}
    if _is_sequence(value):
        return [type(value).__name__, *map(outline, value)]
    return None
