"""Kernels with a stack frame are refused before they are launched, unless the policy allows it."""

import pytest

from harness import FAULTY, built_with_cuda
from harness.rms_norm import RmsNorm
from harness.wire import verdict

pytestmark = pytest.mark.skipif(not built_with_cuda(), reason="built without CUDA")

LONG, SHORT = (4, 4096), (4, 64)
CAUSES = {"local_array": "an array indexed at run time", "spill": "register pressure"}


@pytest.mark.parametrize(("name", "cause"), CAUSES.items(), ids=CAUSES)
def test_check_gives_the_cause_and_the_figures(ovctl, name, cause):
    folder = FAULTY / f"{name}.cuda"
    report = ovctl.json(
        "override", "check", folder, "--arch", "sm_90", "n=4096", "dtype=f32", status=1
    )
    (shape,), (kernel,) = report["shapes"], report["kernels"]
    assert shape["result"] == "local_memory"
    assert cause in shape["detail"]
    assert f"a stack frame of {kernel['stack_bytes']} bytes" in shape["detail"]
    assert (kernel["spill_bytes"] > 0) == (name == "spill")


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "cause"), CAUSES.items(), ids=CAUSES)
def test_denied_until_the_policy_allows_it(start_daemon, name, cause):
    daemon = start_daemon(faulty=name)
    client = daemon.connect()
    call = RmsNorm(client, LONG)
    assert verdict(call.run(wait=True)) == ("reference", "local_memory")
    assert client.counters()["trials"] == 0
    (denial,) = client.denials()
    assert cause in denial.detail
    assert "max_local_bytes is 0" in denial.detail
    assert verdict(RmsNorm(client, SHORT).run(wait=True)) == (daemon.faulty, "")

    daemon.change(max_local_bytes=4096)
    assert verdict(call.run(wait=True)) == (daemon.faulty, "")


@pytest.mark.gpu
def test_limit_holds_for_proven_code_from_the_cache(start_daemon):
    daemon = start_daemon(faulty="local_array", max_local_bytes=256)
    assert verdict(RmsNorm(daemon.connect(), LONG).run(wait=True)) == (daemon.faulty, "")

    daemon.change(max_local_bytes=255)
    client = daemon.restart().connect()
    assert verdict(RmsNorm(client, LONG).run(wait=True)) == ("reference", "local_memory")
    assert client.counters()["compiles"] == 0
