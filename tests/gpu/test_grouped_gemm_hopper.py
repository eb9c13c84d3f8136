"""
What is particular to grouped_gemm.hopper: TMA's store, which the odd sizes of the other files
seldom get, and clusters. Cases share variants and shape classes where they can.
"""

import numpy as np
import pytest

from harness.grouped_gemm import GroupedGemm, case, cases

pytestmark = [pytest.mark.gpu(sm=90), pytest.mark.parametrize("kernel", ["hopper"])]

ROW, COLUMN = "row", "column"
# Each output has a whole number of 16 bytes along its dense dimension, so TMA stores it.
FORWARD = {"form": "m", "groups": 6, "m": 500, "n": 136, "k": 75, "layouts": (ROW, COLUMN, ROW)}
MASKED = FORWARD | {"form": "masked", "m": 139}
GRADIENT = FORWARD | {"form": "k", "m": 139, "k": 500, "layouts": (COLUMN, ROW, ROW)}
# The planner turns these two, so that m is what lies across a tile.
BY_COLUMNS = FORWARD | {"form": "n", "m": 136, "n": 500, "layouts": (ROW, COLUMN, COLUMN)}
BATCHED = BY_COLUMNS | {"form": "batched", "n": 139}
INT32_MIN, INT32_MAX = -(2**31), 2**31 - 1


@pytest.fixture
def shared_options():
    return {"allow_slower": True}


@cases(
    case("m", **FORWARD),
    case("masked", **MASKED),
    case("k", **GRADIENT),
    case("n", **BY_COLUMNS),
    case("batched-f16", **BATCHED, dtype="f16"),
    # The store must stop at the end of a row, and of a group, with a gap to fall into.
    case("m-gaps", **FORWARD, views={"out": {"strides": (200, 1)}}),
    case("k-gaps", **GRADIENT, views={"out": {"strides": (200 * 160, 200, 1)}}),
    case("k-groups-within-rows", **GRADIENT, views={"out": {"strides": (136, 6 * 136, 1)}}),
)
def test_tma_stores(gemm_client, kernel, case):
    GroupedGemm(gemm_client, **case).run_without_declining(kernel)


@cases(
    case("m", **FORWARD, accumulate=True),
    case("masked", **MASKED, accumulate=True),
    case("k", **GRADIENT, accumulate=True),
    case("k-16-bytes-past-a-block", **GRADIENT | {"n": 132}, accumulate=True),
)
def test_tma_adds_each_product_once(gemm_client, kernel, case):
    call = GroupedGemm(gemm_client, whole=True, **case)
    call.run_without_declining(kernel)
    call.serve(kernel)
    call.check(times=2)
    assert np.array_equal(call.out.values(), call.expected(times=2)[0])


@cases(
    # No cluster: one warpgroup's columns or fewer, and both warpgroups'.
    *(case(f"m-{n}", **FORWARD | {"n": n}) for n in (8, 128)),
    # The last cluster's second block has all its columns, or none. With 263, TMA does not store.
    *(case(f"m-{n}", **FORWARD | {"n": n}) for n in (256, 263, 264, 384)),
    case("k-264", **GRADIENT | {"n": 264}, accumulate=True),
)
def test_widths(gemm_client, kernel, case):
    GroupedGemm(gemm_client, **case).run_without_declining(kernel)


@cases(
    case("m", **FORWARD),
    case("masked", **MASKED),
    case("k", **GRADIENT, accumulate=True),
)
def test_garbage_bounds_do_not_misplace_a_store(gemm_client, kernel, case):
    for bounds in ([-1, 70, 30, INT32_MIN, 131, 3], [33, INT32_MAX, INT32_MIN, 140, 65543, 0]):
        GroupedGemm(gemm_client, **case | {"groups": bounds}).run_without_declining(kernel)


# Groups of 1, 15, 63, 64, 65 and 129 terms: within one of wgmma's steps, and around one of TMA's.
RAGGED = GRADIENT | {"groups": np.cumsum([1, 15, 63, 64, 65, 129])}


@cases(case("bf16", **RAGGED), case("accumulate", **RAGGED, accumulate=True))
@pytest.mark.parametrize("parity", [0, 1])
def test_form_k_reads_nothing_of_its_neighbours(gemm_client, kernel, case, parity):
    call = GroupedGemm(gemm_client, **case)
    a, b = call.a.values(), call.b.values()
    spoiled = np.searchsorted(case["groups"], np.arange(case["k"]), "right") % 2 == parity
    a[:, spoiled] = b[spoiled] = np.nan
    call.a.store(a)
    call.b.store(b)
    call.run_without_declining(kernel)
    finite = np.isfinite(call.out.values()).all(axis=(1, 2))
    assert finite.tolist() == [g % 2 != parity for g in range(6)]
