"""Lets an audit repeat a call that changes what its functions hold, and leave no trace of that."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ovd.torch._guard.checks import held_state, held_tensors
from ovd.torch._guard.checks.variables import Snapshot
from ovd.torch._guard.records import Function


class LiveState:
    """Make it before the call. `notes` are those of held_state.HeldState."""

    def __init__(self, reference: Function, notes: Mapping[str, Any]) -> None:
        self._snapshot, self._notes = held_state.snapshots(reference), notes
        self._names = set(notes["names"] or ())
        self._before = self._copy()
        self._after: Snapshot | None = None

    def _copy(self) -> Snapshot:
        snapshot = self._snapshot()
        if self._notes["names"] is None:
            self._names |= {each.name for each in snapshot.variables.values()}
        snapshot.copy_tensors(self._names)
        return snapshot

    def tensors(self) -> list[Tensor]:
        """Those that count as results."""
        found = self._snapshot().tensors(self._notes["compared"])
        return [found[path] for path in sorted(found)]

    def undo_call(self) -> None:
        self._before.restore(self._names)

    @contextlib.contextmanager
    def as_before_call(self, is_reference: bool) -> Iterator[None]:
        """
        The reference may make a rare update that its trial did not meet, to a tensor that has no
        copy. It then raises, before the write. The kernel only ever runs after it has not.
        """
        after = self._after = self._after or self._copy()
        copied = (*self._before.tensors(self._names).values(), *after.tensors(self._names).values())
        memory = set(held_tensors.storages(copied))
        others = [
            t
            for t in after.tensors().values()
            if is_reference and t.untyped_storage() not in memory
        ]
        # The job's call may have saved one for its backward pass, which a new version would fail.
        versioned = tuple(each for each in copied if not each.is_inference())
        with torch.autograd.grad_mode._unsafe_preserve_version_counter(versioned):
            try:
                self.undo_call()
                with held_tensors.read_only(others):
                    yield
            finally:
                after.restore(self._names)
