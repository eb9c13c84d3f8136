"""
Right overrides pass their trials on random shape classes, whoever else uses the GPU. testing.md
describes the variables that make the sweep longer.
"""

import os

import pytest

from harness import cuda
from harness.grouped_gemm import HOPPER, PORTABLE
from harness.rival import busy_gpu
from harness.sweep import Settings, Subject, add_starters, sweep

pytestmark = pytest.mark.gpu

CLASSES = int(os.environ.get("OVD_SWEEP_CLASSES", "200"))
SETTINGS = Settings(
    classes=CLASSES,
    family_size=min(max(CLASSES // 20, 10), 60),
    most_elements=1 << 26,
    seed=int(os.environ.get("OVD_SWEEP_SEED", "1")),
    seconds=float(os.environ.get("OVD_SWEEP_SECONDS", "300")),
)
# In a third of the classes, large tensors are mapped onto shared pages and checked in slices.
LITTLE_MEMORY = [{"match": {"m": {"multiple_of": 3}}, "trial_memory": "192MiB"}]


@pytest.fixture
def shipped():
    # A norm's variant has one row length, so its families have fewer classes than a product's.
    forward, backward = (Subject(f"{op}.cuda", op, 0.6) for op in ("rms_norm", "rms_norm_backward"))
    products = [
        Subject(PORTABLE, "grouped_gemm", 0.6),
        Subject("prenorm_gemm.cuda", "prenorm_gemm", 0.3),
        *[Subject(HOPPER, "grouped_gemm")] * (cuda.sm() == 90),
    ]
    return [*products, *[forward, backward] * 2, *[backward] * 4]


@pytest.fixture
def daemon(make_daemon):
    """A second daemon would only slow the first, since processes take turns at the GPU."""
    return make_daemon(rules=LITTLE_MEMORY)


def assert_proven(daemon, subjects, settings=SETTINGS):
    tally = sweep(daemon.start(), subjects, settings)
    assert tally.count("pending") <= CLASSES // 20


def test_shipped(daemon, shipped, capsys):
    with capsys.disabled():
        assert_proven(daemon, shipped)


def test_on_a_busy_gpu(start_daemon, daemon, shipped, capsys):
    """Each wait for a shared GPU costs a time slice, so it takes fewer classes."""
    with capsys.disabled(), busy_gpu(start_daemon):
        assert_proven(daemon, shipped, SETTINGS._replace(classes=CLASSES // 10))


def test_starters(make_daemon, capsys):
    daemon = make_daemon(rules=LITTLE_MEMORY, allow_slower=True)
    starters = add_starters(daemon)
    with capsys.disabled():
        assert_proven(daemon, starters)
