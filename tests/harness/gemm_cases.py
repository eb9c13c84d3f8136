"""Makes cases of grouped_gemm, and runs a test with each on every kernel."""

import itertools

import pytest

from harness.grouped_gemm import FORMS, GPU_MARKS, TOKENS, case

ROW, COLUMN, STRIDED = "row", "column", "strided"
PAIRS = list(itertools.product((ROW, COLUMN), repeat=2))
DIVIDED = ("m", "k", "n", "masked")
INT32_MIN, INT32_MAX = -(2**31), 2**31 - 1
GARBAGE = [
    [-1, -70, 30, -2, 60, 61],
    [70, 50, 20, 0, 71, 3],
    [INT32_MIN, 9, INT32_MIN, 40, INT32_MAX, 5],
    [INT32_MAX] * 6,
    [INT32_MIN] * 6,
    [33, INT32_MAX - 127, INT32_MIN + 127, 140, 65536 + 7, 0],
]


def on_each_kernel(given):
    (options,) = given.values

    def on(backend, kernel, marks=(), suffix="", **changes):
        name = f"{given.id}{suffix}-{backend}-{kernel}"
        return pytest.param(backend, kernel, options | changes, marks=marks, id=name)

    yield on("host", "reference")
    yield on("cuda", "reference", pytest.mark.gpu)
    for kernel, mark in GPU_MARKS.items():
        yield on("cuda", kernel, mark)
    # Hopper's kernel declines form k in the usual layouts, so it also gets the case in its own.
    a, b, out = options.get("layouts", (ROW, ROW, ROW))
    if (options["form"], a, b) == ("k", ROW, ROW) and options.get("aligned", True):
        yield on("cuda", "hopper", GPU_MARKS["hopper"], "-turned", layouts=(COLUMN, ROW, out))


def cases(*groups):
    runs = [run for given in itertools.chain(*groups) for run in on_each_kernel(given)]
    return pytest.mark.parametrize(("backend", "kernel", "case"), runs)


def in_forms(name, forms=FORMS, tokens=None, **options):
    """One case for each form. `tokens` is the size of the dimension that its groups divide."""
    for form in forms:
        sized = options | ({TOKENS[form]: tokens} if tokens else {})
        yield case(f"{form}-{name}".rstrip("-"), form=form, **sized)


def in_layouts(name, forms=FORMS, **options):
    for a, b in PAIRS:
        yield from in_forms(f"{a}-{b}{name}", forms, layouts=(a, b, ROW), **options)


def on_both_paths(name, forms=FORMS, **options):
    yield from in_forms(name, forms, **options)
    yield from in_forms(f"{name}-unaligned".lstrip("-"), forms, aligned=False, **options)
