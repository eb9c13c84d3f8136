"""The shipped overrides pass their trials on 500 random shapes, whoever else uses the GPU."""

import pytest

from harness import cuda
from harness.grouped_gemm import HOPPER, PORTABLE
from harness.rival import busy_gpu
from harness.sweep import gemm_families, rms_norm_families, sweep

pytestmark = pytest.mark.gpu

TIMEOUT_S = 240
# Otherwise, on sm_90, it would get only the calls that grouped_gemm.hopper declines.
SHARE_FOR_PORTABLE = [
    {"match": {"op": "grouped_gemm", "groups": {"multiple_of": 2}}, "use": PORTABLE}
]


@pytest.fixture(scope="module")
def families():
    return gemm_families(each=20) + rms_norm_families(20, each=16, most=8192)


def sweep_every_override(daemons, families):
    served = sweep(daemons, families, TIMEOUT_S)
    assert PORTABLE in served
    assert (HOPPER in served) == (cuda.sm() == 90)


def test_alone(start_daemon, families, capsys):
    daemon = start_daemon(rules=SHARE_FOR_PORTABLE)
    with capsys.disabled():
        sweep_every_override([daemon], families)


def test_on_a_busy_gpu(start_daemon, families, capsys):
    # Each wait for a shared GPU costs a time slice, so several daemons wait side by side.
    daemons = [start_daemon(rules=SHARE_FOR_PORTABLE) for _ in range(8)]
    with capsys.disabled(), busy_gpu(start_daemon):
        sweep_every_override(daemons, families)
