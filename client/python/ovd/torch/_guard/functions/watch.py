"""
Notices when a kernel is no longer the one that was identified: when the job assigns to a global
variable that it uses, as a notebook does when a cell is run again.
"""

import dataclasses
from collections import Counter
from types import ModuleType
from typing import Any

import torch

from ovd.torch._guard.functions import origin, wrappers
from ovd.torch._guard.functions.dependencies import Dependencies, Place
from ovd.torch._guard.records import Args, Function, Kwargs, Pair

# A value that changes this often is data, such as a step's number, and must not cost a trial each
# time. A float seldom chooses what code runs.
_MOST_CHANGES = 16
_MOST_CHANGES_OF_A_FLOAT = 2
_COMPARED = (int, float, str, torch.device)

# A module's globals, a name in them, and its value.
Variable = tuple[dict[str, Any], str, object]


def unadapted(pair: Pair) -> Pair:
    """A user's guard of a library's function takes the place of the adapter's."""
    return dataclasses.replace(pair, kernel=wrappers.unadapted(pair.kernel))


def _variables(pair: Pair, changes: Counter[Place]) -> list[Variable]:
    needs, found = Dependencies((pair.kernel, pair.reference)), []
    for (holder, name), value in needs.globals.items():
        namespace = needs.namespaces.get(holder)
        if namespace is None or origin.release(namespace.get("__name__")):
            continue
        most = _MOST_CHANGES_OF_A_FLOAT if isinstance(value, float) else _MOST_CHANGES
        is_data = isinstance(value, torch.Tensor) or changes[holder, name] >= most
        if callable(value) or not (is_data or isinstance(value, ModuleType)):
            found.append((namespace, name, value))
    return found


def _has_changed(variables: list[Variable], changes: Counter[Place]) -> bool:
    """A number or a string may have been given the value that it had."""
    has_changed = False
    for index, (namespace, name, old) in enumerate(variables):
        new = namespace.get(name)
        if new is old or (type(new) is type(old) and type(old) in _COMPARED and new == old):
            variables[index] = namespace, name, new
        else:
            changes[id(namespace), name] += 1
            has_changed = True
    return has_changed


def around(call: Function, pair: Pair, changes: Counter[Place], after_change: Function) -> Function:
    """
    Gives a function that calls `call`, or else `after_change`. All three take a call's args and
    kwargs. `changes` counts how often each variable has changed, over all of the pair's identities.
    """
    variables = _variables(pair, changes)

    def watched(args: Args, kwargs: Kwargs) -> Any:
        for namespace, name, value in variables:
            if namespace.get(name) is not value and _has_changed(variables, changes):
                return after_change(args, kwargs)
        return call(args, kwargs)

    return watched if variables else call
