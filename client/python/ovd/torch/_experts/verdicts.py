"""Remembers each experts module's verdict for as long as its settings stay as they were probed."""

import weakref
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers.integrations import moe

from ovd.torch._experts.probe import Verdict, probe, unchecked
from ovd.torch._experts.stand_in import (
    Reads,
    describe,
    members,
    read_again,
    read_config_again,
    stock_class,
)

# A module whose settings change at every step must not pay for a probe at every step.
_MAX_PROBES = 16
_KEEPS_CHANGING = Verdict("its settings keep changing", False, Reads({}, {}))


class _Record(NamedTuple):
    verdict: Verdict
    # From _identities(). None if a setting is mutable, since its id would not show a change.
    identities: list[object] | None
    # The settings' values, kept alive so that no other object can get their ids.
    values: object
    probes: int


_records: weakref.WeakKeyDictionary[nn.Module, _Record] = weakref.WeakKeyDictionary()
# Verdicts by _structure(). Modules such as a model's layers share a probe, if they agree in the
# settings that it read.
_verdicts: dict[object, list[Verdict]] = {}


def _identities(module: Any) -> list[object]:
    """A list that changes when any attribute is set. Every call makes one, so it must be cheap."""
    found: list[object] = [id(type(module)), *map(id, vars(module).values())]
    # Sharding and offloading swap the tensors at each call, so use their names and types, not their
    # ids. The type shows whether one is None.
    for tensors in (module._parameters, module._buffers):
        if tensors:
            found += (*tensors, *map(type, tensors.values()))
    for child in module._modules.values():
        if child is not None:
            found += _identities(child)
    return found


def _structure(module: nn.Module) -> object:
    """All that a verdict depends on, apart from the module's own settings and its config."""
    parts = {name: v for name, v in members(module).items() if isinstance(v, Tensor | nn.Module)}
    bases = [base for base in stock_class(module).__mro__ if base not in nn.Module.__mro__]
    inherited = [
        {name: value for name, value in vars(base).items() if not name.startswith(("__", "_ovd"))}
        for base in bases
    ]
    return describe([parts, bases, inherited, moe.ALL_EXPERTS_FUNCTIONS["grouped_mm"]])


def _has_mutable_setting(module: nn.Module, reads: Reads) -> bool:
    values = [vars(module).get(name) for name in reads.module]
    values += (v for each in module.modules() if each is not module for v in members(each).values())
    return any(isinstance(value, list | set | dict) for value in values)


def _examine(module: nn.Module, probes: int) -> _Record:
    structure = _structure(module)
    known = _verdicts.setdefault(structure, [])
    found = next((each for each in known if read_again(module, each.reads) == each.reads), None)
    if found is None and probes < _MAX_PROBES:
        found, probes = probe(module), probes + 1
        known.append(found)
    found = found or _KEEPS_CHANGING
    identities = None if _has_mutable_setting(module, found.reads) else _identities(module)
    return _Record(found, identities, (structure, read_again(module, found.reads)), probes)


def verdict(module: nn.Module) -> Verdict:
    """Probes the module unless that has been done. It never raises."""
    record = _records.get(module)
    if record and record.identities == _identities(module):
        reads = record.verdict.reads
        if not reads.config or read_config_again(module, reads) == reads.config:
            return record.verdict

    probes = record.probes if record else 0
    try:
        record = _examine(module, probes)
    except Exception as error:
        record = _Record(unchecked(error, Reads({}, {})), _identities(module), None, probes)
    _records[module] = record
    return record.verdict
