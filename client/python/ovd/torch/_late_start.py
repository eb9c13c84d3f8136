"""
Lets a job run while the shim is being compiled, and turns ovd on once it is ready.

That must not happen between a forward pass and its recomputation, or from a thread of ovd's. So the
job's own calls do it: those of patched modules, and its optimizer's steps. In a job that uses
checkpoints, only the steps do.
"""

import contextlib
import functools
import time
import weakref
from collections.abc import Callable

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from ovd import _connection
from ovd.torch import _build, _bypasses, _native, _ops

_CHECK_INTERVAL_S = 0.25
# Hooks for saved tensors that outlive this many steps are not those of a checkpoint.
_MAX_STEPS_OF_CHECKPOINT = 16
_FAILURE_CHARACTERS = 200


@functools.cache
def _policy_waits() -> bool:
    explained = _connection.ask_ovctl("explain", "rms_norm", "m=1", "n=64")
    return bool(explained.get("settings", {}).get("first_call") == "wait")


def _excuse() -> tuple[str, str]:
    """Why calls bypass ovd meanwhile, and advice. A short job is gone before its compile fails."""
    if failure := " ".join(_build.last_failure().split())[-_FAILURE_CHARACTERS:]:
        return (
            f"ovd was compiling its shim again, after this failure: {failure}",
            "To see the whole error, run `python -c 'import ovd.torch; ovd.torch.enable()'`.",
        )
    return (
        "ovd was still compiling its shim, which it does once for each PyTorch",
        "Run the job again to have it served from its start.",
    )


class _Pending:
    def __init__(
        self, turn_on: Callable[[_native.Native], None], give_up: Callable[[str], None]
    ) -> None:
        self.turn_on, self._give_up = turn_on, give_up
        self._excuse = _excuse()
        self._next_check = 0.0
        self._has_checkpoints = False
        # A checkpoint that is not reentrant can be recomputed for as long as its hook lives.
        self._unpack_hooks: weakref.WeakSet[object] = weakref.WeakSet()
        self._steps_held_up = 0

    def finish(self) -> None:
        """Waits for the shim if need be."""
        global _pending
        _pending = None
        if native := _native.load(self._give_up):
            self.turn_on(native)

    def _is_built(self) -> bool:
        if time.monotonic() < self._next_check:
            return False
        if not _build.is_building():
            return True
        self._next_check = time.monotonic() + _CHECK_INTERVAL_S
        return False

    def after_step(self) -> None:
        if self._is_built() and not _ops.may_recompute():
            self._steps_held_up += 1
            if not self._unpack_hooks or self._steps_held_up > _MAX_STEPS_OF_CHECKPOINT:
                self.finish()

    def before_call(self, op: str) -> None:
        if not self._has_checkpoints and (
            torch.are_deterministic_algorithms_enabled() or _policy_waits() or self._is_built()
        ):
            self.finish()
            return
        self._has_checkpoints |= _ops.may_recompute()
        if hooks := torch._C._autograd._top_saved_tensors_default_hooks(False):
            with contextlib.suppress(TypeError):
                self._unpack_hooks.add(hooks[1])
        _bypasses.count(op, "", *self._excuse)


_pending: _Pending | None = None


def _after_optimizer_step(*_: object) -> None:
    if not torch.compiler.is_compiling() and (pending := _pending):
        pending.after_step()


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
        _pending.finish()
    else:
        register_optimizer_step_post_hook(_after_optimizer_step)
    return not _native.problem()


def cancel() -> None:
    """Keeps the hooks off. Patched modules still begin to use the shim when it is ready."""
    if _pending:
        _pending.turn_on = lambda _: None


def end_wait() -> None:
    """For warm(), whose work must reach ovd, and which a job calls between its steps."""
    if pending := _pending:
        pending.finish()


def is_pending() -> bool:
    return _pending is not None


def shim_for_call(op: str) -> _native.Native | None:
    """For a call that has stock code to run if this returns None."""
    if pending := _pending:
        pending.before_call(op)
    return None if _pending else _native.load()
