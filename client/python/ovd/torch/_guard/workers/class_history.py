"""The classes that a job has met, so that a trial can call its kernel on some of them first."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

from ovd.torch._guard.calls.call_class import Call
from ovd.torch._guard.data.values import Values, sampled
from ovd.torch._guard.records import ClassName

# For each guard. The first class always stays, since it has filled any cache.
_MOST_KEPT, _MOST_CHOSEN = 12, 4
_MOST_BYTES = 2 << 20  # of one class's values


@dataclass
class Met:
    name: ClassName
    call: Call
    # None if this job has not copied them, or they are too large.
    values: Values | None = None
    # Those of its proof. None until the job runs its kernel.
    notes: dict[str, Any] | None = None


def _differences(a: Call, b: Call) -> int:
    def features(call: Call) -> set[object]:
        return {*enumerate(call.sizes), *call.scalars.items(), call.family}

    return len(features(a) ^ features(b))


def _can_borrow(other: Call, own: Call) -> bool:
    """Whether the values of `own` are likely to be valid in `other`."""

    def kinds(call: Call) -> list[object]:
        return [(call.names[i], i, t.same_as, len(t.sizes)) for i, t in call.tensors.items()]

    tensors = (*other.tensors.values(), *own.tensors.values())
    can_convert = all(
        each.dtype.is_floating_point and each.dtype.itemsize > 1 and 0 not in each.sizes
        for each in tensors
    )
    return kinds(other) == kinds(own) and (other.sizes == own.sizes or can_convert)


class ClassHistory:
    def __init__(self) -> None:
        # By a guard's name and identity, and then by the class's keys.
        self._guards: dict[tuple[str, str], dict[str, Met]] = defaultdict(dict)

    def _met(self, name: ClassName, call: Call) -> Met:
        classes = self._guards[name.name, name.identity]
        if call.class_keys not in classes and len(classes) >= _MOST_KEPT:
            del classes[list(classes)[1]]
        return classes.setdefault(call.class_keys, Met(name, call))

    def add_tried(self, name: ClassName, call: Call, values: Values) -> None:
        met = self._met(name, call)
        met.name, met.call, met.values = name, call, sampled(values, call, _MOST_BYTES)

    def add_leased(self, name: ClassName, call: Call, notes: dict[str, Any]) -> None:
        self._met(name, call).notes = notes

    def forget(self, name: str, identity: str, class_keys: str) -> None:
        self._guards[name, identity].pop(class_keys, None)

    def others(self, name: ClassName, call: Call, values: Values) -> list[Met]:
        """The first class and those most like the call's, in the job's order. Each has values."""
        usable = [
            met
            for keys, met in self._guards[name.name, name.identity].items()
            if keys != call.class_keys and met.call.device == call.device
            if met.values or _can_borrow(met.call, call)
        ]
        nearest = sorted(usable[1:], key=lambda met: _differences(met.call, call))
        chosen = {id(met) for met in (*usable[:1], *nearest[: _MOST_CHOSEN - 1])}
        filled = (
            replace(met, values=met.values or sampled(values, met.call, _MOST_BYTES))
            for met in usable
            if id(met) in chosen
        )
        return [met for met in filled if met.values]
