"""grouped_gemm at the sizes of real models, and past 2^31 elements."""

import numpy as np
import pytest

from harness.gemm_sizes import (
    ONE_KERNEL_AFTER_ANOTHER,
    USED,
    assert_far_experts,
    assert_rows,
    assert_same_bits_100_times,
    assert_two_busy_experts,
    bounds_of_used,
    large,
    with_reference,
    write_nan,
    write_random,
)
from harness.grouped_gemm import BlankGemm, GroupedGemm, case, cases

pytestmark = [pytest.mark.gpu, ONE_KERNEL_AFTER_ANOTHER]

ROW, COLUMN = "row", "column"
EXPERTS = np.cumsum([162, 0, 2577, 446, 0, 83])


@pytest.fixture
def shared_options():
    return {"allow_slower": True}


@cases(
    large("m", ROW, COLUMN),
    large("m", COLUMN, ROW, COLUMN, dtype="f16"),
    large("m", ROW, ROW, aligned=False),
    large("k", COLUMN, ROW, accumulate=True),
    large("k", ROW, COLUMN),
    large("n", ROW, ROW),
    large("batched", COLUMN, COLUMN, out_dtype="f32"),
    large("masked", ROW, COLUMN),
)
def test_large_tiles(gemm_client, kernel, case):
    GroupedGemm(gemm_client, **case).run_on(kernel)


@cases(
    case(
        "k",
        form="k",
        groups=range(128, 1025, 128),
        m=768,
        n=2048,
        k=1024,
        layouts=(COLUMN, ROW, ROW),
    )
)
def test_a_block_that_changes_group_gives_the_same_bits_100_times(gemm_client, kernel, case):
    assert_same_bits_100_times(GroupedGemm(gemm_client, **case), kernel)


@cases(case("k", form="k", groups=[384, 640], m=1408, n=1408, k=640, layouts=(COLUMN, ROW, ROW)))
def test_a_may_be_the_transpose_of_b(gemm_client, kernel, case):
    call = GroupedGemm(gemm_client, **case)
    call.alias_a_to_b()
    for each in with_reference(kernel):
        call.run_on(each)


@cases(
    case("forward", groups=EXPERTS, m=3268, n=768, k=2048, layouts=(ROW, COLUMN, ROW)),
    case("input-gradient", groups=EXPERTS, m=3268, n=2048, k=768),
    case(
        "weight-gradient",
        form="k",
        groups=EXPERTS,
        m=2048,
        n=768,
        k=3268,
        layouts=(COLUMN, ROW, ROW),
    ),
)
def test_a_layer_with_empty_experts(gemm_client, kernel, case):
    call = GroupedGemm(gemm_client, **case)
    for each in with_reference(kernel):
        call.run_on(each)
        if call.form == "k":
            assert not call.out.values()[[1, 4]].any()


@cases(case("masked", form="masked", groups=16, m=4096, n=3072, k=4096))
def test_two_busy_experts_among_idle_ones(gemm_client, kernel, case):
    assert_two_busy_experts(BlankGemm(gemm_client, **case), kernel)


@cases(case("m", groups=512, m=4 * 75, n=4096, k=2048))
def test_b_past_two_to_the_31_elements(gemm_client, kernel, case):
    assert_far_experts(BlankGemm(gemm_client, **case), kernel)


@cases(case("k", form="k", groups=512, m=2048, n=4096, k=4 * 10, layouts=(COLUMN, ROW, ROW)))
def test_out_past_two_to_the_31_elements(gemm_client, kernel, case):
    call, m = BlankGemm(gemm_client, **case), case["m"]
    call.bounds.store(bounds_of_used(10))
    call.a.store(np.random.default_rng(1).standard_normal(call.a.sizes))
    a, b = call.a.stored_values()[-100:], write_random(call.b, (0,), case["k"])
    expected = {
        (g, m - 100): a[:, 10 * i : 10 * i + 10] @ b[10 * i : 10 * i + 10]
        for i, g in enumerate(USED)
    }
    assert_rows(call, kernel, expected | {(510, 0): np.zeros((100, case["n"]))})


@cases(case("m", groups=2, m=(1 << 22) + 300, n=512, k=512))
def test_rows_past_two_to_the_31_elements(gemm_client, kernel, case):
    call, m, k = BlankGemm(gemm_client, **case), case["m"], case["k"]
    call.bounds.store([m // 2 + 500, m - 100])
    b = [write_random(call.b, (g, 0), k) for g in range(2)]
    expected = {
        (row,): write_random(call.a, (row,), 400) @ b[g]
        for g, row in ((0, 0), (0, m // 2 - 300), (1, m - 500))
    }
    write_nan(call.a, (m - 100,), 100)
    assert_rows(call, kernel, expected | {(m - 100,): np.zeros((100, case["n"]))})
