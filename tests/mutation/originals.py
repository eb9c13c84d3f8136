"""What the unmutated subjects do. Each answer is worked out once, by the first job that asks."""

import json
import tempfile
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, TypeVar

from harness.daemon import private_environment
from harness.ovctl import Ovctl
from harness.wire import Buffer, HostMemory
from mutation import calls, compiled
from mutation.runner import Answer, Runner
from mutation.subjects import PLANNER, Subject

T = TypeVar("T")


class NoDaemon:
    """Enough of a client to build a call that is never sent."""

    def pooled_buffer(self, size: int) -> Buffer:
        return Buffer(0, size, HostMemory(-1, size))


def call_file(subject: Subject, case: int) -> str:
    """The first call of a case, for `ovctl override check --call`."""
    message = calls.build(NoDaemon(), subject.op, subject.cases[case], calls.FIRST).message
    tensors = [
        {"name": tensor["name"], "dtype": tensor["dtype"].removeprefix("DTYPE_").lower()}
        | {"sizes": tensor["sizes"], "offset": tensor["offset"] % 16}
        | ({"strides": tensor["strides"]} if tensor["strides"] else {})
        for tensor in message["tensors"]
    ]
    scalars = {scalar["name"]: scalar["value"] for scalar in message.get("scalars", [])}
    return json.dumps({"op": subject.op, "tensors": tensors, "scalars": scalars})


class Originals:
    """`problems` lists the calls on which one was denied or wrong. No mutant is judged on those."""

    def __init__(self, subjects: list[Subject], folder: Path, programs: Path, arch: str) -> None:
        self.folder, self.arch = folder / "originals", arch
        self.ovctl = Ovctl(private_environment(folder), folder, programs)
        self.problems: list[str] = []
        self._known: dict[Hashable, Any] = {}
        self._locks: dict[Hashable, threading.Lock] = defaultdict(threading.Lock)
        self._lock = threading.Lock()
        for subject in subjects:
            subject.write(self.folder / subject.name, {})

    def _once(self, key: Hashable, work: Callable[[], T]) -> T:
        with self._lock:
            lock = self._locks[key]
        with lock:
            if key not in self._known:
                self._known[key] = work()
            return self._known[key]

    def defines(self, subject: Subject, case: int) -> list[str] | None:
        """None if the planner declines the case."""

        def plan() -> list[str] | None:
            with tempfile.NamedTemporaryFile("w") as file:
                print(call_file(subject, case), file=file, flush=True)
                check = ("override", "check", self.folder / subject.name, "--arch", self.arch)
                report = self.ovctl.json(*check, "--call", file.name, status=None)
            if not report["shapes"]:
                raise RuntimeError(f"cannot check {subject.name}: {report['error']}")
            (shape,) = report["shapes"]
            if shape["result"] not in ("compiled", "local_memory", "unsupported"):
                self.problems.append(f"{subject.name}, case {case}: {shape['detail']}")
            return shape["defines"] if shape["result"] in ("compiled", "local_memory") else None

        return self._once((subject, case, "defines"), plan)

    def planner_code(self, subject: Subject) -> bytes | None:
        source = self.folder / subject.name / PLANNER
        return self._once((subject, PLANNER), lambda: compiled.code_of(source, [], self.arch))

    def kernel_code(self, subject: Subject, defines: list[str]) -> bytes | None:
        source = self.folder / subject.name / subject.kernel
        return self._once((subject, *defines), lambda: compiled.code_of(source, defines, self.arch))

    def answers(
        self, runner: Runner, subject: Subject, case: int, variations: list[calls.Variation]
    ) -> list[Answer | None]:
        """One job makes all these calls, since another's daemon would need its own trial."""

        def answer(variation: calls.Variation) -> Answer | None:
            got = runner.call(subject.name, subject.op, subject.cases[case], variation)
            if not got.wrong and (got.served or got.reason == "unsupported"):
                return got
            why = got.wrong or f"{got.reason}: {got.detail}"
            self.problems.append(f"{subject.name}, case {case}, {variation.name}: {why}")
            return None

        return self._once((subject, case, *variations), lambda: list(map(answer, variations)))
