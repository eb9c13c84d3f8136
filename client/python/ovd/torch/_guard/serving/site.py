"""
What a guard remembers of each exact call, and which code has served it in each step. shim/steps.h
explains steps.
"""

import ctypes
import threading
from collections.abc import Sequence
from typing import NamedTuple

from ovd.torch._guard.calls.call_class import Call
from ovd.torch._guard.daemon import Lease
from ovd.torch._guard.serving.scalars import Scalars

NEVER = 2**63 - 1

# A step that is older than this many changes gets the oldest choice that is kept.
_MOST_CHANGES = 16
_MOST_KEYS = 8192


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
        ("runs_kernel", ctypes.c_int32),
        ("gpu", ctypes.c_int32),
        ("needs_contiguous_gradients", ctypes.c_int32),
        ("may_compile", ctypes.c_int32),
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
    """
    The calls of one class that have the same sizes. The shim has several keys for them, since it
    also tells apart PyTorch's dispatch states, and those differ in a recomputation.
    """

    def __init__(self, call: Call) -> None:
        self.call = call
        self.answered_keys: frozenset[bytes] = frozenset()
        self.lease: Lease | None = None
        self.entry = Entry()  # the last that the shim was given
        self.has_run_kernel = False
        self._changes: list[tuple[int, Choice]] = []
        self._last_step = 0

    @property
    def last_step(self) -> int:
        self._last_step = max(self._last_step, self.entry.last_step)
        return self._last_step

    def choice_in(self, step: int) -> Choice | None:
        """What served its calls in that step, if there may have been any."""
        if not self._changes or step > self.last_step:
            return None
        earlier = [choice for first, choice in self._changes if first <= step]
        if earlier:
            return earlier[-1]
        return self._changes[0][1] if len(self._changes) == _MOST_CHANGES else None

    def record(self, step: int, choice: Choice) -> bool:
        """Notes a call's choice, where step 0 is outside any. True if that is a change."""
        last_step = self.last_step
        self._last_step = max(last_step, step)
        if step and self._changes and step < self._changes[0][0]:
            self._changes = [(step, choice), *self._changes][-_MOST_CHANGES:]
            return True
        if self._changes and self._changes[-1][1].is_like(choice):
            self._changes[-1] = (self._changes[-1][0], choice)
            return False
        if step and step < last_step:
            return False
        self._changes = [*self._changes, (step or last_step + 1, choice)][-_MOST_CHANGES:]
        return True

    def settled_since(self, choice: Choice) -> int:
        """The step from which every call has had a choice like this one."""
        if not self._changes:
            return 0
        first, latest = self._changes[-1]
        return first if latest.is_like(choice) else NEVER


# The tuple that shim/guard.cpp takes: the entry, and what must outlive the call.
Answer = tuple[Entry, Site, Lease]


class Sites:
    """
    Guards with the same name and code share one, so a guard that is made anew for each call still
    recomputes as it computed. It holds neither their functions nor any tensor.
    """

    def __init__(self) -> None:
        self.scalars = Scalars()
        self.answers: dict[bytes, Answer] = {}  # the shim reads these
        self.first_asked: dict[str, float] = {}  # by class
        self.failed_inputs: set[str] = set()  # on which the kernel has raised in a checkpoint
        self._lock = threading.Lock()
        self._by_call: dict[object, Site] = {}
        self._by_key: dict[tuple[int, bytes], Site] = {}
        # Oldest first. They are tuples, since other threads may be reading them.
        self._by_sizes: dict[object, tuple[Site, ...]] = {}

    def all(self) -> list[Site]:
        return list(self._by_call.values())

    def find(self, key: bytes) -> Site | None:
        return self._by_key.get((self.scalars.mask.value, key))

    def add(self, key: bytes, call: Call) -> Site:
        with self._lock:
            if len(self._by_key) >= _MOST_KEYS:
                self._drop_older_half()
            name = (call.keys, call.sizes, call.device, call.varying)
            if not (site := self._by_call.get(name)):
                site = self._by_call[name] = Site(call)
                self._by_sizes[call.sizes] = (*self._by_sizes.get(call.sizes, ()), site)
            self._by_key[self.scalars.mask.value, key] = site
            return site

    def _drop_older_half(self) -> None:
        """Those of the latest steps stay, since they may yet be recomputed."""
        by_age = sorted(self._by_call.values(), key=lambda site: site.last_step)
        kept = set(by_age[len(by_age) // 2 :])
        self.withdraw_answers(*by_age)
        self._by_key = {}
        self._by_call = {name: site for name, site in self._by_call.items() if site in kept}
        self._by_sizes = {
            sizes: left
            for sizes, sites in self._by_sizes.items()
            if (left := tuple(site for site in sites if site in kept))
        }

    def leave_answer(self, key: bytes, answer: Answer) -> None:
        """Has the shim serve the site's calls so, under this key and those that it already does."""
        entry, site, _ = answer
        entry.last_step, site.entry = site.last_step, entry
        still_answered = (each for each in site.answered_keys if each in self.answers)
        site.answered_keys = frozenset((key, *still_answered))
        self.answers.update(dict.fromkeys(site.answered_keys, answer))

    def withdraw_answers(self, *sites: Site) -> None:
        for site in sites:
            for key in site.answered_keys:
                self.answers.pop(key, None)

    def of_same_sizes(self, site: Site) -> tuple[Site, ...]:
        return self._by_sizes.get(site.call.sizes, (site,))

    def rivals(self, site: Site, step: int) -> list[Site]:
        """Sites that may have had this one's calls in that step, when other arguments varied."""
        return [
            each
            for each in self.of_same_sizes(site)
            if each.call.varying != site.call.varying and each.choice_in(step)
        ]

    def first_to_serve(self, site: Site, step: int, values: Sequence[object]) -> Site:
        """Of the site and its rivals, the one that this step first used for these arguments."""
        for each in self.of_same_sizes(site):
            is_alike = (
                each.call.varying != site.call.varying and each.call.family == site.call.family
            )
            if (each is site or is_alike) and _has_values(each, values) and each.choice_in(step):
                return each
        return site

    def recomputed_by(self, site: Site, values: Sequence[object], has_hooks: bool) -> list[Site]:
        """
        The sites whose forward call this recomputation may repeat, the likeliest first. Under hooks
        for saved tensors, an input may have been offloaded and come back in another layout. A
        reentrant checkpoint has no such hooks, and runs its forward pass without gradients.
        """
        others = [
            each
            for each in self.of_same_sizes(site)
            if each is not site and _has_values(each, values)
        ]
        others.sort(key=lambda each: _strides(each) != _strides(site))
        if has_hooks:
            return [
                site,
                *(each for each in others if each.call.needs_grad == site.call.needs_grad),
            ]
        if site.call.needs_grad:
            return [*(each for each in others if not each.call.needs_grad), site]
        return [site]


def _strides(site: Site) -> list[tuple[int, ...]]:
    return [tensor.strides for tensor in site.call.tensors.values()]


def _has_values(site: Site, values: Sequence[object]) -> bool:
    """Whether a call with these leaves has the numbers that the site's class holds by value."""
    return len(values) == len(site.call.names) and all(
        type(values[leaf]) is type(value) and repr(values[leaf]) == repr(value)
        for leaf, value in site.call.scalars.items()
    )
