"""`audit: auto`: the first calls of each class and then a sample, at no risk to the call."""

import os
import signal

import pytest

from harness import both_backends, wait_until
from harness.leases import enrolled, route
from harness.overrides import flat_copy, shipped_folder
from harness.rms_norm import RmsNorm
from harness.wire import verdict

pytestmark = pytest.mark.warm_cache

FIRST_CALLS, MIN_GAP, MAX_GAP = 8, 50, 150
DENIED = ("reference", "wrong_result")


@pytest.fixture
def auto(make_daemon):
    """Not started yet. Its policy does not mention `audit`."""
    daemon = make_daemon(faulty="live_wrong", first_call="wait")
    del daemon.settings["audit"]
    daemon.write_policy({"defaults": daemon.settings})
    return daemon


def audits_among(call, count, served_by, **fields):
    before = call.client.counters()["audits"]
    assert {verdict(call.run(**fields)) for _ in range(count)} == {(served_by, "")}
    return call.client.counters()["audits"] - before


@both_backends
def test_the_first_calls_of_each_class_and_then_a_sample(auto):
    client = auto.start().connect()
    call = RmsNorm(client, (4, 32))
    assert audits_among(call, FIRST_CALLS, auto.faulty) == FIRST_CALLS
    assert audits_among(RmsNorm(client, (3, 32)), MIN_GAP, auto.faulty) == 0
    assert 1 <= audits_among(call, MAX_GAP - MIN_GAP + 1, auto.faulty) <= 2
    assert audits_among(RmsNorm(client, (2, 32)), FIRST_CALLS + 1, auto.faulty) == FIRST_CALLS

    client = auto.restart().connect()
    assert verdict(RmsNorm(client, (4, 32), magic=True).run()) == DENIED


def test_a_copy_of_a_shipped_override_is_audited_and_the_original_is_not(make_daemon):
    daemon = make_daemon(first_call="wait", allow_slower=True)
    folder = flat_copy(shipped_folder(daemon.shipped), daemon.folder / "copy")
    manifest = folder / "override.yaml"
    manifest.write_text(manifest.read_text().replace(f"name: {daemon.shipped}", "name: copy"))
    daemon.overrides.append(folder)
    call = RmsNorm(daemon.start().connect(), (2, 64))
    for name, audits in ((daemon.shipped, 0), ("copy", 2)):
        assert audits_among(call, 2, name, only=name) == audits


def test_a_rule_chooses_between_auto_and_a_share(auto):
    rules = [{"match": {"m": 4}, "audit": "auto"}, {"match": {"m": 3}, "audit": "0.0001%"}]
    auto.start().change(audit="0%", run="leased", rules=rules)
    client = auto.connect()
    for m, word, ppm, audits, way in [
        (2, "0%", 0, 0, "leased"),
        (3, "0.0001%", 1, 0, "isolated"),
        (4, "auto", 0, 2, "leased"),
    ]:
        assert audits_among(RmsNorm(client, (m, 32)), 2, auto.faulty) == audits
        keys = ("explain", "rms_norm", f"m={m}", "n=32", "dtype=f32")
        answer = auto.ovctl.json(*keys)
        settings = answer["settings"]
        assert (settings["audit_auto"], settings["audit_ppm"]) == (word == "auto", ppm)
        assert answer["route"] == way
        assert f"audit {word}," in auto.ovctl(*keys).stdout


@both_backends
def test_leases_are_kept_until_a_wrong_result_denies_their_variant(auto):
    auto.start().change(run="leased")
    holder, call = enrolled(auto, (2, 32))
    other_variant = RmsNorm(holder.client, (2, 64))
    lease, other_lease = holder.ask(call), holder.ask(other_variant)
    assert route(lease) == route(other_lease) == ("leased", auto.faulty, "")

    assert verdict(RmsNorm(holder.client, (4, 32), magic=True).run()) == DENIED
    assert holder.generation != other_lease.generation
    assert not holder.check(call, lease).allowed
    assert holder.check(other_variant, other_lease).allowed
    assert route(holder.ask(call)) == ("declined", *DENIED)


def test_removing_a_denial_starts_the_first_calls_again(auto):
    client = auto.start().connect()
    assert audits_among(RmsNorm(client, (2, 32)), FIRST_CALLS, auto.faulty) == FIRST_CALLS
    auto.ovctl("deny", "rm", RmsNorm(client, (4, 32), magic=True).run().denial)
    assert verdict(RmsNorm(client, (2, 32), magic=True).run()) == DENIED


@both_backends
def test_with_no_memory_for_an_audit_the_override_serves(auto):
    call = RmsNorm(auto.start().connect(), (4, 32))
    assert audits_among(call, 1, auto.faulty) == 1
    auto.change(trial_memory="1KiB")
    assert audits_among(call, MIN_GAP, auto.faulty) == 0
    assert call.client.counters()["audits_skipped"] == 1

    auto.change(trial_memory="1GiB")
    assert audits_among(call, MAX_GAP - MIN_GAP + 2, auto.faulty) > 0


def test_no_audit_starts_that_the_reference_timeout_might_cut_short(auto):
    assert audits_among(RmsNorm(auto.start().connect(), (4, 32)), 1, auto.faulty) == 1
    auto.args = ["--reference-timeout", "100ms"]
    call = RmsNorm(auto.restart().connect(), (4, 32))
    assert audits_among(call, 1, auto.faulty) == 0
    assert call.client.counters()["audits_skipped"] == 1


@pytest.fixture
def sleepy(auto):
    """Its kernel is right on the magic value, but takes 0.5 s over it."""
    kernel = auto.copy_faulty() / "kernel.c"
    slow = kernel.read_text().replace("? squares / 2", "? (poll(0, 0, 500), squares)")
    kernel.write_text(f"#include <poll.h>\n{slow}")
    assert audits_among(RmsNorm(auto.start().connect(), (4, 32)), 1, auto.faulty) == 1
    return auto


def test_an_audit_gives_way_to_its_own_deadline_and_to_those_behind_it(sleepy):
    client = sleepy.connect()
    calls = [RmsNorm(client, (4, 32), magic=magic) for magic in (True, False, False)]
    requests = [call.send(timeout) for call, timeout in zip(calls, (None, None, 2.4), strict=True)]
    for call, request in zip(calls, requests, strict=True):
        assert verdict(call.finish(request)) == (sleepy.faulty, "")
    counters = client.counters()
    assert (counters["audits"], counters["audits_skipped"]) == (2, 2)
    assert audits_among(calls[1], 1, sleepy.faulty, timeout=60) == 1


def test_an_interrupted_audit_leaves_the_call_to_the_override(sleepy):
    call = RmsNorm(sleepy.connect(), (4, 32), magic=True)
    request = call.send()
    executor = wait_until(
        lambda: [item for item in call.client.status().executors if item.state == "busy"],
        "the audit to start",
    )[0]
    os.kill(executor.pid, signal.SIGKILL)
    assert verdict(call.finish(request)) == (sleepy.faulty, "")
    counters = call.client.counters()
    assert (counters["audits"], counters["audits_skipped"], counters["denials"]) == (1, 1, 0)
