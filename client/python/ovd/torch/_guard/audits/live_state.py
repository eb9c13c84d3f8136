"""Lets an audit repeat a call that changes what its functions hold, and leave no trace of that."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ovd.torch._guard.checks import held_state
from ovd.torch._guard.checks.variables import Snapshot
from ovd.torch._guard.records import Function

# Other tensors up to this size are put back too, since the trial may not have met a rare update.
_SMALL_BYTES = 1 << 20


class LiveState:
    """Make it before the call. `notes` are those of held_state.HeldState."""

    def __init__(self, reference: Function, notes: Mapping[str, Any]) -> None:
        self._snapshot, self._notes = held_state.snapshots(reference), notes
        self._before = self._snapshot()
        self._names = set(notes["names"])
        self._add_names(self._before)
        self._before.copy_tensors(self._names)
        self._after: Snapshot | None = None

    def _add_names(self, snapshot: Snapshot) -> None:
        variables = snapshot.variables
        if not self._notes["names"]:
            self._names |= {each.name for each in variables.values()}
        tensors = snapshot.tensors().items()
        large = {variables[path].name for path, each in tensors if each.nbytes > _SMALL_BYTES}
        self._names |= {variables[p].name for p, each in tensors if not each.requires_grad} - large

    def tensors(self) -> list[Tensor]:
        """Those that count as results."""
        found = self._snapshot().tensors(self._notes["compared"])
        return [found[path] for path in sorted(found)]

    def undo_call(self) -> None:
        self._before.restore(self._names)

    @contextlib.contextmanager
    def as_before_call(self) -> Iterator[None]:
        if not self._after:
            after = self._snapshot()
            if not self._notes["names"]:
                self._add_names(after)
            after.copy_tensors(self._names)
            self._after = after
        held = (*self._before.tensors().values(), *self._after.tensors().values())
        # The job's call may have saved one for its backward pass, which a new version would fail.
        versioned = tuple(each for each in held if not each.is_inference())
        with torch.autograd.grad_mode._unsafe_preserve_version_counter(versioned):
            try:
                self.undo_call()
                yield
            finally:
                self._after.restore(self._names)
