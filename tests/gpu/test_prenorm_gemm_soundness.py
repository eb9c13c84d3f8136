"""prenorm_gemm.cuda gives steady bits and is never denied."""

import random

import pytest

from harness.prenorm_gemm import SHIPPED, BlankPrenorm, Prenorm
from harness.rival import busy_gpu
from harness.sweep import Arena, spread, sweep

pytestmark = pytest.mark.gpu

SIZES = [(13, 24, 7168), (137, 24, 28672), (4096, 24, 1032)]


def test_the_same_bits_alone(client):
    for sizes in SIZES:
        Prenorm(client, *sizes).assert_steady(SHIPPED, runs=100)


def test_the_same_bits_on_a_busy_gpu(start_daemon):
    """The load is another process's. tests/torch has one on a stream of the same context."""
    client = start_daemon().connect()
    calls = [Prenorm(client, *sizes) for sizes in SIZES]
    for call in calls:
        call.run_on(SHIPPED)
    alone = [call.bits() for call in calls]
    with busy_gpu(start_daemon):
        for call in calls:
            call.assert_steady(SHIPPED, runs=30)
    assert [call.bits() for call in calls] == alone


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
