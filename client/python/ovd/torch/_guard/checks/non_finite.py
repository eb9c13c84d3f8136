"""
Finds a kernel that hides infinities or NaNs, and with them a job's divergence from its loss scaler.

Right kernels drop a NaN here and there, since a GPU's maximum and comparisons do. So a kernel fails
only if all that it gives is finite, and only where the reference leaves no room for such a drop.
"""

import contextlib
import math
from collections.abc import Collection
from dataclasses import replace

import torch
from torch import Tensor

from ovd.torch._guard.checks import accuracy
from ovd.torch._guard.checks.outcome import BACKWARD, FORWARD, Scope
from ovd.torch._guard.checks.runner import Failure, Runner, Untried
from ovd.torch._guard.data import edits, inputs
from ovd.torch._guard.data.cases import Case
from ovd.torch._guard.data.edits import Edit
from ovd.torch._guard.data.values import pieces
from ovd.torch._guard.records import Function


def _in_inputs(own: Case, value: float) -> Case:
    """A weight stays finite, or its NaNs would hide what the kernel does with those of the data."""
    dims = own.call.token_dims
    chosen = [leaf for leaf in own.distributions if leaf == dims.main or dims.links.get(leaf)]
    chosen = [leaf for leaf in chosen if own.leaves[leaf].dtype.itemsize > 1]
    fills = tuple(Edit(edits.fill_most_rows, leaf, (value,)) for leaf in chosen)
    names = " and ".join(own.call.names[leaf] for leaf in chosen)
    return replace(own, round="non-finite", edits=fills, remark=f"{value} in {names}")


def _in_gradients(own: Case, value: float) -> Case:
    remark = f"{value} in the incoming gradients"
    return replace(own, round="non-finite", incoming=value, remark=remark)


def _outputs(
    runner: Runner, case: Case, function: Function, stage: Scope, written: Collection[int]
) -> list[Tensor]:
    """The floats that the case's last pass gives."""
    with stage(FORWARD):
        passes = runner.passes(function, case, inputs.make(case, None))
        passes.forward()
    found = [*passes.results.values(), *(passes.inputs[leaf] for leaf in written)]
    if case.incoming is not None:
        with stage(BACKWARD):
            outputs = passes.differentiable().items()
            passes.backward({key: torch.full_like(each, case.incoming) for key, each in outputs})
        found = list(passes.gradients.values())
    found = [torch.tensor(each) if isinstance(each, float) else each for each in found]
    floats = (t for t in found if isinstance(t, Tensor) and accuracy.is_rounded(t.dtype))
    return [each.detach().to_dense() for each in floats]


def _is_hidden(runner: Runner, case: Case, written: Collection[int], selects: bool) -> bool | None:
    """None if the reference gives finite values too, as one that saturates does."""
    pair = runner.pair
    ours = _outputs(
        runner, case, pair.kernel, lambda n: runner.kernel_stage(case, n, False), written
    )
    if not all(map(accuracy.is_finite, ours)):
        return False
    del ours
    theirs = _outputs(runner, case, pair.reference, lambda _: runner.reference_stage(case), written)
    # A conversion to 8 bits may saturate.
    theirs = [each for each in theirs if each.element_size() > 1]
    if all(map(accuracy.is_finite, theirs)):
        return None
    # A backward pass is linear in the incoming gradients, and no infinity has come from a NaN.
    if case.incoming is not None or not selects:
        return True
    return any(part.isinf().any() for each in theirs for (part,) in pieces(each))


def find_hidden(
    runner: Runner, own: Case, written: Collection[int], selects: bool, has_gradients: bool
) -> Case | None:
    """The case whose infinities or NaNs the kernel hides. `selects` is as in footprint.Trace."""
    for make in (_in_inputs, _in_gradients) if has_gradients else (_in_inputs,):
        for value in (math.inf, math.nan):
            case, is_hidden = make(own, value), None
            # A kernel need not survive such values, and an exception hides nothing.
            with contextlib.suppress(Failure, Untried):
                if (case.edits or case.incoming is not None) and not runner.has_faulted():
                    is_hidden = runner.with_memory(
                        3 * case.bytes,
                        lambda case=case: _is_hidden(runner, case, written, selects),  # type: ignore[misc]
                    )
            if is_hidden:
                return case
            if is_hidden is None:
                break
    return None
