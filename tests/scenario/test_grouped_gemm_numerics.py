"""
grouped_gemm against float64, from the references and from each shipped override. Each new
combination of form, dtypes and operand layouts costs a compile, so most cases reuse one.
"""

import numpy as np
import pytest

from harness.gemm_cases import (
    COLUMN,
    DIVIDED,
    GARBAGE,
    PAIRS,
    ROW,
    STRIDED,
    cases,
    in_forms,
    in_layouts,
    on_both_paths,
)
from harness.grouped_gemm import FORMS, GroupedGemm, case, products


def random_cases(count):
    random = np.random.default_rng(1)
    for i in range(count):
        m, n, k = (int(size) for size in 2 ** random.uniform(0, 8.3, 3))
        form, groups, aligned = FORMS[i % 5], int(random.integers(1, 10)), i % 3 > 0
        a, b = PAIRS[random.integers(4)] if aligned else (ROW, ROW)
        layouts = (a, b, (ROW, COLUMN, STRIDED)[random.integers(3)])
        shape = {"form": form, "groups": groups, "m": m, "n": n, "k": k}
        yield case(f"{form}-{groups}x{m}x{n}x{k}", **shape, layouts=layouts, aligned=aligned)


@pytest.fixture
def shared_options():
    """Nobody would want an override for some of these shapes, but it must be right."""
    return {"allow_slower": True}


@pytest.fixture
def call(gemm_client, case):
    return GroupedGemm(gemm_client, **case)


@cases(
    # The sizes are odd, so each unit-stride dimension ends within 16 bytes that also hold NaN.
    in_layouts(""),
    on_both_paths("out-column", layouts=(ROW, ROW, COLUMN)),
    in_forms("out-strided", layouts=(ROW, ROW, STRIDED)),
    in_forms("strided", ("m", "k"), layouts=(STRIDED, STRIDED, ROW)),
    in_forms("columns-unaligned", ("k", "n"), layouts=(COLUMN, COLUMN, ROW), aligned=False),
    in_forms("dense", m=128, n=256, k=64),
    in_forms("memfd", memory="memfd", layouts=(ROW, ROW, STRIDED)),
)
def test_layouts(call, kernel):
    call.run_on(kernel)


@cases(
    in_forms("f16", dtype="f16"),
    in_forms("f32", dtype="f32"),
    in_forms("f32-columns", dtype="f32", layouts=(COLUMN, COLUMN, COLUMN), aligned=False),
    in_forms("f32-out", out_dtype="f32"),
    in_forms("f32-out-column", out_dtype="f32", layouts=(ROW, ROW, COLUMN)),
    in_forms("f32-out-odd", out_dtype="f32", views={"out": {"offset": 65}}),
)
def test_dtypes(call, kernel):
    call.run_on(kernel)


@cases(
    in_forms("bf16", accumulate=True),
    in_forms("f32", accumulate=True, dtype="f32"),
    in_forms("out-strided", accumulate=True, layouts=(ROW, ROW, STRIDED)),
    in_forms("memfd", accumulate=True, memory="memfd", layouts=(ROW, ROW, COLUMN)),
    in_forms("no-k", accumulate=True, k=0),
    in_forms("no-groups", ("m", "n"), accumulate=True, groups=0),
    in_forms("f16-unaligned", ("k",), accumulate=True, dtype="f16", aligned=False),
)
def test_accumulate(call, kernel):
    call.run_on(kernel)
    call.serve(kernel)
    call.check(times=2)


@cases(in_forms("f32-out", out_dtype="f32"), in_forms("accumulate", accumulate=True))
def test_an_f32_out_loses_nothing_to_the_inputs_dtype(gemm_client, kernel, case):
    call = GroupedGemm(gemm_client, whole=True, **case)
    call.run_on(kernel)
    want, covered, _ = call.expected()
    assert np.array_equal(call.out.values()[covered], want[covered])


@cases(in_forms("f16", ("m",), dtype="f16", groups=[16], m=16, n=8, k=512))
def test_f16_products_are_not_summed_in_f16(call, kernel):
    call.a.store(np.full(call.a.sizes, 200))
    call.b.store(np.broadcast_to(np.repeat([[200], [-199]], 256, axis=0) / 8, call.b.sizes))
    call.run_on(kernel)
    assert (call.out.values() == 6400).all()


@cases(
    on_both_paths("ones", groups=[1], m=1, n=1, k=1),
    *(in_forms(f"{name}=1", groups=[1, 1, 50], **{name: 1}) for name in "mnk"),
    *(in_forms(f"{name}=0", **{name: 0}) for name in "mnk"),
    in_forms("no-groups", groups=0),
    in_forms("one-past-a-tile", groups=[129, 257], m=257, n=129, k=65),
    in_forms("long-sums", groups=[9, 2500], m=24, n=40, k=2500),
    random_cases(30),
)
def test_awkward_shapes(call, kernel):
    call.run_on(kernel)


@cases(
    in_forms("all-empty", DIVIDED, groups=[0] * 4),
    in_forms("first-has-all", DIVIDED, groups=[139] * 4),
    in_forms("last-has-all", DIVIDED, groups=[0, 0, 0, 139]),
    in_forms("on-tile-edges", DIVIDED, tokens=512, groups=[64, 128, 128, 384, 512]),
    in_forms("skewed", DIVIDED, tokens=700, groups=[1, 3, 3, 690, 697]),
    # Between them these start and end at each element of 16 bytes, and within one such piece.
    in_layouts("-each-phase", ("m", "k", "n"), groups=[1, 2, 5, 11, 20, 30, 31, 39, 48, 67]),
    on_both_paths("4096", ("m", "k", "n"), groups=list(range(4096)), tokens=4099, m=3, n=9, k=5),
    in_forms("4096", ("batched", "masked"), groups=4096, m=3, n=9, k=5),
)
def test_awkward_groups(call, kernel):
    call.run_on(kernel)


@cases(
    *(in_forms(f"{name}-odd", views={name: {"offset": 65}}) for name in ("a", "b", "out")),
    *(in_forms(f"8-bytes-in-{name}", ("m",), views={name: {"offset": 68}}) for name in "ab"),
    in_forms("rows-8-bytes-apart", ("m",), views={"a": {"strides": (108, 1)}}),
    in_forms("groups-unaligned", ("m",), views={"b": {"strides": (107 * 80 + 1, 80, 1)}}),
    in_forms("groups-innermost", ("m",), views={"b": {"strides": (80, 400, 1)}}),
    in_forms("out-groups-innermost", ("k",), views={"out": {"strides": (1, 400, 5)}}),
    in_forms("out-groups-unaligned", ("masked",), views={"out": {"strides": (11121, 80, 1)}}),
    in_forms("one-b-for-all", ("m", "batched"), views={"b": {"strides": (0, 80, 1)}}),
    in_forms("one-a-for-all", ("n", "masked"), views={"a": {"strides": (0, 112, 1)}}),
    in_forms("a-repeats-rows", ("m", "k"), views={"a": {"strides": (0, 1)}}),
    in_forms("a-repeats-columns", ("m", "k"), views={"a": {"strides": (8, 0)}}),
    in_forms("b-is-one-value", ("k", "n"), views={"b": {"strides": (0, 0)}}),
    in_forms("offs-strided", ("m", "k", "n"), views={"offs": {"strides": (3,), "offset": 1}}),
    in_forms("offs-repeats", ("m",), groups=[50] * 3, views={"offs": {"strides": (0,)}}),
    in_forms("counts-strided", ("masked",), views={"counts": {"strides": (3,), "offset": 1}}),
    in_forms("counts-repeats", ("masked",), groups=[50] * 3, views={"counts": {"strides": (0,)}}),
)
def test_views(call, kernel):
    call.run_on(kernel)


@cases(on_both_paths("", DIVIDED, n=43), in_forms("accumulate", ("m", "k"), n=43, accumulate=True))
def test_garbage_bounds_are_clamped(gemm_client, kernel, case):
    for bounds in GARBAGE:
        print("bounds:", bounds)
        GroupedGemm(gemm_client, groups=bounds, **case).run_on(kernel)


@cases(in_forms("", ("m", "k", "n"), tokens=600, groups=1500, m=5, n=9, k=3))
def test_clamping_carries_across_many_groups(gemm_client, kernel, case):
    random = np.random.default_rng(2)
    rising, low = np.arange(1500) // 3, random.integers(-50, 5, 1500)
    bounds = np.where(random.random(1500) < 0.01, rising, low)
    GroupedGemm(gemm_client, **case | {"groups": bounds}).run_on(kernel)


@cases(
    in_layouts("", ("k",), groups=[13, 42, 43, 70]),
    on_both_paths("plain", groups=[13, 42, 43, 70]),
    # So many groups get the largest tiles.
    in_forms("many", ("k",), groups=[13, 42, *range(43, 300, 3)], k=300),
)
def test_non_finite_values_stay_in_their_group(call, kernel):
    bounds = call.bounds and call.bounds.values()
    parts = list(products(call.form, bounds, call.a.sizes, call.b.sizes))
    a, b = call.a.values(), call.b.values()
    in_a, in_b, _ = parts[1]
    a[in_a], b[in_b] = np.nan, np.inf
    call.a.store(a)
    call.b.store(b)
    call.run_on(kernel)
    out = call.out.values()
    assert [g for g, part in enumerate(parts) if not np.isfinite(out[part[2]]).all()] == [1]


@cases(in_forms("", k=300), in_forms("accumulate", ("k",), k=300, accumulate=True))
def test_each_run_gives_the_same_bits(call, kernel):
    call.run_on(kernel)
    first = call.out.bits()
    for _ in range(5):
        call.reset()
        call.serve(kernel)
        assert np.array_equal(call.out.bits(), first)


EXPERTS = np.cumsum([162, 0, 257, 46, 0, 83])


@cases(
    in_forms(
        "weight-gradient", ("k",), groups=EXPERTS, m=64, n=24, k=548, layouts=(COLUMN, ROW, ROW)
    )
)
def test_empty_experts_have_zero_weight_gradients(call, kernel):
    call.run_on(kernel)
    assert call.out.values().any(axis=(1, 2)).tolist() == [True, False, True, True, False, True]


@cases(in_forms("", ("m",), groups=[16, 40], m=64, n=32, k=32))
def test_rows_past_the_last_offset_are_zero(call, kernel):
    call.run_on(kernel)
    assert call.out.values().any(axis=1).tolist() == [True] * 40 + [False] * 24


@cases(
    in_forms("two-groups", ("masked",), groups=[3, 0], m=128, n=256, k=512),
    in_forms("sixteen-groups", ("masked",), groups=[161, 57] + [0] * 14, m=192, n=48, k=64),
)
def test_padding_has_no_effect(call, kernel):
    call.run_on(kernel)
    a, first = call.a.values(), call.out.bits()
    assert np.isnan(a).any()
    call.a.store(np.nan_to_num(a))
    call.run_on(kernel)
    assert np.array_equal(call.out.bits(), first)


@cases(in_forms("", ("k",), groups=[384, 640], m=88, n=88, k=640, layouts=(COLUMN, ROW, ROW)))
def test_a_may_be_the_transpose_of_b(call, kernel):
    call.alias_a_to_b()
    call.run_on(kernel)
