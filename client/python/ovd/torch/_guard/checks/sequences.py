"""
Finds a kernel that is right in one call, and wrong in what jobs do around their calls. None of that
is a fault if the reference shares it.
"""

import contextlib
from collections.abc import Callable, Iterator

import torch

from ovd.torch._guard.checks import aliasing, incoming
from ovd.torch._guard.checks.outcome import BACKWARD, FORWARD, Outcome, Scope
from ovd.torch._guard.checks.passes import STATE, Key, Passes, Tensors
from ovd.torch._guard.checks.runner import (
    INTERLEAVED,
    OVERWRITTEN,
    REFILLED,
    Failure,
    Raised,
    Runner,
    Untried,
    is_out_of_memory,
)
from ovd.torch._guard.checks.witnesses import Change
from ovd.torch._guard.data import inputs
from ovd.torch._guard.data.cases import Case
from ovd.torch._guard.records import Function

# A kernel that keeps its results may take turns among several buffers.
_MOST_CALLS, _MOST_KEPT_BYTES = 17, 64 << 20


def _is_held_elsewhere(outputs: Tensors) -> bool:
    """Whether anything but these tensors keeps their memory, as far as PyTorch can tell."""
    storages = [tensor.untyped_storage() for tensor in outputs.values()]
    # Each tensor counts as a use, and so does the storage's Python object.
    return any(
        not each.resizable()
        or torch._C._storage_Use_Count(each._cdata) > 1 + sum(each is other for other in storages)
        for each in storages
    )


@contextlib.contextmanager
def _if_it_fits() -> Iterator[None]:
    """Two calls need more memory than any other check, and the proof does not wait for it."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, Untried) and not is_out_of_memory(error):
            raise


class Sequences:
    """`remakes` is True if the kernel may change its inputs."""

    def __init__(
        self,
        runner: Runner,
        case: Case,
        expected: Outcome,
        judge: Callable[[Outcome], None],
        remakes: bool,
    ) -> None:
        self._runner, self._case, self._expected, self._judge = runner, case, expected, judge
        self._remakes = remakes

    def check(self) -> None:
        """Raises Failure."""
        with _if_it_fits():
            self._check_in(INTERLEAVED)
        with _if_it_fits():
            self._check_in(REFILLED)
        with _if_it_fits():
            self._check_ownership()

    def _check_in(self, sequence: str) -> None:
        runner, case, expected = self._runner, self._case, self._expected
        try:
            self._judge(
                runner.run_plain(case, incoming.RANDOM, expected, contextlib.nullcontext, sequence)
            )
        except Failure as failure:
            # Autograd refuses to use a saved tensor that was written to, so no number is wrong.
            if sequence == OVERWRITTEN and isinstance(failure, Raised):
                return
            failure.detail += f", {sequence}"
            if not runner.has_faulted():
                try:
                    self._judge(runner.expect_again(case, expected, Change(), sequence))
                except Failure:
                    return
            raise

    def _check_ownership(self) -> None:
        """The job may keep what a call gives it, and write to it."""
        runner, case = self._runner, self._case
        ours = self._reused(runner.pair.kernel, lambda name: runner.kernel_stage(case, name, False))
        if ours:
            theirs = self._reused(runner.pair.reference, lambda _: runner.reference_stage(case))
            for key in sorted(ours - theirs, key=lambda key: key.text):
                raise Failure(
                    "wrong_result",
                    f"{key.text} shares memory with what an earlier call gave, and the "
                    "reference's does not",
                )
        elif self._expected.incoming:
            self._check_in(OVERWRITTEN)

    def _outputs(self, passes: Passes, stage: Scope) -> Tensors:
        """The results and gradients of a call, but for those in its inputs' memory."""
        with stage(FORWARD):
            passes.forward()
        gradients = {key: incoming.copy(each) for key, each in self._expected.incoming.items()}
        if gradients:
            with stage(BACKWARD):
                passes.backward(gradients)
        given = passes.results | passes.gradients
        borrowed = {key for key, _ in aliasing.aliases(given, passes.inputs)}
        return {
            key: each.data
            for key, each in given.items()
            if isinstance(each, torch.Tensor) and each.layout == torch.strided
            if key not in borrowed and key.kind != STATE
        }

    def _reused(self, function: Function, stage: Scope) -> set[Key]:
        """The outputs that lie where those of an earlier call do, which are still in use."""
        kept: dict[tuple[int, Key], torch.Tensor] = {}
        arguments = None if self._remakes else inputs.make(self._case, None)
        for count in range(_MOST_CALLS):
            given = arguments or inputs.make(self._case, None)
            outputs = self._outputs(self._runner.passes(function, self._case, given), stage)
            if reused := {key for key, _ in aliasing.aliases(outputs, kept)}:
                return reused
            kept |= {(count, key): each for key, each in outputs.items()}
            is_large = sum(each.nbytes for each in kept.values()) > _MOST_KEPT_BYTES
            if count and (is_large or not _is_held_elsewhere(outputs)):
                break
        return set()
