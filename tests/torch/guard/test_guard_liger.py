"""The adapter of Liger-Kernel. On the CPU its kernels run in Triton's interpreter."""

import importlib.util
import json
import os
from pathlib import Path

import pytest

from harness import both_backends

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("liger_kernel"), reason="needs Liger-Kernel"
)
FOLDER = Path(__file__).parent
CALLS = {
    "liger.rms_norm": 3,
    "liger.swiglu": 1,
    "liger.rope": 1,
    "liger.fused_linear_cross_entropy": 1,
}


@pytest.fixture
def run(run_script, device):
    def run_job(daemon, when):
        folders = [os.environ["PYTHONPATH"], *[str(FOLDER / "interpreter")] * (device == "cpu")]
        source = (FOLDER.parent / "scripts/guard_liger.py").read_text()
        done = run_script(source, daemon, device, when, env={"PYTHONPATH": ":".join(folders)})
        assert done.returncode == 0, done.stderr
        assert "Warning: ovd" not in done.stderr
        report = json.loads(done.stdout.splitlines()[-1])
        assert report["bound"] == report["compiled"] == 1
        assert not any(report["disabled"].values())
        return report["guarded"]

    return run_job


@both_backends
def test_a_patched_model_runs_ligers_kernels_once_they_are_proven(run, start_daemon):
    daemon = start_daemon(allow_slower=True, launch_timeout="20s")
    served = run(daemon, "before")
    assert daemon.ovctl.json("deny", "list") == []
    assert served == {name: {name: calls} for name, calls in CALLS.items()}


@both_backends
def test_banned_kernels_give_the_same_step(run, start_daemon):
    daemon = start_daemon(use="reference")
    assert run(daemon, "after") == {name: {"reference": calls} for name, calls in CALLS.items()}
