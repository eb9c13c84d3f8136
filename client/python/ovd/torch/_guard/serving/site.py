"""
What a guard remembers of one exact call, and which code has served it in each step. shim/steps.h
explains steps.
"""

import ctypes
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from ovd.torch._guard.calls.call_class import Call
from ovd.torch._guard.daemon import Lease

NEVER = 2**63 - 1

# A step that is older than this many changes gets the oldest choice that is kept.
_MOST_CHANGES = 16


class Entry(ctypes.Structure):
    """struct Entry of shim/guard.cpp."""

    _fields_ = (
        ("lease", ctypes.c_void_p),
        ("tally", ctypes.POINTER(ctypes.c_uint64)),
        ("first_step", ctypes.c_uint64),
        ("first_recomputed_step", ctypes.c_uint64),
        ("last_step", ctypes.c_uint64),
        ("calls_left", ctypes.c_int64),
        ("is_leased", ctypes.c_int32),
        ("gpu", ctypes.c_int32),
        ("needs_contiguous_gradients", ctypes.c_int32),
    )


class Choice(NamedTuple):
    """`route` is as in stats(). With "stock", a library's kernel runs as it would without ovd."""

    route: str
    reason: str
    lease: Lease

    @property
    def runs_kernel(self) -> bool:
        return self.route != "reference"

    def is_like(self, other: "Choice") -> bool:
        """Whether the two give the same bits, and save the same tensors for the backward pass."""
        return self.route == other.route or {self.route, other.route} == {"leased", "stock"}


class Site:
    def __init__(self, key: bytes, call: Call) -> None:
        self.key, self.call = key, call
        self.lease: Lease | None = None
        self.entry = Entry()  # the last that the shim was given
        self.has_run_kernel = False
        self._changes: deque[tuple[int, Choice]] = deque(maxlen=_MOST_CHANGES)
        self._last_step = 0

    @property
    def last_step(self) -> int:
        self._last_step = max(self._last_step, self.entry.last_step)
        return self._last_step

    def replace_entry(self, entry: Entry) -> None:
        entry.last_step = self.last_step
        self.entry = entry

    def choice_in(self, step: int) -> Choice | None:
        """What served forward calls in that step, if there may have been any."""
        if not self._changes or step > self.last_step:
            return None
        earlier = [choice for first, choice in self._changes if first <= step]
        if earlier:
            return earlier[-1]
        return self._changes[0][1] if len(self._changes) == _MOST_CHANGES else None

    def record(self, step: int, choice: Choice) -> bool:
        """Notes a forward call's choice, where step 0 is outside any. True if that is a change."""
        last_step = self.last_step
        self._last_step = max(last_step, step)
        if self._changes and self._changes[-1][1].is_like(choice):
            self._changes[-1] = (self._changes[-1][0], choice)
            return False
        if step and step < last_step:
            return False
        self._changes.append((step or last_step + 1, choice))
        return True

    def settled_since(self, choice: Choice) -> int:
        """The step from which every forward call has had a choice like this one."""
        if not self._changes:
            return 0
        first, latest = self._changes[-1]
        return first if latest.is_like(choice) else NEVER


def forward_sites(site: Site, same_sizes: Iterable[Site], has_hooks: bool) -> list[Site]:
    """
    The sites whose forward call this recomputation may repeat, the likeliest first. Under hooks for
    saved tensors, an input may have been offloaded and come back in another layout. A reentrant
    checkpoint has no such hooks, and runs its forward pass without gradients.
    """
    others = [each for each in same_sizes if each is not site]
    if has_hooks:
        return [site, *(each for each in others if each.call.needs_grad == site.call.needs_grad)]
    if site.call.needs_grad:
        return [*(each for each in others if not each.call.needs_grad), site]
    return [site]
