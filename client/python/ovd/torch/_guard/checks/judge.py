"""Compares what a kernel did in a trial with what its reference did."""

import itertools
import math
import time
from dataclasses import replace

import torch
from torch import Tensor

from ovd.torch._guard.calls.arguments import positional_name
from ovd.torch._guard.calls.call_class import Call
from ovd.torch._guard.checks import accuracy, outcome, witnesses
from ovd.torch._guard.checks.accuracy import Allowance, Mismatch
from ovd.torch._guard.checks.footprint import Trace
from ovd.torch._guard.checks.outcome import BACKWARD, Outcome
from ovd.torch._guard.checks.passes import (
    GRADIENT,
    RESULT,
    STATE,
    Key,
    Tensors,
    input_key,
    is_closure,
)
from ovd.torch._guard.checks.runner import Failure, NoMemory, Refused, Runner, Untried
from ovd.torch._guard.checks.witnesses import Change
from ovd.torch._guard.data.cases import Case
from ovd.torch._guard.records import INCOMING_GRADIENTS, GuardError, Options

_LEAST_DRAWS, _MOST_DRAWS, _DRAWS_S = 4, 16, 3.0
# Without the memory for a second opinion, only an error of this many times the bound denies.
_GROSS = 8
# An audit has no second opinion, and a false alarm denies a right kernel.
_AUDIT_UNITS, _AUDIT_MULTIPLE, _LEAST_AUDIT_ERROR = 16, 4, 1e-3
_TF32_HINT = (
    ". The errors are of the size that TF32 gives, which tl.dot uses for f32 unless it has "
    'input_precision="ieee". To accept them, give the guard tolerance=1e-2'
)


def _overwritten(call: Call, options: Options) -> set[int]:
    """The leaves that the kernel may destroy, and the others that are the same memory."""
    names = [
        name if isinstance(name, str) else positional_name(name, options.parameters)
        for name in options.overwrites
    ]
    places = {leaf: (each.shares_with, each.shared_offset) for leaf, each in call.tensors.items()}
    declared = {
        place
        for leaf, place in places.items()
        if any(call.names[leaf] == n or call.names[leaf].startswith(f"{n}[") for n in names)
    }
    return {leaf for leaf, place in places.items() if place in declared}


def _is_ordinary(case: Case) -> bool:
    return not (case.is_edge or case.is_live)


def _type_text(tensor: Tensor) -> str:
    dtype = str(tensor.dtype).removeprefix("torch.")
    return f"{dtype}{list(tensor.shape)} on {tensor.device.type}"


def _mismatch_text(key: Key, mismatch: Mismatch, hides_values: bool) -> str:
    where = f"element {list(mismatch.index)} of {key.text}" if mismatch.index else key.text
    if mismatch.scale_error and mismatch.index:
        direction = "large" if mismatch.scale_error > 0 else "small"
        return f"{key.text} is {abs(mismatch.scale_error):.2%} too {direction} on average"
    if hides_values:
        return f"{where} is wrong"
    return f"{where} is {mismatch.value:.9g}, and should be {mismatch.expected:.9g}"


class Judge:
    def __init__(self, runner: Runner) -> None:
        self._runner, self._call, self._options = runner, runner.call, runner.pair.options
        self._overwritten = _overwritten(self._call, self._options)
        self._dtypes = {layout.dtype for layout in self._call.tensors.values()}
        self._has_products = False
        self._shortage: NoMemory | None = None
        # The largest element of each result on ordinary values.
        self._peaks: dict[Key, float] = {}
        # What an audit in the job may allow: see accuracy.excess.
        self.allowed, self.floor = _LEAST_AUDIT_ERROR, 0.0
        # The leaves that either function changes in its forward pass.
        self.writes: set[int] = set()
        self.changes_inputs = False

    def learn(self, trace: Trace) -> None:
        """A kernel may round to any type that the reference uses on its way."""
        self._dtypes |= trace.dtypes
        self._has_products = trace.has_products

    def check(self, case: Case, actual: Outcome, expected: Outcome) -> None:
        """Raises Failure if the kernel was wrong."""
        self._check_structure(actual, expected)
        self.check_changes(actual, expected)
        results, wanted = self._paired(actual, expected)
        for key, result in results.items():
            if _type_text(result) != _type_text(wanted[key]):
                types = f"{_type_text(result)}, and should be {_type_text(wanted[key])}"
                raise Failure("wrong_result", f"{key.text} is {types}")
        for key in expected.differentiable - actual.differentiable:
            raise Failure("wrong_result", f"{key.text} does not require grad, and should")

        if _is_ordinary(case) and case.is_own_size:
            for key in wanted.keys() - self._peaks.keys():
                self._peaks[key] = accuracy.largest(wanted[key])
        allowances = {
            key: self._allowance(case, key, result, expected) for key, result in results.items()
        }
        suspects = {
            key: result
            for key, result in results.items()
            if accuracy.find_mismatch(result, wanted[key], allowances[key])
        }
        if suspects:
            both = (*results.values(), *wanted.values())
            may_be_invalid = case.round == "signed" or case.state == "zeroed"
            if may_be_invalid and not all(map(accuracy.is_finite, both)):
                raise Untried(f"the function is not defined on {case.text}")
            self._decide(case, suspects, replace(expected, tensors=wanted), allowances)
        self._check_aliases(actual, expected)
        if not case.is_edge:
            for key, result in results.items():
                if key.kind != GRADIENT and accuracy.is_rounded(result.dtype):
                    if not case.is_live:
                        self._note_allowance(allowances[key])
                    self._note_error(result, wanted[key], key in suspects)

    def _check_structure(self, actual: Outcome, expected: Outcome) -> None:
        for key in {**expected.structure, **actual.structure}:
            got, wanted = (each.structure.get(key, "missing") for each in (actual, expected))
            if got != wanted and key.kind == STATE:
                raise Failure("wrong_result", f"{key.text} is {got}, and should be {wanted}")
            if got != wanted:
                raise GuardError(
                    f"ovd: {self._runner.pair.name}: the results differ in structure: {key.text} "
                    f"is {got} from the kernel, and {wanted} from the reference"
                )
            if got.startswith("an object"):
                raise GuardError(
                    f"ovd: {self._runner.pair.name}: {key.text} is {got}, which cannot be checked: "
                    "expected tensors, numbers, strings or None, in any tuples, lists and dicts"
                )

    def _check_aliases(self, actual: Outcome, expected: Outcome) -> None:
        """A job that writes to a result in place, or to an input, changes all that shares it."""
        # The job has given these up, so their memory is as good as new.
        spent = {input_key(self._call, leaf) for leaf in self._overwritten - expected.written}
        in_spent = {key for key, other in actual.aliases if other in spent}
        for key, other in sorted(actual.aliases ^ expected.aliases, key=str):
            is_ours = (key, other) in actual.aliases
            # No job can rely on where autograd puts a gradient.
            if other in spent or (key.kind == GRADIENT and (key in in_spent or not is_ours)):
                continue
            # A copy of the state is as good as the state itself.
            if not is_ours and STATE in (key.kind, other.kind):
                continue
            name = other.text if other.leaf is None else f"the input {self._call.names[other.leaf]}"
            name = "its own other elements" if other == key else name
            if is_ours:
                detail = f"{key.text} shares memory with {name}, and the reference's does not"
                raise Failure("wrong_result", detail)
            if other != key:
                detail = f"{key.text} does not share memory with {name}, and the reference's does"
                raise Failure("wrong_result", detail)

    def check_changes(self, actual: Outcome, expected: Outcome) -> None:
        for leaf, name in actual.changed.items():
            is_written = leaf in expected.changed or input_key(self._call, leaf) in expected.tensors
            if not is_written and leaf not in self._overwritten:
                where = "the backward pass" if name == BACKWARD else "the kernel"
                raise Failure(
                    "stray_write",
                    f"{where} changed the input {self._call.names[leaf]}, and the reference does "
                    "not. If that is meant, name it in the guard's `overwrites`",
                )
        is_declared = INCOMING_GRADIENTS in self._options.overwrites
        if actual.changed_incoming and not expected.changed_incoming and not is_declared:
            raise Failure(
                "stray_write",
                f"the backward pass changed the incoming gradient of {actual.changed_incoming.text}"
                f". If that is meant, put {INCOMING_GRADIENTS!r} in the guard's `overwrites`",
            )
        changes = [*actual.changed.items(), *expected.changed.items()]
        self.changes_inputs |= bool(changes)
        self.writes |= {leaf for leaf, name in changes if name != BACKWARD}

    def _paired(self, actual: Outcome, expected: Outcome) -> tuple[Tensors, Tensors]:
        """The tensors to compare. A gradient of None counts as zero."""
        results, wanted = dict(actual.tensors), dict(expected.tensors)
        for leaf in self._overwritten - expected.changed.keys():
            for tensors in (results, wanted):
                tensors.pop(input_key(self._call, leaf), None)
        # Each function may close over its own copy of a weight. Those cannot be told apart.
        lone = [[key for key in results.keys() - wanted.keys() if is_closure(key)]]
        lone.append([key for key in wanted.keys() - results.keys() if is_closure(key)])
        if all(lone):
            results = {key: value for key, value in results.items() if key not in lone[0]}
            wanted = {key: value for key, value in wanted.items() if key not in lone[1]}
        for ours, theirs in ((results, wanted), (wanted, results)):
            for key in theirs.keys() - ours.keys():
                ours[key] = theirs[key].new_zeros(()).expand(theirs[key].shape)
        return results, wanted

    def _terms(self, case: Case, key: Key, result: Tensor, unit: float) -> int:
        """The number of tokens if the result is a sum over them, as a weight's gradient is."""
        dims = self._call.token_dims
        tokens = case.tokens if dims.axes else math.prod(case.leaves[dims.main].sizes[:-1])
        if result.numel() == 1:
            is_sum = unit <= accuracy.F32_UNIT  # no one adds up a loss in 16 bits
        elif key.leaf is not None and dims.axes:
            is_sum = not dims.links.get(key.leaf)
        else:
            is_sum = all(math.prod(result.shape[: n + 1]) != tokens for n in range(result.dim()))
            is_sum &= tokens not in result.shape
        return tokens if is_sum else 1

    def _allowance(self, case: Case, key: Key, result: Tensor, expected: Outcome) -> Allowance:
        unit = accuracy.unit_of([*self._dtypes, result.dtype])
        may_use_tf32 = self._call.modes.matmul_precision != "highest" and self._has_products
        if may_use_tf32 and unit > accuracy.F64_UNIT:
            unit = max(unit, accuracy.TF32_UNIT)
        terms = self._terms(case, key, result, unit)
        # An exponent that is rounded at the size of the inputs has that as its relative error.
        fine = min(unit, accuracy.F32_UNIT)
        unit = max(unit, min(expected.largest_input * fine / 128, accuracy.BF16_UNIT))
        allowance = Allowance(unit, terms, self._options.tolerance, may_cancel=key.kind == GRADIENT)
        if _is_ordinary(case):
            return allowance
        # Other values are there to find gross errors. They may leave a whole result as the small
        # difference of large terms, as a confident prediction leaves a loss and its gradient.
        peak = 0.0 if key.kind == STATE and case.state else self._peaks.get(key, 0.0)
        return replace(
            allowance,
            may_cancel=True,
            unit=2 * unit,
            floor=peak * fine / 4,
            peak=peak * (key.kind == GRADIENT),
        )

    def _decide(
        self, case: Case, suspects: Tensors, expected: Outcome, allowances: dict[Key, Allowance]
    ) -> None:
        """
        These results differ from the reference's, but either side may be the one that is off. So
        they are judged against the reference in higher precision, by its own error, and then by
        how far its results move when its inputs are rounded differently.
        """
        self._require_repeatable(case, expected, suspects)
        precise = self._rerun(case, expected, suspects, witnesses.widened(self._call))
        truth = precise or expected.tensors
        if not precise:
            allowances = {key: replace(a, unit=1.5 * a.unit) for key, a in allowances.items()}
        witness = {key: expected.tensors[key].clone() for key in suspects}

        def first_mismatch(least_unit: float = 0.0) -> tuple[Key, Mismatch] | None:
            for key in list(suspects):
                allowance = replace(allowances[key], unit=max(allowances[key].unit, least_unit))
                found = accuracy.find_mismatch(suspects[key], truth[key], allowance, witness[key])
                if found:
                    return key, found
            return None

        found, start, self._shortage = first_mismatch(), time.monotonic(), None
        for draw in itertools.count():
            is_late = draw >= _LEAST_DRAWS and time.monotonic() - start > _DRAWS_S
            if not found or draw == _MOST_DRAWS or is_late:
                break
            key = found[0]
            has_ties = not accuracy.is_rounded(suspects[key].dtype)
            change = witnesses.perturbed(allowances[key].unit, draw, has_ties)
            for key, other in self._rerun(case, expected, suspects, change).items():
                accuracy.widen_witness(witness[key], truth[key], other, 0.5)
            found = first_mismatch()
        if found and self._shortage and not first_mismatch(_GROSS * allowances[found[0]].unit):
            raise self._shortage
        if found:
            detail = _mismatch_text(*found, hides_values=case.is_live)
            is_f32 = allowances[found[0]].unit < accuracy.F16_UNIT and self._has_products
            if is_f32 and torch.float32 in self._dtypes and not first_mismatch(accuracy.TF32_UNIT):
                detail += _TF32_HINT
            place = (found[0], found[1].index, f"{found[1].value:.2g}")
            raise Failure("wrong_result", detail, place=place)

    def _rerun(self, case: Case, expected: Outcome, suspects: Tensors, change: Change) -> Tensors:
        """The reference's results on changed inputs, or nothing if it cannot give them."""
        runner, found = self._runner, {}
        try:
            least = case.bytes * (6 if change.is_wider else 3)
            again = runner.with_memory(least, lambda: runner.expect_again(case, expected, change))
            found = {key: again.tensors.get(key, expected.tensors[key]) for key in suspects}
        except NoMemory as error:
            self._shortage = error.with_traceback(None)
        except Refused:
            pass
        if runner.has_faulted():
            raise Untried(f"the reference faulted on {case.text}")
        return found if all(found[key].shape == suspects[key].shape for key in found) else {}

    def _require_repeatable(self, case: Case, expected: Outcome, suspects: Tensors) -> None:
        """A reference with a generator of its own would otherwise excuse any error."""
        for key, again in self._rerun(case, expected, suspects, Change()).items():
            first = expected.tensors[key]
            if key.kind != RESULT or outcome.digest(again) == outcome.digest(first):
                continue
            if accuracy.find_mismatch(again, first, Allowance(1 / 32)):
                if case.is_own_size and key in self._peaks and _is_ordinary(case):
                    raise GuardError(
                        f"ovd: {self._runner.pair.name}: the reference gives another {key.text} on "
                        "each call with the same arguments, as if from random numbers"
                    )
                raise Untried(f"the reference's results vary on {case.text}")

    def _note_allowance(self, allowance: Allowance) -> None:
        usual = _AUDIT_UNITS * allowance.unit * max(1.0, allowance.growth / 2)
        self.allowed = max(self.allowed, usual + 2 * allowance.tolerance)

    def _note_error(self, result: Tensor, expected: Tensor, was_suspect: bool) -> None:
        if result.numel() < accuracy.FEW:
            difference = accuracy.plain(result).double() - accuracy.plain(expected).double()
            self.floor = max(self.floor, 2 * _AUDIT_MULTIPLE * accuracy.largest(difference))
        elif was_suspect:
            seen = accuracy.excess(result, expected, self.allowed).item() * self.allowed
            self.allowed = max(self.allowed, min(_AUDIT_MULTIPLE * seen, 1e6))
