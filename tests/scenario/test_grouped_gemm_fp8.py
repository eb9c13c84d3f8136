"""
grouped_gemm in e4m3 against float64, from the references and from each shipped override. Most cases
have a and b along k, which every kernel takes, and share a few variants.
"""

import numpy as np
import pytest

from harness.gemm_cases import COLUMN, DIVIDED, GARBAGE, ROW, STRIDED, cases, in_forms
from harness.grouped_gemm import FORMS, GroupedGemm, products
from harness.scales import BLOCK, scale_parts
from harness.tensor import E4M3_VALUES

pytestmark = pytest.mark.warm_cache

SCALINGS = ("row", "block")
# More than one block each way, and no whole number of them.
SIZES = {"m": 139, "n": 203, "k": 427}


def in_fp8(name, forms=FORMS, scalings=SCALINGS, out=ROW, **options):
    """One case for each form and each scaling that it takes."""
    options = {"dtype": "e4m3", "layouts": (ROW, COLUMN, out), **SIZES, **options}
    for scaling in scalings:
        taken = [form for form in forms if (form, scaling) != ("n", "block")]
        yield from in_forms(f"{scaling}-{name}", taken, scaling=scaling, **options)


def broadcast(form, scaling, a, b):
    views = {"scale_a": {"strides": a}, "scale_b": {"strides": b}}
    return in_fp8("repeats-" + "-".join(map(str, a + b)), (form,), (scaling,), views=views)


@pytest.fixture
def shared_options():
    """Nobody would want an override for some of these shapes, but it must be right."""
    return {"allow_slower": True}


@pytest.fixture
def call(gemm_client, case):
    return GroupedGemm(gemm_client, **case)


@cases(
    in_fp8(""),
    in_fp8("dense", m=256, n=256, k=512),
    in_fp8("out-column", ("m", "k", "n"), out=COLUMN),
    in_fp8("out-strided", ("m", "masked"), out=STRIDED),
    in_fp8("memfd", ("m",), memory="memfd"),
    in_fp8("rows", ("m",), layouts=(ROW, ROW, ROW)),
    in_fp8("columns", ("k",), layouts=(COLUMN, ROW, ROW)),
    in_fp8("strided", ("masked",), ("block",), layouts=(STRIDED, STRIDED, ROW)),
    in_fp8("unaligned", ("m", "k"), aligned=False),
)
def test_layouts(call, kernel):
    call.run_on(kernel)


@cases(
    in_fp8("column", scalings=("block",), scale_layouts=(COLUMN, COLUMN)),
    in_fp8("column", ("n", "masked"), ("row",), scale_layouts=(COLUMN, COLUMN)),
    in_fp8("strided", scale_layouts=(STRIDED, STRIDED)),
    in_fp8("odd", ("m", "k"), views={"scale_a": {"offset": 65}, "scale_b": {"offset": 67}}),
    broadcast("m", "row", (0,), (0, 0)),
    broadcast("m", "row", (1,), (0, 1)),
    broadcast("k", "row", (0,), (1,)),
    broadcast("n", "row", (1, 0), (0,)),
    broadcast("m", "block", (0, 1), (0, 2, 1)),
    broadcast("k", "block", (1, 0), (1, 0)),
    broadcast("masked", "block", (0, 0, 0), (1, 0, 0)),
)
def test_scale_layouts(call, kernel):
    call.run_on(kernel)


@cases(in_fp8("f32-out", ("m", "k", "n"), out_dtype="f32"))
def test_an_f32_out_is_exact_for_small_whole_numbers(gemm_client, kernel, case):
    call = GroupedGemm(gemm_client, whole=True, **case)
    call.run_on(kernel)
    want, covered, _ = call.expected()
    assert np.array_equal(call.out.values()[covered], want[covered])


@cases(
    in_fp8("", ("m", "k", "masked"), accumulate=True),
    in_fp8("no-k", ("m", "k"), accumulate=True, k=0),
)
def test_accumulate(call, kernel):
    call.run_on(kernel)
    call.serve(kernel)
    call.check(times=2)


@cases(in_fp8("", ("m",), out_dtype="f32", groups=[256], m=256, n=256, k=128))
def test_every_code_has_its_value(call, kernel):
    """Each sum has one term, so out is the table of all products."""
    a, b = np.zeros(call.a.sizes, np.uint8), np.zeros(call.b.sizes, np.uint8)
    a[:, 77] = b[0, 77] = np.arange(256)
    call.a.store_bits(a)
    call.b.store_bits(b)
    for scale in call.scales:
        scale.store(np.ones(scale.sizes))
    call.run_on(kernel)
    assert np.array_equal(call.out.values(), np.outer(E4M3_VALUES, E4M3_VALUES), equal_nan=True)


@cases(in_fp8("", ("m",), out_dtype="f32", groups=[16], m=16, n=16, k=8192))
def test_long_sums_move_to_fp32(call, kernel):
    """In 14 bits, every term after the first 128 would be lost."""
    a = np.ones(call.a.sizes)
    a[:, :BLOCK] = 256
    call.a.store(a)
    call.b.store(np.ones(call.b.sizes))
    for scale in call.scales:
        scale.store(np.ones(scale.sizes))
    call.run_on(kernel)
    assert (call.out.values() == a.sum(axis=1)[0]).all()


@cases(
    in_fp8("ones", groups=[1], m=1, n=1, k=1),
    *(in_fp8(f"{name}=1", ("m", "k", "n"), groups=[1, 1, 300], **{name: 1}) for name in "mn"),
    *(in_fp8(f"{name}=0", ("m", "k", "n"), **{name: 0}) for name in "mnk"),
    in_fp8("no-groups", ("m", "k", "n"), groups=0),
    in_fp8("short-of-a-block", n=127, k=127),
    in_fp8("one-past-a-block", groups=[129, 257], m=257, n=129, k=257),
    in_fp8("long-sums", groups=[9, 2500], m=24, n=40, k=2500),
)
def test_awkward_shapes(call, kernel):
    call.run_on(kernel)


@cases(
    in_fp8("all-empty", DIVIDED, groups=[0] * 4),
    in_fp8("last-has-all", DIVIDED, groups=[0, 0, 0, 427]),
    in_fp8("on-block-edges", DIVIDED, tokens=640, groups=[128, 128, 384, 512]),
    in_fp8("beside-block-edges", DIVIDED, tokens=700, groups=[1, 127, 129, 255, 385, 690, 697]),
    # Between them these start at each byte of 16, and some end within the same 16.
    in_fp8("each-phase", ("m", "k", "n"), groups=np.cumsum([1, 2, 14] + [17] * 15), tokens=300),
    in_fp8("many", ("m", "k", "masked"), groups=70, m=90, n=24, k=1100),
)
def test_awkward_groups(call, kernel):
    call.run_on(kernel)


@cases(in_fp8("", DIVIDED, groups=6))
def test_garbage_bounds_are_clamped(gemm_client, kernel, case):
    for bounds in GARBAGE:
        print("bounds:", bounds)
        GroupedGemm(gemm_client, **case | {"groups": bounds}).run_on(kernel)


@cases(
    in_fp8("", ("m", "n", "batched", "masked"), groups=[13, 42, 43, 70]),
    in_fp8("unaligned-offs", ("k",), ("row",), groups=[13, 171, 172, 400]),
    in_fp8("", ("k",), ("block",), groups=[130, 300, 427]),
)
@pytest.mark.parametrize("where", ["values", "scales"])
def test_nan_stays_in_its_group(call, kernel, where):
    bounds = call.bounds and call.bounds.values()
    parts = list(products(call.form, bounds, call.a.sizes, call.b.sizes, call.scaling))
    tensors, indices = (call.a, call.b), parts[1][:2]
    if where == "scales":
        tensors = call.scales
        indices = scale_parts(call.form, call.scaling, 1, *indices, *call.out.sizes[-2:])
    for tensor, index in zip(tensors, indices, strict=True):
        values = tensor.values()
        values[index] = np.nan
        tensor.store(values)
    call.run_on(kernel)
    out = call.out.values()
    assert [g for g, part in enumerate(parts) if not np.isfinite(out[part[2]]).all()] == [1]


@cases(in_fp8("", ("m", "k")))
def test_scales_may_be_zero_or_negative(call, kernel):
    for scale in call.scales:
        scale.store(scale.values() * np.resize([1, -1, 0, -1, 1], scale.sizes))
    call.run_on(kernel)


@cases(in_fp8("", ("k",), groups=[128, 128, 384], k=400))
def test_an_empty_group_is_zero_whatever_its_scales(call, kernel):
    assert call.scaling == "block" or np.isnan(call.scale_a.values()).any()
    call.run_on(kernel)
    assert call.out.values().any(axis=(1, 2)).tolist() == [True, False, True]


@cases(in_fp8("", ("masked",), groups=[3, 0], m=128, n=256, k=512))
def test_padding_and_its_scales_have_no_effect(call, kernel):
    call.run_on(kernel)
    first = call.out.bits()
    for tensor in (call.a, call.scale_a):
        assert np.isnan(tensor.values()[0, 3:]).all()
        tensor.store(np.nan_to_num(tensor.values(), nan=3))
    call.run_on(kernel)
    assert np.array_equal(call.out.bits(), first)


@cases(in_fp8("", ("m", "k")))
def test_each_run_gives_the_same_bits(call, kernel):
    call.run_on(kernel)
    first = call.out.bits()
    for _ in range(5):
        call.reset()
        call.serve(kernel)
        assert np.array_equal(call.out.bits(), first)
