"""
Calls a kernel on other classes that its job runs, before a trial and after it. That shows state
that is keyed by too little, such as a cached table. These classes are proven and compiled already.
"""

import contextlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import torch

from ovd.torch._guard.calls.call_class import Call
from ovd.torch._guard.checks import incoming, speed
from ovd.torch._guard.checks.held_state import HeldState
from ovd.torch._guard.checks.judge import Judge
from ovd.torch._guard.checks.outcome import Outcome
from ovd.torch._guard.checks.passes import STATE, Key, input_key
from ovd.torch._guard.checks.runner import Failure, Monitor, Runner
from ovd.torch._guard.data import cases
from ovd.torch._guard.data.cases import Case
from ovd.torch._guard.data.values import Values
from ovd.torch._guard.functions import tuning
from ovd.torch._guard.records import Pair, Verdict

# The stage of these calls. The server holds a trial again without them if it ends there.
STAGE = "calling the kernel on another class"

# A class with larger inputs than both of these is left out, since it would hold up the trial.
_MOST_BYTES, _MOST_TIMES_OWN = 16 << 20, 4
_OTHER_SEED = 1 << 21


@dataclass(frozen=True)
class OtherClass:
    call: Call
    values: Values
    # Those of its proof.
    notes: dict[str, Any]


class _Blameless:
    """A monitor under which a hang or a crash denies nothing."""

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor

    @property
    def memory_limit(self) -> int:
        return self._monitor.memory_limit

    def stage(self, kind: str, text: str) -> AbstractContextManager[None]:
        return self._monitor.stage("reference", STAGE)

    def on_death(self, verdict: Verdict | None) -> None:
        self._monitor.on_death(verdict)

    def reserve(self, bytes: int) -> bool:
        return self._monitor.reserve(bytes)


def chosen_cases(pair: Pair, own: Case, others: Sequence[OtherClass]) -> Iterator[tuple[Case, Any]]:
    """The first case of each class that is small enough, with its notes."""
    for other in others:
        case = next(cases.cases(other.call, other.values, pair.options))
        if case.bytes <= max(_MOST_BYTES, _MOST_TIMES_OWN * own.bytes):
            yield replace(case, seed=_OTHER_SEED), other.notes


class OtherClasses:
    def __init__(
        self,
        pair: Pair,
        own: Case,
        others: Sequence[OtherClass],
        monitor: Monitor,
        state: HeldState,
    ) -> None:
        self._pair, self._monitor, self._state = pair, _Blameless(monitor), state
        self._chosen = list(chosen_cases(pair, own, others))
        self.cases = [case for case, _ in self._chosen]
        # What the kernel gave before the trial, by the class's place in `cases`.
        self._digests: dict[int, dict[Key, int]] = {}

    def _run(self, index: int) -> dict[Key, int]:
        case, notes = self._chosen[index]
        runner = Runner(self._pair, case.call, self._monitor, self._state)
        tuning.adopt(notes.get("tuning"))
        # Of an expected outcome, a run needs only the keys of the inputs to record.
        keys = (input_key(case.call, leaf) for leaf in notes.get("writes", ()))
        written = Outcome(tensors=dict.fromkeys(keys, torch.empty(0)))
        names = notes.get("held", {}).get("names", ())
        self._state.reset()
        with self._state.kept(self._state.all_names() if names is None else names):
            found = runner.with_memory(
                3 * case.bytes, lambda: _kernel(runner, case, written).digests()
            )
        return {key: value for key, value in found.items() if key.kind != STATE}

    def run_before(self) -> None:
        for index in range(len(self._chosen)):
            # The values may be borrowed, and so invalid.
            with self._monitor.stage("reference", STAGE), contextlib.suppress(Exception):
                self._digests[index] = self._run(index)

    def find_spoilt(self) -> tuple[Case, Failure] | None:
        """A class whose results have changed since run_before(), and are wrong."""
        for index, before in self._digests.items():
            case = self.cases[index]
            runner = Runner(self._pair, case.call, self._monitor, self._state)
            if runner.has_faulted():
                break
            try:
                if self._run(index) != before:
                    self._judge(runner, case)
            except Failure as failure:
                return case, failure
            except Exception:
                continue
        return None

    @staticmethod
    def _judge(runner: Runner, case: Case) -> None:
        def check() -> None:
            judge, expected = Judge(runner), runner.expect(case, incoming.RANDOM)
            judge.learn(speed.survey_reference(runner, case).trace)
            judge.check(case, _kernel(runner, case, expected), expected)

        runner.with_memory(3 * case.bytes, check)


def _kernel(runner: Runner, case: Case, expected: Outcome) -> Outcome:
    return runner.run_plain(case, incoming.RANDOM, expected, contextlib.nullcontext)
