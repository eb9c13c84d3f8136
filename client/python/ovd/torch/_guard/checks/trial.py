"""A guard's trial: which checks run on which cases, and what the verdict covers."""

import contextlib
import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from ovd.torch._guard.calls.call_class import Call
from ovd.torch._guard.checks import incoming, non_finite, other_classes, speed
from ovd.torch._guard.checks.held_state import HeldState
from ovd.torch._guard.checks.judge import Judge
from ovd.torch._guard.checks.neighbour import Neighbour
from ovd.torch._guard.checks.other_classes import OtherClass, OtherClasses
from ovd.torch._guard.checks.outcome import Outcome
from ovd.torch._guard.checks.passes import Key
from ovd.torch._guard.checks.runner import (
    POISONS,
    Failure,
    Monitor,
    Raised,
    Refused,
    Runner,
    Untried,
)
from ovd.torch._guard.checks.sequences import Sequences
from ovd.torch._guard.data import cases
from ovd.torch._guard.data.cases import Case
from ovd.torch._guard.data.inputs import Values
from ovd.torch._guard.data.variations import other_states, variations
from ovd.torch._guard.functions import tuning
from ovd.torch._guard.records import GuardError, Pair, Settings, Verdict
from ovd.torch._guard.scripts import repro

__all__ = ["Monitor", "run"]

# After the first case, most have their tensors at the end of mapped memory, where a missing mask
# faults.
_PLACEMENTS = ("end", "start", "end", "between")
_LEAST_REPEATS, _MOST_REPEATS, _REPEATS_S = 1, 8, 0.03
# Once the cases have taken this long besides their compiles, other token counts are left out.
_BUDGET_S = 60.0
_VALID_HINT = ". If the job never passes such values, have the guard's `make_valid` undo them"


class _Trial:
    def __init__(
        self,
        pair: Pair,
        call: Call,
        values: Values,
        settings: Settings,
        monitor: Monitor,
        others: Sequence[OtherClass],
    ) -> None:
        self._pair, self._call, self._monitor = pair, call, monitor
        self._must_repeat = call.modes.deterministic and not settings.allow_nondeterministic
        self._state = HeldState(pair)
        self._runner = Runner(pair, call, monitor, self._state)
        self._judge = Judge(self._runner)
        self._cases = list(cases.cases(call, values, pair.options))
        self._others = OtherClasses(pair, self._cases[0], others, monitor, self._state)
        self._passed: list[Case] = []
        # The cases that the reference rejects, so that no job can depend on them.
        self._refused: list[Case] = []
        self._is_narrowed = self._varies = self._needs_contiguous_gradients = False
        self._times: speed.Times | None = None
        # The reference's peak memory, by token count.
        self._reference_bytes: dict[int, int] = {}
        # What the first case has shown of the reference.
        self._written: set[int] = set()
        self._selects = self._has_gradients = False

    def run(self) -> Verdict:
        self._others.run_before()
        if self._others.cases and self._runner.has_faulted():
            return Verdict("pending", f"{other_classes.STAGE}: it faulted")
        self._state.begin()
        with tuning.pin_first():
            verdict = self._run_cases()
        if verdict.reason in ("", "slower"):
            self._monitor.on_death(verdict)
            verdict = self._hidden_values() or self._spoilt_class() or verdict
        self._monitor.on_death(None)
        return (
            self._with_script(self._passed[0], verdict) if verdict.reason == "slower" else verdict
        )

    def _run_cases(self) -> Verdict:
        trouble, start = "", time.monotonic()
        for index, case in enumerate(self._cases):
            is_late = time.monotonic() - start - self._runner.compile_s > _BUDGET_S
            is_optional = case.has_other_scalars or not case.is_own_size
            is_outside_proof = self._is_narrowed and not case.is_own_size
            if is_outside_proof or (is_optional and (is_late or not self._times)):
                continue
            try:
                with self._monitor.stage("reference", f"checking {case.text}"):
                    self._try(case, index)
                self._passed.append(case)
                if self._state.names and not any(each.state for each in self._cases):
                    self._cases[index + 1 : index + 1] = other_states(self._passed[0])
            except Failure as failure:
                if isinstance(failure, Raised) and case.may_be_refused:
                    continue
                # A kernel may refuse counts that its job never uses, as with `assert m % 128 == 0`.
                is_refusal = isinstance(failure, Raised) and not case.is_own_size
                if not case.is_doubtful and not is_refusal:
                    return self._denial(case, failure)
                self._is_narrowed = True
            except GuardError:
                if not case.is_doubtful:
                    raise
                self._is_narrowed = True
            except Untried as error:
                trouble = trouble or str(error)
                self._is_narrowed |= case.is_doubtful
                if isinstance(error, Refused) and not case.is_doubtful:
                    self._refused.append(case)
                elif not self._times:
                    break
            if self._runner.has_faulted():
                self._refused.clear()
                break
        return self._proof() if self._passed else Verdict("pending", trouble)

    def _hidden_values(self) -> Verdict | None:
        own = self._cases[0]
        if own is not self._passed[0]:
            return None
        with self._monitor.stage("reference", "checking values that are not finite"):
            case = non_finite.find_hidden(
                self._runner, own, self._written, self._selects, self._has_gradients
            )
        if not case:
            return None
        what = "results" if case.incoming is None else "gradients"
        detail = f"all of the kernel's {what} are finite, and the reference's are not"
        return self._denial(case, Failure("wrong_result", detail))

    def _spoilt_class(self) -> Verdict | None:
        if not (found := self._others.find_spoilt()):
            return None
        case, failure = found
        failure.detail += f", but only after a call with {self._call.text}"
        largest = max(self._passed, key=lambda each: each.tokens)
        return self._denial(case, failure, (self._passed[0], largest))

    def _try(self, case: Case, index: int) -> None:
        runner, least = self._runner, 3 * case.bytes
        if self._times:
            own_bytes = self._reference_bytes[self._call.tokens]
            least = max(least, case.bytes + own_bytes * case.tokens // max(self._call.tokens, 1))
            runner.with_memory(least, lambda: self._try_once(case, index))
            return
        if self._state.may_exist:
            try:
                runner.with_memory(least, lambda: runner.study_state(case))
            except Untried:
                if runner.has_faulted():
                    raise
        # The kernel goes first, since the reference may not fit where a compile never ends.
        early: Failure | None = None
        try:
            first_call = functools.partial(runner.run_fenced, case, incoming.RANDOM, None)
            runner.with_memory(case.bytes * 3 // 2, lambda: first_call("between", POISONS[0]))
        except Failure as failure:
            if runner.has_faulted():
                raise
            early = failure
        if early:
            runner.with_memory(least, lambda: runner.expect(case, incoming.RANDOM))
            raise early
        runner.with_memory(least, lambda: self._try_first(case, index))

    def _try_first(self, case: Case, index: int) -> None:
        """The first case that the reference can run gets every check, and is timed."""
        runner = self._runner
        expected = runner.expect(case, incoming.RANDOM)
        survey = speed.survey_reference(runner, case)
        self._reference_bytes[case.tokens] = survey.peak_bytes
        self._judge.learn(survey.trace)
        self._written, self._selects = expected.written, survey.trace.selects
        self._has_gradients = bool(expected.incoming)
        self._check(case, incoming.RANDOM, expected, "between", repeats=True)
        gradients = expected.incoming
        del expected
        forms = (incoming.EXPANDED, incoming.END_ROWS) if gradients else ()
        for form in forms:
            try:
                self._check(case, form, runner.expect(case, form), "between")
            except Raised:
                # A kernel may refuse strides that it cannot handle. The job then spares it them.
                if form != incoming.EXPANDED:
                    raise
                self._needs_contiguous_gradients = True
        self._times = speed.measure(runner, case, gradients, self._judge.changes_inputs)
        self._cases[index + 1 : index + 1] = variations(self._cases[0], survey.uses, self._written)

    def _try_once(self, case: Case, index: int) -> None:
        is_ragged = not case.is_own_size and case.tokens % 2
        form = incoming.END_ROWS if is_ragged else incoming.RANDOM
        # The reference's death proves nothing, and neither does a kernel's on doubtful inputs.
        self._monitor.on_death(self._proof(is_narrowed=case.is_doubtful))
        expected = self._runner.expect(case, form)
        if case.tokens > max(self._reference_bytes):
            survey = speed.survey_reference(self._runner, case)
            self._reference_bytes[case.tokens] = survey.peak_bytes
        if not case.is_doubtful:
            self._monitor.on_death(None)
        placement = _PLACEMENTS[index % len(_PLACEMENTS)]
        self._check(case, form, expected, placement)

    def _check(
        self,
        case: Case,
        form: str,
        expected: Outcome,
        placement: str,
        repeats: bool = False,
    ) -> None:
        fenced = functools.partial(self._runner.run_fenced, case, form, expected)
        judge = functools.partial(self._judge.check, case, expected=expected)
        found = fenced(placement, POISONS[0])
        try:
            judge(found)
        except Failure as failure:
            digests = found.digests()
            del found
            if failure.reason == "wrong_result" and not case.is_doubtful:
                self._blame_race(failure, digests, lambda: fenced(placement, POISONS[0]), judge)
            raise
        if repeats:
            digests = found.digests()
            del found
            self._repeat(case, form, expected, digests, judge)

    def _blame_race(
        self,
        failure: Failure,
        digests: dict[Key, int],
        run_again: Callable[[], Outcome],
        judge: Callable[[Outcome], None],
    ) -> None:
        """Changes the reason if the kernel is not always wrong, or not in the same way."""
        with contextlib.suppress(Untried):
            again = run_again()
            if again.digests() != digests:
                try:
                    judge(again)
                except Failure as other:
                    # Sums by atomics differ in their last bits, whether right or wrong.
                    if other.place == failure.place:
                        return
                failure.reason = "nondeterministic"
                failure.detail += ", and another run gave other results"

    def _repeat(
        self,
        case: Case,
        form: str,
        expected: Outcome,
        digests: dict[Key, int],
        judge: Callable[[Outcome], None],
    ) -> None:
        runner = self._runner
        fenced = functools.partial(runner.run_fenced, case, form, expected)

        def compare(found: Outcome, how: str, reason: str | None) -> None:
            """`reason` is None if the tensors lie elsewhere, so that the bits may differ."""
            other = [key for key, value in found.digests().items() if digests.get(key) != value]
            if not other:
                self._judge.check_changes(found, expected)
                return
            try:
                judge(found)
            except Failure as failure:
                failure.detail += f", {how}"
                if failure.reason == "wrong_result":
                    failure.reason = reason or failure.reason
                raise
            if reason:
                self._varies = True
                if self._must_repeat:
                    detail = f"the bits of {other[0].text} changed {how}, in deterministic mode"
                    raise Failure("nondeterministic", detail)

        def repeat(run_once: Callable[[], Outcome], how: str) -> None:
            start = time.monotonic()
            for count in range(_MOST_REPEATS):
                if count >= _LEAST_REPEATS and time.monotonic() - start > _REPEATS_S:
                    break
                compare(run_once(), how, "nondeterministic")

        compare(fenced("between", POISONS[0]), "in a repeat", "nondeterministic")
        how = "when new memory held other bytes"
        compare(fenced("between", POISONS[1]), how, "wrong_result")
        for placement, poison in zip(("end", "start"), POISONS, strict=True):
            compare(fenced(placement, poison), "with its tensors at other addresses", None)
        plain = functools.partial(runner.run_plain, case, form, expected)
        found = plain(contextlib.nullcontext)
        compare(found, "in a repeat on ordinary memory", None)
        digests = found.digests()
        del found
        repeat(lambda: plain(contextlib.nullcontext), "in a repeat")
        if runner.device.type == "cuda":
            neighbour = Neighbour(runner.device)
            repeat(lambda: plain(neighbour.busy), "beside a neighbour")
        remakes = self._judge.changes_inputs or bool(self._pair.options.overwrites)
        Sequences(runner, case, expected, judge, remakes).check()

    def _denial(self, case: Case, failure: Failure, between: Sequence[Case] = ()) -> Verdict:
        detail = f"on trial with {case.text}: {failure.detail}"
        if case.may_be_refused and case.edits:
            detail += _VALID_HINT
        earlier = (f"An earlier call had {each.call.text}" for each in self._others.cases)
        evidence = "\n".join([failure.evidence or failure.detail, *earlier])
        self._state.compare(failure.strays)
        return self._with_script(case, Verdict(failure.reason, detail, evidence), between)

    def _with_script(self, case: Case, verdict: Verdict, between: Sequence[Case] = ()) -> Verdict:
        earlier = (*self._others.cases, *between)
        if not self._runner.has_faulted():
            self._state.reset()
        notes = {"held": self._state.notes()}
        script = repro.script(self._pair, case.call, case.values, case, verdict, earlier, notes)
        return replace(verdict, script=script)

    def _covered_tokens(self, left_out: list[Case]) -> tuple[int, int]:
        """A case may be the only one of its specialisation, so it takes its side with it."""
        own = self._call.tokens
        missing = [c.tokens for c in left_out if not c.is_own_size and not c.has_other_scalars]
        counts = [case.tokens for case in self._passed]
        least = own if any(count <= own for count in missing) else min(counts)
        return least, own if any(count >= own for count in missing) else max(counts)

    def _proof(self, is_narrowed: bool = False) -> Verdict:
        """The verdict if the trial ended here."""
        times, own = self._times, self._call.tokens
        assert times
        passed, refused = set(map(id, self._passed)), set(map(id, self._refused))
        unproven = [case for case in self._cases if id(case) not in passed]
        least, most = self._covered_tokens([c for c in unproven if id(c) not in refused])
        if is_narrowed or self._is_narrowed:
            least = most = own
        notes = {
            "allowed": self._judge.allowed,
            "floor": self._judge.floor,
            "writes": sorted(self._judge.writes),
            "reference_bytes": max(b for m, b in self._reference_bytes.items() if m <= most),
            "kernel_us": times.kernel_forward * 1e6,
            "reference_us": times.reference_forward * 1e6,
            "varies": self._varies,
            "contiguous_gradients": self._needs_contiguous_gradients,
            "tuning": tuning.record(),
        }
        if held := self._state.notes():
            notes["held"] = held
        if least == most:
            notes["axes"] = self._call.token_dims.axes
        if any(case.has_other_scalars for case in unproven):
            notes["scalars_fixed"] = True
        verdict = Verdict(
            least_tokens=least,
            most_tokens=most,
            kernel_us=times.kernel * 1e6,
            reference_us=times.reference * 1e6,
            bytes=self._runner.used_bytes,
            cases=len(self._passed),
            notes=notes,
        )
        if not times.is_slower:
            return verdict
        detail = (
            f"on trial with {self._call.text}: the kernel took {verdict.kernel_us:.0f} us, "
            f"and the reference {verdict.reference_us:.0f} us"
        )
        return replace(verdict, reason="slower", detail=detail)


def run(
    pair: Pair,
    call: Call,
    values: Values,
    settings: Settings,
    monitor: Monitor,
    others: Sequence[OtherClass] = (),
) -> Verdict:
    """Runs in a worker. Raises GuardError if the kernel cannot be guarded as it is."""
    return _Trial(pair, call, values, settings, monitor, others).run()
