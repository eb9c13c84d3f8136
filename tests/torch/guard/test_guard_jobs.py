"""Guards across the lives of jobs and daemons."""

import os
import subprocess
import sys
import textwrap

import pytest

from harness import both_backends, wait_until

JOB = """
    import ctypes, os, sys, time
    import torch, ovd.torch

    def misbehave(tensor, how):
        if tensor.flatten()[0] != 12345:
            return
        if how == "crash":
            ctypes.string_at(0)
        elif tensor.is_cuda:
            torch.cuda._sleep(8_000_000_000)
        else:
            time.sleep(9)

    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, how, where):
            ctx.how, ctx.where = how, where
            if where == "forward":
                misbehave(x, how)
            return x + x

        @staticmethod
        def backward(ctx, dy):
            if ctx.where == "backward":
                misbehave(dy, ctx.how)
            return dy + dy, None, None

    double = ovd.torch.guard(Double.apply, lambda x, how, where: 2 * x)

    def step(value):
        x = torch.full((4, 8), value, device=sys.argv[1], requires_grad=True)
        y = double(x, *sys.argv[2:])
        y.backward(x.detach())
        assert torch.equal(y, 2 * x) and torch.equal(x.grad, 2 * x)

    step(1.0)
    print(ovd.torch.stats()["Double"]["served_by"], flush=True)
    step(12345.0)
    step(12345.0)
    print(ovd.torch.stats()["Double"]["isolated"] > 0)
"""


def first_job_is_lost(daemon, *args):
    with subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(JOB), *args],
        env=os.environ | {"OVD_SOCKET": str(daemon.socket)},
        stdout=subprocess.PIPE,
    ) as first:
        try:
            assert first.stdout.readline() == b"{'Double': 1}\n"
            (fault,) = wait_until(daemon.connect().faults, "the report")
        finally:
            first.kill()
    assert (fault.pid, fault.override) == (first.pid, "Double")


@both_backends
@pytest.mark.parametrize(
    ("how", "where", "reason"),
    [("hang", "backward", "launch_timeout"), ("crash", "forward", "launch_fault")],
)
def test_a_failure_in_service_costs_one_job(run_script, start_daemon, device, how, where, reason):
    daemon = start_daemon(first_call="wait", allow_slower=True, audit="0%", launch_timeout="1s")
    first_job_is_lost(daemon, device, how, where)
    second = run_script(JOB, daemon, device, how, where)
    assert (second.stdout, second.returncode) == ("{'Double': 1}\nTrue\n", 0), second.stderr
    assert [denial["reason"] for denial in daemon.ovctl.json("deny", "list")] == [reason]
    assert daemon.ovctl.json("status")["counters"]["trials"] == 1


SLOW_AT_FIRST = """
    import time
    import torch, ovd.torch

    def kernel(x):
        if x[0, 0] == 12345:
            time.sleep(2)
        return x + x

    double = ovd.torch.guard(kernel, lambda x: 2 * x)
    double(torch.ones(4, 8))
    double(torch.full((3, 8), 12345.0))
    time.sleep(0.5)
"""


def test_a_slow_first_call_with_some_sizes_is_no_hang(run_script, start_daemon):
    """It may compile, or import something."""
    daemon = start_daemon(first_call="wait", allow_slower=True, audit="0%", launch_timeout="1s")
    job = run_script(SLOW_AT_FIRST, daemon)
    assert job.returncode == 0, job.stderr
    wait_until(lambda: not daemon.connect().faults(), "the report to be withdrawn")
    assert daemon.ovctl.json("status")["counters"]["trials"] == 1


RANKS = """
    import os, sys
    import torch, torch.distributed as dist, ovd.torch

    @ovd.torch.guard(reference=lambda x, w: x * w.square())
    def scale(x, w):
        return x * w * w

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.w = torch.nn.Parameter(torch.full((8,), 3.0))

        def forward(self, x):
            return scale(x, self.w)

    def rank(number):
        dist.init_process_group("gloo", f"file://{os.getcwd()}/group", rank=number, world_size=3)
        torch.use_deterministic_algorithms(True)
        model = torch.nn.parallel.DistributedDataParallel(Model())
        model(torch.full((4, 8), float(number))).sum().backward()
        assert model.module.w.grad.tolist() == [24.0] * 8
        assert ovd.torch.stats()["scale"]["leased"] == 1
        prints = [None] * 3
        dist.all_gather_object(prints, ovd.torch.fingerprint())
        assert len(set(prints)) == 1 and len(ovd.torch.choices()) == 1

    torch.set_num_threads(1)
    assert ovd.torch.warm(lambda: scale(torch.ones(4, 8), torch.ones(8)))
    ovd.torch.connect(os.environ["OVD_SOCKET"])
    torch.multiprocessing.start_processes(rank, nprocs=3, start_method="fork")
"""


def test_forked_ranks_hold_one_trial_and_agree(run_script, start_daemon):
    daemon = start_daemon(allow_slower=True)
    done = run_script(RANKS, daemon)
    assert done.returncode == 0, done.stderr
    assert daemon.ovctl.json("status")["counters"]["trials"] == 2
