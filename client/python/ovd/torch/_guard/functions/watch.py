"""
Notices when a kernel is no longer the one that was identified, because the job has changed one of
its settings. shim/guard_watch.cpp checks them before each call, and comes here after a change.

Each set of values is a state, with an identity and a dispatcher of its own. States are kept, so a
job may go back and forth between them.
"""

import ctypes
import dataclasses
import functools
import itertools
import threading
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ovd import _core
from ovd.torch import _native
from ovd.torch._guard.checks import held_state
from ovd.torch._guard.functions import earlier_values, sending, wrappers
from ovd.torch._guard.functions.earlier_values import EarlierValues
from ovd.torch._guard.functions.settings import Description, Kind, Setting, Settings
from ovd.torch._guard.records import Args, Function, GuardError, Kwargs, Pair
from ovd.torch._guard.serving import registry

# Each call checks at most this many settings, and a few of the others in turn. It checks the minor
# ones too if there are few in all.
_MOST_CHECKS, _FEW_CHECKS = 96, 32
# A setting that has had more values than this is data, and must not cost a trial each time. The
# keys are kinds of Description.
_MOST_VALUES = {"float": 3, "size": 4}
_MOST_OTHER_VALUES = 16
# So is an integer that has had more than this many in equal steps,
_MOST_COUNTED_VALUES = 5
# and any setting that has had all the settings listed again this often.
_MOST_CHANGES = 256
# Several settings may have few values each, and many together. Once there have been this many
# states, any that changes is data. Those that come of new code do not count.
_MOST_STATES = 32
_MOST_SWITCHES = 1024

# A thread, and one of the numbers that autograd gives to its nodes.
Node = tuple[int, int]
# Takes a call's args and kwargs, and whether to wait for a trial. Tells if the kernel is proven.
IsProven = Callable[[Args, Kwargs, bool], bool]


class _Check(ctypes.Structure):
    """This and the next two are structs of shim/guard_watch.h and guard_watch.cpp."""

    _fields_ = (
        ("holder", ctypes.py_object),
        ("key", ctypes.py_object),
        ("value", ctypes.py_object),
        ("position", ctypes.c_ssize_t),
        ("tensor", ctypes.c_uint64),
        ("kind", ctypes.c_int32),
    )


class _Checks(ctypes.Structure):
    _fields_ = (
        ("checks", ctypes.POINTER(_Check)),
        ("always", ctypes.c_int64),
        ("count", ctypes.c_int64),
        ("turn", ctypes.c_int64),
        ("call", ctypes.py_object),
        ("can_be_put_back", ctypes.c_int32),
        ("may_hold_outputs", ctypes.c_int32),
    )


class _Current(ctypes.Structure):
    _fields_ = (
        ("state", ctypes.POINTER(_Checks)),
        ("handle", ctypes.py_object),
        ("thread", ctypes.c_uint64),
        ("first_node", ctypes.c_uint64),
        ("hooks", ctypes.c_void_p),
    )


def _check(setting: Setting) -> _Check:
    _, value, kind, holder, key, *_ = setting
    position = value if kind in (Kind.DICT_SIZE, Kind.LENGTH) else key if kind == Kind.INDEX else 0
    is_tensor = isinstance(value, torch.Tensor)
    return _Check(holder, key, type(value) if is_tensor else value, position, is_tensor, kind)


class _Armed:
    """The checks for the values that a state's settings have now."""

    def __init__(self, call: Function, settings: Settings, pair: Pair) -> None:
        listed = sorted(settings.all, key=lambda each: each.is_minor)
        major = sum(not each.is_minor for each in listed)
        always = len(listed) if len(listed) <= _FEW_CHECKS else min(major, _MOST_CHECKS)
        self._paths, self._pair = [each.path for each in listed], pair
        # Of the others, it is not known which values a call had.
        self._kept = [earlier_values.kept(each) for each in listed[:always]]
        array = (_Check * len(listed))(*map(_check, listed))
        self.checks = _Checks(array, always, len(listed), 0, call, any(self._kept), True)
        _native.require().shim.ovd_torch_complete_checks(ctypes.byref(self.checks))

    def _find_change(self, start: int) -> int:
        return int(_native.require().shim.ovd_torch_find_change(ctypes.byref(self.checks), start))

    def change(self) -> str | None:
        """The path of a setting that has another value now."""
        index = self._find_change(0)
        return self._paths[index] if index >= 0 else None

    def changed(self) -> list[Setting]:
        """Those that can be put back, with their earlier values."""
        found, index = [], -1
        while 0 <= (index := self._find_change(index + 1)) < len(self._kept):
            found.append(self._kept[index])
        return list(filter(None, found))

    @functools.cached_property
    def _read_later(self) -> set[tuple[object, ...]]:
        return earlier_values.read_in_backward_pass(self._pair.reference)

    def before_backward(self) -> EarlierValues:
        """For shim/guard_watch_backward.cpp, which withdraws them."""
        values = EarlierValues(
            lambda: [
                each
                for each in self.changed()
                if earlier_values.place(each) not in self._read_later
            ]
        )
        values.apply()
        return values

    @functools.cached_property
    def _snapshot(self) -> Callable[[], Any]:
        return held_state.snapshots(self._pair.kernel)

    def held_outputs(self, first_node: int) -> list[torch.Tensor]:
        """What a call has left in variables, such as a loss. If nothing, it is not asked again."""
        held = [each.value for each in self._snapshot().variables.values()]
        found = [
            each
            for each in held
            if isinstance(each, torch.Tensor)
            and each.grad_fn
            and each.grad_fn._sequence_nr() >= first_node
        ]
        self.checks.may_hold_outputs = bool(found)
        return found


class _Handle(weakref.ref[_Armed]):
    """
    Autograd's graphs hold this, and the _Watch keeps its _Armed for as long. If they held that
    themselves, a module that keeps its result would be in a cycle that the collector cannot see.
    """


class _State:
    """`call` serves the guard while its settings fit `descriptions`."""

    def __init__(self, call: Function, is_proven: IsProven, settings: Settings) -> None:
        self.call, self.is_proven, self.descriptions = call, is_proven, settings.descriptions
        self.tensors: list[weakref.ref[torch.Tensor]] = []
        self.handle: _Handle | None = None
        # The last that it had, for as long as an autograd graph holds that.
        self.last_armed: Callable[[], _Armed | None] = lambda: None


class _Switch(NamedTuple):
    """The end of a state's use. Autograd made nodes from `node` on under the next."""

    node: Node
    state: _State
    is_within_checkpoint: bool


def _is_counting(values: list[int]) -> bool:
    steps = [b - a for a, b in itertools.pairwise(values)][-_MOST_COUNTED_VALUES:]
    return len(steps) == _MOST_COUNTED_VALUES and len(set(steps)) == 1


def _is_recomputing() -> bool:
    """Whether a checkpoint that is not reentrant is running its function again."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return bool(hooks) and "_recomputation_hook" in getattr(hooks[0], "__qualname__", "")


# In this thread's `watch`, one that is waiting for around() to give it a new state's `call`.
_starting = threading.local()


class _Watch:
    """A guard's states, until the process forks or turns to another daemon."""

    def __init__(
        self, pair: Pair, changes: Counter[str], after_change: Callable[[], Function]
    ) -> None:
        self._pair, self.changes, self._after_change = pair, changes, after_change
        self._states: list[_State] = []  # the latest to be used is first
        self._switches: deque[_Switch] = deque(maxlen=_MOST_SWITCHES)
        self._values: defaultdict[str, list[Description]] = defaultdict(list)
        self._count = 1  # of the states so far, without those that came of new code
        self._current = _Current()
        self._armed: weakref.WeakKeyDictionary[_Handle, _Armed] = weakref.WeakKeyDictionary()

    def settings(self) -> Settings:
        data = {path for path, count in self.changes.items() if count >= _MOST_CHANGES}
        return Settings((self._pair.kernel, self._pair.reference), data.__contains__)

    def add(self, call: Function, is_proven: IsProven, settings: Settings) -> None:
        self._arm(_State(call, is_proven, settings), settings)

    def function(self, checks: bool = True) -> Function:
        """Without `checks`, it takes the settings to be those of the current state."""
        make = _native.require().shim.ovd_torch_new_watch_function
        held = (self._current, self._on_change, earlier_values.unpack_with_later_values)
        made: Function = make(ctypes.py_object(held), checks)
        return made

    def _arm(self, state: _State, settings: Settings) -> None:
        armed = _Armed(state.call, settings, self._pair)
        state.handle, state.last_armed = _Handle(armed), weakref.ref(armed)
        state.tensors = [weakref.ref(each) for each in settings.tensors]
        self._armed[state.handle] = armed
        self._use(state, state.handle)
        # Checks hold what they compare, and must not keep a replaced module's weights.
        held = set(map(id, settings.tensors))
        for each in self._states[1:]:
            tensors = (tensor() for tensor in each.tensors)
            if any(tensor is not None and id(tensor) not in held for tensor in tensors):
                each.handle = None

    def _use(self, state: _State, handle: _Handle) -> None:
        self._current.state = ctypes.pointer(self._armed[handle].checks)
        self._current.handle = handle
        states = [state, *(each for each in self._states if each is not state)]
        for each in states[_MOST_STATES:]:
            each.handle = None
        self._states = states[:_MOST_STATES]

    def _on_change(
        self, args: Args, kwargs: Kwargs, next_node: Node, running_node: Node, is_within: int
    ) -> Any:
        if _is_recomputing():
            return self._recompute(self._recomputer(running_node), args, kwargs)
        last = self._states[0]
        is_known = self._use_unchanged() or self._use_alike()
        if not is_known or self._states[0] is not last:
            self._switches.append(_Switch(next_node, last, bool(is_within)))
            self._current.thread, self._current.first_node = next_node
        return (self.function(checks=False) if is_known else self._start())(args, kwargs)

    def _use_unchanged(self) -> bool:
        """Turns to a state whose settings hold the very values that they did."""
        for state in self._states:
            if (handle := state.handle) and self._armed[handle].change() is None:
                self._use(state, handle)
                return True
        return False

    def _use_alike(self) -> bool:
        """Turns to a state whose settings hold equal values, but for those that are data."""
        last = self._states[0]
        if path := last.handle and self._armed[last.handle].change():
            self.changes[path] += 1
        settings = self.settings()
        before, now = last.descriptions, settings.descriptions
        changed = {path: each for path, each in now.items() if before.get(path, each) != each}
        if data := [path for path in changed if self._is_data(path, before[path], now[path])]:
            self.changes.update(dict.fromkeys(data, _MOST_CHANGES))
            settings = self.settings()
        for state in self._states:
            if self._fits(state, settings.descriptions):
                self._arm(state, settings)
                return True
        self._count += all(each.kind != "code" for each in changed.values())
        return False

    def _is_data(self, path: str, old: Description, new: Description) -> bool:
        """Notes a setting's change, and tells whether it has shown the setting to be data."""
        if new.kind == "code":
            return False
        values = self._values[path]
        values += [each for each in (old, new) if each not in values]
        alike: list[Any] = [each.detail for each in values if each.kind == new.kind]
        return (
            len(alike) > _MOST_VALUES.get(new.kind, _MOST_OTHER_VALUES)
            or (new.kind == "int" and _is_counting(alike))
            or self._count >= _MOST_STATES
        )

    def _fits(self, state: _State, now: dict[str, Description]) -> bool:
        gone = state.descriptions.keys() - now.keys()
        return now.items() <= state.descriptions.items() and all(map(self._is_beyond_data, gone))

    def _is_beyond_data(self, path: str) -> bool:
        starts = itertools.accumulate(path.split("/"), lambda start, name: f"{start}/{name}")
        return any(self.changes[each] >= _MOST_CHANGES for each in starts)

    def _start(self) -> Function:
        """Turns to a new state, and gives what serves its first call."""
        try:
            sending.check(self._pair)
        except GuardError as error:
            # The job may be far along, and the reference gives the same results.
            _core.warn(
                f"{error}. A setting of {self._pair.name} has changed, so its reference runs"
            )
            serve = functools.partial(registry.run_unguarded, self._pair, False, "unsupported")
            self.add(serve, lambda *_: False, self.settings())
            return serve
        _starting.watch = self
        try:
            return self._after_change()
        finally:
            _starting.watch = None

    def _recompute(self, state: _State, args: Args, kwargs: Kwargs) -> Any:
        """
        A job may change a setting for its recomputations on purpose. But the kernel cannot give
        way to the reference here, so it gets the new values only if it is proven with them.
        """
        armed = state.last_armed()
        if (
            not armed
            or not armed.changed()
            or not state.is_proven(args, kwargs, False)
            or self._is_proven(args, kwargs)
        ):
            return state.call(args, kwargs)
        _core.warn(
            f"ovd: {self._pair.name} is not proven with the settings that have changed since its "
            "forward pass, so a checkpoint recomputes it with the earlier ones"
        )
        values = EarlierValues(armed.changed)
        values.apply()
        try:
            return state.call(args, kwargs)
        finally:
            values.withdraw()

    def _is_proven(self, args: Args, kwargs: Kwargs) -> bool:
        """With the settings as they are now. The current state stays."""
        last, handle = self._states[0], self._current.handle
        if not self._use_unchanged() and not self._use_alike():
            self._start()
        state = self._states[0]
        if state is not last:
            self._use(last, handle)
        return state.is_proven(args, kwargs, True)

    def _recomputer(self, running_node: Node) -> _State:
        """
        The state that served a checkpoint's forward pass, since another's might save other tensors.
        A function that changes a setting between its calls does so again when it is recomputed.
        """
        (thread, number), states = running_node, [self._states[0]]
        for (its_thread, first), state, is_within_checkpoint in reversed(list(self._switches)):
            if its_thread != thread:
                continue
            if first > number:
                states = [state]
            elif is_within_checkpoint:
                states.append(state)
            else:
                break
        if len(states) > 1:
            now = self.settings().descriptions.items()
            states.sort(key=lambda state: not now <= state.descriptions.items())
        return states[0]


def unadapted(pair: Pair) -> Pair:
    """A user's guard of a library's function takes the place of the adapter's."""
    return dataclasses.replace(pair, kernel=wrappers.unadapted(pair.kernel))


def around(
    call: Function,
    is_proven: IsProven,
    pair: Pair,
    changes: Counter[str],
    after_change: Callable[[], Function],
) -> Function:
    """
    Gives a function that calls `call` while the pair's settings stay as they are. For values that
    are new it calls `after_change`, which is to come here again with another `call`, and give the
    result. Those take a call's args and kwargs. `changes` lasts as long as the guard, and counts
    changes by path.
    """
    watch: _Watch | None = getattr(_starting, "watch", None)
    is_first = not watch or watch.changes is not changes
    if not watch or is_first:
        watch = _Watch(pair, changes, after_change)
    settings = watch.settings()
    if is_first and not settings.all:
        return call
    watch.add(call, is_proven, settings)
    return watch.function()
