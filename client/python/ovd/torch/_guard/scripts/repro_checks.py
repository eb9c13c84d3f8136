"""The last fixed part of a reproduction script, which repro.py copies after repro_makers.py."""

import contextlib
import faulthandler
import sys
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from ovd.torch._guard.scripts.repro_makers import POISON, bands, empty, fill, first_seed, placement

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


def run(case: Any, function: Any, form: str, is_wide: bool = False) -> dict[str, Any]:
    """Both passes. Gives the results, the gradients and the inputs that have changed."""
    args, kwargs, inputs = case.make_inputs(is_wide)
    before = {name: each.detach().clone() for name, each in inputs.items()}
    leaves = {name: each for name, each in inputs.items() if each.requires_grad}
    with case.modes(is_wide):
        result = function(*args, **kwargs)
    if form == "interleaved":  # as by a model's next layer, which must leave this call alone
        first_seed[0] = 500
        other_args, other_kwargs, _ = case.make_inputs(is_wide)
        first_seed[0] = 0
        with case.modes(is_wide):
            function(*other_args, **other_kwargs)
    if case.clear_unspecified:
        with torch.inference_mode():
            case.clear_unspecified(*args, **kwargs)
    outputs = dict(named_tensors("result", result))
    found = {name: each.detach().clone() for name, each in outputs.items()}
    outputs = {name: each for name, each in outputs.items() if each.requires_grad}
    if outputs and leaves:
        incoming = {}
        for seed, (name, output) in enumerate(outputs.items()):
            gradient = fill(torch.empty_like(output), "normal", 0.25, 1, 1000 + seed)
            gradient = gradient.bfloat16().to(output.dtype)  # the same in every precision
            if form == "expanded":
                gradient = output.new_ones(()).expand(output.shape)
            elif form == "end rows" and gradient.dim():
                gradient[1:-1] /= 256
            incoming[f"the incoming gradient of {name}"] = gradient
        before |= {name: each.clone() for name, each in incoming.items()}
        inputs |= incoming
        gradients = torch.autograd.grad(
            [*outputs.values()], [*leaves.values()], [*incoming.values()], materialize_grads=True
        )
        found |= {f"the gradient of {n}": each for n, each in zip(leaves, gradients, strict=True)}
    wait(case)
    changed = [name for name, each in inputs.items() if not same_bits(each, before[name])]
    return found | {f"changed {name}": inputs[name].detach() for name in changed}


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
        found = run(case, case.kernel, form)
    faulthandler.cancel_dump_traceback_later()
    if not all(bool((band == POISON).all()) for band in bands):
        sys.exit("FAILED: the kernel wrote outside a tensor")
    expected = precise = run(case, case.reference, form)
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
                precise = run(case, case.reference, form, is_wide=True)
        if text := mismatch(found[name], wanted, precise.get(name, wanted), unit):
            sys.exit(f"FAILED: {name} {text}")
    return {name: found[name] for name in expected}


def seconds(case: Any, function: Any) -> float:
    """The best of several calls, with their backward passes."""
    times = []
    for _ in range(10):
        bands.clear()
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


def main(case: Any) -> None:
    faulthandler.enable()
    first = check(case, "random", case.first_call_limit_s)
    for form in ("expanded", "end rows", "interleaved"):
        check(case, form, case.first_call_limit_s)
    for _ in range(case.repeats):
        again = check(case, "random", case.later_call_limit_s)
        for name in first if torch.are_deterministic_algorithms_enabled() else ():
            if not same_bits(first[name], again[name]):
                sys.exit(f"FAILED: the bits of {name} changed in a repeat, in deterministic mode")
    if case.is_timed:
        ours, theirs = (seconds(case, each) * 1e6 for each in (case.kernel, case.reference))
        if ours > theirs:
            sys.exit(f"FAILED: the kernel took {ours:.0f} us, and the reference {theirs:.0f} us")
    for side in ("end", "start"):
        placement[0] = side
        check(case, "random", case.first_call_limit_s)
    print("The kernel passed here.")
