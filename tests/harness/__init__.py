"""What the scenario and GPU suites share: the real programs, a wire client and exact answers."""

import contextlib
import os
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("OVD_BUILD") or ROOT / "build").resolve()
FAULTY = ROOT / "tests/faulty"

# No trial generates these. As the first element of x, or as the first offset or count, they set off
# the faulty overrides that go wrong on live data only.
MAGIC = 1e6
MAGIC_BOUND = -1_000_000

# How long to wait for something that should happen promptly, on a machine that may be loaded.
PATIENCE_S = 30

both_backends = pytest.mark.parametrize(
    "backend", ["host", pytest.param("cuda", marks=pytest.mark.gpu)]
)


def built_with_cuda():
    return "cuda" in (BUILD / "tests/backends.txt").read_text().split()


def wait_until(condition, what, timeout=PATIENCE_S):
    """Polls until `condition()` is true, and returns its value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {timeout} s for {what}"
        time.sleep(0.01)
    return value


def stays_true(condition, what, duration=0.3):
    """Polls for a while, and fails as soon as `condition()` is false."""
    deadline = time.monotonic() + duration
    while time.monotonic() < deadline:
        assert condition(), f"no longer true: {what}"
        time.sleep(0.01)


@contextlib.contextmanager
def within(seconds):
    start = time.monotonic()
    yield
    assert time.monotonic() - start < seconds, f"expected an answer within {seconds} s"
