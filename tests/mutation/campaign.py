"""Judges a list of mutants, several at a time and within a time limit."""

import contextlib
import math
import queue
import shutil
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from harness import BUILD, cuda
from harness.wire import WireError
from mutation import judge
from mutation.originals import Originals
from mutation.report import Report
from mutation.runner import OutOfTimeError, Runner
from mutation.sample import Mutant

COMPILED = "compiled"


@dataclass
class Campaign:
    """`progress` is called after each verdict."""

    backend: str
    arch: str
    effort: judge.Effort
    compile_only: bool = False
    programs: Path = BUILD / "bin"
    jobs: int = 1
    seconds: float = math.inf
    progress: Callable[[Report], None] = lambda report: None

    def _judge(self, mutant: Mutant, originals: Originals, runner: Runner) -> judge.Verdict:
        folder = runner.folder / f"mutant-{mutant.number}"
        mutant.subject.write(folder, {mutant.file: mutant.text})
        try:
            if not self.compile_only:
                return judge.judge(mutant, folder, originals, runner, self.effort)
            for case in judge.changed_cases(mutant, folder, originals):
                return judge.Verdict(judge.NOT_COMPILED if case is None else COMPILED)
            return judge.Verdict(judge.SAME_CODE)
        except (WireError, EOFError, OSError) as error:
            return judge.Verdict(judge.UNDECIDED, "error", repr(error))
        finally:
            shutil.rmtree(folder)

    def _job(
        self, todo: queue.SimpleQueue, originals: Originals, report: Report, deadline: float
    ) -> None:
        if self.backend == "cuda" and not self.compile_only:
            cuda.first_device.__wrapped__()  # Each thread must make the context current.
        runner = Runner(self.backend, self.programs, originals.folder, deadline)
        with contextlib.closing(runner), contextlib.suppress(queue.Empty, OutOfTimeError):
            while runner.time_left():
                mutant, began = todo.get_nowait(), time.monotonic()
                verdict = self._judge(mutant, originals, runner)
                report.add(mutant, verdict, time.monotonic() - began)
                self.progress(report)
                if verdict.result in (judge.HARMFUL, judge.UNDECIDED):
                    runner.stop()

    def run(self, mutants: list[Mutant]) -> Report:
        deadline, todo = time.monotonic() + self.seconds, queue.SimpleQueue()
        subjects = list(dict.fromkeys(mutant.subject for mutant in mutants))
        for mutant in mutants:
            todo.put(mutant)
        with (
            tempfile.TemporaryDirectory(prefix="ovd-mutation-") as folder,
            ThreadPoolExecutor(self.jobs) as pool,
        ):
            originals = Originals(subjects, Path(folder), self.programs, self.arch)
            report = Report(len(mutants), originals.problems)
            jobs = [
                pool.submit(self._job, todo, originals, report, deadline) for _ in range(self.jobs)
            ]
            try:
                for job in jobs:
                    job.result()
            except KeyboardInterrupt:
                with contextlib.suppress(queue.Empty):
                    while True:
                        todo.get_nowait()
        return report
