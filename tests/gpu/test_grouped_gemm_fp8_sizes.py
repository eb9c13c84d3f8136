"""grouped_gemm in e4m3 at the sizes of real models, and past 2^31 elements."""

import numpy as np
import pytest

from harness.gemm_sizes import (
    ONE_KERNEL_AFTER_ANOTHER,
    assert_far_experts,
    assert_same_bits_100_times,
    assert_two_busy_experts,
    large,
)
from harness.grouped_gemm import BlankGemm, GroupedGemm, case, cases
from harness.rival import busy_gpu

pytestmark = [pytest.mark.gpu, ONE_KERNEL_AFTER_ANOTHER]

ROW, COLUMN = "row", "column"
FP8 = {"dtype": "e4m3", "layouts": (ROW, COLUMN, ROW)}
ONE_BLOCK_EACH = case("k", **FP8, form="k", groups=range(128, 1025, 128), m=768, n=2048, k=1024)


@pytest.fixture
def shared_options():
    return {"allow_slower": True}


@cases(
    large("m", ROW, COLUMN, dtype="e4m3"),
    large("k", ROW, COLUMN, dtype="e4m3", scaling="row"),
    large("n", ROW, COLUMN, dtype="e4m3"),
    large("batched", ROW, COLUMN, dtype="e4m3", out_dtype="f32"),
)
def test_large_tiles(gemm_client, kernel, case):
    GroupedGemm(gemm_client, **case).run_without_declining(kernel)


@cases(ONE_BLOCK_EACH)
def test_a_block_that_changes_group_gives_the_same_bits_100_times(gemm_client, kernel, case):
    assert_same_bits_100_times(GroupedGemm(gemm_client, **case), kernel)


@cases(case("masked", **FP8, form="masked", groups=16, m=4096, n=3072, k=4096))
def test_two_busy_experts_among_idle_ones(gemm_client, kernel, case):
    assert_two_busy_experts(BlankGemm(gemm_client, **case), kernel)


@cases(case("m", **FP8, groups=512, m=4 * 75, n=4096, k=2048))
def test_b_past_two_to_the_31_elements(gemm_client, kernel, case):
    assert_far_experts(BlankGemm(gemm_client, **case), kernel)


# Last, so that no other test's trial has to share the GPU.
@cases(ONE_BLOCK_EACH)
def test_the_same_bits_100_times_on_a_busy_gpu(gemm_client, start_daemon, kernel, case):
    call = GroupedGemm(gemm_client, **case)
    call.serve(kernel)
    alone = call.out.raw()
    with busy_gpu(start_daemon):
        assert_same_bits_100_times(call, kernel)
    assert np.array_equal(call.out.raw(), alone)
