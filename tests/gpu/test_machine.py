"""What the daemon finds out about its GPU: the driver's version, and whether MPS is in use."""

import re
import shutil
import subprocess

import pytest

from harness import PATIENCE_S, wait_until
from harness.leases import enrolled, route
from harness.rms_norm import RmsNorm

pytestmark = pytest.mark.gpu

MPS_CONTROL = "nvidia-cuda-mps-control"


@pytest.fixture
def mps(tmp_path_factory):
    """The environment of a private MPS server's clients. Other processes are not affected."""
    if not shutil.which(MPS_CONTROL):
        pytest.skip(f"no {MPS_CONTROL}")
    folder = tmp_path_factory.mktemp("mps")
    env = {"CUDA_MPS_PIPE_DIRECTORY": str(folder), "CUDA_MPS_LOG_DIRECTORY": str(folder)}
    command = ["env", *map("=".join, env.items()), MPS_CONTROL]
    with subprocess.Popen([*command, "-f"]) as control:
        try:
            wait_until((folder / "control").exists, "MPS to start")
            yield env
        finally:
            try:
                subprocess.run(command, input=b"quit\n", timeout=PATIENCE_S, check=True)
                control.wait(PATIENCE_S)
            finally:
                control.kill()


def test_status_names_the_driver_and_the_compiler(daemon):
    status = daemon.ovctl.json("status")
    assert re.fullmatch(r"CUDA \d+\.\d+", status["driver"])
    assert re.match(r"NVRTC \d+\.\d+", status["compiler"])


def test_under_mps_only_stored_proofs_serve(mps, start_daemon):
    daemon = start_daemon()
    holder, proven = enrolled(daemon)
    assert holder.ask(proven, wait=True).route == "leased"

    daemon.env |= mps
    holder, proven = enrolled(daemon.restart())
    assert any("MPS" in problem for problem in holder.client.status().problems)
    assert route(holder.ask(proven, wait=True)) == ("leased", daemon.shipped, "")

    lease = holder.ask(RmsNorm(holder.client, (5, 128)), wait=True)
    assert (route(lease), lease.blocked) == (("declined", "reference", "pending"), True)
    assert "MPS" in lease.outcome.detail
    assert not daemon.children("ovd-trial")
