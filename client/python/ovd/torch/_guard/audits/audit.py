"""
Audits a sample of guards' leased calls, in the job. Live data may be ill-conditioned, so an error
denies a class only if a careful comparison shows that the reference's own answer is steady.
"""

import contextlib
import math
import random
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ovd import _core
from ovd.torch._guard import daemon
from ovd.torch._guard.audits import audit_schedule
from ovd.torch._guard.audits.live_call import CERTAINTY, LiveCall, unobserved
from ovd.torch._guard.audits.live_window import LiveWindow
from ovd.torch._guard.calls.call_class import Call
from ovd.torch._guard.records import Args, ClassName, Kwargs, Pair, Verdict, may_change_state
from ovd.torch._guard.scripts import repro

# On a GPU, a call's data is gone by the time that its error is known. So after an error, this
# many of the class's next calls are compared carefully, whatever they cost. That is done only a few
# times for a class, and never again once ill-conditioned data has explained an error.
_CONFIRMING_CALLS, _CONFIRMATIONS = 128, 3
# One audit in this many checks gradients, in place of results.
_GRADIENT_PERIOD = 3
# The calls to skip while results are outstanding, and while the policy wants no audits.
_COLLECTING_SKIP, _IDLE_SKIP = 32, 4096
_MAX_OUTSTANDING, _MAX_REMEMBERED = 256, 16384


def _timed_event() -> Any:
    return torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]


@dataclass
class _Class:
    name: bytes
    audits: int = 0
    kept_bytes: float = math.inf  # the most that a call has been seen to leave allocated
    is_suspect: bool = False
    confirming_calls: int = 0
    confirmations_left: int = _CONFIRMATIONS


@dataclass
class _Audit:
    state: _Class
    call: ClassName
    pair: Pair
    described: Call
    device: torch.device
    notes: Mapping[str, Any]
    gradients: bool = False
    careful: bool = False
    window: LiveWindow | None = None  # in place of the whole call
    scores: Tensor | None = None  # on the host, as LiveCall gives them
    host_s: float = 0.0
    spans: list[tuple[Any, Any]] = field(default_factory=list)  # pairs of CUDA events

    @contextlib.contextmanager
    def part(self) -> Iterator[None]:
        """Hides work from the job, and times it."""
        start = time.perf_counter()
        with contextlib.ExitStack() as stack:
            stack.enter_context(unobserved())
            if self.device.type == "cuda":
                stream = torch.cuda.current_stream(self.device)
                first, last = _timed_event(), _timed_event()
                first.record(stream)
                stack.callback(last.record, stream)
                self.spans.append((first, last))
            try:
                yield
            finally:
                self.host_s += time.perf_counter() - start

    def has_error(self) -> bool:
        return self.scores is not None and any(error > 1 for error in self.scores[0].tolist())

    def wrong_output(self) -> int | None:
        """The number of the first output whose error is certain."""
        if self.scores is None or not self.careful:
            return None
        pairs = enumerate(zip(*self.scores.tolist(), strict=True))
        # A doubt of NaN leaves the error uncertain.
        return next(
            (i for i, (error, doubt) in pairs if error > 1 and error > CERTAINTY * doubt), None
        )


class Audits:
    """
    One for the process. Trouble with an audit only skips it. `report` takes a wrong call, the keys
    of its class and the verdict.
    """

    def __init__(self, report: Callable[[ClassName, str, Verdict], None]) -> None:
        self._report = report
        self._random = random.Random()
        self._classes: dict[tuple[str, ...], _Class] = {}
        self._skips: dict[ClassName, int] = {}
        self._outstanding: list[_Audit] = []
        self._collecting = threading.Lock()
        self._warned: set[str] = set()
        # A reference may itself call a guard.
        self._busy_threads: set[int] = set()
        # Those that have called each guard that has state.
        self._state_threads: dict[str, set[int]] = {}

    def run(
        self,
        pair: Pair,
        lease: daemon.Lease,
        call: Call,
        args: Args,
        kwargs: Kwargs,
        launch: Callable[[], object],
    ) -> tuple[object, int]:
        """Returns the result of `launch`, and how many equal calls need not come here."""
        share = lease.settings.audit_share
        is_wanted = share or lease.settings.audit_auto
        if not is_wanted or call.device is None or self._shares_state(pair, lease):
            return launch(), _IDLE_SKIP
        thread = threading.get_ident()
        if thread in self._busy_threads or torch._C._are_functorch_transforms_active():
            return launch(), 0
        self.collect()
        state = self._class_of(lease.call, call)
        is_due, skip = self._offer(state, lease.call, share)
        if is_due and len(self._outstanding) < _MAX_OUTSTANDING:
            live = LiveCall(pair, lease.notes, call, args, kwargs)
            audit = _Audit(state, lease.call, pair, call, call.device, lease.notes)
            self._busy_threads.add(thread)
            try:
                if not live.can_be_repeated():
                    result = launch()
                elif share:
                    result = self._run_checked(
                        audit, live, launch, lambda: pair.reference(*args, **kwargs)
                    )
                else:
                    result = self._run_sampled(audit, live, launch)
            finally:
                self._busy_threads.discard(thread)
        else:
            result = launch()
        if self._outstanding and not share:
            skip = min(skip, _COLLECTING_SKIP)
        # Under a dispatch mode every call comes here, so none may count as skipped.
        if torch._C._len_torch_dispatch_stack():
            skip = 0
        if len(self._skips) >= _MAX_REMEMBERED:
            self._skips.clear()
        self._skips[lease.call] = skip
        return result, skip

    def _shares_state(self, pair: Pair, lease: daemon.Lease) -> bool:
        """An audit puts the state back for a moment, which would undo another thread's update."""
        if not may_change_state(lease.notes):
            return False
        threads = self._state_threads.setdefault(pair.name, set())
        if len(threads) < 2 and torch._C._current_graph_task_id() < 0:
            threads.add(threading.get_ident())
        return len(threads) > 1

    def collect(self) -> None:
        """Acts on the audits that the GPU has finished."""
        if not self._outstanding or not self._collecting.acquire(blocking=False):
            return
        try:
            # If the GPU has faulted, the job will meet that error itself.
            with contextlib.suppress(RuntimeError), audit_schedule.relaxed_capture():
                while self._outstanding and self._outstanding[0].spans[-1][1].query():
                    self._conclude(self._outstanding.pop(0))
        finally:
            self._collecting.release()

    def _class_of(self, name: ClassName, call: Call) -> _Class:
        key = (name.name, name.identity, name.device, call.class_keys)
        if len(self._classes) >= _MAX_REMEMBERED:
            self._classes.clear()
        if key not in self._classes:
            self._classes[key] = _Class(" ".join(key).encode())
        return self._classes[key]

    def _offer(self, state: _Class, name: ClassName, share: float) -> tuple[bool, int]:
        """A call stands for those that were skipped before it, so it has their chances too."""
        calls = self._skips.get(name, 0) + 1
        if share:
            skip = self._random.randrange(min(int(1 / share), _IDLE_SKIP))
            return self._random.random() < share * calls, skip
        if state.confirming_calls:
            return True, 0
        return audit_schedule.offer(state.name, calls)

    def _run_sampled(self, audit: _Audit, live: LiveCall, launch: Callable[[], object]) -> object:
        is_begun = False
        with contextlib.suppress(Exception):
            if self._plan(audit, live):
                with audit.part():
                    (audit.window or live).save_inputs()
                is_begun = True
            else:
                audit_schedule.cancel(audit.state.name)
        before, _ = audit_schedule.memory_bytes(audit.device)
        result = launch()
        kept, state = audit_schedule.memory_bytes(audit.device)[0] - before, audit.state
        state.kept_bytes = max(kept, state.kept_bytes if state.kept_bytes < math.inf else 0)
        if not is_begun:
            return result
        state.audits += 1
        is_on_gpu = audit.device.type == "cuda"
        if is_on_gpu or audit.window:
            self._compare(audit, live, result, wait=not is_on_gpu)
        else:
            self._compare_until_certain(audit, live, result)
        audit.window = None
        if is_on_gpu:
            self._outstanding.append(audit)
        else:
            self._conclude(audit)
        return result

    def _plan(self, audit: _Audit, live: LiveCall) -> bool:
        """Chooses the most thorough comparison that is called for and fits. False if none does."""
        state = audit.state
        wants_gradients = state.audits % _GRADIENT_PERIOD == _GRADIENT_PERIOD - 1
        wants_gradients = wants_gradients and self._can_check_gradients(live)
        if state.confirming_calls:
            state.confirming_calls -= 1
            audit.gradients, audit.careful = wants_gradients, True
            return True
        spare = live.reserve_for_comparing(
            audit_schedule.spare_bytes(audit.device, state.kept_bytes)
        )
        for gradients in (wants_gradients, False):
            for careful in (state.is_suspect, False):
                if live.memory_needed(careful=careful, gradients=gradients) <= spare:
                    audit.gradients, audit.careful = gradients, careful
                    return True
        if state.confirmations_left:
            with unobserved():
                audit.window = LiveWindow.within(live, audit.described, spare, self._random)
        return audit.window is not None

    @staticmethod
    def _can_check_gradients(live: LiveCall) -> bool:
        in_backward = torch._C._current_graph_task_id() >= 0
        return torch.is_grad_enabled() and not in_backward and live.can_check_gradients()

    def _run_checked(
        self,
        audit: _Audit,
        live: LiveCall,
        launch: Callable[[], object],
        reference: Callable[[], object],
    ) -> object:
        """Under a share of audits: waits for the comparison, and replaces a wrong answer."""
        try:
            with audit.part():
                live.save_inputs()
        except RuntimeError:
            return launch()
        result = launch()
        self._compare_until_certain(audit, live, result)
        if audit.wrong_output() is None and self._can_check_gradients(live):
            audit.gradients, audit.careful = True, False
            self._compare_until_certain(audit, live, result)
        if not self._deny_if_wrong(audit):
            return result
        # A second call would show in the graph, or in the tensors that a checkpoint counts.
        if live.updates_graph() or torch._C._autograd._top_saved_tensors_default_hooks(False):
            with unobserved():
                live.answer_with_reference(result)
            return result
        with unobserved():
            live.restore_inputs()
        return reference()

    def _compare_until_certain(self, audit: _Audit, live: LiveCall, result: object) -> None:
        self._compare(audit, live, result, wait=True)
        if audit.has_error() and not audit.careful:
            audit.careful = True
            self._compare(audit, live, result, wait=True)

    @staticmethod
    def _compare(audit: _Audit, live: LiveCall, result: object, *, wait: bool) -> None:
        """A reference that fails, or a lack of memory, is no evidence, and leaves no scores."""
        audit.scores = None
        compare = live.compare_gradients if audit.gradients else live.compare_results
        with contextlib.suppress(Exception), audit.part():
            if audit.window:
                scores = audit.window.compare_results(result)
            else:
                scores = compare(result, careful=audit.careful)
            # A copy to the host that does not block is made into pinned memory.
            audit.scores = scores.to("cpu", non_blocking=not wait)

    def _conclude(self, audit: _Audit) -> None:
        state = audit.state
        gpu_s = sum(first.elapsed_time(last) for first, last in audit.spans) / 1000
        audit_schedule.record(state.name, audit.host_s + gpu_s)
        if not audit.has_error():
            return
        if audit.careful:
            # The error is either certain or explained.
            state.confirming_calls = state.confirmations_left = 0
            if self._deny_if_wrong(audit):
                # Those behind it would only report the class again.
                self._outstanding = [each for each in self._outstanding if each.state is not state]
        elif state.confirmations_left and not state.confirming_calls:
            state.confirmations_left -= 1
            state.is_suspect, state.confirming_calls = True, _CONFIRMING_CALLS

    def _deny_if_wrong(self, audit: _Audit) -> bool:
        index = audit.wrong_output()
        if index is None:
            return False
        output = f"{'gradient' if audit.gradients else 'result'} {index}"
        detail = (
            f"in an audit of a live call ({audit.described.text}): {output} is not the reference's"
        )
        verdict = Verdict("wrong_result", detail, live=True)
        script = repro.script(audit.pair, audit.described, None, None, verdict, (), audit.notes)
        self._report(audit.call, audit.described.class_keys, replace(verdict, script=script))
        if audit.call.name not in self._warned:
            self._warned.add(audit.call.name)
            _core.warn(
                f"ovd has found {audit.call.name} wrong {detail}. Its earlier results in this job "
                "may be wrong too. See `ovctl deny list`."
            )
        return True
