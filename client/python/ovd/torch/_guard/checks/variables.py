"""
Finds the variables that a function holds, such as a module's buffers, and puts back their values.
Reproduction scripts copy this, so it must not import ovd.
"""

import collections
import contextlib
import functools
import itertools
import types
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any, NamedTuple

import torch

# Of a longer container, only this many of the last items are looked at.
MOST_ITEMS = 1024
# How many objects of installed classes are entered, one inside another.
MOST_INSTALLED = 3
# Keys that a path leaves out, as the user's code does.
HIDDEN_KEYS = ("_buffers", "_parameters", "_modules", "__self__", "__func__", "__wrapped__")
SEQUENCES: Any = (list, collections.deque, tuple)


class Variable(NamedTuple):
    holder: Any
    # Its key in that, or the container's name for an unnamed item. Every process gives the same.
    name: str
    value: Any


def slots_of(cls: type) -> Iterator[str]:
    for each in cls.__mro__:
        for name, member in vars(each).items() if "__slots__" in vars(each) else ():
            if type(member) is types.MemberDescriptorType and name[:2] != "__":
                yield name


class Holder(NamedTuple):
    value: Any
    # That of its items, if their keys are not names.
    name: str
    # If set, the only keys that count.
    keys: Iterable[str] | None = None

    def name_of(self, key: object) -> str:
        is_name = isinstance(key, str) and key.isidentifier() and key != "cell_contents"
        return str(key) if is_name else self.name

    def members(self) -> dict[Any, Any]:
        """Reads them without running any of the holder's code."""
        value = self.value
        if isinstance(value, SEQUENCES):
            return dict(enumerate(tuple(value)))
        found = dict(value) if isinstance(value, dict) else {}
        keys = self.keys
        if keys is None and not isinstance(value, dict):
            with contextlib.suppress(AttributeError, TypeError):
                found = dict(object.__getattribute__(value, "__dict__"))
            keys = [
                *(key for key in found if key[:2] != "__" or key == "__wrapped__"),
                *(() if isinstance(value, torch.Tensor) else slots_of(type(value))),
            ]
        for key in () if isinstance(value, dict) else keys or ():
            if key not in found:
                with contextlib.suppress(AttributeError, ValueError):
                    found[key] = object.__getattribute__(value, key)
        return found if keys is None else {key: found[key] for key in keys if key in found}

    def restore(self, old: dict[Any, Any], names: Container[str]) -> None:
        value, now = self.value, self.members()
        base = type if isinstance(value, type) else object
        changed = [
            key
            for key in old | now
            if (key not in old or key not in now or old[key] is not now[key])
            and self.name_of(key) in names
        ]
        if changed and isinstance(value, SEQUENCES):
            value.clear()
            value.extend(old.values())
            return
        for key in changed:
            if isinstance(value, dict) and key in old:
                value[key] = old[key]
            elif isinstance(value, dict):
                del value[key]
            elif key in old:
                base.__setattr__(value, key, old[key])
            else:
                base.__delattr__(value, key)


def names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for each in code.co_consts:
        yield from names_in(each) if isinstance(each, types.CodeType) else ()


def function_holders(function: Any, name: str, release: Callable[[Any], Any]) -> Iterator[Holder]:
    package = release(function.__globals__.get("__name__"))
    yield Holder(function, name)
    if package != "ovd":
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        yield from (Holder(cell, variable, ["cell_contents"]) for variable, cell in cells)
    if not package:
        yield Holder(function, name, ["__defaults__", "__kwdefaults__"])
        names = list(dict.fromkeys(names_in(function.__code__)))
        yield Holder(function.__globals__, name, names)
        for each in map(function.__globals__.get, names):
            if isinstance(each, types.ModuleType) and not release(vars(each).get("__name__")):
                yield Holder(vars(each), name, names)


def dense(value: Any) -> torch.Tensor | None:
    """The value if it is an ordinary tensor, or a tensor on the memory of a NumPy array."""
    if type(value).__name__ == "ndarray" and value.flags.writeable:
        with contextlib.suppress(TypeError, ValueError):
            return torch.from_numpy(value)
    if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.layout != torch.strided:
        return None
    return None if value.is_meta or value.is_nested or value.is_quantized else value


def distinct_elements(tensor: torch.Tensor) -> torch.Tensor:
    """An expanded tensor cannot be written to."""
    sizes = (
        n if step else min(n, 1) for n, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return tensor.as_strided(tuple(sizes), tensor.stride())


class Snapshot:
    """
    What the variables behind `roots` hold now. `release` takes a module's name, and gives None for
    the user's own, "python", "ovd", or anything else for another installed package.
    """

    def __init__(self, roots: Iterable[Any], release: Callable[[Any], Any]) -> None:
        # By path, such as "norm.running_mean".
        self.variables: dict[str, Variable] = {}
        self._holders: list[tuple[Holder, dict[Any, Any]]] = []
        # Each tensor, the names that it has, the memory that it had, and a copy of that.
        self._copies: list[tuple[torch.Tensor, list[str], torch.Tensor, torch.Tensor]] = []
        self._release = release
        self._entered: dict[int, object] = {}
        self._places: set[tuple[int, object]] = set()
        for root in roots:
            self._walk(root)

    def _walk(self, root: object) -> None:
        waiting = collections.deque([("", "", root, 0)])
        while waiting:
            path, name, value, depth = waiting.popleft()
            if id(value) in self._entered or isinstance(value, int | float | str):
                continue
            if isinstance(value, torch.Tensor) and not vars(value):
                continue
            self._entered[id(value)] = value
            package = self._release(type(value).__module__)
            depth += package not in (None, "python") and not isinstance(
                value, torch.nn.Module | torch.Tensor
            )
            if not package and not isinstance(value, type):
                waiting.append((path, name, type(value), depth))
            for holder in self._holders_of(value, name, package) if depth <= MOST_INSTALLED else ():
                waiting.extend((*each, depth) for each in self._add(holder, path))

    def _holders_of(self, value: Any, name: str, package: object) -> Iterator[Holder]:
        if isinstance(value, types.FunctionType):
            yield from function_holders(value, name, self._release)
        elif isinstance(value, types.MethodType | types.BuiltinMethodType):
            yield Holder(value, name, ["__self__", "__func__"])
        elif isinstance(value, staticmethod | classmethod | property):
            yield Holder(value, name, ["__func__", "fget"])
        elif isinstance(value, functools.partial):
            yield Holder(value, name, ["func", "args", "keywords"])
        elif isinstance(value, type):
            for each in value.__mro__:
                yield from [] if self._release(each.__module__) else [Holder(each, name)]
        elif (
            isinstance(value, (dict, *SEQUENCES, types.SimpleNamespace))
            or package not in ("python", "ovd")
            or type(value).__name__ == "Namespace"
        ):
            yield Holder(value, name)

    def _add(self, holder: Holder, path: str) -> Iterator[tuple[str, str, Any]]:
        members = holder.members()
        self._holders.append((holder, members))
        items = itertools.islice(
            enumerate(members.items()), max(len(members) - MOST_ITEMS, 0), None
        )
        for position, (key, value) in items:
            name = holder.name_of(key)
            if isinstance(key, str) and key in HIDDEN_KEYS:
                yield path, holder.name, value
            elif (id(holder.value), key) not in self._places:
                self._places.add((id(holder.value), key))
                # Other keys may be the job's data.
                is_named = name == key or isinstance(holder.value, types.CellType)
                inner = f"{path}.{name}".lstrip(".") if is_named else f"{path}[{position}]"
                while inner in self.variables:
                    inner += "'"
                self.variables[inner] = Variable(holder.value, name, value)
                yield inner, name, value

    def tensors(self, names: Container[str] | None = None) -> dict[str, torch.Tensor]:
        return {
            path: tensor
            for path, each in self.variables.items()
            if (names is None or each.name in names) and (tensor := dense(each.value)) is not None
        }

    def copy_tensors(self, names: Container[str] | None, device: str | None = None) -> None:
        """Has restore() put back their contents too."""
        found: dict[int, tuple[torch.Tensor, list[str]]] = {}
        for path, tensor in self.tensors(names).items():
            found.setdefault(id(tensor), (tensor, []))[1].append(self.variables[path].name)
        for tensor, its_names in found.values():
            copy = distinct_elements(tensor.data).to(device or tensor.device, copy=True)
            self._copies.append((tensor, its_names, tensor.data, copy))

    def restore(self, names: Container[str]) -> None:
        """Puts back the variables with these names. Autograd sees no write."""
        for holder, members in self._holders:
            holder.restore(members, names)
        for tensor, its_names, memory, copy in self._copies:
            if any(name in names for name in its_names):
                with torch.inference_mode(tensor.is_inference()):
                    distinct_elements(memory).copy_(copy)
                    if not tensor.is_set_to(memory):
                        tensor.data = memory
