"""When trials run, what a proof covers, and what a policy can do about a verdict."""

import os
import signal
from pathlib import Path

import pytest

from harness import both_backends, wait_until
from harness.rms_norm import RmsNorm
from harness.wire import verdict

pytestmark = pytest.mark.warm_cache

PENDING = ("reference", "pending")


def candidate(client, m, n=64):
    """What `explain` says of the first override, once that is planned."""

    def planned():
        first = client.explain(f"m={m} n={n} dtype=f32").candidates[0]
        return first.variant and first

    return wait_until(planned, "the planner")


def served(client, m, n=64):
    return verdict(RmsNorm(client, (m, n)).run(wait=True))


def trials(client):
    return client.counters()["trials"]


def altered(daemon, **files):
    """Starts it with a copy of its faulty override, in which each file has a piece replaced."""
    folder = daemon.copy_faulty()
    for name, (old, new) in files.items():
        source = folder / f"{name}.c"
        assert old in source.read_text()
        source.write_text(source.read_text().replace(old, new))
    return daemon.start().connect()


@both_backends
def test_one_trial_proves_a_class_for_good(daemon, client):
    assert served(client, 100) == (daemon.shipped, "")
    proof = candidate(client, 100).proof
    assert (list(proof.tokens), proof.shrunk, proof.slower) == ([100, 65, 128], False, False)
    assert proof.token_counts == 64
    assert min(proof.kernel_us, proof.reference_us) > 0
    for m in (65, 77, 128):
        assert verdict(RmsNorm(client, (m, 64)).run()) == (daemon.shipped, "")
    assert [candidate(client, m).state for m in (64, 65, 129)] == ["untried", "ready", "untried"]
    assert (trials(client), client.status().on_trial) == (1, 0)
    wait_until(lambda: not daemon.children("ovd-trial"), "the trial's process to leave")

    client = daemon.restart().connect()
    assert served(client, 77) == (daemon.shipped, "")
    assert (trials(client), candidate(client, 77).proof) == (0, proof)


def test_callers_of_a_class_share_a_trial(daemon, client):
    calls = [RmsNorm(daemon.connect(), (m, 64)) for m in range(33, 65, 4)]
    for call, request in [(call, call.send(wait=True)) for call in calls]:
        assert verdict(call.finish(request)) == (daemon.shipped, "")
    assert trials(client) == 1


def test_a_trial_goes_on_without_its_caller(daemon, client):
    with daemon.connect() as leaver:
        assert verdict(RmsNorm(leaver, (100, 64)).run()) == PENDING
    wait_until(lambda: candidate(client, 100).state == "ready", "the trial")


def test_a_proof_does_not_cover_a_changed_kernel(make_daemon):
    daemon = make_daemon(faulty="live_wrong")
    kernel = daemon.copy_faulty() / "kernel.c"
    assert served(daemon.start().connect(), 4) == (daemon.faulty, "")
    kernel.write_text(kernel.read_text().replace("meets_magic(job, row)", "row"))
    assert served(daemon.restart().connect(), 4) == ("reference", "wrong_result")


@both_backends
def test_a_denial_is_not_tried_again_until_it_is_removed(start_daemon):
    daemon = start_daemon(faulty="wrong_row")
    assert served(daemon.connect(), 100) == ("reference", "wrong_result")
    client = daemon.restart().connect()
    assert (served(client, 128), trials(client)) == (("reference", "wrong_result"), 0)
    client.remove_denials()
    assert (served(client, 128), trials(client)) == (("reference", "wrong_result"), 1)


def test_removing_a_live_denial_has_the_class_tried_anew(start_daemon):
    daemon = start_daemon(faulty="fault")
    client = daemon.connect()
    assert RmsNorm(client, (4, 64), magic=True).run(wait=True).reason == "launch_fault"
    client.remove_denials()
    assert (served(client, 4), trials(client)) == ((daemon.faulty, ""), 2)


def test_the_next_candidate_is_tried_when_the_first_fails(start_daemon):
    client = start_daemon(faulty="overrun", use=["overrun.host", "rms_norm.host"]).connect()
    assert served(client, 4) == ("rms_norm.host", "stray_write")


def test_a_planner_that_crashes_at_an_edge_denies_the_class(start_daemon):
    client = start_daemon(faulty="planner_crash").connect()
    assert served(client, 8) == ("reference", "planner_fault")
    (denial,) = client.denials()
    assert denial.detail.startswith("on trial at m=5: ")


def start_endless_trial(daemon):
    call = RmsNorm(daemon.connect(), (4, 64))
    assert verdict(call.run()) == PENDING
    wait_until(lambda: candidate(call.client, 4).state == "trial", "the trial to begin")
    return call, daemon.child("ovd-trial")


@both_backends
def test_a_trial_holds_up_nobody_and_its_death_blames_nobody(start_daemon):
    daemon = start_daemon(faulty="always_spin", launch_timeout="1m")
    call, first = start_endless_trial(daemon)
    for _ in range(20):
        assert verdict(call.run()) == PENDING
    assert (candidate(call.client, 4).state, call.client.status().on_trial) == ("trial", 1)
    assert "memfd:test" not in Path(f"/proc/{first.pid}/maps").read_text()

    def on_trial_again():
        assert verdict(call.run()) == PENDING
        return [child for child in daemon.children("ovd-trial") if child.pid != first.pid]

    os.kill(first.pid, signal.SIGKILL)
    wait_until(on_trial_again, "a second trial")
    assert not call.client.denials()


@pytest.mark.parametrize("how", ["kill", "stop"])
def test_a_trial_that_the_daemon_did_not_outlive_proves_nothing(start_daemon, how):
    daemon = start_daemon(faulty="always_spin", launch_timeout="1m")
    start_endless_trial(daemon)
    getattr(daemon, how)()
    client = daemon.start().connect()
    assert not client.denials()
    daemon.change(launch_timeout="300ms")
    assert served(client, 4) == ("reference", "launch_timeout")


@both_backends
def test_a_trial_waits_for_room(start_daemon):
    daemon = start_daemon(trial_memory="4KiB")
    call = RmsNorm(daemon.connect(), (64, 1024))
    outcome = call.run(wait=True)
    assert verdict(outcome) == PENDING
    assert "trial_memory" in outcome.detail
    assert any("trial_memory" in problem for problem in call.client.status().problems)
    wait_until(lambda: call.run() and trials(call.client) > 1, "another try")
    assert not call.client.denials()

    daemon.change(trial_memory="1GiB")
    assert verdict(call.run(wait=True)) == (daemon.shipped, "")
    assert not call.client.status().problems


def test_a_proof_ends_at_the_largest_count_that_fitted(start_daemon):
    daemon = start_daemon(faulty="live_wrong", trial_memory="7MiB")
    client = daemon.connect()
    assert served(client, 64, 8192) == PENDING
    assert served(client, 34, 8192) == (daemon.faulty, "")
    most = candidate(client, 34, 8192).proof.coverage.most_tokens
    assert 34 < most < 64
    before = trials(client)
    assert (served(client, most, 8192), trials(client)) == ((daemon.faulty, ""), before)
    assert served(client, most + 1, 8192) == PENDING


def test_a_proof_ends_at_the_largest_count_that_the_planner_takes(make_daemon):
    limit = 'if (ovd_rows(&ovd_operand(problem, "x")->layout) > 105) ovd_decline(plan, "no");'
    client = altered(make_daemon(faulty="live_wrong"), planner=("(void)target;", limit))
    served(client, 70)
    assert list(candidate(client, 70).proof.tokens) == [70, 65, 105]


def test_a_variant_for_some_remainders_needs_only_one_trial(make_daemon):
    vector = 'ovd_define(plan, "LOW_BITS", ovd_rows(&ovd_operand(problem, "x")->layout) % 4);'
    client = altered(make_daemon(faulty="live_wrong"), planner=("(void)target;", vector))
    for m in (70, 90, 126):
        assert served(client, m) == ("live_wrong.host", "")
    assert trials(client) == 1


def test_a_later_trial_keeps_the_first_ones_times(daemon, client):
    served(client, 4)
    first = candidate(client, 4).proof
    assert verdict(RmsNorm(client, (4, 64), eps=100).run(wait=True)) == (daemon.shipped, "")
    second = candidate(client, 4).proof
    assert (trials(client), second.kernel_us) == (2, first.kernel_us)
    assert second.coverage.most_scalars[0] == 200


@pytest.mark.parametrize("eps", [float("inf"), float("nan"), -1e9])
def test_scalars_that_hide_every_fault_prove_nothing(start_daemon, eps):
    client = start_daemon(faulty="wrong_row").connect()
    outcome = client.call(run=RmsNorm(client, (100, 64), eps=eps).message(wait=True))
    assert verdict(outcome) == ("reference", "wrong_result")


def test_the_low_edge_is_the_first_count_that_the_planner_takes(make_daemon):
    odd = 'if (ovd_rows(&ovd_operand(problem, "x")->layout) % 8) ovd_decline(plan, "no");'
    client = altered(make_daemon(faulty="live_wrong"), planner=("(void)target;", odd))
    served(client, 104)
    assert list(candidate(client, 104).proof.tokens) == [104, 72, 128]


def test_an_overrun_that_adds_is_caught(make_daemon):
    client = altered(make_daemon(faulty="overrun"), kernel=("N] = 0", "N] += 1.5F"))
    assert served(client, 100) == ("reference", "stray_write")


def test_a_proof_does_not_cover_kernels_that_its_trial_did_not_launch(make_daemon):
    daemon = make_daemon(faulty="live_wrong")
    idle = "ovd_host_kernel idle;\nvoid idle(const union ovd_arg *args) {}\nFUNCTION"
    either = 'ovd_rows(&ovd_operand(problem, "x")->layout) % 24 ? "rms_norm" : "idle"'
    client = altered(daemon, kernel=("FUNCTION", idle), planner=('"rms_norm"', either))
    assert served(client, 100) == (daemon.faulty, "")
    assert served(client, 96) == ("reference", "wrong_result")


def declare_nondeterministic(daemon):
    with open(daemon.copy_faulty() / "override.yaml", "a") as manifest:
        manifest.write("nondeterministic: true\n")
    return daemon.start().connect()


@both_backends
def test_declared_nondeterminism_serves_only_where_it_is_allowed(make_daemon):
    daemon = make_daemon(faulty="any_order")
    client = declare_nondeterministic(daemon)
    refused = ("reference", "nondeterministic")
    for allowed, expected in [(False, refused), (True, (daemon.faulty, "")), (False, refused)]:
        daemon.change(allow_nondeterministic=allowed)
        assert served(client, 256, 1024) == expected
    assert not client.denials()


@pytest.mark.parametrize("faulty", ["wrong_row", "stale_workspace"])
def test_declared_nondeterminism_is_no_licence_to_be_wrong(make_daemon, faulty):
    client = declare_nondeterministic(make_daemon(faulty=faulty, allow_nondeterministic=True))
    assert served(client, 64) == ("reference", "wrong_result")


def test_allowing_nondeterminism_does_not_cover_the_undeclared(start_daemon):
    client = start_daemon(faulty="any_order", allow_nondeterministic=True).connect()
    assert served(client, 256, 1024) == ("reference", "nondeterministic")


@both_backends
def test_a_slower_kernel_serves_only_where_it_is_allowed(start_daemon):
    daemon = start_daemon(faulty="slow", allow_slower=False)
    client = daemon.connect()
    assert served(client, 16, 512) == ("reference", "slower")
    (denial,) = client.denials()
    assert (denial.reason, denial.scope) == ("slower", "class")
    assert "reference" in denial.detail

    daemon.change(allow_slower=True)
    assert served(client, 16, 512) == (daemon.faulty, "")
    proof = candidate(client, 16, 512).proof
    assert proof.slower
    assert proof.kernel_us > proof.reference_us

    daemon.change(allow_slower=False)
    assert (served(client, 16, 512), trials(client)) == (("reference", "slower"), 1)


def test_a_proof_made_under_a_waiver_needs_the_waiver(start_daemon):
    daemon = start_daemon(faulty="slow")
    assert served(daemon.connect(), 16, 512) == (daemon.faulty, "")
    daemon.change(allow_slower=False)
    assert served(daemon.restart().connect(), 16, 512) == ("reference", "slower")
