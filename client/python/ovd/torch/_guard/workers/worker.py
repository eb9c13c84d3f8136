"""A worker: the process that the fork server makes to run a kernel that may hang or crash."""

import contextlib
import faulthandler
import os
import signal
import sys
import traceback
from collections.abc import Iterator
from dataclasses import replace

import torch

from ovd.torch._guard.calls.call_class import Call
from ovd.torch._guard.checks import trial
from ovd.torch._guard.checks.other_classes import OtherClass, chosen_cases
from ovd.torch._guard.data import cases, variations
from ovd.torch._guard.data.values import Values
from ovd.torch._guard.functions import sending
from ovd.torch._guard.records import GuardError, Verdict
from ovd.torch._guard.scripts import repro
from ovd.torch._guard.workers import channel, imports, isolated_call, procfs, reaper
from ovd.torch._guard.workers.channel import Channel
from ovd.torch._guard.workers.memory_gate import Allowance, GpuAllowance, HostAllowance
from ovd.torch._guard.workers.messages import Finished, Imported, OnDeath, Stage, Task

STACK_SIGNAL = signal.SIGUSR2
STARTING = Stage("reference", "loading the kernel")


class Monitor:
    """trial.Monitor. It tells the server which deadline applies."""

    def __init__(self, server: Channel, allowance: Allowance) -> None:
        self._server, self._allowance = server, allowance
        self._stage = Stage("reference", "preparing a call")
        self._failure: tuple[BaseException, Stage] | None = None
        server.send(self._stage)

    @property
    def memory_limit(self) -> int:
        return self._allowance.limit

    @contextlib.contextmanager
    def stage(self, kind: str, text: str) -> Iterator[None]:
        outer, self._stage = self._stage, Stage(kind, text)
        if kind == "compile":
            held = procfs.anonymous_bytes(os.getpid()) + self._allowance.host_bytes
            self._stage = Stage(kind, text, held)
        self._server.send(self._stage)
        try:
            yield
        except BaseException as error:
            if kind != "reference":
                # The error's frames hold tensors, which an attempt with more memory needs freed.
                is_memory = isinstance(error, torch.OutOfMemoryError)
                self._failure = None if is_memory else (error, self._stage)
            raise
        finally:
            self._stage = outer
            self._server.send(outer)

    def on_death(self, verdict: Verdict | None) -> None:
        self._server.send(OnDeath(verdict))

    def reserve(self, bytes: int) -> bool:
        with self.stage("reference", "waiting for memory"):
            return self._allowance.reserve(bytes)

    def stage_of(self, error: BaseException) -> Stage | None:
        """The kernel's call that raised the error. After a fault, every use of CUDA raises one."""
        if self._failure:
            first, stage = self._failure
            is_fault = isinstance(first, torch.AcceleratorError) or "[CUDA]" in str(first)
            if error is first or (is_fault and isinstance(error, torch.AcceleratorError)):
                return stage
        return None


def _judge_exception(error: BaseException, stage: Stage | None) -> Verdict:
    """For an exception that no check has caught. `stage` is the kernel's, if it came from there."""
    summary = "".join(traceback.format_exception_only(error)).strip().partition("\n")[0]
    evidence = "".join(traceback.format_tb(error.__traceback__, limit=-8))
    is_memory = isinstance(error, MemoryError | torch.OutOfMemoryError)
    if stage is None or is_memory or "out of memory" in summary:
        return Verdict("pending", summary, evidence)
    is_fault = stage.kind == "launch" or isinstance(error, torch.AcceleratorError | SystemExit)
    reason = "launch_fault" if is_fault else "compile_error"
    # The message may quote the job's values, which a denial must not keep.
    return Verdict(reason, f"{stage.text}: the kernel raised {type(error).__name__}", evidence)


def _proven(task: Task, others: list[tuple[Call, Values]]) -> list[OtherClass]:
    listed = zip(others, task.request.others, strict=False)
    return [OtherClass(*other, notes) for other, (_, notes) in listed if notes]


def _add_script(task: Task, verdict: Verdict, data: int) -> Verdict:
    sent, call, values, others = channel.load(data)
    pair = sending.loads(sent)
    every = list(cases.cases(call, values, pair.options))
    every += variations.named_in(task.failed_stage, every[0])
    named = [case for case in every if case.text in task.failed_stage]
    case = max(named, key=lambda each: len(each.text), default=None)
    earlier = [each for each, _ in chosen_cases(pair, every[0], _proven(task, others))]
    return replace(verdict, script=repro.script(pair, call, values, case, verdict, earlier))


def _perform(task: Task, data: int, page: int, server: Channel, results: list[int]) -> Finished:
    request = task.request
    request.environment.apply()
    torch.set_num_threads(request.environment.threads)
    server.send(Imported(imports.try_in_worker(request.modules)))
    if task.needs_script:
        return Finished(_add_script(task, task.needs_script, data))
    allowance = HostAllowance(task) if request.gpu is None else GpuAllowance(task, page)
    monitor, verdict = Monitor(server, allowance), Verdict()
    try:
        sent, call, values, others = channel.load(data)
        if request.isolated:
            answer = isolated_call.run(request.name.name, sent, call, values, monitor)
            results.append(channel.store(answer))
        else:
            pair, proven = sending.loads(sent), _proven(task, others)
            verdict = trial.run(pair, call, values, task.settings, monitor, proven)
    except GuardError:
        raise
    except BaseException as error:
        verdict = _judge_exception(error, monitor.stage_of(error))
    return Finished(verdict, is_reusable=verdict.reason in ("", "slower") and allowance.release())


def main(server: Channel, output: int, stacks: int) -> None:
    """Performs tasks until the server kills it. Its own output goes to `output`."""
    reaper.signal_at_parents_death(signal.SIGKILL)
    reaper.adopt_orphans("ovd-worker")
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.close(output)
    faulthandler.enable(stacks)
    faulthandler.register(STACK_SIGNAL, stacks)
    while True:
        channel.wait([server.fileno()], None)
        if not (received := server.receive()):
            continue
        task, (data, page) = received
        results: list[int] = []
        try:
            finished = _perform(task, data, page, server, results)
        except GuardError as error:
            finished = Finished(Verdict("pending", str(error)), error=str(error))
        except BaseException as error:
            finished = Finished(_judge_exception(error, None))
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        server.send(finished, results)
        # Closing the page would drop the lock by which the job knows that it may evict this worker.
        channel.close_all([data, *results, *([page] if finished.is_reusable else [])])
