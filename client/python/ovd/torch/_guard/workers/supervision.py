"""The fork server's side of a worker: starts it, holds it to its deadlines, and judges its end."""

import contextlib
import os
import re
import signal
import time
import traceback
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, TypeVar

from ovd.torch._guard.records import Settings, Verdict
from ovd.torch._guard.workers import channel, memory_gate, procfs, reaper, worker
from ovd.torch._guard.workers.channel import Channel
from ovd.torch._guard.workers.messages import Finished, Imported, OnDeath, Stage, Task

_T = TypeVar("_T")
# Work that the server's loop resumes at each tick, or once a descriptor that it yields is readable.
Steps = Generator[Sequence[int], None, _T]

TICK_S = 0.05
# A longer gap between two ticks means that the machine or the server was held up.
_MAX_TICK_S = 0.25
_MEMORY_CHECK_S = 0.2
# For imports, the reference and ovd's own work, unless four times compile_timeout is longer.
_REFERENCE_TIMEOUT_S = 120.0
_MAX_STOPPED_S = 10.0
# With less host memory than this left, a worker is killed to spare the job.
_MIN_AVAILABLE_BYTES = 256 << 20
_STACK_WAIT_S = 1.0
_STACK_CHARACTERS, _OUTPUT_BYTES = 2800, 1200
_OUTSIDE_SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
# The innermost frames of a thread that waits for the GPU on ovd's behalf, not the kernel's.
_OUR_SYNCHRONIZE = re.compile(
    r'torch/(cuda|accelerator)/\w+\.py", line \d+ in synchronize\n *File "[^"\n]*ovd/torch/_guard/'
)
_OUR_FRAME = re.compile(r'\n *File "[^"\n]*ovd/torch/_guard/[^\n]*')


@dataclass(frozen=True)
class Outcome:
    """How a task ended. The receiver closes `results`."""

    verdict: Verdict
    error: str | None = None
    results: list[int] = field(default_factory=list)
    # Something other than the kernel killed or stopped the worker.
    was_interrupted: bool = False
    has_crashed: bool = False


class _StageClock:
    """Counts the time for which a worker could have run."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self.elapsed_s = self.stopped_s = 0.0
        self._last, self._starved_s = time.monotonic(), procfs.starved_s(pid)

    def advance(self, excuse_starving: bool) -> None:
        now, starved_s = time.monotonic(), procfs.starved_s(self._pid)
        step_s = min(now - self._last, _MAX_TICK_S)
        process = reaper.find(self._pid)
        if process and process.state in "Tt":
            self.stopped_s += step_s
        else:
            self.elapsed_s += step_s - excuse_starving * max(starved_s - self._starved_s, 0)
        self._last, self._starved_s = now, starved_s


def _timeout_s(stage: Stage, settings: Settings) -> float:
    limits = {"compile": settings.compile_timeout_s, "launch": settings.launch_timeout_s}
    return limits.get(stage.kind, max(_REFERENCE_TIMEOUT_S, 4 * settings.compile_timeout_s))


class Worker:
    """Forks a worker. The child first calls `close_inherited`."""

    living: ClassVar[set["Worker"]] = set()

    def __init__(self, close_inherited: Callable[[], None]) -> None:
        self._channel, theirs = Channel.pair()
        self._output, their_output = os.pipe()
        os.set_blocking(self._output, False)
        self._stacks = os.memfd_create("ovd-stacks")
        try:
            self.pid = os.fork()
            if not self.pid:
                self._become_worker(close_inherited, theirs, their_output)
        except OSError:
            self._close()
            raise
        finally:
            theirs.close()
            os.close(their_output)
        self.living.add(self)
        self.is_reusable = True
        # What the last task has shown that the server may import, and the stage that it ended in.
        self.imported: list[str] = []
        self.stage = worker.STARTING
        self._on_death: Verdict | None = None
        self._printed = b""
        self._status: int | None = None

    def _become_worker(self, close: Callable[[], None], server: Channel, output: int) -> None:
        try:
            stacks = os.dup(self._stacks)
            for each in (self, *self.living):
                each._close()
            close()
            worker.main(server, output, stacks)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    def _close(self) -> None:
        self._channel.close()
        channel.close_all([self._output, self._stacks])

    def has_ended(self) -> bool:
        if self._status is None:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            self._status = os.waitstatus_to_exitcode(status) if pid else None
        return self._status is not None

    def kill(self) -> None:
        """Returns once the worker and all that it started are gone."""
        if self in self.living:
            self.living.remove(self)
            self.is_reusable = False
            reaper.kill_descendants(spared={each.pid for each in self.living})
            self._close()

    def perform(self, task: Task, descriptors: Sequence[int]) -> Steps[Outcome]:
        """Kills the worker afterwards, unless it can take another task."""
        self.is_reusable, self.imported, self.stage = False, [], worker.STARTING
        self._on_death, self._printed = None, b""
        try:
            with contextlib.suppress(OSError):
                self._channel.send(task, descriptors)
            outcome = yield from self._watch(task.settings)
            if outcome.verdict.reason and (printed := self._read_output()):
                evidence = f"{outcome.verdict.evidence.rstrip()}\n\nThe worker printed:\n{printed}"
                verdict = replace(outcome.verdict, evidence=evidence.lstrip())
                outcome = replace(outcome, verdict=verdict)
            return outcome
        finally:
            if not self.is_reusable:
                self.kill()
                memory_gate.vacate(descriptors[1], task.request)

    def _watch(self, settings: Settings) -> Steps[Outcome]:
        clock, next_memory_check = _StageClock(self.pid), 0.0
        descriptors = [self._channel.fileno(), self._output]
        while True:
            has_ended = self.has_ended()
            clock.advance(excuse_starving=self.stage.kind == "launch")
            self._read_output()
            try:
                while received := self._channel.receive():
                    match received[0]:
                        case Stage() as stage:
                            self.stage, clock.elapsed_s, clock.stopped_s = stage, 0.0, 0.0
                        case OnDeath(verdict):
                            self._on_death = verdict
                        case Imported(modules):
                            self.imported = modules
                        case Finished(verdict, error, is_reusable):
                            self.is_reusable = is_reusable
                            return Outcome(verdict, error, received[1])
            except EOFError:
                descriptors = []
            if has_ended:
                return self._judge_death()
            if clock.stopped_s > _MAX_STOPPED_S:
                return Outcome(Verdict("pending", "the worker was stopped"), was_interrupted=True)
            if clock.elapsed_s > _timeout_s(self.stage, settings):
                return (yield from self._judge_hang(settings))
            if time.monotonic() >= next_memory_check and clock.elapsed_s >= _MEMORY_CHECK_S:
                next_memory_check = time.monotonic() + _MEMORY_CHECK_S
                if outcome := (yield from self._check_memory(settings)):
                    return outcome
            yield descriptors

    def _check_memory(self, settings: Settings) -> Steps[Outcome | None]:
        stage, limit = self.stage, settings.compile_memory_bytes
        if stage.kind == "compile" and procfs.tree_bytes(self.pid) - stage.other_bytes > limit:
            stack = yield from self._ask_for_stack()
            return self._blame("compile_memory", f"took more than {limit >> 20} MiB", stack)
        if procfs.available_bytes() < _MIN_AVAILABLE_BYTES:
            return Outcome(Verdict("pending", f"{stage.text}: the host ran short of memory"))
        return None

    def _judge_hang(self, settings: Settings) -> Steps[Outcome]:
        stack = yield from self._ask_for_stack()
        is_compiling = self.stage.kind == "compile" and not _OUR_SYNCHRONIZE.search(stack)
        reason = "compile_timeout" if is_compiling else "launch_timeout"
        return self._blame(reason, f"ran past {_timeout_s(self.stage, settings):g} s", stack)

    def _judge_death(self) -> Outcome:
        status = self._status or 0
        what = f"exited with status {status}"
        if status < 0:
            what = f"died of signal {-status} ({signal.strsignal(-status)})"
        if -status in _OUTSIDE_SIGNALS:
            return Outcome(Verdict("pending", f"the worker {what}"), was_interrupted=True)
        return replace(self._blame("launch_fault", what, self._read_stack()), has_crashed=True)

    def _blame(self, reason: str, what: str, stack: str) -> Outcome:
        stack = _OUR_FRAME.sub("", stack)[:_STACK_CHARACTERS]
        if self._on_death:
            return Outcome(self._on_death)
        if self.stage.kind == "reference":
            return Outcome(Verdict("pending", f"{self.stage.text}: the worker {what}", stack))
        return Outcome(Verdict(reason, f"{self.stage.text}: the call {what}", stack))

    def _ask_for_stack(self) -> Steps[str]:
        """The stack is whole once it has stopped growing."""
        os.kill(self.pid, worker.STACK_SIGNAL)
        deadline, stack = time.monotonic() + _STACK_WAIT_S, ""
        while time.monotonic() < deadline:
            time.sleep(0.005)
            yield ()
            before, stack = stack, self._read_stack()
            if stack and stack == before:
                break
        return stack

    def _read_stack(self) -> str:
        """Leaves out the frames of the server that the worker was forked from."""
        text = os.pread(self._stacks, 1 << 16, 0).decode(errors="replace")
        return re.split(r' *File "[^"\n]*_guard/workers/worker\.py"|Extension modules:', text)[
            0
        ].strip()

    def _read_output(self) -> str:
        """Returns the end of what the task has printed."""
        with contextlib.suppress(BlockingIOError):
            self._printed = (self._printed + os.read(self._output, 1 << 16))[-_OUTPUT_BYTES:]
        return self._printed.decode(errors="replace").strip()
