"""
The fork server: a job's interpreter with PyTorch imported, and CUDA not started. It takes the
daemon's turn for each trial, forks a worker to hold it, and reports the verdict.

It has one thread, so that it can fork. Trials and isolated calls each have a queue, which a
generator serves.
"""

import contextlib
import gc
import os
import resource
import signal
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from ovd.torch._guard import daemon
from ovd.torch._guard.checks import other_classes
from ovd.torch._guard.records import ClassName, Verdict
from ovd.torch._guard.serving import registry
from ovd.torch._guard.workers import channel, imports, procfs, reaper
from ovd.torch._guard.workers.channel import Channel
from ovd.torch._guard.workers.messages import Cancel, Done, Hurry, Ready, Request, Task, Unforkable
from ovd.torch._guard.workers.supervision import TICK_S, Outcome, Steps, Worker

_MAX_INTERRUPTIONS = 3
# How long a worker is kept after its last trial, and after its last isolated call.
_TRIAL_LINGER_S, _ISOLATED_LINGER_S = 1.0, 300.0
# The turn is extended by the first, this often.
_TURN_S, _EXTEND_EVERY_S = 20.0, 1.0
_SCRIPT_TIMEOUT_S = 20.0
_MAX_PROOFS = 4096


@dataclass(eq=False)
class _Entry:
    request: Request
    descriptors: list[int]


@dataclass
class _Kept:
    """A worker that may take further tasks, with the identity of each guard that it has loaded."""

    worker: Worker
    identities: dict[str, str]
    expiry: float = 0.0


class _Server:
    def __init__(self, job: Channel, preloads: bool) -> None:
        self._job, self._preloads = job, preloads
        self._trials: list[_Entry] = []
        self._calls: list[_Entry] = []
        self._trial_steps = self._serve(self._trials, self._hold_trial)
        self._call_steps = self._serve(self._calls, self._run_call)
        # By whether they run isolated calls, and by their GPU.
        self._kept: dict[tuple[bool, int | None], _Kept] = {}
        # The notes of the classes that were proven here, which the job may not know of yet.
        self._proofs: dict[ClassName, dict[str, Any]] = {}
        self._to_import = list(imports.COMMON)

    def run(self) -> None:
        """Raises EOFError or OSError once the job has gone."""
        self._preload()
        self._job.send(Ready())
        while True:
            self._read_requests()
            descriptors = [*next(self._call_steps), *next(self._trial_steps)]
            self._retire_workers()
            is_busy = bool(self._trials or self._calls)
            if not is_busy and self._to_import:
                self._preload()
            timeout_s = TICK_S if is_busy else _TRIAL_LINGER_S / 4 if self._kept else None
            channel.wait([self._job.fileno(), *descriptors], timeout_s)

    def _preload(self) -> None:
        if self._preloads:
            imports.import_all(self._to_import)
            if imports.has_started_cuda():
                self._job.send(Unforkable())
                raise EOFError
        self._to_import.clear()
        # A worker's collections would otherwise copy every page, and could outlast a deadline.
        gc.freeze()

    def _read_requests(self) -> None:
        while received := self._job.receive():
            match received[0]:
                case Request() as request:
                    queue = self._calls if request.isolated else self._trials
                    queue.append(_Entry(request, received[1]))
                    request.environment.apply()
                case Hurry(number):
                    for entry in self._trials:
                        if entry.request.id == number:
                            entry.request = replace(entry.request, job_waits=True)
                case Cancel():
                    self._trial_steps.close()
                    while self._trials:
                        channel.close_all(self._trials.pop().descriptors)
                    self._trial_steps = self._serve(self._trials, self._hold_trial)
                    for kept in self._kept.values():
                        kept.expiry = 0.0

    def _serve(self, queue: list[_Entry], handle: Callable[[_Entry], Steps[None]]) -> Steps[None]:
        while True:
            if not queue:
                yield ()
                continue
            entry = max(queue, key=lambda each: each.request.job_waits)
            yield from handle(entry)
            queue.remove(entry)
            channel.close_all(entry.descriptors)

    # ---- Workers ----

    def _close_inherited(self) -> None:
        self._job.close()
        for entry in (*self._trials, *self._calls):
            channel.close_all(entry.descriptors)

    def _retire_workers(self) -> None:
        for key, kept in list(self._kept.items()):
            worker = kept.worker
            is_over = worker.is_reusable and (time.monotonic() > kept.expiry or worker.has_ended())
            if is_over or worker not in Worker.living:
                self._kept.pop(key).worker.kill()

    def _find_worker(self, request: Request) -> _Kept:
        key, name = (bool(request.isolated), request.gpu), request.name
        if kept := self._kept.get(key):
            # Another identity may mean that the job has reloaded a module.
            is_same = kept.identities.get(name.name, name.identity) == name.identity
            if is_same and kept.worker.is_reusable and not kept.worker.has_ended():
                return kept
            kept.worker.kill()
        if request.isolated and request.gpu is not None:
            self._make_room(request.gpu)
        self._kept[key] = _Kept(Worker(self._close_inherited), {})
        return self._kept[key]

    def _make_room(self, gpu: int) -> None:
        """The job may lack room for two contexts, so a trial starts again behind the gate."""
        kept = self._kept.get((False, gpu))
        if kept and kept.worker in Worker.living and not kept.worker.has_ended():
            os.kill(kept.worker.pid, signal.SIGKILL)

    def _perform(self, entry: _Entry, task: Task) -> Steps[tuple[Outcome, str]]:
        """Returns the text of the last stage too."""
        while True:
            request = entry.request
            try:
                kept = self._find_worker(request)
            except OSError as error:
                return Outcome(Verdict("pending", f"no worker can be started: {error}")), ""
            is_fresh = not kept.identities
            kept.identities[request.name.name] = request.name.identity
            shares_gpu = not request.isolated and (True, request.gpu) in self._kept
            task = replace(task, request=request, shares_gpu=shares_gpu)
            outcome = yield from kept.worker.perform(task, entry.descriptors)
            linger_s = _ISOLATED_LINGER_S if request.isolated else _TRIAL_LINGER_S
            kept.expiry = time.monotonic() + linger_s
            self._to_import += kept.worker.imported
            if outcome.was_interrupted and task.interruptions < _MAX_INTERRUPTIONS:
                task = replace(task, interruptions=task.interruptions + 1)
            # In a used worker, the crash may be an earlier kernel's doing.
            elif is_fresh or not outcome.has_crashed:
                return outcome, kept.worker.stage.text

    # ---- Requests ----

    def _run_call(self, entry: _Entry) -> Steps[None]:
        assert entry.request.isolated
        outcome, _ = yield from self._perform(entry, Task(entry.request, entry.request.isolated))
        self._job.send(Done(entry.request.id, outcome.verdict, outcome.error), outcome.results)
        channel.close_all(outcome.results)

    def _hold_trial(self, entry: _Entry) -> Steps[None]:
        """If the daemon or the turn is lost, the job learns of no verdict, and asks again."""
        request, done = entry.request, Done(entry.request.id)
        with contextlib.suppress(daemon.DaemonError), daemon.Connection(request.socket) as client:
            while (answer := client.begin_trial(request.name, TICK_S))[0] == daemon.WAITING:
                yield ()
            if answer[0] == daemon.GRANTED:
                start, steps = time.monotonic(), self._try(entry, Task(request, answer[1]))
                outcome = yield from _keeping_turn(client, steps)
                # Wrong use is not reported, so that each other rank soon gets the error too.
                if outcome.error is None:
                    client.report(request.name, outcome.verdict)
                verdict = Verdict(outcome.verdict.reason)
                done = Done(request.id, verdict, outcome.error, time.monotonic() - start)
        self._job.send(done)

    def _try(self, entry: _Entry, task: Task) -> Steps[Outcome]:
        others = ((name, notes or self._proofs.get(name)) for name, notes in entry.request.others)
        entry.request = replace(entry.request, others=tuple(others))
        outcome, stage = yield from self._perform(entry, task)
        if outcome.verdict.detail.startswith(other_classes.STAGE):
            entry.request = replace(entry.request, others=())
            outcome, stage = yield from self._perform(entry, task)
        if outcome.verdict.reason in ("", "slower"):
            if len(self._proofs) >= _MAX_PROOFS:
                self._proofs.clear()
            self._proofs[entry.request.name] = outcome.verdict.notes
        if outcome.verdict.reason in ("", "pending", "slower") or outcome.verdict.script:
            return outcome
        task = replace(task, needs_script=outcome.verdict, failed_stage=stage)
        deadline = time.monotonic() + _SCRIPT_TIMEOUT_S
        with contextlib.closing(self._perform(entry, task)) as steps:
            try:
                while time.monotonic() < deadline:
                    yield next(steps)
            except StopIteration as end:
                if (verdict := end.value[0].verdict).script:
                    return Outcome(replace(outcome.verdict, script=verdict.script))
        return outcome


def _keeping_turn(client: daemon.Connection, steps: Steps[Outcome]) -> Steps[Outcome]:
    next_extension = time.monotonic() + _EXTEND_EVERY_S
    with contextlib.closing(steps):
        try:
            while True:
                yield next(steps)
                if time.monotonic() >= next_extension:
                    client.extend_trial(_TURN_S)
                    next_extension = time.monotonic() + _EXTEND_EVERY_S
        except StopIteration as end:
            outcome: Outcome = end.value
            return outcome


def _exit(*_: object) -> None:
    reaper.kill_descendants()
    os._exit(0)


def main(descriptor: int, preloads: bool) -> None:
    reaper.adopt_orphans("ovd-forkserver")
    # The reaper cleans up after this process, and this process after the reaper.
    signal.signal(signal.SIGTERM, _exit)
    reaper.signal_at_parents_death(signal.SIGTERM)
    # A KeyboardInterrupt in a worker would look like the kernel's exception.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # So would a warning, if the job makes them errors.
    warnings.simplefilter("default")
    procfs.die_first_without_memory()
    # A core file would hold the job's data, and take seconds to write.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    registry.unguard_all()
    with contextlib.suppress(EOFError, ConnectionError):
        _Server(Channel(descriptor), preloads).run()
    _exit()
