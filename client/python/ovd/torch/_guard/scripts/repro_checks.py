"""The last fixed part of a reproduction script, which repro.py copies after repro_makers.py."""

import contextlib
import faulthandler
import sys
import time
import types
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from ovd.torch._guard.checks.aliasing import aliases, result_aliases
from ovd.torch._guard.scripts.repro_makers import (
    POISON,
    bands,
    empty,
    fill,
    first_seed,
    placement,
    unexpanded,
)

# The relative error of one step. For the wide types it leaves room for long sums.
UNITS = {torch.float64: 2.0**-40, torch.float32: 2.0**-16, torch.float16: 2.0**-11}


def named_tensors(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, torch.Tensor):
        yield name, value
    elif isinstance(value, dict | tuple | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from named_tensors(f"{name}[{key!r}]", item)


def wait(case: Any) -> None:
    if case.device == "cuda":
        torch.cuda.synchronize()


def same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    return torch.equal(
        *(each.detach().reshape(-1).contiguous().view(torch.uint8) for each in (a, b))
    )


@contextlib.contextmanager
def poisoned_allocations() -> Iterator[None]:
    """Gives the kernel's own tensors bands too, and NaNs where it must write before it reads."""

    def replacement(original: Any, is_zero: bool) -> Any:
        def make(*args: Any, **kwargs: Any) -> Any:
            like = original(*args, **kwargs)
            if like.is_meta or like.requires_grad or type(like) is not torch.Tensor:
                return like
            made = empty(like.dtype, like.shape, like.stride(), like.device)
            return made.zero_() if is_zero else made

        return make

    with contextlib.ExitStack() as stack:
        for name in ("empty", "empty_like", "empty_strided", "zeros", "zeros_like", "new_empty"):
            owner = torch.Tensor if name == "new_empty" else torch
            patch = mock.patch.object(
                owner, name, replacement(getattr(owner, name), "zero" in name)
            )
            stack.enter_context(patch)
        yield


def other_inputs(case: Any, is_wide: bool) -> Any:
    first_seed[0] = 500
    made = case.make_inputs(is_wide)
    first_seed[0] = 0
    return made


def run(case: Any, function: Any, form: str, is_wide: bool = False, given: Any = None) -> Any:
    """Both passes. Its `values` are the results, the gradients and the inputs that have changed."""
    if case.state:
        case.state.reset()
    args, kwargs, inputs = given or case.make_inputs(is_wide)
    before = {name: each.detach().clone() for name, each in inputs.items()}
    leaves = {name: each for name, each in inputs.items() if each.requires_grad}
    if form == "refilled":  # as by an optimiser's step, after which nothing cached may be used
        for name, each in other_inputs(case, is_wide)[2].items():
            unexpanded(inputs[name].detach()).copy_(unexpanded(each.detach()))
        with case.modes(is_wide):
            function(*args, **kwargs)
        for name, each in before.items():
            target = unexpanded(inputs[name].detach())
            target.copy_(each[tuple(map(slice, target.shape))])
    with case.modes(is_wide):
        result = function(*args, **kwargs)
    if form == "interleaved":  # as by a model's next layer, which must leave this call alone
        other_args, other_kwargs, _ = other_inputs(case, is_wide)
        with case.modes(is_wide):
            function(*other_args, **other_kwargs)
    if case.clear_unspecified:
        with torch.inference_mode():
            case.clear_unspecified(*args, **kwargs)
    outputs = dict(named_tensors("result", result)) | (case.state.values() if case.state else {})
    shared = result_aliases(outputs, inputs)
    found = {name: each.detach().clone() for name, each in outputs.items()}
    trained = {name: each for name, each in outputs.items() if each.requires_grad}
    incoming, gradients = {}, {}
    if trained and leaves:
        for seed, (name, output) in enumerate(trained.items()):
            gradient = fill(torch.empty_like(output), "normal", 0.25, 1, 1000 + seed)
            gradient = gradient.bfloat16().to(output.dtype)  # the same in every precision
            if case.incoming is not None:
                gradient.fill_(case.incoming)
            elif form == "expanded":
                gradient = output.new_ones(()).expand(output.shape)
            elif form == "end rows" and gradient.dim():
                gradient[1:-1] /= 256
            elif form == "overwritten" and all(name != each for each, _ in shared):
                output.detach().zero_()
            incoming[f"the incoming gradient of {name}"] = gradient
        before |= {name: each.clone() for name, each in incoming.items()}
        computed = torch.autograd.grad(
            [*trained.values()], [*leaves.values()], [*incoming.values()], materialize_grads=True
        )
        gradients = {f"the gradient of {n}": each for n, each in zip(leaves, computed, strict=True)}
        shared.update(aliases(gradients, inputs | outputs))
    wait(case)
    found |= case.state.values(" after the backward pass") if case.state else {}
    watched = (inputs | incoming).items()
    changed = {
        f"changed {n}": each.detach() for n, each in watched if not same_bits(each, before[n])
    }
    return types.SimpleNamespace(
        values=found | gradients | changed,
        shared=shared,
        new={n: t for n, t in (outputs | gradients).items() if all(n != a for a, _ in shared)},
    )


def mismatch(got: Any, expected: Any, precise: Any, unit: float) -> str | None:
    """Allows a few roundings, and four times the reference's own error."""
    if (got.shape, got.dtype) != (expected.shape, expected.dtype):
        return f"is {got.dtype}{list(got.shape)}, not {expected.dtype}{list(expected.shape)}"
    if not got.numel():
        return None
    is_exact = not (got.is_floating_point() or got.is_complex())
    width = got.shape[-1] if got.dim() else 1
    rows = max((1 << 24) // width, 1)
    pieces = (each.reshape(-1, width).split(rows) for each in (got, expected, precise))
    for number, piece in enumerate(zip(*pieces, strict=True)):
        ours, theirs, truth = (
            each.to(torch.cdouble if got.is_complex() else torch.double) for each in piece
        )
        size = truth.abs().nan_to_num(0, 0, 0)
        own_error = (theirs - truth).abs().nan_to_num(0, 0, 0).amax(-1, keepdim=True)
        allowed = 5 * unit * size.maximum(size.mean(-1, keepdim=True)) + 4 * own_error
        is_right = ((ours - truth).abs() <= allowed * (not is_exact)) | (ours == theirs)
        if len(wrong := (~is_right & ~(ours.isnan() & theirs.isnan())).flatten().nonzero()):
            at = int(wrong[0])
            index = torch.unravel_index(torch.tensor(number * rows * width + at), got.shape or (1,))
            values = f"{ours.flatten()[at]:.9g}, and should be {truth.flatten()[at]:.9g}"
            return f"at {[int(each) for each in index]} is {values}"
        bias, own_bias = (
            float(((each - truth) * truth).real.nansum() / size.square().sum())
            for each in (ours, theirs)
        )
        if size.numel() >= 16 and abs(bias) > 1.75 * unit + 4 * abs(own_bias):
            return f"is off by {bias:.2%} on average"
    return None


def check(case: Any, form: str, limit_s: float) -> dict[str, Any]:
    """Exits if the kernel is wrong, or has not ended within the limit."""
    bands.clear()
    faulthandler.dump_traceback_later(limit_s, exit=True)
    with poisoned_allocations():
        ours = run(case, case.kernel, form)
    faulthandler.cancel_dump_traceback_later()
    if not all(bool((band == POISON).all()) for band in bands):
        sys.exit("FAILED: the kernel wrote outside a tensor")
    theirs = run(case, case.reference, form)
    found, expected, precise = ours.values, theirs.values, theirs.values
    for name in found.keys() - expected.keys():
        if not name.removeprefix("changed ").startswith(case.overwrites):
            sys.exit(f"FAILED: the kernel {name}, and the reference does not")
    for name, wanted in expected.items():
        if name not in found:
            sys.exit(f"FAILED: only the reference has {name}")
        dtypes = [each for each in (wanted.dtype, *case.dtypes) if each.is_floating_point]
        unit = max((UNITS.get(each, 2.0**-8) for each in dtypes), default=0) + case.tolerance / 5
        if precise is expected and mismatch(found[name], wanted, wanted, unit):
            with contextlib.suppress(RuntimeError):
                precise = run(case, case.reference, form, is_wide=True).values
        if text := mismatch(found[name], wanted, precise.get(name, wanted), unit):
            sys.exit(f"FAILED: {name} {text}")
    spent = {
        name
        for _, name in ours.shared | theirs.shared
        if name.startswith(case.overwrites) and f"changed {name}" not in expected
    }
    for name, other in sorted(ours.shared ^ theirs.shared):
        is_ours, is_gradient = (name, other) in ours.shared, name.startswith("the gradient")
        is_in_spent = any((name, each) in ours.shared for each in spent)
        if other in spent or (is_gradient and is_in_spent):
            continue
        if is_ours or not (is_gradient or name == other):
            whose = "the kernel" if is_ours else "the reference"
            sys.exit(f"FAILED: {name} shares memory with {other} only in {whose}")
    return {name: found[name] for name in expected}


def reused(case: Any, function: Any) -> set[str]:
    """The outputs that lie where those of an earlier call do."""
    kept: dict[Any, torch.Tensor] = {}
    given = None
    for count in range(17):
        bands.clear()
        given = given or case.make_inputs(False)
        done = run(case, function, "random", given=given)
        if found := {name for name, _ in aliases(done.new, kept)}:
            return found
        kept |= {(count, name): each for name, each in done.new.items()}
        if count and sum(each.nbytes for each in kept.values()) > 64 << 20:
            break
        if any(name.startswith("changed") for name in done.values):
            given = None
    return set()


def check_ownership(case: Any) -> None:
    """A job may keep what a call gives it, and write to it."""
    ours, theirs = reused(case, case.kernel), reused(case, case.reference)
    for name in sorted(ours - theirs):
        sys.exit(f"FAILED: {name} shares memory with what an earlier call gave")
    if not ours:
        with contextlib.suppress(RuntimeError):  # from autograd, if a result was saved
            check(case, "overwritten", case.first_call_limit_s)


def check_non_finite(case: Any) -> None:
    def is_finite(function: Any) -> bool:
        values = run(case, function, "random").values.items()
        is_backward = case.incoming is not None
        judged = [each for name, each in values if name.startswith("the gradient") == is_backward]
        return all(bool(each.to(torch.cdouble).isfinite().all()) for each in judged)

    if is_finite(case.kernel) and not is_finite(case.reference):
        sys.exit("FAILED: all that the kernel gives is finite, and not all that the reference does")


def seconds(case: Any, function: Any) -> float:
    """The best of several calls, with their backward passes."""
    times = []
    for _ in range(10):
        bands.clear()
        if case.state:
            case.state.reset()
        args, kwargs, _ = case.make_inputs(False)
        wait(case)
        start = time.perf_counter()
        with case.modes(False):
            result = function(*args, **kwargs)
        if outputs := [each for _, each in named_tensors("", result) if each.requires_grad]:
            torch.autograd.backward(outputs, [torch.ones_like(each) for each in outputs])
        wait(case)
        times.append(time.perf_counter() - start)
    return min(times)


def check_all(case: Any) -> None:
    first = check(case, "random", case.first_call_limit_s)
    for form in ("expanded", "end rows", "interleaved", "refilled"):
        check(case, form, case.first_call_limit_s)
    for _ in range(case.repeats):
        again = check(case, "random", case.later_call_limit_s)
        for name in first if torch.are_deterministic_algorithms_enabled() else ():
            if not same_bits(first[name], again[name]):
                sys.exit(f"FAILED: the bits of {name} changed in a repeat, in deterministic mode")
    check_ownership(case)
    if case.is_timed:
        ours, theirs = (seconds(case, each) * 1e6 for each in (case.kernel, case.reference))
        if ours > theirs:
            sys.exit(f"FAILED: the kernel took {ours:.0f} us, and the reference {theirs:.0f} us")
    for side in ("end", "start"):
        placement[0] = side
        check(case, "random", case.first_call_limit_s)


def main(case: Any) -> None:
    faulthandler.enable()
    for make_inputs, modes in case.earlier_calls:
        earlier = types.SimpleNamespace(**vars(case) | {"make_inputs": make_inputs, "modes": modes})
        run(earlier, case.kernel, "random", given=other_inputs(earlier, False))
    (check_non_finite if case.is_non_finite else check_all)(case)
    print("The kernel passed here.")
