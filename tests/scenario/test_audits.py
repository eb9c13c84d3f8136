"""Live calls that are checked against the reference, for faults that no trial can see."""

import re

import numpy as np
import pytest

from harness import MAGIC_BOUND, both_backends
from harness.grouped_gemm import GroupedGemm
from harness.rms_norm import RmsNorm
from harness.wire import verdict

pytestmark = pytest.mark.warm_cache


def audits(client):
    counters = client.counters()
    return counters["audits"], counters["audit_mismatches"]


@both_backends
def test_rolling_out_and_back(start_daemon):
    daemon = start_daemon(audit="100%", first_call="wait")
    call = RmsNorm(daemon.connect(), (5, 64), "bf16", views={"y": {"strides": (80, 1)}})

    def audits_among(calls):
        before, _ = audits(call.client)
        assert {verdict(call.run()) for _ in range(calls)} == {(daemon.shipped, "")}
        return audits(call.client)[0] - before

    assert audits_among(10) == 10
    daemon.change(audit="25%")
    assert 50 < audits_among(400) < 150
    daemon.change(audit="0%")
    assert audits_among(100) == 0
    daemon.change(use="reference")
    assert verdict(call.run()) == ("reference", "policy")
    assert (audits(call.client)[1], call.client.counters()["trials"]) == (0, 1)


@both_backends
def test_unusual_values_are_no_mismatch(start_daemon):
    daemon = start_daemon(audit="100%", first_call="wait")
    call = RmsNorm(daemon.connect(), (6, 4096))
    x = call.x.values()
    x[0, 7], x[1, 9], x[2], x[3], x[4] = np.nan, np.inf, 0, 1e-30, 1 / 3
    call.x.store(x)
    assert verdict(call.run()) == (daemon.shipped, "")
    assert audits(call.client) == (1, 0)


def test_only_an_audit_keeps_a_wrong_answer_from_the_caller(start_daemon):
    audited = {"match": {"n": 32}, "audit": "100%"}
    client = start_daemon(faulty="live_wrong", first_call="wait", rules=[audited]).connect()
    with pytest.raises(AssertionError, match="y is wrong in 1 rows"):
        RmsNorm(client, (4, 64), magic=True).run()
    assert verdict(RmsNorm(client, (4, 32), magic=True).run()) == ("reference", "wrong_result")


@both_backends
@pytest.mark.parametrize(
    ("faulty", "memory", "reason", "detail"),
    [
        ("live_wrong", "memfd", "wrong_result", r"element 99\d\d of y is wrong$"),
        ("live_overwrite", "device", "stray_write", "its input x"),
    ],
    ids=["wrong", "stray"],
)
def test_a_mismatch_is_answered_by_the_reference(start_daemon, faulty, memory, reason, detail):
    daemon = start_daemon(faulty=faulty, audit="100%", first_call="wait")
    client = daemon.connect()
    sound = RmsNorm(client, (128, 100), memory=memory)
    assert verdict(sound.run()) == (daemon.faulty, "")

    outcome = RmsNorm(client, (100, 100), memory=memory, magic=True).run()
    assert verdict(outcome) == ("reference", reason)
    (denial,) = client.denials()
    assert (denial.id, denial.scope, denial.live) == (outcome.denial, "variant", True)
    assert re.match(f"in an audit: .*{detail}", denial.detail), denial.detail
    assert sound.run().denial == RmsNorm(client, (3, 100)).run().denial == denial.id
    assert audits(client) == (2, 1)


@pytest.mark.parametrize(
    ("faulty", "reason"), [("spin", "launch_timeout"), ("fault", "launch_fault")]
)
def test_the_watchdog_covers_an_audit(start_daemon, faulty, reason):
    client = start_daemon(faulty=faulty, audit="100%", launch_timeout="500ms").connect()
    assert verdict(RmsNorm(client, (4, 64), magic=True).run(wait=True)) == ("reference", reason)
    assert [(denial.live, denial.scope) for denial in client.denials()] == [(True, "class")]


@both_backends
@pytest.mark.parametrize("audit", ["100%", "auto"])
def test_a_second_mismatch_that_does_not_repeat_denies_the_variant(make_daemon, backend, audit):
    """The kernel is wrong only the first time that it meets the magic value at each row count."""
    daemon = make_daemon(faulty="live_wrong", audit=audit, first_call="wait")
    kernel = daemon.copy_faulty() / "kernel.c"
    once = kernel.read_text().replace("magic(job, row)", "magic(job, row) && !seen[row]++")
    kernel.write_text(f"static {'__device__' * (backend == 'cuda')} int seen[4];\n{once}")
    client = daemon.start().connect()
    call = RmsNorm(client, (4, 64), magic=True)
    assert verdict(call.run()) == ("reference", "pending")
    assert verdict(call.run()) == (daemon.faulty, "")
    assert not client.denials()

    assert verdict(RmsNorm(client, (2, 64), magic=True).run()) == ("reference", "wrong_result")
    (denial,) = client.denials()
    assert (denial.scope, denial.live) == ("variant", True)
    assert denial.detail.startswith("for the second time, in an audit: a mismatch did not repeat")


@both_backends
def test_a_call_that_updates_out_does_so_once(start_daemon):
    daemon = start_daemon(faulty="gemm_live_wrong", audit="100%", first_call="wait")
    client = daemon.connect()
    for options in (
        {"form": "masked", "memory": "memfd"},
        {"form": "k", "accumulate": True, "layouts": ("column", "row", "strided")},
    ):
        call = GroupedGemm(client, groups=[0, 5, 5, 17], m=20, n=19, k=18, **options)
        assert verdict(call.run()) == (daemon.faulty, "")
        call.bounds.store([MAGIC_BOUND, 5, 5, 17])
        outcome = call.run()
        assert verdict(outcome) == ("reference", "wrong_result")
        daemon.ovctl("deny", "rm", outcome.denial)
    assert audits(client) == (4, 2)

    daemon.change(audit="auto", trial_memory="1KiB")
    call = GroupedGemm(client, groups=[0, 5, 5, 17], m=20, n=19, k=18, **options)
    assert verdict(call.run()) == (daemon.faulty, "")
    assert client.counters()["audits_skipped"] == 1


def test_a_call_too_large_to_audit_is_still_answered_rightly(start_daemon):
    daemon = start_daemon(faulty="live_wrong")
    RmsNorm(daemon.connect(), (4, 64)).run(wait=True)
    daemon.change(audit="100%", trial_memory="1KiB")
    outcome = RmsNorm(daemon.connect(), (4, 64), magic=True).run()
    assert outcome.served_by == "reference"
    assert "trial_memory" in outcome.detail
    client = daemon.connect()
    assert (client.denials(), audits(client), client.counters()["audits_skipped"]) == (
        [],
        (0, 0),
        1,
    )
