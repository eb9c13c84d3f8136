"""Gathers the counts of calls from the shim, the guards and the bypasses."""

import os
from collections import Counter
from typing import NamedTuple

from ovd.torch import _bypasses, _native
from ovd.torch._bypasses import Bypass
from ovd.torch._guard.serving import registry

# In the order of enum ovd_route.
_ROUTES = ("stock", "leased", "isolated", "reference")


class Outcome(NamedTuple):
    op: str  # or a guard's name
    route: str
    served_by: str
    reason: str


class Tallies:
    def __init__(self) -> None:
        self.calls: Counter[Outcome] = Counter()
        self.details: dict[Outcome, str] = {}  # the latest words for each reason
        self.bypasses: Counter[Bypass] = Counter()

    def add(self, later: "Tallies") -> None:
        self.calls.update(later.calls)
        self.details.update(later.details)
        self.bypasses.update(later.bypasses)


_before_reset = Tallies()
os.register_at_fork(after_in_child=lambda: Tallies.__init__(_before_reset))


def since_reset(reset: bool = False) -> Tallies:
    found = Tallies()
    for op, route, served_by, reason, calls in registry.tallies(reset):
        found.calls[Outcome(op, route, served_by, reason)] += calls
    if native := _native.loaded():
        for op, route, served_by, reason, count, detail in native.tallies():
            outcome = Outcome(op, _ROUTES[int(route)], served_by, reason)
            found.calls[outcome] += int(count)
            found.details[outcome] = detail
        if reset:
            native.reset_tallies()
    found.bypasses.update(_bypasses.counts())
    if reset:
        _bypasses.reset()
        _before_reset.add(found)
    return found


def since_start() -> Tallies:
    found = Tallies()
    found.add(_before_reset)
    found.add(since_reset())
    return found
