"""
grouped_gemm.hopper in e4m3, planned for a GPU of five multiprocessors. Small calls then get the
tallest tiles, and a block takes many of them in turn. Cases share variants where they can.
"""

import numpy as np
import pytest

from harness.grouped_gemm import GroupedGemm, case, cases
from harness.retarget import hopper_on_few

pytestmark = [pytest.mark.gpu(sm=90), pytest.mark.parametrize("kernel", ["hopper_on_5"])]

ROW, COLUMN = "row", "column"
STEP = 128
# One to four panels, and a row either side. Shuffled, so that tall tiles follow short ones.
HEIGHTS = np.random.default_rng(1).permutation(
    2 * [1, *(rows + step for rows in range(64, 257, 64) for step in (-1, 0, 1))]
)
FP8 = {"dtype": "e4m3", "layouts": (ROW, COLUMN, ROW), "n": 248}
FORWARD = FP8 | {"groups": np.cumsum(HEIGHTS), "m": int(HEIGHTS.sum()) + 5}
OUTPUTS = {
    "bf16": {},
    "f32": {"out_dtype": "f32"},
    "accumulate": {"accumulate": True},
    "bf16-by-elements": {"n": 243},
    "row-bf16": {"scaling": "row"},
    "row-accumulate-by-elements": {"scaling": "row", "accumulate": True, "n": 243},
}


@pytest.fixture
def shared_options(kernel, tmp_path):
    return hopper_on_few(kernel, tmp_path)


def gradient(name, *sizes, **options):
    """Form k with groups of those sizes, and strips of four panels and of three."""
    shape = {"form": "k", "m": 420, "n": 264, "groups": np.cumsum(sizes), "k": sum(sizes) + 3}
    return case(name, **FP8 | shape | options)


# A tile is still being stored as the next starts, which may have one step, or more than the ring
# has stages.
@cases(
    *(
        case(f"{name}-{k}", **FORWARD | options, k=k)
        for name, options in OUTPUTS.items()
        for k in (STEP, STEP + 72, 5 * STEP + 5)
    ),
    case("no-cluster", **FORWARD | {"n": 120}, k=5 * STEP + 5),
)
def test_every_tile_height(gemm_client, kernel, case):
    GroupedGemm(gemm_client, **case).run_without_declining(kernel)


@cases(
    *(
        case(f"{most}", **FP8, form="masked", groups=np.minimum(HEIGHTS, most), m=264, k=9 * STEP)
        for most in (0, 64, 65, 192, 257)
    )
)
def test_the_fullest_masked_group_sets_the_stages(gemm_client, kernel, case):
    GroupedGemm(gemm_client, **case).run_without_declining(kernel)


# Each tile has another number of steps than the one before it, or none.
BLOCKS = [STEP * steps for steps in (1, 6, 0, 1, 2, 0, 0, 9, 1)]
RAGGED = [1, 700, 0, 128, 129, 0, 0, 15, 256, 1100, 7]


@cases(
    gradient("block", *BLOCKS),
    gradient("block-accumulate", *BLOCKS, accumulate=True),
    gradient("block-turned", *BLOCKS, m=264, n=424, layouts=(ROW, COLUMN, COLUMN)),
    gradient("row", *RAGGED, scaling="row"),
    gradient("row-accumulate", *RAGGED, scaling="row", accumulate=True),
)
def test_tiles_of_unlike_lengths(gemm_client, kernel, case):
    GroupedGemm(gemm_client, **case).run_without_declining(kernel)


# So much work that clusters draw their tiles. With one step each, a block can be many tiles ahead.
@cases(
    case("one-step", **FP8 | {"n": 264}, groups=40, m=24000, k=STEP),
    case("long", **FORWARD, k=19 * STEP),
    case("row-no-cluster", **FP8 | {"n": 120}, groups=40, m=26000, k=2 * STEP, scaling="row"),
    gradient("k", *BLOCKS, 36 * STEP, accumulate=True),
)
def test_tiles_that_are_drawn_cover_the_output(gemm_client, kernel, case):
    GroupedGemm(gemm_client, **case).run_without_declining(kernel)
