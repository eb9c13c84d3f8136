"""The process's dealings with the daemon: where it is, what it has granted, and what was served."""

import hashlib
import os
import time
from collections.abc import Callable
from typing import TypedDict

from ovd.torch import _native

OPS = ("rms_norm", "rms_norm_backward", "grouped_gemm", "prenorm_gemm")
# In the order of enum ovd_route.
_ROUTES = ("stock", "leased", "isolated", "reference")
# A wait is cut into these, so that Ctrl-C is heard.
_SLICE_S = 2.0
_PAUSE_S = 0.05
# With no more time than this, libovd asks for each verdict and waits for none.
_ASK_ONLY_MS = 500


class OpStats(TypedDict):
    leased: int
    isolated: int
    reference: int
    stock: int
    reasons: dict[str, int]
    served_by: dict[str, int]


def connect(socket: str | os.PathLike[str] | None = None) -> None:
    """
    Turns to the daemon at `socket`, or at the usual places, and forgets all leases and any freeze.
    Only needed to change daemons. No other thread may be running an op meanwhile.
    """
    if native := _native.load():
        native.connect(socket)


def _await_verdicts(native: _native.Native, deadline: float) -> bool:
    while True:
        left = deadline - time.monotonic()
        status = native.await_verdicts(max(1, round(min(left, _SLICE_S) * 1000)))
        if status not in (0, _native.ERR_TIMEOUT, _native.ERR_NO_DAEMON):
            raise RuntimeError(f"ovd: {native.last_error()}")
        if status != _native.ERR_TIMEOUT or deadline - time.monotonic() < 2 * _PAUSE_S:
            return status == 0
        time.sleep(_PAUSE_S)


def warm(work: Callable[[], object] | None = None, timeout: float = 120.0) -> bool:
    """
    Runs `work`, whose calls wait for their verdicts, and then waits for those of the other shapes
    met so far whose trials can be held. The waits take up to `timeout` seconds in all. False if
    that ran out, if there is no daemon, or if a call of `work` got no verdict.
    """
    native = _native.load()
    if not native:
        if work:
            work()
        return False
    native.begin_warming(timeout)
    try:
        if work:
            work()
    finally:
        left, settled = native.end_warming()
    return _await_verdicts(native, time.monotonic() + left) and settled


def stats(reset: bool = False) -> dict[str, OpStats]:
    """
    For each op, its calls by how they ran, by the reason if the first override that applies did not
    serve, and by kernel. A CUDA graph's replays are not seen. `reset` starts the counts again.
    """
    ops = {
        op: OpStats(leased=0, isolated=0, reference=0, stock=0, reasons={}, served_by={})
        for op in OPS
    }
    if native := _native.loaded():
        for op, route, served_by, reason, calls in native.tallies():
            ops[op][_ROUTES[int(route)]] += int(calls)  # type: ignore[literal-required]
            for counts, key in ((ops[op]["reasons"], reason), (ops[op]["served_by"], served_by)):
                if key:
                    counts[key] = counts.get(key, 0) + int(calls)
        if reset:
            native.reset_tallies()
    return ops


def freeze() -> None:
    """
    From now on, each shape class is served by the kernel that it has now, and no other is served
    by an override at all. A denial still takes a kernel away.
    """
    if native := _native.load():
        native.freeze()


def choices() -> list[str]:
    """A sorted line for each shape class that an override serves: its name, variant and keys."""
    native = _native.loaded()
    if not native:
        return []
    # A lease that has been revoked is listed until its shape is asked for again.
    native.await_verdicts(_ASK_ONLY_MS)
    return sorted(set(native.choices()))


def fingerprint() -> str:
    """A hash of choices(), for ranks or runs to compare."""
    return hashlib.sha256("\n".join(choices()).encode()).hexdigest()[:16]
