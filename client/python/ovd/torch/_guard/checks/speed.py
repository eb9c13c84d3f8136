"""Times a kernel against its reference, as a job would see them, and measures their memory."""

import contextlib
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch

from ovd.torch._guard.calls.arguments import leaves
from ovd.torch._guard.checks import footprint, incoming
from ovd.torch._guard.checks.index_uses import IndexUses
from ovd.torch._guard.checks.outcome import BACKWARD, FORWARD
from ovd.torch._guard.checks.passes import Passes, Tensors
from ovd.torch._guard.checks.runner import Failure, Refused, Runner
from ovd.torch._guard.data import inputs
from ovd.torch._guard.data.cases import Case
from ovd.torch._guard.data.variations import Use
from ovd.torch._guard.records import Function

# The rule for native kernels. Noise only adds time, so one undisturbed turn clears a kernel.
_RATIO, _SLACK_S = 1.25, 10e-6
_TURNS, _TURNS_IF_SLOW, _SLOW_S = 5, 2, 0.05
_TURNS_TO_DENY, _TURNS_TO_DENY_IF_SLOW, _SLOW_TO_DENY_S = 15, 5, 1.0
# A job may not fit without a kernel that avoids large intermediates, such as a model's logits.
_LEAST_SAVING_BYTES, _RATIO_PER_GIB_SAVED = 256 << 20, 4.0


@dataclass(frozen=True)
class Times:
    """In seconds, for both passes and for the forward pass alone."""

    kernel: float
    reference: float
    kernel_forward: float
    reference_forward: float
    is_slower: bool


class _Side:
    def __init__(
        self, function: Function, stage: Callable[[str], AbstractContextManager[None]]
    ) -> None:
        self.function, self.stage = function, stage
        self.totals: list[float] = []
        self.forwards: list[float] = []


def _lower_quartile(times: list[float]) -> float:
    return sorted(times)[len(times) // 4]


class _Race:
    def __init__(self, runner: Runner, case: Case, gradients: Tensors, remakes: bool) -> None:
        self._runner, self._case, self._gradients = runner, case, gradients
        self._arguments = None if remakes else inputs.make(case, None)
        pair = runner.pair
        self.kernel = _Side(pair.kernel, lambda name: runner.kernel_stage(case, name, False))
        self.reference = _Side(pair.reference, lambda _: runner.reference_stage(case))

    def _prepare(self, side: _Side) -> tuple[Passes, Tensors]:
        arguments = self._arguments or inputs.make(self._case, None)
        gradients = {key: incoming.copy(gradient) for key, gradient in self._gradients.items()}
        return self._runner.passes(side.function, self._case, arguments), gradients

    def _run(self, side: _Side, passes: Passes, gradients: Tensors) -> tuple[float, float]:
        with side.stage(FORWARD):
            forward_s = passes.forward(self._runner.synchronize)
        if not gradients:
            return forward_s, forward_s
        with side.stage(BACKWARD):
            return forward_s, forward_s + passes.backward(gradients, self._runner.synchronize)

    def turn(self) -> None:
        for side in (self.kernel, self.reference):
            forward_s, total_s = self._run(side, *self._prepare(side))
            side.forwards.append(forward_s)
            side.totals.append(total_s)

    def _peak_bytes(self, side: _Side) -> int:
        prepared = self._prepare(side)
        with footprint.peak_memory(self._runner.device) as peak:
            self._run(side, *prepared)
        return peak.bytes

    def saved_bytes(self) -> int:
        # Watching a function's ops on the CPU can make it fail, which is not its fault.
        with contextlib.suppress(Refused, Failure):
            return self._peak_bytes(self.reference) - self._peak_bytes(self.kernel)
        return 0

    def loses(self, ratio: float = _RATIO) -> bool:
        return min(self.kernel.totals) > ratio * _lower_quartile(self.reference.totals) + _SLACK_S


def measure(runner: Runner, case: Case, gradients: Tensors, changes_inputs: bool) -> Times:
    race, start = _Race(runner, case, gradients, changes_inputs), time.monotonic()
    for turn in range(1, _TURNS_TO_DENY + 1):
        race.turn()
        elapsed_s = time.monotonic() - start
        if race.loses():
            if turn >= _TURNS_TO_DENY_IF_SLOW and elapsed_s > _SLOW_TO_DENY_S:
                break
        elif turn >= (_TURNS_IF_SLOW if elapsed_s > _SLOW_S else _TURNS):
            break
    is_slower = race.loses()
    if is_slower and (saved := race.saved_bytes()) >= _LEAST_SAVING_BYTES:
        is_slower = race.loses(_RATIO + _RATIO_PER_GIB_SAVED * saved / (1 << 30))
    kernel, reference = race.kernel, race.reference
    return Times(
        min(kernel.totals),
        _lower_quartile(reference.totals),
        min(kernel.forwards),
        _lower_quartile(reference.forwards),
        is_slower,
    )


@dataclass
class Survey:
    """The reference's forward pass, under no_grad."""

    trace: footprint.Trace
    peak_bytes: int
    uses: dict[int, Use] = field(default_factory=dict)


def survey_reference(runner: Runner, case: Case) -> Survey:
    survey = Survey(footprint.Trace(), case.bytes)

    def function(*args: Any, **kwargs: Any) -> None:
        indices = IndexUses(leaves(args, kwargs))
        peak_memory = footprint.peak_memory(runner.device)
        with torch.no_grad(), peak_memory as peak, survey.trace, indices:
            runner.pair.reference(*args, **kwargs)
        survey.peak_bytes, survey.uses = peak.bytes or case.bytes, indices.uses

    with contextlib.suppress(Refused), runner.reference_stage(case):
        runner.passes(function, case, inputs.make(case, None)).forward()
    return survey
