"""prenorm_gemm.cuda on the sizes of models and on awkward ones, planned for this GPU and others."""

import copy
import itertools

import numpy as np
import pytest

from harness.gemm_sizes import read_rows, write_nan, write_random
from harness.prenorm_gemm import OP, SHIPPED, BlankPrenorm, Prenorm, assert_right, start_compiles
from harness.retarget import retargeted

pytestmark = pytest.mark.gpu

# Each is (m, n, k).
FAMILIES = {
    "rows": [(m, 24, 2056) for m in (1, 7, 16, 17, 63, 64, 65, 127, 128, 129, 257, 1000)],
    "columns": [(150, n, 1000) for n in (1, 7, 8, 9, 25, 64, 100, 127, 128)] + [(3, 128, 4104)],
    "terms": [(m, 24, k) for m in (5, 200) for k in (8, 24, 56, 64, 72, 248, 264, 8200, 65544)],
    # Around one tile for each multiprocessor, and many more: parts then straddle tiles.
    "tiles": [(m, 24, k) for m, k in ((16895, 136), (17025, 264), (100003, 8), (60001, 72))],
}
# An A100, a consumer card, and so few multiprocessors that a block has many tiles.
TARGETS = ["80, 108, 163 << 10", "89, 24, 99 << 10", "87, 1, 163 << 10"]


@pytest.fixture
def shared_options():
    return {"allow_slower": True}


def run_all(daemon, kernel, family):
    start_compiles(daemon, family)
    client = daemon.connect()
    for sizes in family:
        print("m, n, k =", sizes)
        Prenorm(client, *sizes, whole=True).run_on(kernel)


@pytest.mark.parametrize("family", FAMILIES)
def test_no_term_is_lost_or_added_twice(shared_daemon, family):
    run_all(shared_daemon, SHIPPED, FAMILIES[family])


@pytest.mark.parametrize("target", TARGETS)
def test_plans_for_other_gpus(start_daemon, tmp_path, target):
    folder = retargeted(SHIPPED, tmp_path, "cuda", target)
    daemon = start_daemon(args=["--overrides", folder], use=[folder.name], allow_slower=True)
    run_all(
        daemon, folder.name, [(13, 24, 7168), (137, 24, 4104), (3500, 24, 520), (300, 128, 1032)]
    )


@pytest.mark.parametrize(
    ("m", "k"),
    [
        (13, 7168),
        (137, 28672),
        (4096, 7168),
        (8192, 28672),
        (50, 16384),
        (700, 7680),
        (2500, 12288),
    ],
)
def test_the_sizes_of_models(shared_daemon, m, k):
    result = shared_daemon.ovctl.json("run", OP, f"m={m}", f"k={k}", "--wait", "--check")
    assert (result["served_by"], result["check"]["ok"]) == (SHIPPED, True)


@pytest.mark.parametrize(
    ("m", "n", "k"), [(74950, 24, 28672), (2**24 + 50, 128, 8)], ids=["a", "out"]
)
def test_past_two_to_the_31_elements(shared_daemon, m, n, k):
    call, edge = BlankPrenorm(shared_daemon.connect(), m, n, k), 128
    random = np.random.default_rng(1)
    call.b.store(random.standard_normal((n, k)))
    # A 32-bit index wraps in the last rows, and a 32-bit count of bytes there or in the middle.
    blocks = {at: write_random(call.a, (at,), edge) for at in (0, (m - edge) // 2, m - edge)}
    column = copy.copy(call.sqr_sum)
    column.sizes, column.strides = [m, 1], [1, 1]

    for kernel in (SHIPPED, "reference"):
        for first, output in itertools.product(blocks, (call.out, column)):
            write_nan(output, (first,), edge)
        call.serve(kernel)
        for first, rows in blocks.items():
            out, sqr_sum = (read_rows(output, (first,), edge) for output in (call.out, column))
            assert_right(rows, call.b.values(), out, sqr_sum[:, 0], tf32=kernel == SHIPPED)
