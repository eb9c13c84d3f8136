"""A policy's `deny` and `lift` lists, its rules for users and devices, and its hash."""

import hashlib
import json
import os
import time

import pytest

from harness import wait_until
from harness.clock import Clock
from harness.leases import Holder, enrolled, route
from harness.metrics import metrics
from harness.rms_norm import RmsNorm
from harness.users import NOBODY, acting_as, needs_root, start_with_group
from harness.wire import verdict

pytestmark = pytest.mark.warm_cache

NORM = "rms_norm.host"
SERVED, BANNED = (NORM, ""), ("reference", "operator")
FAULTED = ("reference", "launch_fault")
ELSEWHERE = "GPU-00000000-0000-0000-0000-000000000000"
WAIT = {"first_call": "wait", "allow_slower": True}


def stamp(seconds):
    return time.strftime("%FT%TZ", time.gmtime(seconds))


def apply(daemon, **policy):
    daemon.write_policy({"defaults": {**WAIT, **daemon.settings}, **policy})
    return daemon.ovctl("policy", "reload")


def outcome(client, m, n=64, **options):
    return verdict(RmsNorm(client, (m, n), **options).run())


def messages(daemon, kind):
    return [event["message"] for event in daemon.ovctl.json("events") if event["kind"] == kind]


@pytest.fixture
def daemon(start_daemon):
    return start_daemon(**WAIT)


def test_a_ban_binds_while_it_is_in_the_file(daemon):
    holder, call = enrolled(daemon, (100, 64))
    lease = holder.ask(call)
    assert route(lease) == ("leased", NORM, "")

    match = {"m": [3, {"min": 65, "max": 128}], "dtype": ["f32", "f16"], "backend": "host"}
    apply(daemon, deny=[{"override": NORM, "match": match, "note": "NaN at step 9"}])
    assert holder.generation != lease.generation
    assert not holder.check(call, lease).allowed
    assert [outcome(holder.client, m) for m in (3, 4, 100, 129)] == [BANNED, SERVED] * 2
    assert outcome(holder.client, 100, dtype="bf16") == SERVED

    (ban,) = daemon.ovctl.json("deny", "list")
    assert ban["shape"] == {"m": "3,65..128", "dtype": "f32,f16"}
    assert (ban["source"], ban["conditions"], ban["hits"]) == ("policy", "backend=host", 2)
    assert (ban["detail"], ban["added_by"]) == ("NaN at step 9", "the policy, line 1")
    assert call.run().denial == daemon.ovctl.json("deny", "show", ban["id"][:6])["id"]
    labels = f'{{override="{NORM}",reason="operator",source="policy"}}'
    assert metrics(daemon)["ovd_denials_in_force" + labels] == 1
    assert "comes from the policy" in daemon.ovctl("deny", "rm", ban["id"], status=1).stderr
    assert "still banned" in daemon.ovctl("deny", "rm", "--override", NORM, status=1).stderr
    assert "denial" not in daemon.ovctl("export", "-").stdout

    assert outcome(daemon.restart().connect(), 100) == BANNED
    apply(daemon)
    assert outcome(daemon.connect(), 100) == SERVED
    assert daemon.ovctl.json("deny", "list") == []
    assert metrics(daemon)["ovd_denials_in_force" + labels] == 0
    (added,), (removed,) = messages(daemon, "denial"), messages(daemon, "denial_removed")
    assert added.endswith("by the policy, line 1: NaN at step 9")
    assert removed.endswith("removed by an edit of the policy")


def test_bans_are_paged_with_stored_denials_and_repeats_keep_their_own_ids(daemon):
    stored = {daemon.connect().deny(NORM, f"m={m}").id for m in range(1, 30)}
    apply(daemon, deny=[{"override": NORM, "match": {"n": n // 2}} for n in range(500)])
    listed = [denial["id"] for denial in daemon.ovctl.json("deny", "list")]
    assert len(set(listed)) == len(listed) == 529
    assert stored < set(listed)


def test_a_ban_expires_by_itself(make_daemon):
    daemon = make_daemon(**WAIT)
    clock = Clock(daemon)
    apply(daemon.start(), deny=[{"override": NORM, "expires": stamp(time.time() + 3600)}])
    holder, call = enrolled(daemon)
    lease = holder.ask(call)
    assert route(lease) == ("declined", *BANNED)
    clock.step(7200)
    assert verdict(call.run()) == BANNED
    clock.pass_time(3700)
    wait_until(lambda: holder.generation != lease.generation, "the end of the ban to be told")
    assert (verdict(call.run()), daemon.ovctl.json("deny", "list")) == (SERVED, [])
    assert len(messages(daemon, "denial_expired")) == 1


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("2040-03-01", "2040-03-01T00:00:00Z"),
        ("2040-03-01T09:30:15Z", "2040-03-01T09:30:15Z"),
        ("2040-03-01 09:30", "2040-03-01T09:30:00Z"),
        ("2040-03-01 09:30:15.250000+02:00", "2040-03-01T07:30:15Z"),
        ("'2040-03-01t23:30:00-0100'", "2040-03-02T00:30:00Z"),
        ("2040-03-01 09:30:00 UTC", "2040-03-01T09:30:00Z"),
    ],
)
def test_times_as_people_write_them(shared_daemon, text, meant):
    shared_daemon.write_policy(f"version: 1\ndeny:\n- override: {NORM}\n  expires: {text}\n")
    shared_daemon.ovctl("policy", "reload")
    assert shared_daemon.ovctl.json("deny", "list")[0]["expires"] == meant


@pytest.fixture
def shared_options():
    return WAIT


@pytest.mark.parametrize(
    ("entry", "error"),
    [
        (f"deny: [{NORM}]", f"expected an entry such as '- override: {NORM}'"),
        (f"deny: {{override: {NORM}}}", "deny: expected a list"),
        ("deny: [{match: {n: 4}}]", "missing key 'override'"),
        ("deny: [{override: 'rms_norm.*'}]", "expected one override's whole name"),
        (f"deny: [{{override: {NORM}\u00a0}}]", "expected one override's whole name"),
        ("deny: [{override: reference}]", "expected one override's whole name"),
        ("deny: [{override: RMS_norm.host}]", f"as '{NORM}'"),
        (f"deny: [{{override: {NORM}, match: {{device: GPU-1f2e}}}}]", "not a whole UUID"),
        (f"deny: [{{override: {NORM}, match: {{m: '16,384'}}}}]", "not a whole number"),
        (f"deny: [{{override: {NORM}, n: 4}}]", "unknown key 'n'"),
        (f"deny: [{{override: {NORM}, match: }}]", "'match' has no value"),
        (f"deny: [{{override: {NORM}, match: {{op: grouped_gemm}}}}]", "never matches"),
        (f"deny: [{{override: {NORM}, match: {{arch: sm_90}}}}]", "never matches"),
        (f"deny: [{{override: {NORM}, match: {{m: 9..3}}}}]", "can never match"),
        (f"deny: [{{override: {NORM}, match: {{m: {list(range(900))}}}}}]", "the limit is 2048"),
        (f"deny: [{{override: {NORM}, expires: 1h}}]", "'1h' is not a date"),
        (f"deny: [{{override: {NORM}, expires: 2040-02-31}}]", "is not a date"),
        (f"deny: [{{override: {NORM}, expires: 2040-02-01T}}]", "is not a date"),
        (f"deny: [{{override: {NORM}, expires: 40-02-01}}]", "is not a date"),
        (f"lift: [{{override: {NORM}}}]", "add 'before: 20"),
        (f"lift: [{{override: {NORM}, before: 2040-01-01, reason: bad}}]", "launch_fault"),
        (f"lift: [{{override: {NORM}, before: 2040-01-01, match: {{user: 0}}}}]", "cannot match"),
    ],
    ids=lambda value: value[:40],
)
def test_a_bad_entry_is_refused_with_its_place(shared_daemon, entry, error):
    (shared_daemon.folder / "bad.yaml").write_text(f"version: 1\n{entry}\n")
    said = shared_daemon.ovctl("policy", "check", "bad.yaml", status=1).stderr
    assert said.startswith("bad.yaml:2:")
    assert error in said


def test_names_that_this_node_lacks_do_not_hold_up_the_other_bans(daemon):
    deny = [
        {"override": "gone.host"},
        {"override": NORM, "match": {"user": "no-such-user"}},
        {"override": NORM, "match": {"device": ELSEWHERE}},
        {"override": NORM, "expires": "2020-01-01"},
        {"override": NORM, "match": {"m": "3,5..6", "dtype": "f32,f16"}},
    ]
    warned = apply(daemon, deny=deny).stderr
    assert "no override 'gone.host' here" in warned
    assert "no user 'no-such-user' here" in warned
    assert daemon.ovctl("policy", "check", daemon.policy).stderr == warned
    assert "gone.host" in daemon.ovctl("status").stdout
    assert [outcome(daemon.connect(), m) for m in (3, 4)] == [BANNED, SERVED]
    assert "this ban expired at 2020-01-01T00:00:00Z" in warned
    assert metrics(daemon)["ovd_policy_warning"] == 1
    assert {ban["foreign"] for ban in daemon.ovctl.json("deny", "list")} == {
        "an override that is not installed",
        "a user that this machine lacks",
        "another device",
        None,
    }


def test_edits_while_the_daemon_is_down_are_events_too(daemon):
    for deny in ([{"override": NORM, "note": "while down"}], []):
        daemon.stop()
        daemon.write_policy({"deny": deny})
        assert len(daemon.start().restart().ovctl.json("deny", "list")) == len(deny)
    assert len(messages(daemon, "denial")) == len(messages(daemon, "denial_removed")) == 1


def test_policy_check_shows_what_a_ban_and_its_removal_would_change(daemon):
    assert [outcome(daemon.connect(), m) for m in (3, 30)] == [SERVED] * 2

    def changes(**policy):
        (daemon.folder / "next.yaml").write_text(json.dumps({"version": 1, **policy}))
        report = daemon.ovctl.json("policy", "check", "next.yaml")
        return [(item["shape"]["m"], item["to"]["served_by"]) for item in report["changes"]]

    deny = [{"override": NORM, "match": {"m": "..8", "user": os.geteuid(), "device": 0}}]
    assert changes(defaults=WAIT, deny=deny) == [(3, "reference")]
    apply(daemon, deny=deny)
    assert changes(defaults=WAIT) == [(3, NORM)]
    assert outcome(daemon.connect(), 3) == BANNED


@pytest.fixture
def burnt(start_daemon):
    """Has learned denials for rows of 32 and of 64, and an operator's ban."""
    daemon = start_daemon(faulty="fault", first_call="wait")
    client = daemon.connect()
    assert {outcome(client, 4, n, magic=True) for n in (32, 64)} == {FAULTED}
    client.deny(daemon.faulty, "n=48..56")
    return daemon


def denied_widths(daemon):
    return {denial["shape"]["n"] for denial in daemon.ovctl.json("deny", "list")}


def test_a_lift_removes_only_what_it_names(burnt):
    def lift(**entry):
        later = stamp(time.time() + 2)
        apply(burnt, lift=[{"override": burnt.faulty, "before": later, **entry}])
        return denied_widths(burnt)

    everything = {32, 64, "48..56"}
    assert lift(before="2020-01-01") == lift(reason="wrong_result") == everything
    assert lift(override=NORM) == lift(match={"m": 5}) == everything
    assert lift(reason="operator", match={"n": "50..60"}) == everything
    assert lift(match={"n": 32}, note="a bad card") == {64, "48..56"}
    assert messages(burnt, "denial_removed")[0].endswith("by the policy, line 1: a bad card")
    assert outcome(burnt.connect(), 4, 32) == (burnt.faulty, "")
    assert lift() == {"48..56"}
    assert lift(reason="operator") == set()


def test_a_narrow_lift_leaves_the_denial_of_a_whole_variant(burnt):
    client = burnt.connect()
    assert {outcome(client, m, 32, magic=True) for m in (8, 16)} == {FAULTED}
    lift = {"override": burnt.faulty, "before": stamp(time.time() + 2), "match": {"m": 16}}
    apply(burnt, lift=[lift])
    assert outcome(client, 100, 32) == FAULTED


def test_a_lift_that_stays_in_the_file_spares_later_failures(burnt):
    burnt.ovctl("export", "old.txt")
    burnt.stop()
    lift = [{"override": burnt.faulty, "before": stamp(time.time() + 86400)}]
    burnt.write_policy({"defaults": burnt.settings, "lift": lift})
    assert denied_widths(burnt.start()) == {"48..56"}
    assert len(messages(burnt, "denial_removed")) == 2
    assert burnt.ovctl.json("import", "old.txt")["denials_lifted"] == 2

    assert outcome(burnt.connect(), 4, 32, magic=True) == FAULTED
    apply(burnt.restart(), lift=lift)
    assert denied_widths(burnt) == {32, "48..56"}


def test_rules_and_bans_for_a_device(start_daemon):
    daemon = start_daemon(args=["--devices", "0,1,2"], **WAIT)
    client = daemon.connect()
    call, model = RmsNorm(client, (4, 64)), client.status().devices[0].model

    def by_device():
        return [call.run(device=str(number)).reason for number in range(3)]

    rules = [{"match": {"device": ["HOST1", ELSEWHERE]}, "use": "reference"}]
    apply(daemon, rules=rules, deny=[{"override": NORM, "match": {"device": 2}}])
    assert by_device() == ["", "policy", "operator"]
    apply(daemon, deny=[{"override": NORM, "match": {"device": model}}])
    assert by_device() == ["operator"] * 3


@pytest.mark.gpu
def test_a_ban_for_a_gpu_by_its_uuid_or_model(daemon):
    holder, call = enrolled(daemon)
    gpu = holder.client.status().devices[0]
    for device, expected in [
        (ELSEWHERE, "leased"),
        (gpu.name, "declined"),
        (gpu.model, "declined"),
    ]:
        apply(daemon, deny=[{"override": daemon.shipped, "match": {"device": device}}])
        assert holder.ask(call).route == expected


@needs_root
def test_rules_and_bans_for_a_user(make_daemon):
    daemon = start_with_group(lambda **options: make_daemon(**WAIT, **options), NOBODY)
    with acting_as(NOBODY, NOBODY):
        theirs = Holder(daemon.connect())
    mine = Holder(daemon.connect())
    call = RmsNorm(mine.client, (4, 64))

    canary = {"name": "canary", "match": {"user": "nobody"}, "run": "isolated"}
    assert apply(daemon, rules=[canary, {"match": {"n": 7}}]).stderr == ""
    assert daemon.ovctl("policy", "check", daemon.policy).stderr == ""
    assert (theirs.ask(call).route, mine.ask(call).route) == ("isolated", "leased")
    assert daemon.ovctl.json("explain", "rms_norm", "--user", "nobody")["rule"] == "canary"
    assert daemon.ovctl.json("explain", "rms_norm")["rule"] is None

    apply(daemon, deny=[{"override": NORM, "match": {"user": [7, NOBODY]}}])
    assert (theirs.ask(call).route, mine.ask(call).route) == ("declined", "leased")
    for request in ({"show_policy": {}}, {"explain": {"op": "rms_norm", "uid": 0}}):
        with pytest.raises(Exception, match="only root and the daemon's user"):
            theirs.client.call(**request)


def test_show_and_the_hash_are_of_the_policy_in_force(daemon):
    text = "\ufeffversion: 1\r\n" + "# é, and enough of it to need several replies\r\n" * 60000
    daemon.policy.write_bytes(text.encode())
    digest = hashlib.sha256(text.encode()).hexdigest()
    assert daemon.ovctl.json("policy", "check", daemon.policy)["hash"] == digest
    assert daemon.ovctl.json("policy", "reload")["hash"] == digest

    daemon.write_policy("version: 1\ndeny: [oops]\n")
    daemon.ovctl("policy", "reload", status=1)
    assert daemon.ovctl.json("policy", "show")["text"] == text
    shown = daemon.ovctl("policy", "show")
    assert shown.stdout == text.replace("\r", "")
    assert "an edit is not in force" in shown.stderr
    assert digest in daemon.ovctl("status").stdout
    assert metrics(daemon)[f'ovd_policy_info{{hash="{digest}"}}'] == 1


def test_an_op_with_no_candidate_says_why(start_daemon):
    client = start_daemon(use="rms_norm.cuda").connect()
    assert "`use` names no override of this op" in client.explain().outcome.detail
    assert client.explain(op="grouped_gemm").outcome.detail == (
        "no override of this op is installed for this back end"
    )
