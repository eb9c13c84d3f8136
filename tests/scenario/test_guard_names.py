"""A guard's name in policies and in each of ovctl's commands."""

import json
import os
import subprocess
import sys

import pytest

from harness.leases import Holder, route
from harness.metrics import metrics
from harness.users import NOBODY, acting_as, needs_root, start_with_group
from harness.wire import WireError

NAME = "quack.rmsnorm"
IDENTITY = "ab" * 32
SCRIPT = '"""Quotes, \\\\ and é."""\n' + '# "\n' * 10000 + "print('reproduced')\n"
UNTRIED, BANNED = ("declined", "reference", "pending"), ("declined", "reference", "operator")
MAX_NAMES_PER_USER = 4096


def call_of(name=NAME, m=100, n=64, dtype="bf16", grad="no", args=8315):
    keys = f"m={m} n={n} dtype={dtype} grad={grad} args={args}"
    return {"name": name, "identity": IDENTITY, "keys": keys}


def ask(holder, name=NAME, **keys):
    return holder.client.call(ask_lease={"guard": call_of(name, **keys)})


def hold_trial(holder, name=NAME, verdict=None, **keys):
    """Reports a pass, unless there is a `verdict`. Returns the next lease."""
    passed = {"least_tokens": 65, "most_tokens": 128, "kernel_us": 2, "reference_us": 6, "cases": 3}
    call = call_of(name, **keys)
    ask(holder, name, **keys)
    assert holder.client.call(begin_trial=call).granted
    holder.client.call(report_verdict={"call": call, **(verdict or passed)})
    return ask(holder, name, **keys)


def fail_trial(holder, name=NAME, **keys):
    verdict = {"reason": "wrong_result", "detail": "element 3", "script": SCRIPT}
    return hold_trial(holder, name, verdict, **keys).outcome.denial


def apply(daemon, **policy):
    daemon.write_policy(policy)
    return daemon.ovctl("policy", "reload")


def check(daemon, text, status=0):
    """What `policy check` says of the text, with no help from the daemon."""
    (daemon.folder / "new.yaml").write_text(f"version: 1\n{text}\n")
    done = daemon.ovctl("--socket", "none.sock", "policy", "check", "new.yaml", status=status)
    return done.stderr


@pytest.fixture
def daemon(start_daemon):
    return start_daemon(policy={})


@pytest.fixture
def holder(daemon):
    return Holder(daemon.connect())


@pytest.mark.parametrize(
    "text",
    [
        "rules: [{match: {op: quack.rmsnorm, m: 1..9, dtype: float64, grad: yes}, use: auto}]",
        "rules: [{match: {op: [rms_norm, a.b], n: 4}, use: [rms_norm.host, a.b]}]",
        "rules: [{match: {op: guard/rmsnorm}, use: rmsnorm}]",
        "rules: [{match: {grad: yes}, use: reference}]",
        "defaults: {use: [rms_norm.host, guard/swiglu]}",
        "deny: [{override: liger.rope}, {override: guard/_f}, {override: guard/rms_norm.mine}]",
        "lift: [{override: liger.rope, match: {dtype: e5m2}, before: 2020-01-01}]",
    ],
)
def test_a_policy_may_name_a_guard_that_no_job_has_used(shared_daemon, text):
    assert check(shared_daemon, text) == ""


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("rules: [{match: {op: rms_nrom}}]", "write guard/rms_nrom"),
        ("rules: [{match: {op: RMSNorm}}]", "write guard/RMSNorm"),
        ("rules: [{match: {op: grouped-gem}}]", "unknown op 'grouped-gem'"),
        ("rules: [{match: {op: rms_norm.cuda}}]", "unknown op 'rms_norm.cuda'"),
        ("rules: [{match: {op: a b}}]", "unknown op 'a b'"),
        ("rules: [{match: {op: guard/rms_norm}}]", "one of ovd's own ops"),
        ("rules: [{match: {op: guard/}}]", "cannot name a guard"),
        ("rules: [{match: {op: a.b, k: 1}}]", "a.b has no attribute 'k'"),
        ("rules: [{match: {op: a.b}, use: a.c}]", "unknown override 'a.c'"),
        ("rules: [{match: {op: a.b}, use: guard/a.c}]", "never matches the guard 'a.c'"),
        ("rules: [{match: {op: a.b}, use: [a.b, guard/a.b]}]", "listed twice"),
        ("rules: [{match: {op: a.b}, use: rms_norm.host}]", "never matches"),
        ("defaults: {use: a.b}", "write guard/a.b"),
        ("deny: [{override: guard/a.b, match: {op: rms_norm}}]", "never matches the guard"),
        (f"rules: [{{match: {{op: {[f'a.{i}' for i in range(257)]}}}}}]", "limit of 256"),
    ],
    ids=lambda value: value[:50],
)
def test_a_policy_with_a_typo_is_refused(shared_daemon, text, error):
    said = check(shared_daemon, text, status=1)
    assert said.startswith("new.yaml:2:")
    assert error in said


def test_only_policy_check_warns_of_a_plain_name(daemon):
    policy = {"rules": [{"match": {"op": "swiglu"}}], "deny": [{"override": "gelu"}]}
    assert apply(daemon, **policy).stderr == ""
    warned = daemon.ovctl("policy", "check", daemon.policy).stderr
    assert "guard/swiglu" in warned
    assert "guard/gelu" in warned
    status = daemon.ovctl.json("status")
    assert (status["health"], status["policy"]["warnings"]) == ("ok", [])
    assert (
        "no override 'rms_norm.cdua'" in apply(daemon, deny=[{"override": "rms_norm.cdua"}]).stderr
    )


def test_hidden_rules_for_guards_are_found(shared_daemon):
    rules = [
        "{op: a.b, n: 1..8}",
        "{op: a.c, n: 4}",
        "{op: a.b, n: 4}",
        "{m: 7}",
        "{op: a.d, m: 7}",
    ]
    warned = check(shared_daemon, "rules:\n" + "".join(f"- match: {rule}\n" for rule in rules))
    assert [line.split(":")[1] for line in warned.splitlines()] == ["5", "7"]


def test_rules_choose_a_guards_settings(daemon, holder):
    rules = [
        {"name": "wide", "match": {"op": NAME, "n": "1024.."}, "use": "reference"},
        {"name": "own", "match": {"op": NAME, "grad": True}, "use": NAME, "compile_timeout": "1s"},
        {"name": "any", "match": {"dtype": "f16"}, "launch_timeout": "3s"},
        {"name": "native", "match": {"dtype": "f32"}, "use": "rms_norm.host"},
    ]
    apply(daemon, rules=rules)
    wide, own = ask(holder, n=1024), ask(holder, grad="yes")
    assert (wide.outcome.rule, wide.outcome.reason, wide.needs_trial) == ("wide", "policy", False)
    assert (own.outcome.rule, own.settings.compile_timeout_ms, own.needs_trial) == (
        "own",
        1000,
        True,
    )
    assert ask(holder, "other.name", n=1024).needs_trial
    assert ask(holder, dtype="f16").settings.launch_timeout_ms == 3000
    assert not ask(holder, dtype="f32").needs_trial


def test_only_a_trial_memory_that_the_policy_gives_limits_a_guard(daemon, holder):
    def limit(n):
        ask(holder, n=n)
        with daemon.connect() as client:
            return client.call(begin_trial=call_of(n=n)).settings.trial_memory_bytes

    assert limit(1) == 0
    apply(daemon, defaults={"trial_memory": "4GiB"}, rules=[{"match": {"op": NAME}}])
    assert limit(2) == 4 << 30


def test_a_policy_bans_a_guard_and_lifts_its_denials(daemon, holder):
    fail_trial(holder, n=8)
    hold_trial(holder)
    apply(daemon, deny=[{"override": NAME, "match": {"m": "100.."}}, {"override": "rmsnorm"}])
    assert [route(ask(holder, m=m)) for m in (99, 100)] == [("leased", NAME, ""), BANNED]
    assert route(ask(holder, "rmsnorm")) == BANNED
    (ban,) = daemon.ovctl.json("deny", "list", "--op", NAME, "--reason", "operator")
    assert (ban["override"], ban["keys"], ban["foreign"]) == (NAME, "m=100..", None)

    apply(daemon, lift=[{"override": NAME, "match": {"n": 9}, "before": "2200-01-01"}])
    assert ask(holder, n=8).outcome.reason == "wrong_result"
    apply(daemon, lift=[{"override": NAME, "match": {"n": 8}, "before": "2200-01-01"}])
    assert route(ask(holder, n=8)) == UNTRIED


def test_policy_check_shows_which_classes_would_change_hands(daemon, holder):
    hold_trial(holder)
    hold_trial(holder, n=8)
    rule = {"match": {"op": NAME, "n": 8}, "use": "reference"}
    (daemon.folder / "new.yaml").write_text(json.dumps({"version": 1, "rules": [rule]}))
    report = daemon.ovctl.json("policy", "check", "new.yaml")
    (change,) = report["changes"]
    assert (report["compared"], change["op"], change["shape"]["n"]) == (2, NAME, 8)
    assert (change["from"]["served_by"], change["to"]["served_by"]) == (NAME, "reference")


def test_a_ban_may_come_before_any_job_and_outlasts_the_daemon(daemon):
    assert "no job has used" in daemon.ovctl("deny", "add", "swiglu", "dtype=bfloat16").stderr
    holder = Holder(daemon.restart().connect())
    assert [route(ask(holder, "swiglu", dtype=dtype)) for dtype in ("bf16", "f16")] == [
        BANNED,
        UNTRIED,
    ]
    assert route(ask(holder, "SwiGLU")) == UNTRIED
    assert daemon.ovctl.json("deny", "list", "--override", "SwiGLU") == []
    (ban,) = daemon.ovctl.json("deny", "rm", "--override", "swiglu")["removed"]
    assert (ban["op"], ban["keys"]) == ("swiglu", "dtype=bf16")
    assert route(ask(holder, "swiglu")) == UNTRIED


def test_a_ban_revokes_a_lease_and_names_the_graphs_that_hold_it(daemon, holder):
    lease = hold_trial(holder)
    holder.record(lease, calls=5, captured=1)
    preview = daemon.ovctl.json("deny", "add", NAME, "m=100", "--dry-run")
    assert [(row["calls"], row["partly"]) for row in preview["traffic"]] == [(5, True)]
    assert ask(holder).route == "leased"

    ban = daemon.ovctl.json("deny", "add", NAME)
    assert (ban["warning"], [client["pid"] for client in ban["holders"]]) == (None, [os.getpid()])
    assert holder.generation != lease.generation
    assert route(ask(holder)) == BANNED


@pytest.mark.parametrize(
    ("command", "status", "error"),
    [
        ("deny add rms_norm.cdua", 1, "unknown override 'rms_norm.cdua'"),
        ("deny add rms_nrom.host", 1, "write guard/rms_nrom.host"),
        ("deny add rms_norm", 1, "unknown override 'rms_norm'"),
        ("deny add a,b", 1, "unknown override 'a,b'"),
        ("deny add guard/rms_norm.host", 2, "is an override"),
        ("deny add swiglu k=1", 2, "swiglu has no key 'k'"),
        ("deny list --op rms_nrom", 2, "unknown op 'rms_nrom'"),
        ("explain rms_nrom", 2, "write guard/rms_nrom"),
        ("deny list --op matmul", 2, "write guard/matmul"),
        ("explain matmul m=1 k=1", 2, "unknown op 'matmul': expected"),
        ("explain guard/swiglu k=1", 2, "swiglu has no key 'k'"),
        ("run swiglu m=1", 2, "a guard runs only in its own job"),
        ("run swiglu --in a --out b", 2, "a guard runs only in its own job"),
    ],
)
def test_a_command_with_a_typo_is_refused(shared_daemon, command, status, error):
    assert error in shared_daemon.ovctl(*command.split(), status=status).stderr
    assert shared_daemon.ovctl.json("deny", "list") == []


def test_a_name_like_an_ops_works_once_it_is_met_or_spelt_out(daemon, holder):
    assert daemon.ovctl.json("deny", "add", "guard/rms_norm.mine")["override"] == "rms_norm.mine"
    assert len(daemon.ovctl.json("deny", "list", "--op", "rms_norm.mine")) == 1
    ask(holder, "rmsnorm")
    assert daemon.ovctl("deny", "list", "--op", "rmsnorm").stderr == ""
    assert daemon.ovctl("deny", "add", "rmsnorm").stderr == ""
    assert daemon.ovctl.json("explain", "rmsnorm")["reason"] == "operator"


def test_explain_takes_a_plain_name_that_the_policy_or_a_denial_has(daemon):
    daemon.change(use=["guard/listed"], rules=[{"match": {"op": "matched"}, "use": "reference"}])
    daemon.ovctl("deny", "add", "banned")
    daemon.restart()
    reasons = [daemon.ovctl.json("explain", name)["reason"] for name in ("listed", "matched")]
    assert reasons == ["pending", "policy"]
    assert "no job is known" in daemon.ovctl("explain", "banned").stderr
    with pytest.raises(WireError, match="ERROR_NOT_FOUND"):
        daemon.connect().call(explain={"op": "other"})


def test_explain_lists_the_classes_that_the_keys_match(daemon, holder):
    def classes(*keys):
        candidates = daemon.ovctl.json("explain", NAME, *keys)["candidates"][:-1]
        return sorted((row["shape"]["n"], row["state"], row["denial"]) for row in candidates)

    assert "no job is known" in daemon.ovctl("explain", NAME).stderr
    denial = fail_trial(holder, n=8, args=1)
    hold_trial(holder)
    assert classes() == classes("m=65..128") == [(8, "denied", denial), (64, "ready", None)]
    assert classes("n=64", "dtype=bf16,f16") == [(64, "ready", None)]
    shown = daemon.ovctl("explain", NAME)
    assert "m=65..128 n=8 dtype=bf16 grad=no args=1" in shown.stdout
    assert "trial_memory not set" in shown.stdout
    assert "\nlatest       m=65..128 n=" in shown.stdout
    assert shown.stderr == ""
    pasted = daemon.ovctl.json("deny", "show", denial)["keys"].split()
    assert daemon.ovctl.json("explain", NAME, *pasted)["denial"] == denial


def test_calls_show_in_top_clients_and_metrics(daemon, holder):
    holder.record(hold_trial(holder), calls=7)
    holder.record(hold_trial(holder, n=16), calls=3, leased=0, isolated=1)
    declined = ask(holder, n=8)
    texts = {"class_id": declined.decline_id.encode(), "variant": NAME.encode()}
    holder.record(declined, calls=2, leased=0, **texts)
    holder.record(declined, calls=9, leased=0, **texts | {"variant": b'a"b\n'})
    assert holder.client.call(begin_trial=call_of(n=8)).granted

    rows = {row["shape"]["n"]: row for row in daemon.ovctl.json("top")["shapes"]}
    assert [rows[64][key] for key in ("op", "served_by", "leased", "speedup")] == [NAME, NAME, 7, 3]
    assert (rows[8]["declined"], rows[8]["pending"]) == (2, "trial")
    keys = "m=65..128 n=64 dtype=bf16 grad=no args=8315"
    assert keys in daemon.ovctl("top").stdout
    (client,) = daemon.ovctl.json("clients")
    assert [(lease["override"], lease["keys"]) for lease in client["leases"]] == [(NAME, keys)]
    samples = metrics(daemon)
    routes = ("leased", "isolated", "declined")
    assert [samples[f'ovd_calls_total{{op="{NAME}",route="{r}"}}'] for r in routes] == [7, 3, 2]


def test_a_fault_and_a_denial_name_the_guard(daemon, holder):
    denial = fail_trial(holder, n=8)
    holder.record(hold_trial(holder), fault=700)
    holder.client.close()
    (fault,) = daemon.ovctl.json("fault", "list")
    assert (fault["override"], fault["keys"].split()[0]) == (NAME, "m=65..128")
    assert [e["subject"] for e in daemon.ovctl.json("events") if NAME in e["message"]] == [
        denial,
        fault["id"],
    ]
    series = f'ovd_denials_in_force{{override="{NAME}",reason="wrong_result",source="state"}}'
    assert metrics(daemon)[series] == 1


def test_repro_writes_the_stored_script(daemon, holder):
    denial = fail_trial(holder)
    assert daemon.ovctl("deny", "repro", denial).stdout == SCRIPT
    bare = hold_trial(holder, verdict={"reason": "wrong_result"}, n=8).outcome.denial
    assert "has no script" in daemon.ovctl("deny", "repro", bare, status=1).stderr

    daemon.stop()
    written = daemon.ovctl.json("deny", "repro", denial, "a bug", "--state", daemon.state)
    assert written["files"] == ["denial.json", "repro.py"]
    assert written["command"] == "python 'a bug/repro.py'"
    script = daemon.folder / "a bug/repro.py"
    assert subprocess.check_output([sys.executable, script], text=True) == "reproduced\n"


def test_an_export_carries_guards_whole(daemon, holder, start_daemon):
    denials = [fail_trial(holder, n=n) for n in (1, 2)]
    for name in ("version", "denial", "rmsnorm"):
        ask(holder, name, m=0)
    daemon.ovctl("deny", "add", "swiglu", "grad=yes")
    path = daemon.folder / "fleet.txt"
    daemon.ovctl("export", path)

    other = start_daemon()
    counts = other.ovctl.json("import", path)
    assert (counts["denials_added"], counts["denials_foreign"], counts["shapes_added"]) == (3, 0, 5)
    assert other.restart().ovctl("export", "-").stdout == path.read_text()
    shown = other.ovctl.json("deny", "show", denials[0])
    assert shown["script"] == SCRIPT
    assert (shown["guard"]["uid"], shown["guard"]["identity"]) == (os.geteuid(), IDENTITY)
    elsewhere = Holder(other.connect())
    assert ask(elsewhere, n=1).outcome.denial == denials[0]
    assert route(ask(elsewhere, "swiglu", grad="yes")) == BANNED

    path.write_text(daemon.ovctl("shapes").stdout + f"{NAME} m=8 n=64\nguard/swiglu\n")
    assert other.ovctl.json("warm", path)["guards_skipped"] == 7
    assert other.ovctl.json("import", path)["shapes_skipped"] == 2


@needs_root
def test_one_users_many_names_lock_out_nobody_else(make_daemon):
    daemon = start_with_group(lambda **options: make_daemon(policy={}, **options), NOBODY)
    with acting_as(NOBODY, NOBODY):
        greedy = Holder(daemon.connect())
    for i in range(MAX_NAMES_PER_USER):
        ask(greedy, f"name{i}")
    with pytest.raises(WireError, match=r"LIMIT.*one_more"):
        ask(greedy, "one_more")
    assert route(ask(greedy, "name0")) == UNTRIED

    assert route(ask(Holder(daemon.connect()), "another.users")) == UNTRIED
    apply(daemon, deny=[{"override": "the.policys"}])
    daemon.ovctl("deny", "add", "an.operators")
    assert [route(ask(greedy, name)) for name in ("the.policys", "an.operators")] == [BANNED] * 2
    ops = {name.split('"')[1] for name in metrics(daemon) if name.startswith("ovd_kernel_seconds")}
    assert {"rms_norm", "name1023", "(other)"} <= ops
    assert "name1024" not in ops
