"""What the daemon decides reaches a running job, unless the job has frozen its choices."""

import os

import pytest
import torch
import torch.nn.functional as F

import ovd.torch
from harness import FAULTY, both_backends
from harness.shim import assert_near, counts, exact_norm


def norm(device, rows=8, n=64):
    x = torch.randn(rows, n, device=device)
    assert_near(F.rms_norm(x, (n,), eps=1e-6), exact_norm(x))
    return counts()


@pytest.fixture
def daemon(use, start_daemon):
    ovd.torch.enable()
    return use(start_daemon(allow_slower=True))


@both_backends
def test_stock_serves_until_the_trial_is_over(daemon, device):
    assert norm(device) == {"stock": 1, "pending": 1}
    assert ovd.torch.warm()
    x = torch.randn(8, 64, device=device)
    F.rms_norm(x, (64,), eps=1e-6)
    assert ovd.torch.stats()["rms_norm"]["served_by"] == {daemon.shipped: 1}
    (client,) = daemon.ovctl.json("clients")
    assert client["pid"] == os.getpid()
    assert [(lease["override"], lease["calls"]) for lease in client["leases"]] == [
        (daemon.shipped, 1)
    ]


@both_backends
def test_each_change_reaches_the_next_call(daemon, device):
    daemon.change(first_call="wait")
    assert norm(device) == {"leased": 1}
    denial = daemon.ovctl.json("deny", "add", daemon.shipped)
    assert norm(device) == {"stock": 1, "operator": 1}
    daemon.ovctl("deny", "rm", denial["id"])
    assert norm(device) == {"leased": 1}
    daemon.change(run="isolated")
    assert norm(device) == {"isolated": 1}
    daemon.change(run="leased", audit="100%")
    assert norm(device) == {"isolated": 1}
    daemon.change(use="reference")
    assert norm(device) == {"stock": 1, "policy": 1}


def test_warm_gives_up_at_its_deadline(use, start_daemon):
    use(start_daemon(faulty="unroll"))
    assert not ovd.torch.warm(lambda: ovd.torch.rms_norm(torch.ones(1, 32768)), timeout=1)


@both_backends
def test_a_freeze_keeps_every_choice(daemon, device):
    nothing = ovd.torch.fingerprint()
    assert ovd.torch.warm(lambda: norm(device))
    frozen = ovd.torch.fingerprint()
    assert norm(device, n=128) == {"stock": 1, "pending": 1}
    ovd.torch.freeze()
    assert ovd.torch.warm()

    assert norm(device, n=128) == {"stock": 1, "frozen": 1}
    assert norm(device, rows=7) == {"leased": 1}
    daemon.restart()
    assert ovd.torch.warm()
    assert norm(device) == {"leased": 1}
    assert ovd.torch.fingerprint() == frozen != nothing

    daemon.ovctl("deny", "add", daemon.shipped)
    assert ovd.torch.fingerprint() == nothing
    assert norm(device) == norm(device, rows=7) == {"stock": 1, "operator": 1}


def test_a_better_override_does_not_displace_a_frozen_one(use, make_daemon):
    daemon = make_daemon(first_call="wait", allow_slower=True, run="leased", use=["rms_norm.host"])
    daemon.overrides.append(FAULTY / "fault.host")
    use(daemon.start())
    ovd.torch.enable()
    norm("cpu")
    ovd.torch.freeze()
    daemon.change(use=["fault.host", "rms_norm.host"])
    assert norm("cpu")["leased"] == 1
    assert [line.split()[0] for line in ovd.torch.choices()] == ["rms_norm.host"]


def test_ranks_with_the_same_choices_have_one_fingerprint(daemon, use):
    assert ovd.torch.warm(lambda: [norm("cpu", 8), norm("cpu", 3)])
    first = ovd.torch.fingerprint()
    use(daemon)
    assert ovd.torch.warm(lambda: norm("cpu", 4))
    assert ovd.torch.fingerprint() != first
    assert ovd.torch.warm(lambda: norm("cpu", 7))
    assert ovd.torch.fingerprint() == first
