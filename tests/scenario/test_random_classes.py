"""Right overrides pass their trials on random shape classes. tests/gpu has the CUDA overrides'."""

import os

from harness.sweep import Settings, Subject, add_starters, sweep

SETTINGS = Settings(
    classes=int(os.environ.get("OVD_SWEEP_CLASSES", "40")),
    family_size=5,
    most_elements=1 << 14,
    seed=int(os.environ.get("OVD_SWEEP_SEED", "1")),
    seconds=float(os.environ.get("OVD_SWEEP_SECONDS", "120")),
)


def test_no_false_denial(make_daemon):
    daemon = make_daemon(allow_slower=True)
    subjects = [Subject("rms_norm.host", "rms_norm", 0.6), *add_starters(daemon)]
    tally = sweep(daemon.start(), subjects, SETTINGS)
    assert tally.count("pending") == 0
