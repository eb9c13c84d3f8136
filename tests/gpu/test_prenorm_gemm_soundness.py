"""prenorm_gemm.cuda gives steady bits, stays within its tensors, and is never denied."""

import random
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from test_sanitizer import sanitize_side_by_side

from harness.prenorm_gemm import SHIPPED, BlankPrenorm, Prenorm
from harness.sweep import Arena, spread, sweep

pytestmark = pytest.mark.gpu

SIZES = [(13, 24, 7168), (137, 24, 28672), (4096, 24, 1032)]


def test_the_same_bits_alone(client):
    for sizes in SIZES:
        Prenorm(client, *sizes).assert_steady(SHIPPED, runs=100)


def test_the_same_bits_on_a_busy_gpu(start_daemon):
    """The load is another process's. tests/torch has one on a stream of the same context."""
    client, rival = start_daemon().connect(), start_daemon(use="reference").connect()
    calls, done = [Prenorm(client, *sizes) for sizes in SIZES], threading.Event()
    load = BlankPrenorm(rival, 4096, 64, 7168)
    for call in calls:
        call.run_on(SHIPPED)
    alone = [call.bits() for call in calls]

    def keep_busy():
        while not done.is_set():
            load.serve("reference")

    with ThreadPoolExecutor() as threads:
        busy = threads.submit(keep_busy)
        try:
            for call in calls:
                call.assert_steady(SHIPPED, runs=30)
        finally:
            done.set()
        busy.result()
    assert [call.bits() for call in calls] == alone


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="no compute-sanitizer")
def test_it_and_the_reference_stay_within_their_tensors():
    batches = [
        ["m=1 n=1 k=8", "m=13 n=24 k=7176"],
        ["m=137 n=21 k=2056 layout=sliced", "m=129 n=24 k=8"],
        ["m=17025 n=24 k=72"],
        ["m=65 n=127 k=1000"],
    ]
    sanitize_side_by_side("memcheck", SHIPPED, batches)


def random_family(chance, n, count):
    """No two calls have the same k, so each has a trial of its own."""
    calls = {}
    while len(calls) < count:
        m, k, arena = spread(chance, 4096), 8 * spread(chance, 4096), Arena()
        rows = {"strides": (k + chance.choice([0, 0, 24]), 1)}
        message = BlankPrenorm(arena, m, n, k, a=rows).message()
        calls[k] = arena.size, message
    return list(calls.values())


def test_no_false_denial(daemon):
    chance = random.Random(3)
    families = [random_family(chance, n, count) for n, count in ((24, 30), (1, 10), (100, 10))]
    assert sweep([daemon], families, timeout=120) == {SHIPPED}
