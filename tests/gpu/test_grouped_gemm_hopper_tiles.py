"""
grouped_gemm.hopper, planned for a GPU of a few multiprocessors. Small calls then get the tallest
tiles, and a block takes many of them in turn.
"""

import numpy as np
import pytest

from harness.grouped_gemm import GroupedGemm, case, cases
from harness.retarget import hopper_on_few

pytestmark = pytest.mark.gpu(sm=90)

ROW, COLUMN = "row", "column"
STEP = 64
# Each height that wgmma has, and a row either side. Shuffled, so that tall tiles follow short ones.
HEIGHTS = np.random.default_rng(1).permutation(
    [rows + step for rows in range(16, 257, 16) for step in (-1, 0, 1)]
)
FORWARD = {"form": "m", "n": 136, "layouts": (ROW, COLUMN, ROW)}
MASKED = FORWARD | {"form": "masked"}
GRADIENT = {"form": "k", "n": 264, "layouts": (COLUMN, ROW, ROW)}


@pytest.fixture
def shared_options(kernel, tmp_path):
    return hopper_on_few(kernel, tmp_path)


def every_height(name, **options):
    """The last group is so large that the planner, which sees only the mean, allows 256 rows."""
    ends = np.cumsum([*HEIGHTS, 9000])
    return case(name, **FORWARD | {"groups": ends, "m": int(ends[-1]) + 5, "k": 75} | options)


def terms(*sizes):
    return {"groups": np.cumsum(sizes), "k": sum(sizes) + 3}


@pytest.mark.parametrize("kernel", ["hopper_on_1", "hopper_on_2", "hopper_on_5"])
@cases(
    case("m", **FORWARD, groups=9, m=1500, k=3 * STEP + 5),
    case("m-no-cluster", **FORWARD | {"n": 120}, groups=9, m=1500, k=3 * STEP + 5),
    # Each tile has another number of steps than the one before it, or none.
    case("k", **GRADIENT, m=520, **terms(1, 700, 0, 64, 65, 0, 0, 128, 300, 7), accumulate=True),
)
def test_any_number_of_blocks_covers_the_output(gemm_client, kernel, case):
    GroupedGemm(gemm_client, **case).run_without_declining(kernel)


# So much work that clusters draw their tiles. With one step each, a block can be many tiles ahead.
@pytest.mark.parametrize("kernel", ["hopper_on_5"])
@cases(
    case("m", **FORWARD | {"n": 264}, groups=40, m=48000, k=STEP),
    case("m-no-cluster", **FORWARD | {"n": 120}, groups=40, m=56000, k=2 * STEP),
    case("k", **GRADIENT, m=520, **terms(1, 5000, 0, 64, 65, 0, 900, 7), accumulate=True),
)
def test_tiles_that_are_drawn_cover_the_output(gemm_client, kernel, case):
    GroupedGemm(gemm_client, **case).run_without_declining(kernel)


@pytest.mark.parametrize("kernel", ["hopper_on_2"])
@cases(
    every_height("bf16"),
    every_height("f32", out_dtype="f32"),
    every_height("bf16-by-elements", n=131),
    every_height("f32-by-elements", n=131, out_dtype="f32"),
    every_height("rows-start-early", layouts=(COLUMN, ROW, ROW)),
    # The fullest group sets the number of stages.
    *(
        case(f"masked-{most}", **MASKED, groups=np.minimum(HEIGHTS, most), m=512, k=9 * STEP + 11)
        for most in (0, 64, 65, 192, 257)
    ),
)
def test_every_tile_height(gemm_client, kernel, case):
    GroupedGemm(gemm_client, **case).run_without_declining(kernel)


# A tile is stored during the steps of the next, of which there may be too few, or more than the
# ring has stages.
@pytest.mark.parametrize("kernel", ["hopper_on_2"])
@cases(
    *(
        case(f"{dtype}-{steps}", **FORWARD, groups=5, m=2000, k=steps * STEP, out_dtype=dtype)
        for dtype in ("bf16", "f32")
        for steps in (1, 2, 19)
    )
)
def test_many_tiles_of_so_many_steps(gemm_client, kernel, case):
    GroupedGemm(gemm_client, **case).run_without_declining(kernel)
