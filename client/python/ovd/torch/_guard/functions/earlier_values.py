"""
Gives a kernel the settings that its forward pass had, if the job has changed them since. Its
backward pass and a checkpoint's recomputation must match that pass, and only its values are proven.
"""

import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ovd.torch._guard.functions import wrappers
from ovd.torch._guard.functions.dependencies import Dependencies
from ovd.torch._guard.functions.settings import MOST_ITEMS, Kind, Setting, Settings

_MISSING = object()
# What is in force in the process, the latest last.
_applied: list["_Assignments"] = []
_lock = threading.RLock()
# In `uses`, the EarlierValues that this thread has applied, the innermost last.
_thread = threading.local()


def kept(setting: Setting) -> Setting | None:
    """What is needed to put a setting back. None for a tensor, which must not be kept alive."""
    if setting.kind == Kind.DICT_SIZE:
        return setting._replace(value=frozenset(setting.holder))
    if setting.kind == Kind.LENGTH and setting.value <= MOST_ITEMS:
        items = list(setting.holder)
        has_tensor = any(isinstance(each, torch.Tensor) for each in items)
        return None if has_tensor else setting._replace(value=items)
    is_value = setting.kind not in (Kind.LENGTH, Kind.CODE)
    return setting if is_value and not isinstance(setting.value, torch.Tensor) else None


def place(setting: Setting) -> tuple[object, ...]:
    return id(setting.holder), setting.kind, setting.key


def read_in_backward_pass(reference: object) -> set[tuple[object, ...]]:
    """The places that a reference may read in its backward pass, where the new value is meant."""
    needs = Dependencies(reference)
    has_own_backward = (
        any(each.__name__ == "backward" for each in needs.functions)
        or any(name == "apply" or name.endswith("hook") for name in needs.names)
        or any(isinstance(each, wrappers.CustomOp) for each in needs.operators)
    )
    return set(map(place, Settings(reference, lambda _: False).all)) if has_own_backward else set()


def _read(setting: Setting) -> Any:
    kind, holder, key = setting.kind, setting.holder, setting.key
    if kind == Kind.LENGTH:
        return list(holder)
    with contextlib.suppress(LookupError, AttributeError, ValueError):
        if kind in (Kind.ITEM, Kind.INDEX):
            return holder[key] if kind == Kind.INDEX else dict.get(holder, key, _MISSING)
        return getattr(holder, key or "cell_contents")
    return _MISSING


def _write(setting: Setting, value: Any) -> None:
    kind, holder, key = setting.kind, setting.holder, setting.key
    # A class's attributes are read from its dict, but Python caches them unless they are assigned.
    owner = setting.owner if kind == Kind.ITEM else holder
    if kind == Kind.LENGTH:
        holder.clear()
        add_all = holder.update if isinstance(holder, set) else holder.extend
        add_all(value)
    elif kind == Kind.INDEX or owner is None:
        if value is _MISSING:
            del holder[key]
        else:
            holder[key] = value
    else:
        base: Any = type if isinstance(owner, type) else object
        name = key or "cell_contents"
        if value is _MISSING:
            base.__delattr__(owner, name)
        else:
            base.__setattr__(owner, name, value)


def _undoing(setting: Setting) -> Sequence[Setting]:
    """The assignments that put a setting back. A dict loses the keys that it has gained."""
    if setting.kind != Kind.DICT_SIZE:
        return [setting]
    return [
        setting._replace(value=_MISSING, kind=Kind.ITEM, key=key)
        for key, value in reversed(list(setting.holder.items()))
        if key not in setting.value and not isinstance(value, torch.Tensor)
    ]


class _Assignments:
    """Puts settings back, until its last user has left."""

    def __init__(self, settings: Sequence[Setting]) -> None:
        self.users = 0
        self._later: list[tuple[Setting, Any]] = []
        for setting in (each for changed in settings for each in _undoing(changed)):
            with contextlib.suppress(LookupError, AttributeError):
                later = _read(setting)
                _write(setting, setting.value)
                self._later.append((setting, later))

    def undo(self) -> None:
        """A place that has been assigned meanwhile keeps that value."""
        for setting, later in reversed(self._later):
            now = _read(setting)
            is_as_long = setting.kind == Kind.LENGTH and len(now) == len(setting.value)
            if now is setting.value or is_as_long:
                with contextlib.suppress(LookupError, AttributeError):
                    _write(setting, later)


class EarlierValues:
    """
    While it is applied, the places of the settings that `changed` lists hold the values that kept()
    took. What another thread has put back stays too, since it makes a setting look unchanged.
    """

    def __init__(self, changed: Callable[[], Sequence[Setting]]) -> None:
        self._changed = changed
        self._used: list[_Assignments] = []
        self._uses: list[EarlierValues] = []

    def apply(self) -> None:
        self._uses = vars(_thread).setdefault("uses", [])
        with _lock:
            if settings := self._changed():
                _applied.append(_Assignments(settings))
            self._used = list(_applied)
            for each in self._used:
                each.users += 1
        self._uses.append(self)

    def withdraw(self) -> None:
        self._uses.remove(self)
        with _lock:
            for each in reversed(self._used):
                each.users -= 1
                if not each.users:
                    _applied.remove(each)
                    each.undo()


def unpack_with_later_values(unpack: Callable[[Any], Any], packed: Any) -> Any:
    """To unpack a saved tensor, a checkpoint runs the job's own code, which must see its values."""
    applied = list(getattr(_thread, "uses", ()))
    for each in reversed(applied):
        each.withdraw()
    try:
        return unpack(packed)
    finally:
        for each in applied:
            each.apply()
