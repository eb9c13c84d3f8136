"""Overrides that really fail: the reference answers, the failure is kept, nobody else suffers."""

import time

import pytest

from harness import both_backends, wait_until, within
from harness.rms_norm import Bystander, RmsNorm
from harness.wire import attributes, verdict

pytestmark = pytest.mark.serial

SLACK_S = 1


def check_failure(daemon, sizes, reason, deadline_s, memory="memfd"):
    """Makes a failing call beside another client's sound ones. Returns the denial."""
    client = daemon.connect()
    call = RmsNorm(client, sizes, memory=memory, magic=True)
    if daemon.faulty.startswith(("spin", "fault")):
        # The deadline is for the failure alone, and not for the trial before it.
        assert RmsNorm(client, sizes).run(wait=True).served_by == daemon.faulty
    with Bystander(daemon) as bystander:
        request = call.send(wait=True)
        with within(deadline_s + SLACK_S):
            first = client.result(request)
        call.check()
        assert verdict(first) == ("reference", reason)

        before = client.counters()
        for _ in range(3):
            later = call.run(wait=True)
            assert (*verdict(later), later.denial) == ("reference", reason, first.denial)
        after = client.counters()
    assert all(before[name] == after[name] for name in ("compiles", "executor_starts", "denials"))
    assert {verdict(outcome) for outcome in bystander.outcomes} == {(daemon.faulty, "")}
    assert not client.status().devices[0].problem

    (denial,) = client.denials()
    assert (denial.id, denial.override, denial.reason) == (first.denial, daemon.faulty, reason)
    assert {"m": sizes[0], "n": sizes[1]}.items() <= attributes(denial.shape).items()
    assert denial.hits >= 3
    return denial


def for_long_rows(**settings):
    """Leaves the bystander's compile its default limits."""
    return [{"match": {"n": {"min": 4096}}, **settings}]


def assert_expires_in_an_hour(denial):
    assert denial.expires == pytest.approx(time.time() + 3600, abs=60)


@both_backends
def test_compile_timeout(start_daemon):
    daemon = start_daemon(faulty="unroll", rules=for_long_rows(compile_timeout="1s"))
    denial = check_failure(daemon, (2, 32768), "compile_timeout", 1)
    assert denial.scope == "variant"
    assert_expires_in_an_hour(denial)
    wait_until(lambda: not daemon.children("ovd-compiler"), "the compiler to be killed", 3)


@both_backends
def test_compile_memory(start_daemon):
    daemon = start_daemon(faulty="hog", rules=for_long_rows(compile_memory="400MiB"))
    denial = check_failure(daemon, (2, 4096), "compile_memory", 30)
    assert (denial.scope, denial.expires) == ("variant", 0)


@both_backends
def test_compile_error(start_daemon):
    daemon = start_daemon(faulty="compile_error")
    denial = check_failure(daemon, (2, 4096), "compile_error", 30)
    assert (denial.scope, denial.expires) == ("variant", 0)
    assert "the row does not fit in a tile" in denial.evidence
    assert RmsNorm(daemon.connect(), (100, 4096)).run().denial == denial.id


@both_backends
@pytest.mark.parametrize("memory", ["memfd", "device"])
def test_launch_timeout(start_daemon, memory):
    daemon = start_daemon(faulty="spin", launch_timeout="700ms")
    denial = check_failure(daemon, (3, 64), "launch_timeout", 0.7, memory)
    assert denial.scope == "class"
    assert_expires_in_an_hour(denial)


@both_backends
def test_launch_fault(start_daemon):
    denial = check_failure(start_daemon(faulty="fault"), (3, 64), "launch_fault", 2)
    assert (denial.scope, denial.expires) == ("class", 0)
    assert denial.detail


@both_backends
def test_plan_names_a_missing_kernel(start_daemon):
    denial = check_failure(start_daemon(faulty="missing_kernel"), (3, 64), "launch_fault", 2)
    assert "rms_norm_odd" in denial.detail + denial.evidence


@pytest.mark.parametrize("faulty", ["planner_crash", "planner_hang", "planner_invalid"])
def test_planner_fault_denies_the_class(start_daemon, faulty):
    denial = check_failure(start_daemon(faulty=faulty), (3, 64), "planner_fault", 2)
    assert denial.scope == "class"


def test_planner_that_does_not_build_denies_the_override(start_daemon):
    client = start_daemon(faulty="planner_unbuildable").connect()
    for sizes in ((2, 64), (100, 8)):
        assert verdict(RmsNorm(client, sizes).run(wait=True)) == ("reference", "planner_fault")
    (denial,) = client.denials()
    assert denial.scope == "override"
    assert "SITE_CONFIGURATION" in denial.evidence


def test_callers_of_a_failing_class_share_one_failure(start_daemon):
    daemon = start_daemon(faulty="spin", launch_timeout="700ms")
    calls = [RmsNorm(daemon.connect(), (3, 64), magic=True) for _ in range(4)]
    for call, request in [(call, call.send(wait=True)) for call in calls]:
        assert verdict(call.finish(request)) == ("reference", "launch_timeout")
    assert daemon.connect().counters()["executor_starts"] == 2


def test_launch_deadline_does_not_cover_the_queue(start_daemon):
    slow = {"match": {"m": 3}, "launch_timeout": "1500ms"}
    daemon = start_daemon(faulty="spin", launch_timeout="500ms", rules=[slow])
    RmsNorm(daemon.connect(), (3, 64)).start_spinning()
    assert verdict(RmsNorm(daemon.connect(), (64, 64)).run(wait=True)) == ("spin.host", "")
