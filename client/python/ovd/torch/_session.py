"""The public functions that concern the whole process: connecting, warming, freezing and stats."""

import os
import time
from collections.abc import Callable
from typing import TypedDict

from ovd import _core
from ovd.torch import _late_start, _native, _tallies
from ovd.torch._guard.serving import registry

OPS = ("rms_norm", "rms_norm_backward", "grouped_gemm", "prenorm_gemm")


class OpStats(TypedDict):
    leased: int
    isolated: int
    reference: int
    stock: int
    reasons: dict[str, int]
    served_by: dict[str, int]


def connect(socket: str | os.PathLike[str] | None = None) -> None:
    """
    Uses the daemon at `socket`, or at the default places, and forgets all leases and any freeze.
    Only needed to change daemons. No other thread may be running an op meanwhile.
    """
    if native := _native.load():
        native.connect(socket)
        registry.reconnect()


def warm(work: Callable[[], object] | None = None, timeout: float = 120.0) -> bool:
    """
    Runs `work`, and makes each of its calls wait for its verdict. Then waits for the verdicts on
    all other shapes met so far, except those whose trials cannot run. The waits take up to
    `timeout` seconds in all. Returns False if the time ran out, if there is no daemon, or if a call
    of `work` got no verdict.
    """
    _late_start.end_wait()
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
        left, complete = native.end_warming()
    deadline = time.monotonic() + left
    with native.progress("each new shape") as show_progress:
        complete &= native.client.await_verdicts(left, show_progress)
    return registry.await_verdicts(deadline) and complete


def stats(reset: bool = False) -> dict[str, OpStats]:
    """
    Counts each op's and each guard's calls by how they ran, by kernel, and by the reason whenever
    the preferred override did not serve. A CUDA graph's replays are not counted. `reset` starts the
    counts again.
    """
    ops = {
        op: OpStats(leased=0, isolated=0, reference=0, stock=0, reasons={}, served_by={})
        for op in (*OPS, *registry.names())
    }
    for (op, route, served_by, reason), calls in _tallies.since_reset(reset).calls.items():
        ops[op][route] += calls  # type: ignore[literal-required]
        for counts, key in ((ops[op]["reasons"], reason), (ops[op]["served_by"], served_by)):
            if key:
                counts[key] = counts.get(key, 0) + calls
    return ops


def freeze() -> None:
    """
    From now on, each shape class keeps the kernel that it has, and a class with none gets no
    override. A denial still takes a kernel away.
    """
    if native := _native.load():
        registry.renew_leases()
        native.client.freeze()


def choices() -> list[str]:
    """A sorted line for each shape class that an override serves: its name, variant and keys."""
    native = _native.loaded()
    registry.renew_leases()
    return native.client.choices() if native else []


def fingerprint() -> str:
    """A hash of choices(), for ranks or runs to compare."""
    return _core.fingerprint(choices())
