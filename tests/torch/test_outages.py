"""A job goes on whatever becomes of the daemon or of an isolated kernel."""

import warnings

import pytest
import torch
import torch.nn.functional as F

import ovd.torch
from harness import MAGIC, both_backends, wait_until, within
from harness.shim import assert_near, counts, exact_norm


def train(device, steps, before_step=lambda step: None):
    """Each step has a token count of its own, so each needs the daemon."""
    torch.manual_seed(0)
    layers = [torch.nn.Linear(64, 64), torch.nn.RMSNorm(64), torch.nn.Linear(64, 1)]
    model = torch.nn.Sequential(*layers).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    losses = []
    for step in range(steps):
        before_step(step)
        x = torch.randn(33 + step, 64).to(device)
        losses.append(F.mse_loss(model(x), x[:, :1]))
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    return torch.stack(losses).detach()


@both_backends
def test_no_daemon_is_stock_and_one_warning(use, device, tmp_path):
    x = torch.randn(8, 64, device=device)
    stock = [F.rms_norm(x[:rows], (64,)) for rows in (3, 8, 3)]
    ovd.torch.enable()
    with pytest.warns(UserWarning, match=str(tmp_path / "none.sock")) as caught:
        got = [F.rms_norm(x[:rows], (64,)) for rows in (3, 8, 3)]
    assert len(caught) == 1
    assert all(map(torch.equal, got, stock))
    assert counts() == {"stock": 3, "no_daemon": 3}
    assert not ovd.torch.warm()


def test_the_warning_is_no_error_even_where_others_are(use, capfd):
    with warnings.catch_warnings(action="error"):
        assert_near(ovd.torch.rms_norm(torch.ones(4), eps=0.0), torch.ones(4))
    assert capfd.readouterr().err.count("ovd serves no new shape") == 1


@both_backends
@pytest.mark.parametrize("connected", [False, True])
def test_a_frozen_daemon_costs_one_wait(use, start_daemon, device, connected):
    daemon = use(start_daemon(first_call="wait", allow_slower=True))
    stock = train(device, 30)
    ovd.torch.enable()
    if connected:
        F.rms_norm(torch.ones(64, 64, device=device), (64,))
        counts()
    daemon.freeze()
    # A wait for each step would take a minute.
    with pytest.warns(UserWarning, match="timed out|in time") as caught, within(20):
        assert_near(train(device, 30), stock, slack=10)
    assert len(caught) == 1
    assert counts() == {"stock": 30, "no_daemon": 30}
    daemon.thaw()
    wait_until(lambda: train(device, 1) is not None and counts() == {"leased": 1}, "a lease")


@both_backends
@pytest.mark.parametrize("route", ["leased", "isolated"])
def test_killing_the_daemon_loses_no_step(use, start_daemon, device, route):
    daemon = use(start_daemon(first_call="wait", allow_slower=True, run=route))
    stock = train(device, 15)
    ovd.torch.enable()
    phases = []

    def before_step(step):
        if step in (5, 10):
            phases.append(counts())
            (daemon.kill if step == 5 else daemon.start)()

    with pytest.warns(UserWarning, match="ovd serves no new shape") as caught:
        assert_near(train(device, 15, before_step), stock, slack=10)
    assert len(caught) == 1
    assert [*phases, counts()] == [{route: 5}, {"stock": 5, "no_daemon": 5}, {route: 5}]


@both_backends
def test_a_lease_outlives_its_daemon(use, start_daemon, device):
    daemon = use(start_daemon(first_call="wait", allow_slower=True))
    x = torch.randn(8, 64, device=device)
    first = ovd.torch.rms_norm(x)
    daemon.kill()
    with warnings.catch_warnings(action="error"):
        assert torch.equal(ovd.torch.rms_norm(x), first)
    assert counts() == {"leased": 2}


@both_backends
@pytest.mark.parametrize(
    ("faulty", "reason", "timeout"),
    [("spin", "launch_timeout", "1500ms"), ("fault", "launch_fault", "20s")],
)
def test_an_isolated_kernel_cannot_harm_the_job(use, start_daemon, device, faulty, reason, timeout):
    use(start_daemon(faulty=faulty, first_call="wait", launch_timeout=timeout))
    ovd.torch.enable()
    x = torch.randn(4, 64, device=device)
    seen = []
    for first in (0.5, MAGIC, MAGIC):
        x[0, 0] = first
        weight = torch.randn(64, device=device, requires_grad=True)
        y = F.rms_norm(x, (64,), weight, 1e-6)
        y.sum().backward()
        assert_near(y, exact_norm(x, weight))
        assert_near(weight.grad, exact_norm(x).sum(0))
        seen.append(counts())
    assert seen == [{"isolated": 1}, {"isolated": 1, reason: 1}, {"stock": 1, reason: 1}]


JOB = """
    import sys
    import torch, ovd.torch

    ovd.torch.enable()
    device, trouble = sys.argv[1:]
    x = torch.ones(4, 64, device=device)
    torch.testing.assert_close(torch.rms_norm(x, (64,), eps=1e-6), x)
    print("a step", flush=True)
    if trouble == "index":
        x[torch.tensor([9], device=device)].sum().item()
    x[0, 0] = 1e6
    exact = x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
    torch.testing.assert_close(torch.rms_norm(x, (64,), eps=1e-6), exact)
    print(ovd.torch.stats()["rms_norm"]["isolated"], "isolated")
"""


@both_backends
def test_a_leased_fault_kills_the_job_once(run_script, start_daemon, device):
    daemon = start_daemon(faulty="fault", first_call="wait", run="leased")
    first = run_script(JOB, daemon, device, "none")
    assert (first.stdout, bool(first.returncode)) == ("a step\n", True), first.stderr
    assert [fault["override"] for fault in daemon.ovctl.json("fault", "list")] == [daemon.faulty]
    assert daemon.ovctl.json("deny", "list") == []

    daemon.restart()
    second = run_script(JOB, daemon, device, "none")
    assert (second.stdout, second.returncode) == ("a step\n2 isolated\n", 0), second.stderr
    assert second.stderr.count("ovctl fault list") == 1
    assert [denial["reason"] for denial in daemon.ovctl.json("deny", "list")] == ["launch_fault"]


@pytest.mark.gpu
def test_a_forked_worker_reports_its_fault(run_script, start_daemon):
    daemon = start_daemon(faulty="fault", first_call="wait", run="leased")
    done = run_script(
        """
        import multiprocessing, torch, ovd.torch

        def work():
            torch.rms_norm(torch.full((4, 64), 1e6, device="cuda"), (64,)).sum().item()

        ovd.torch.enable()
        worker = multiprocessing.get_context("fork").Process(target=work)
        worker.start()
        worker.join()
        print(worker.exitcode)
        """,
        daemon,
    )
    assert done.stdout == "1\n", done.stderr
    assert [fault["override"] for fault in daemon.ovctl.json("fault", "list")] == [daemon.faulty]


@pytest.mark.gpu
def test_a_bad_index_of_the_jobs_own_is_not_reported(run_script, start_daemon):
    daemon = start_daemon(first_call="wait", allow_slower=True)
    done = run_script(JOB, daemon, "cuda", "index")
    assert "device-side assert" in done.stderr
    assert daemon.ovctl.json("status")["counters"]["leases"] == 1
    assert daemon.ovctl.json("fault", "list") == []
