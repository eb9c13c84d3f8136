"""
The state of a guard in its trial: the variables that the reference changes from call to call, such
as a batch norm's statistics. Each call starts from the same state, and its changes are results.
"""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor

from ovd.torch._guard.checks import held_tensors
from ovd.torch._guard.checks.outcome import digest
from ovd.torch._guard.checks.passes import STATE, Key
from ovd.torch._guard.checks.variables import Snapshot, Variable, dense, distinct_elements
from ovd.torch._guard.functions import origin
from ovd.torch._guard.functions.dependencies import Dependencies
from ovd.torch._guard.records import Function, Pair

# What tells each variable's value from another, by name and then by path.
Marks = dict[str, dict[str, object]]
# Runs the reference's passes on one of two sets of inputs, in a context, and gives its results
# and gradients.
Probe = Callable[[bool, AbstractContextManager[Any]], list[Any]]

# With more names than this, the notes have None, which stands for every variable.
_MOST_NAMES = 40


def snapshots(function: Function, needs: Dependencies | None = None) -> Callable[[], Snapshot]:
    """Gives a function that takes a snapshot of what `function` holds."""
    needs = needs or Dependencies(function)
    roots = (function, *needs.functions, *needs.modules)
    return functools.partial(Snapshot, roots, functools.cache(origin.release))


def _mark(value: object) -> object:
    if (tensor := dense(value)) is not None:
        return tensor.dtype, tensor.shape, digest(tensor)
    return repr(value) if isinstance(value, int | float | str | None) else type(value)


def _marks(variables: dict[str, Variable], is_wanted: Callable[[str], bool]) -> Marks:
    """Of those whose names are wanted."""
    marks: Marks = {}
    for path, each in variables.items():
        if is_wanted(each.name):
            marks.setdefault(each.name, {})[path] = _mark(each.value)
    return marks


def _as_result(value: object) -> object:
    """None if it cannot be compared."""
    return value if isinstance(value, int | float) and type(value) is not bool else dense(value)


def _is_same(old: Variable, new: Variable | None) -> bool:
    return new is not None and new.value is old.value


class HeldState:
    def __init__(self, pair: Pair) -> None:
        needs = Dependencies(pair.reference)
        self._kernel, self._snapshot = pair.kernel, snapshots(pair.reference, needs)
        # If so, the reference must run before the kernel has changed anything.
        self.may_exist = bool(needs.run_state or self._snapshot().tensors())
        self._assigned = needs.changed_names()
        self._start: Snapshot | None = None
        # By name: the variables that are put back before each call, those of them that are
        # compared, those that build on their last value, and all that the reference has changed.
        self.names: set[str] = set()
        self.compared: set[str] = set()
        self._accumulators: set[str] = set()
        self._changed: set[str] = set()
        # Of those, the tensors that it has replaced and not written to.
        self._replaced: set[str] = set()
        # The paths of the tensors that the reference reads or returns, and of those it returns.
        self._read: set[str] = set()
        self._returned: set[str] = set()
        self._has_history = False

    def begin(self) -> None:
        """Calls start from what the functions hold now."""
        self._start = self._snapshot()
        self._start.copy_tensors(None, "cpu")

    def reset(self, zeroes: bool = False) -> None:
        """With `zeroes`, sums and averages start from zero, so that their size hides no error."""
        if not self._start or not self.names:
            return
        self._restore(self.names)
        for tensor in self._start.tensors(self._accumulators).values() if zeroes else ():
            if tensor.is_floating_point() and not tensor.requires_grad:
                distinct_elements(tensor.data).zero_()

    def _restore(self, names: Collection[str]) -> None:
        assert self._start
        self._start.restore(names)
        for tensor in self._start.tensors(names).values():
            if tensor.grad_fn and not tensor._is_view():
                tensor.detach_()

    @contextlib.contextmanager
    def kept(self, names: Collection[str] | None = None) -> Iterator[None]:
        """Undoes a block's changes to the state, or to the variables with these names."""
        names = self.names if names is None else names
        if not names:
            yield
            return
        before = self._snapshot()
        before.copy_tensors(names, "cpu")
        try:
            yield
        finally:
            before.restore(names)

    def compare(self, names: Collection[str]) -> None:
        """Takes these variables for state too."""
        self.names.update(names)
        self.compared.update(names)

    def all_names(self) -> set[str]:
        return {each.name for each in self._snapshot().variables.values()}

    def results(self, when: str = "") -> dict[Key, Any]:
        found = {
            Key(STATE, f"the held variable {path}{when}"): result
            for path, each in (self._snapshot().variables.items() if self.compared else ())
            if each.name in self.compared and (result := _as_result(each.value)) is not None
        }
        self._has_history |= any(getattr(each, "grad_fn", None) for each in found.values())
        return found

    @contextlib.contextmanager
    def other_changes(self) -> Iterator[set[str]]:
        """Around the reference. Collects the names that it has not been seen to change before."""
        found: set[str] = set()
        old = self._snapshot().variables
        before = _marks(old, lambda name: name not in self._changed)
        yield found
        new = self._snapshot().variables
        after = _marks(new, lambda name: name not in self._changed)
        found.update(name for name in before | after if before.get(name) != after.get(name))
        kept = {each.name for path, each in old.items() if _is_same(each, new.get(path))}
        self._replaced |= found - kept

    @contextlib.contextmanager
    def stray_writes(self) -> Iterator[dict[str, str]]:
        """Around the kernel. Collects the tensors that it changes and the reference only reads,
        as names by path, and puts them back."""
        caches = self._replaced - self.names
        snapshot = self._snapshot() if self._read else None
        watched = {
            path: (each, _mark(each.value))
            for path, each in (snapshot.variables.items() if snapshot else ())
            if path in self._read and (each.name not in self._changed or each.name in caches)
        }
        strays: dict[str, str] = {}
        yield strays
        now = self._snapshot().variables if watched else {}
        for path, (old, mark) in watched.items():
            new = now.get(path, old)
            # The kernel may make a cache anew, or a longer table.
            has_grown = getattr(old.value, "shape", None) != getattr(new.value, "shape", None)
            is_anew = has_grown or (old.name in caches and not _is_same(old, new))
            if not is_anew and _mark(new.value) != mark:
                strays[path] = old.name
        if strays:
            self._restore(set(strays.values()))

    def study(self, probe: Probe) -> None:
        """Runs the reference before the kernel's first call, to learn what it reads and changes."""
        with self.other_changes() as names:
            try:
                probe(False, contextlib.nullcontext())
            except Exception:
                self._restore(self.all_names())
                raise
        self.learn(names, probe)

    def _note_uses(self, probe: Probe) -> None:
        reads, returned = held_tensors.Reads(), []
        # Watching a function's ops can make it fail, which is not its fault.
        with contextlib.suppress(Exception):
            returned = held_tensors.storages(probe(False, reads))
        memory = {path: each.untyped_storage() for path, each in self._snapshot().tensors().items()}
        self._returned |= {path for path, each in memory.items() if each in returned}
        self._read |= self._returned | {p for p, each in memory.items() if each in reads.storages}

    def learn(self, names: set[str], probe: Probe) -> None:
        """Tells the state, among the variables that the reference has changed, from its caches."""

        def after(*inputs: bool) -> Marks:
            self._restore(self.names | names)
            for are_other in inputs:
                probe(are_other, contextlib.nullcontext())
            return _marks(self._snapshot().variables, names.__contains__)

        if not names:
            self.reset()
            self._note_uses(probe)
            return
        self._changed |= names
        own, again, other, second = after(False), after(False), after(True), {}
        # A cache of keys and values may have no room for a second call.
        with contextlib.suppress(RuntimeError, IndexError, AssertionError, ValueError):
            second = after(True, False)
        self._restore(self.names | names)
        self._note_uses(probe)

        snapshot, shared = self._snapshot(), self._shared_names()
        without_tensors = {name for name in names if not snapshot.tensors([name])}
        for name in names:
            accumulates = second.get(name) != own.get(name)
            follows_data = other.get(name) != own.get(name)
            paths = snapshot.tensors([name]).keys()
            # What NumPy reads cannot be seen.
            is_read = any(
                p in self._read or not isinstance(snapshot.variables[p].value, Tensor)
                for p in paths
            )
            if name in without_tensors:
                is_timer = again.get(name) != own.get(name)
                is_compared = name in shared and follows_data and not is_timer
                self.names.update([name] if accumulates and name in shared else [])
            elif name in shared:
                is_compared = accumulates or follows_data or not is_read
            else:
                # What only the reference has, and the call itself uses up, is a workspace.
                is_compared = not (paths & self._returned if accumulates else is_read)
            if is_compared:
                self.compare([name])
                self._accumulators.update([name] if accumulates else [])
        # A flag or a position belongs to the tensors that change with it.
        if self.compared & names:
            self.names |= without_tensors

    def _shared_names(self) -> set[str]:
        """Of the variables that the kernel can reach too."""
        theirs, ours = snapshots(self._kernel)(), self._snapshot()
        places = {(id(each.holder), each.name) for each in theirs.variables.values()}
        memory = {each.untyped_storage().data_ptr() for each in theirs.tensors().values()} - {0}
        tensors = ours.tensors()
        return {
            each.name
            for path, each in ours.variables.items()
            if (id(each.holder), each.name) in places
            or (path in tensors and tensors[path].untyped_storage().data_ptr() in memory)
        }

    def notes(self) -> dict[str, Any]:
        """
        For the job, and for the script of a denial. It is empty if the reference holds no tensor
        and has no state. `names` also has what the code assigns to on paths that were not taken.
        """
        unmet = self._assigned - self._changed
        names = self.names | (unmet & self._shared_names() if unmet else set())
        snapshot = self._snapshot()
        if not names and not snapshot.tensors():
            return {}
        return {
            "names": sorted(names) if len(names) <= _MOST_NAMES else None,
            "compared": sorted(self.compared)[:_MOST_NAMES],
            "changes": bool(self.names),
            "bytes": sum(each.nbytes for each in snapshot.tensors(names).values()),
            "has_history": self._has_history,
        }
