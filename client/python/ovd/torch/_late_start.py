"""
Lets a job run while the shim is being compiled, and turns ovd on once it is ready.

That must not happen between a forward pass and its recomputation, or from another thread. So the
job's own calls do it: those of patched modules, and its optimizer's steps.
"""

import functools
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from ovd import _connection
from ovd.torch import _build, _bypasses, _native, _ops

_CHECK_INTERVAL_S = 0.25
_WHY = "ovd was still compiling its shim, which it does once for each PyTorch"
_ADVICE = "Run the job again to have it served from its start."


class _Pending(NamedTuple):
    turn_on: Callable[[_native.Native], None]
    give_up: Callable[[str], None]


_pending: _Pending | None = None
_next_check = 0.0


def _finish() -> None:
    """Waits for the shim if need be."""
    global _pending
    pending, _pending = _pending, None
    if not pending:
        return
    if native := _native.load(pending.give_up):
        pending.turn_on(native)


@functools.cache
def _policy_waits() -> bool:
    explained = _connection.ask_ovctl("explain", "rms_norm", "m=1", "n=64")
    return bool(explained.get("settings", {}).get("first_call") == "wait")


def _finish_if_built() -> None:
    global _next_check
    if time.monotonic() >= _next_check:
        _next_check = time.monotonic() + _CHECK_INTERVAL_S
        if not _build.is_building():
            _finish()


def _after_optimizer_step(*_: object) -> None:
    if not torch.compiler.is_compiling() and _pending:
        _finish_if_built()


def begin(turn_on: Callable[[_native.Native], None], give_up: Callable[[str], None]) -> bool:
    """Calls one of the two functions, now or later. False if ovd has given up already."""
    global _pending
    _pending = _Pending(turn_on, give_up)
    try:
        is_built = _build.start()
    except OSError:
        # Loading meets the same error, and puts it into words.
        is_built = True
    if is_built:
        _finish()
    else:
        register_optimizer_step_post_hook(_after_optimizer_step)
    return not _native.problem()


def cancel() -> None:
    """Keeps the hooks off. Patched modules still begin to use the shim when it is ready."""
    global _pending
    _pending = _pending and _pending._replace(turn_on=lambda _: None)


def is_pending() -> bool:
    return _pending is not None


def shim_for_call(op: str) -> _native.Native | None:
    """
    For a call that has stock code to run if this returns None. A call whose bits must be repeatable
    waits for the shim, since a repeat might come after that is ready.
    """
    if _pending:
        if _ops.may_recompute() or torch.are_deterministic_algorithms_enabled() or _policy_waits():
            _finish()
        else:
            _finish_if_built()
    if not _pending:
        return _native.load()
    _bypasses.count(op, "", _WHY, _ADVICE)
    return None
