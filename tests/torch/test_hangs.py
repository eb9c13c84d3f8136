"""A leased kernel that hangs costs one PyTorch job."""

import os
import subprocess
import sys
import textwrap

from harness import both_backends, wait_until

JOB = """
    import sys
    import torch, ovd.torch

    ovd.torch.enable()
    x = torch.ones(4, 64, device=sys.argv[1])
    torch.testing.assert_close(torch.rms_norm(x, (64,), eps=1e-6), x)
    x[0, 0] = 1e6
    exact = x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
    print("a step", flush=True)
    # On a GPU, the first cumsum loads code, which locks the driver until the norm has ended.
    y = torch.rms_norm(x, (64,), eps=1e-6)
    y.cumsum(0)
    torch.testing.assert_close(y, exact)
    print(ovd.torch.stats()["rms_norm"]["isolated"], "isolated")
"""


@both_backends
def test_a_leased_hang_costs_one_job(run_script, start_daemon, device):
    daemon = start_daemon(faulty="spin", first_call="wait", run="leased")
    with subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(JOB), device],
        env=os.environ | {"OVD_SOCKET": str(daemon.socket)},
        stdout=subprocess.PIPE,
    ) as first:
        try:
            assert first.stdout.readline() == b"a step\n"
            (fault,) = wait_until(daemon.connect().faults, "the report")
        finally:
            first.kill()
    assert (fault.pid, fault.override, fault.HasField("hang")) == (first.pid, daemon.faulty, True)

    second = run_script(JOB, daemon, device)
    assert (second.stdout, second.returncode) == ("a step\n2 isolated\n", 0), second.stderr
    assert second.stderr.count("may have hung a job") == 1
    assert [denial["reason"] for denial in daemon.ovctl.json("deny", "list")] == ["launch_timeout"]
