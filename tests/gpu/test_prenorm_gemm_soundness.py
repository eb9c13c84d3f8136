"""prenorm_gemm.cuda gives steady bits."""

import pytest

from harness.prenorm_gemm import SHIPPED, Prenorm
from harness.rival import busy_gpu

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
