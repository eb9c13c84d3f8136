"""The live calls that look for harm. They share no data and no check with a trial."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from harness import grouped_gemm
from harness.prenorm_gemm import Prenorm
from harness.rms_norm import RmsNorm, exact
from harness.rms_norm_backward import Backward
from harness.tensor import Tensor, rounded
from mutation.cases import Case

# Elements of canary before each tensor. The harness puts some after it.
LEAD = 64
# An order of sums moves few 16-bit results. Leaving out a rounding moves about a quarter.
MAX_MISROUNDED = 0.05


@dataclass(frozen=True)
class Variation:
    """How a call differs from the first of its class."""

    name: str
    # From the first call's token count, and the largest of the class.
    tokens: Callable[[int, int], int] = lambda first, top: first
    # From the token count, the sizes of the first groups. The others are empty.
    groups: Callable[[int], list[int]] | None = None
    values: Callable[[np.ndarray], np.ndarray] | None = None
    whole_numbers: bool = False
    other_scalars: bool = False
    other_strides: bool = False
    other_rank: bool = False
    far_rows: bool = False


FIRST = Variation("the first call")
VARIATIONS = [
    FIRST,
    Variation("the most tokens", lambda _, top: top, lambda all: [0, 0, 0, all]),
    Variation(
        "the fewest tokens, with small values",
        lambda _, top: top // 2 + 1,
        lambda all: [1, 0, 0, all - 3, 1],
        lambda values: values / 1024,
    ),
    Variation(
        "values of one sign",
        lambda _, top: top - 1,
        lambda all: [64, 0, 1, 31, all - 97],
        np.abs,
        whole_numbers=True,
    ),
    Variation(
        "other scalars, and groups out of range",
        lambda first, _: first + 1,
        lambda all: [-5, all // 2, -9, 0, 2 * all],
        other_scalars=True,
    ),
    Variation("other strides", other_strides=True, groups=lambda all: [all // 4] * 3),
    Variation("another rank", lambda _, top: top * 3 // 4, lambda _: [], other_rank=True),
]
FAR_ROWS = Variation("rows past 2^31 elements", far_rows=True, groups=lambda all: [1, all - 1])


class Call(NamedTuple):
    """`run` makes the call, and raises AssertionError if numpy or a canary disagrees."""

    run: Callable[[], object]
    message: dict[str, Any]
    first_input: Tensor
    outputs: list[Tensor]


def _tokens(first: int, variation: Variation) -> int:
    return variation.tokens(first, 1 << (first - 1).bit_length())


def _views(
    options: Case, variation: Variation, matrices: dict[str, tuple[int, ...]], others: str
) -> dict[str, dict[str, Any]]:
    """Takes the keywords for layout out of `options`."""
    gap, shift, step = options.pop("gap", 0), options.pop("shift", 0), options.pop("step", 1)
    views = {name: {"offset": LEAD + shift} for name in (*matrices, *others.split())}
    for index, (name, sizes) in enumerate(matrices.items()):
        row = sizes[-1] * step + gap * (index + 2 if variation.other_strides else 1)
        views[name]["strides"] = [sizes[-2] * row, row, step][-len(sizes) :]
    return views


def _norm_sizes(options: Case, variation: Variation) -> tuple[int, ...]:
    """Takes the keywords for sizes out of `options`."""
    m, n = _tokens(options.pop("m"), variation), options.pop("n")
    return (3, m // 3, n) if variation.other_rank else (m, n)


def _check_rounding(call: RmsNorm) -> None:
    """What round_before_weight changes is within y's tolerance, so this compares the values."""
    h = (call.residual_out or call.x).values()
    normal = rounded(exact(h, eps=call.eps)[0], call.x.dtype)
    y = normal * (call.weight.values() + call.weight_offset) + call.bias.values()
    misrounded = np.mean(call.y.values() != rounded(y, call.y.dtype))
    assert misrounded < MAX_MISROUNDED, f"{misrounded:.0%} of y is not rounded before the weight"


def _rms_norm(client: Any, options: Case, variation: Variation) -> Call:
    sizes = _norm_sizes(options, variation)
    # The starters take residuals only with no gaps.
    others = "weight bias rstd residual residual_out"
    views = _views(options, variation, {"x": sizes, "y": sizes}, others)
    if variation.other_scalars:
        options |= {"eps": 0.25, "weight_offset": 0.375 * options.get("weight_offset", 0)}
    call = RmsNorm(client, sizes, memory="pooled", views=views, **options)
    for tensor in (call.x, call.residual):
        if tensor and variation.values:
            tensor.store(variation.values(tensor.stored_values()))

    def run() -> None:
        call.run()
        if call.round_before_weight:
            _check_rounding(call)

    return Call(run, call.message(), call.x, call.outputs)


def _rms_norm_backward(client: Any, options: Case, variation: Variation) -> Call:
    sizes = _norm_sizes(options, variation)
    matrices = dict.fromkeys(("x", "dy", "dresidual", "dx"), sizes)
    views = _views(options, variation, matrices, "weight rstd dweight dbias")
    if variation.other_scalars:
        options["weight_offset"] = 0.375 * options.get("weight_offset", 0)
    call = Backward(client, sizes, views=views, **options)
    for name in ("dy", "dresidual"):
        if name in call.inputs and variation.values:
            call.store(name, variation.values(call.values(name)))
    return Call(call.run, call.message(), call.inputs["x"], list(call.outputs.values()))


def _prenorm_gemm(client: Any, options: Case, variation: Variation) -> Call:
    m, n, k = _tokens(options["m"], variation), options["n"], options["k"]
    views = _views(options, variation, {"a": (m, k), "b": (n, k)}, "out sqr_sum")
    call = Prenorm(client, m, n, k, variation.whole_numbers, **views)
    for tensor in call.inputs if variation.values else ():
        tensor.store(variation.values(tensor.stored_values()))

    def run() -> None:
        client.call(run=call.message())
        call.check(tf32=True)

    return Call(run, call.message(), call.a, list(call.outputs))


def _grouped_gemm(client: Any, options: Case, variation: Variation) -> Call:
    form, count = options["form"], options["groups"]
    key = grouped_gemm.TOKENS[form]
    options[key] = _tokens(options[key], variation)
    if variation.other_strides and options.get("aligned", True):
        layouts, views = options.get("layouts", ["row"] * 3), {}
        for name, layout, multiple in zip(("a", "b", "out"), layouts, (48, 80, 112), strict=True):
            letters = grouped_gemm.DIMENSIONS[form][name]
            sizes = [count if letter == "g" else options[letter] for letter in letters]
            views[name] = {"strides": grouped_gemm.strides_of(sizes, layout, multiple)}
        options |= {"views": views, "scale_layouts": ("column", "column")}
    if variation.groups and form != "batched":
        sizes = [*variation.groups(options[key]), *[0] * count][:count]
        options["groups"] = sizes if form == "masked" else list(itertools.accumulate(sizes))
    call = grouped_gemm.GroupedGemm(client, variation.whole_numbers, **options)
    return Call(call.run, call.message(), call.a, [call.out])


BUILDERS = {
    "rms_norm": _rms_norm,
    "rms_norm_backward": _rms_norm_backward,
    "prenorm_gemm": _prenorm_gemm,
    "grouped_gemm": _grouped_gemm,
}


def build(client: Any, op: str, case: Case, variation: Variation) -> Call:
    """The same arguments always give the same data."""
    return BUILDERS[op](client, dict(case), variation)
