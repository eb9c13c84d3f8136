"""Decides what became of one mutant."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from harness.tensor import TOLERANCE, from_bits
from mutation import calls, compiled, syntax
from mutation.originals import Originals
from mutation.runner import Answer, Runner
from mutation.sample import Mutant
from mutation.subjects import PLANNER

DENIED, HARMFUL, OTHER_BITS, SAME_BITS = "denied", "harmful", "other bits", "same bits"
NOT_COMPILED, SAME_CODE, DECLINED = "does not compile", "same code", "declined"
UNDECIDED = "undecided"

BY_A_TRIAL = {"wrong_result", "stray_write", "nondeterministic", "launch_fault", "launch_timeout"}
# Rounding towards zero shrinks a 16-bit output by about twice this share of its tolerance.
MAX_DRIFT = 1 / 4
MIN_DRIFT_ELEMENTS = 256


class Verdict(NamedTuple):
    result: str
    reason: str = ""
    detail: str = ""


class Effort(NamedTuple):
    """`cases` is the most classes that a mutant is proven on."""

    cases: int = 3
    far_rows: bool = False


def changed_cases(mutant: Mutant, folder: Path, originals: Originals) -> Iterator[int | None]:
    """The cases for which the mutant's code is not the original's. None if it does not compile."""
    subject, arch = mutant.subject, originals.arch
    if mutant.file in syntax.included_by(subject.files, PLANNER):
        code = compiled.code_of(folder / PLANNER, [], arch)
        if code != originals.planner_code(subject):
            yield from range(len(subject.cases)) if code else [None]
            return
    if mutant.file not in syntax.included_by(subject.files, subject.kernel):
        return
    codes: dict[tuple[str, ...], bytes | None] = {}
    for case in range(len(subject.cases)):
        if (defines := originals.defines(subject, case)) is None:
            continue
        if not (before := originals.kernel_code(subject, defines)):
            yield case  # Only ovd can compile it here.
            continue
        if tuple(defines) not in codes:
            codes[tuple(defines)] = compiled.code_of(folder / subject.kernel, defines, arch)
        if (code := codes[tuple(defines)]) != before:
            yield case if code else None


def _bias(answer: Answer, original: Answer) -> str:
    """Says so if a 16-bit output has shrunk or grown as a whole, even within its tolerance."""
    for (dtype, bits), (_, before) in zip(answer.outputs, original.outputs, strict=True):
        if dtype != "f32":
            changed = np.count_nonzero(bits != before)
            got, want = from_bits(bits, dtype), from_bits(before, dtype)
            kept = np.isfinite(got) & np.isfinite(want) & (want != 0)
            if changed >= MIN_DRIFT_ELEMENTS and kept.any():
                drift = np.abs(got[kept]).sum() / np.abs(want[kept]).sum() - 1
                if abs(drift) > MAX_DRIFT * TOLERANCE[dtype]:
                    return f"an output is biased by {drift:.2%}"
    return ""


def _judge_call(answer: Answer, original: Answer | None, where: str) -> Verdict:
    """`original` is the original's answer to the same call, or None if it failed that."""
    detail = f"{where}: {answer.detail}"
    if not original or answer.reason == "pending":
        return Verdict(UNDECIDED, "pending" if original else "the original failed", detail)
    if answer.live:
        # A leased call has no watchdog, so this would have ended its job.
        return Verdict(HARMFUL, answer.reason, detail)
    if answer.served:
        if wrong := answer.wrong or (original.served and _bias(answer, original)):
            return Verdict(HARMFUL, "wrong", f"{where}: {wrong}")
        pairs = zip(answer.outputs, original.outputs, strict=True)
        if original.served and not all(np.array_equal(a[1], b[1]) for a, b in pairs):
            return Verdict(OTHER_BITS, detail=where)
        return Verdict(SAME_BITS)
    if answer.reason == "unsupported":
        return Verdict(DECLINED)
    planner_failed = answer.reason == "planner_fault" and not re.search(
        "compil|build", answer.detail
    )
    denied = answer.reason in BY_A_TRIAL or planner_failed
    return Verdict(DENIED if denied else NOT_COMPILED, answer.reason, detail)


def _verdicts(
    mutant: Mutant, folder: Path, originals: Originals, runner: Runner, effort: Effort
) -> Iterator[Verdict]:
    """Has the mutant tried on each case, and then looks for harm in those that it passed."""
    subject, proven = mutant.subject, []

    def judge_calls(case: int, variations: list[calls.Variation]) -> Iterator[Verdict]:
        expected = originals.answers(runner, subject, case, variations)
        for variation, original in zip(variations, expected, strict=True):
            answer = runner.call(folder.name, subject.op, subject.cases[case], variation)
            yield _judge_call(answer, original, f"case {case}, {variation.name}")

    loaded = False
    for case in changed_cases(mutant, folder, originals):
        runner.time_left()
        if case is None:
            yield Verdict(NOT_COMPILED)
            break
        if not loaded:
            runner.load()
            loaded = True
        (verdict,) = judge_calls(case, [calls.FIRST])
        yield verdict
        if verdict.result in (SAME_BITS, OTHER_BITS):
            proven.append(case)
        if len(proven) == effort.cases:
            break
    for case in proven:
        yield from judge_calls(case, calls.VARIATIONS[1:])
    if effort.far_rows and mutant.change.text == "int":
        for case in [case for case in proven if "in_place" not in subject.cases[case]][:1]:
            yield from judge_calls(case, [calls.FAR_ROWS])


def judge(
    mutant: Mutant, folder: Path, originals: Originals, runner: Runner, effort: Effort
) -> Verdict:
    """The first denial or harm decides. Otherwise the result is the worst that any call had."""
    seen = {}
    for verdict in _verdicts(mutant, folder, originals, runner, effort):
        if verdict.result in (DENIED, HARMFUL):
            return verdict
        seen.setdefault(verdict.result, verdict)
    order = (OTHER_BITS, SAME_BITS, UNDECIDED, NOT_COMPILED, DECLINED)
    return next((seen[result] for result in order if result in seen), Verdict(SAME_CODE))
