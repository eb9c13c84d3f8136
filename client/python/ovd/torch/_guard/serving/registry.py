"""The guards of a process, their counts and their session. It is quick to import."""

import ctypes
import os
import threading
import weakref
from typing import TYPE_CHECKING, Any, Protocol

from ovd.torch import _native
from ovd.torch._guard.records import Args, Kwargs, Pair

if TYPE_CHECKING:
    from ovd.torch._guard.serving.session import Session


class Member(Protocol):
    """What the functions of the whole process ask of each guard."""

    def forget(self) -> None: ...
    def renew_leases(self) -> None: ...
    def await_verdicts(self, deadline: float) -> bool: ...


_lock = threading.Lock()
_session: "Session | None" = None
_members: "weakref.WeakSet[Member]" = weakref.WeakSet()
_names: dict[str, None] = {}
_tallies: dict[tuple[str, str, str], ctypes.c_uint64] = {}
_is_unguarded = False


def unguard_all() -> None:
    """For a process that holds trials. Every guard in it is its plain kernel."""
    global _is_unguarded
    _is_unguarded = True


def is_unguarded() -> bool:
    return _is_unguarded


def add(member: Member) -> None:
    with _lock:
        _members.add(member)


def _all_members() -> list[Member]:
    with _lock:
        return list(_members)


def session() -> "Session | None":
    """None if the shim cannot be loaded."""
    global _session
    if not _session and (native := _native.load()):
        from ovd.torch._guard.serving.session import Session

        with _lock:
            _session = _session or Session(native)
    return _session


def reconnect() -> None:
    """Call this once the process has a new client."""
    if _session:
        _session.reconnect()
    _forget()


def _forget() -> None:
    for member in _all_members():
        member.forget()


def _start_afresh_in_child() -> None:
    global _lock
    _lock = threading.Lock()
    if _session:
        _session.start_afresh()
    _forget()
    for count in _tallies.values():
        count.value = 0


os.register_at_fork(after_in_child=_start_afresh_in_child)


def renew_leases() -> None:
    """Asks again for each lease that has been revoked, so that the ledger is up to date."""
    for member in _all_members():
        member.renew_leases()


def await_verdicts(deadline: float) -> bool:
    """Waits for the classes met so far, until that time.monotonic(). False if some are pending."""
    return sum(not member.await_verdicts(deadline) for member in _all_members()) == 0


def add_name(name: str) -> None:
    _names[name] = None


def names() -> list[str]:
    return list(_names)


def tally(name: str, route: str, reason: str) -> ctypes.c_uint64:
    """The count of a guard's calls that ended so. It is never freed, so the shim may keep it."""
    add_name(name)
    return _tallies.setdefault((name, route, reason), ctypes.c_uint64())


def run_unguarded(pair: Pair, is_library: bool, reason: str, args: Args, kwargs: Kwargs) -> Any:
    """Serves a call that can have no verdict."""
    tally(pair.name, "stock" if is_library else "reference", reason).value += 1
    return (pair.kernel if is_library else pair.reference)(*args, **kwargs)


def tallies(reset: bool) -> list[tuple[str, str, str, str, int]]:
    """Each count that is not 0, after its guard's name, route, kernel and reason."""
    if _session:
        _session.audits.collect()
    rows = []
    for (name, route, reason), count in list(_tallies.items()):
        if count.value:
            served_by = {"reference": "reference", "stock": ""}.get(route, name)
            rows.append((name, route, served_by, reason, count.value))
        if reset:
            count.value = 0
    return rows
