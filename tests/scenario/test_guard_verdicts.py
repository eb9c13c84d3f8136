"""The daemon's side of guards, over the wire: leases, turns, verdicts and fault reports."""

import hashlib
import itertools
import os
import select

import pytest

from harness import stays_true, wait_until
from harness.clock import Clock
from harness.leases import Holder, route
from harness.rms_norm import RmsNorm
from harness.users import NOBODY, acting_as, needs_root, start_with_group
from harness.wire import WireError, attributes

pytestmark = pytest.mark.warm_cache

HUNG, ILLEGAL_ADDRESS = 0x80000001, 700
NAMES = (f"lib.kernel{number}" for number in itertools.count())


class Guard:
    """A job's connection, and the calls of one guard. Keywords are those of `call`."""

    def __init__(self, daemon, name=None, code="first"):
        self.client = daemon.connect()
        self.holder = Holder(self.client)
        self.name = name or next(NAMES)
        self.identity = hashlib.sha256(code.encode()).hexdigest()

    def call(self, m=100, n=64, device=""):
        keys = f"m={m} n={n} dtype=bf16 grad=no args=8315"
        return {"name": self.name, "identity": self.identity, "keys": keys, "device": device}

    def ask(self, repeatable=False, **shape):
        return self.client.call(ask_lease={"guard": self.call(**shape), "repeatable": repeatable})

    def reason(self, **shape):
        return self.ask(**shape).outcome.reason

    def begin(self, timeout=None, **shape):
        return self.client.call(begin_trial=self.call(**shape), timeout=timeout)

    def queue(self, **shape):
        """Asks for a turn, and gives the id of a request that the daemon has read."""
        request = self.client.send(begin_trial=self.call(**shape))
        self.client.status()
        return request

    def is_waiting(self):
        return (
            not self.client.early_replies and not select.select([self.client.socket], [], [], 0)[0]
        )

    def report(self, reason="", m=100, n=64, device="", **fields):
        verdict = {"reason": reason, "least_tokens": m, "most_tokens": m, **fields}
        self.client.call(report_verdict={"call": self.call(m, n, device), **verdict})

    def trial(self, reason="", m=100, n=64, **fields):
        assert self.begin(m=m, n=n).granted
        self.report(reason, m, n, **fields)

    def denials(self):
        return [denial for denial in self.client.denials() if denial.override == self.name]

    def explain(self, keys="", **fields):
        return self.client.call(explain={"op": self.name, "keys": keys.split(), **fields})


@pytest.fixture
def shared_options():
    return {"args": ["--devices", "0,1"]}


@pytest.fixture
def guard(shared_daemon):
    return Guard(shared_daemon)


def classes(explanation):
    *of_guard, reference = explanation.candidates
    assert reference.name == "reference"
    return {(item.shape_class.split(" dtype")[0], item.state) for item in of_guard}


def test_class_is_leased_after_its_trial_and_a_restart(daemon):
    guard = Guard(daemon)
    lease = guard.ask()
    assert route(lease) == ("declined", "reference", "pending")
    assert (lease.needs_trial, lease.blocked, lease.recheck_ms) == (True, False, 100)
    assert lease.decline_id
    turn = guard.begin()
    assert (turn.settings.compile_timeout_ms, turn.settings.trial_memory_bytes) == (30000, 0)
    assert not guard.ask().needs_trial
    assert guard.client.status().on_trial == 1
    guard.report(least_tokens=65, most_tokens=128, notes='{"a": 1}', kernel_us=2, reference_us=6)
    assert guard.holder.generation == lease.generation
    assert (guard.client.status().on_trial, guard.client.counters()["trials"]) == (0, 1)
    daemon.kill()

    guard = Guard(daemon.start(), guard.name)
    lease = guard.ask(m=65)
    assert route(lease) == ("leased", guard.name, "")
    assert lease.shape_class == "m=128 n=64 dtype=bf16 grad=no args=8315"
    assert (lease.notes, lease.launch_timeout_ms, lease.recheck_ms) == ('{"a": 1}', 2000, 0)
    turn = guard.begin()
    assert (turn.granted, turn.waiting) == (False, False)
    assert guard.ask(m=129).needs_trial
    assert Guard(daemon, guard.name, "upgraded").ask().needs_trial
    assert Guard(daemon).ask().needs_trial


def test_lease_of_an_op_has_the_settings(guard):
    assert guard.holder.ask(RmsNorm(guard.client, (5, 64)), reference=True).settings.audit_auto


def test_passes_add_ranges_up_to_a_limit(guard):
    for m in range(65, 97):
        assert guard.ask(m=m).needs_trial
        guard.trial(m=m, notes=str(m))
    assert [guard.ask(m=m).notes for m in (65, 96)] == ["65", "96"]
    lease = guard.ask(m=97)
    assert (lease.outcome.reason, lease.needs_trial) == ("unsupported", False)
    assert not guard.begin(m=97).granted


def test_policy_decides_use_route_and_speed(start_daemon):
    daemon = start_daemon(audit="100%", trial_memory="4GiB")
    guard = Guard(daemon)
    assert guard.begin().settings.trial_memory_bytes == 4 << 30
    guard.report()
    assert guard.ask().route == "leased"

    daemon.change(allow_slower=True)
    guard.trial("slower", n=1, kernel_us=9, reference_us=3)
    assert (guard.ask(n=1).route, guard.denials()) == ("leased", [])
    daemon.change(allow_slower=False)
    assert guard.ask(n=1).outcome.denial == guard.denials()[0].id
    for n in (2, 3):
        guard.trial("slower", n=n)
    assert [denial.reason for denial in guard.denials()] == ["slower"] * 3
    assert (guard.reason(n=2), guard.ask(n=2, repeatable=True).route) == ("slower", "leased")

    daemon.change(run="isolated")
    assert route(guard.ask()) == ("isolated", guard.name, "")
    for use in ("reference", ["guard/other"]):
        daemon.change(use=use)
        assert route(guard.ask()) == ("declined", "reference", "policy")
        assert not guard.begin(n=9).granted
    daemon.change(use=[f"guard/{guard.name}"])
    assert guard.ask().route == "isolated"


def test_ban_revokes_a_lease_and_keeps_the_proof(guard):
    guard.trial()
    lease = guard.ask()
    ban = guard.client.deny(guard.name, "m=90..110")
    assert guard.holder.generation != lease.generation
    assert (guard.reason(), guard.reason(m=120)) == ("operator", "pending")
    assert [(denial.foreign, denial.hits) for denial in guard.denials()] == [("", 1)]
    guard.client.call(remove_denials={"ids": [ban.id]})
    assert guard.ask().route == "leased"


def test_ranks_hold_one_trial(shared_daemon, guard):
    ranks = [Guard(shared_daemon, guard.name) for _ in range(3)]
    busy = Guard(shared_daemon)
    trials = guard.client.counters()["trials"]
    assert busy.begin().granted
    first, second = guard.queue(), ranks[0].queue()
    assert guard.client.status().on_trial == 2
    assert not ranks[1].ask().needs_trial
    assert ranks[1].begin(device="host1").granted
    for rank, request in ((guard, first), (ranks[0], second), (ranks[2], ranks[2].queue())):
        turn = rank.client.result(request)
        assert (turn.granted, turn.waiting) == (False, False)
    ranks[1].report(device="host1")
    assert guard.ask().route == "leased"
    assert guard.client.counters()["trials"] == trials + 2


def test_turn_passes_on_at_a_report_a_hangup_and_a_deadline(shared_daemon, guard):
    second, third, fourth = (Guard(shared_daemon) for _ in range(3))
    assert guard.begin().granted
    assert second.begin(timeout=0.5).waiting
    requests = [other.queue() for other in (second, third, fourth)]
    with pytest.raises(WireError, match="already waiting"):
        second.begin()
    guard.report("launch_fault", live=True)
    assert second.is_waiting()
    guard.report("launch_fault")
    assert second.client.result(requests[0]).granted
    assert third.is_waiting()

    second.client.close()
    assert third.client.result(requests[1]).granted
    assert Guard(shared_daemon, second.name).ask().needs_trial
    third.client.call(extend_trial={"duration_ms": 20})
    assert fourth.client.result(requests[2]).granted
    with pytest.raises(WireError, match="ERROR_NOT_FOUND"):
        third.client.call(extend_trial={"duration_ms": 1000})
    with pytest.raises(WireError, match="ERROR_NOT_FOUND"):
        third.report()
    wait_until(lambda: third.ask().needs_trial, "the backoff to end")


def test_place_that_is_kept_for_another_class_is_counted_once(daemon):
    busy, rank = Guard(daemon), Guard(daemon)
    twin = Guard(daemon, rank.name)
    assert busy.begin().granted
    twin.queue()
    for n, on_trial in ((64, 2), (1, 3), (64, 2)):
        request = rank.client.send(begin_trial=rank.call(n=n), timeout=0.5)
        assert rank.client.status().on_trial == on_trial
        assert rank.client.result(request).waiting
    for guard in (rank, twin):
        guard.client.close()
    wait_until(lambda: busy.client.status().on_trial == 1, "the places to be given up")


def test_guards_and_overrides_take_turns(shared_daemon, guard):
    def is_proven(n):
        return guard.client.explain(f"m=4 n={n} dtype=f32").candidates[0].state == "ready"

    waiter = Guard(shared_daemon)
    assert guard.begin().granted
    guard.client.call(extend_trial={"duration_ms": 90_000})
    request = waiter.queue()
    for n in (64, 128):
        shape = {"op": "rms_norm", "keys": ["m=4", f"n={n}", "dtype=f32"]}
        guard.client.call(warm={"shape": shape})
    wait_until(lambda: guard.client.status().on_trial == 4, "the overrides to queue")
    assert not is_proven(64)
    guard.report()
    assert waiter.client.result(request).granted
    stays_true(lambda: is_proven(64) != is_proven(128), "one override has been tried")
    waiter.report()
    wait_until(lambda: is_proven(64) and is_proven(128), "the other trial")


def test_trial_that_cannot_be_held_backs_off(guard):
    guard.trial("pending", detail="no memory")
    wait_until(lambda: guard.ask().needs_trial, "the backoff to end")
    assert not guard.ask().blocked
    # Each of these doubles the wait.
    for _ in range(5):
        guard.report("pending", detail="no memory")
    lease = guard.ask()
    assert (lease.outcome.reason, lease.blocked, lease.needs_trial) == ("pending", True, False)
    assert lease.outcome.detail == f"{guard.name}: no memory"
    assert guard.explain().candidates[0].detail == "no memory"
    assert not guard.begin().granted
    assert guard.ask(m=99).needs_trial
    assert not guard.denials()


def test_retries_of_a_trial_that_keeps_failing_are_not_awaited(guard):
    for _ in range(3):
        guard.report("pending")
    wait_until(lambda: guard.ask().needs_trial, "the backoff to end")
    assert guard.ask().blocked
    guard.trial()
    assert (guard.ask().route, guard.ask(m=101).blocked) == ("leased", False)


def test_denial_survives_a_kill_and_its_removal_means_a_new_trial(daemon):
    guard = Guard(daemon)
    guard.trial(m=65)
    lease = guard.ask(m=65)
    texts = {"detail": "d" * 1000, "evidence": "a\nb\x1b", "script": "#" * (40 << 10)}
    guard.trial("wrong_result", **texts)
    assert guard.holder.generation != lease.generation
    generation = guard.holder.generation
    guard.report("wrong_result")
    assert guard.holder.generation == generation
    daemon.kill()

    guard = Guard(daemon.start(), guard.name)
    (denial,) = guard.denials()
    assert (denial.op, denial.scope, denial.foreign) == (guard.name, "class", "")
    assert (denial.guard.uid, denial.guard.identity) == (os.geteuid(), guard.identity)
    assert (denial.detail, denial.evidence, denial.script) == (texts["detail"], "a\nb?", "")
    assert (attributes(denial.shape)["m"], denial.settings.trial_memory_bytes) == (100, 0)
    assert guard.client.call(list_denials={"scripts": True}).denials[0].script == texts["script"]
    assert guard.ask(m=65).outcome.denial == denial.id
    assert guard.ask(m=64).needs_trial
    guard.client.remove_denials()
    assert guard.ask(m=65).needs_trial


@pytest.mark.parametrize(
    ("reason", "after_three", "after_live"),
    [
        ("wrong_result", "wrong_result", "wrong_result"),
        ("stray_write", "stray_write", "stray_write"),
        ("launch_fault", "launch_fault", ""),
        ("launch_timeout", "launch_timeout", ""),
        ("nondeterministic", "", ""),
        ("compile_timeout", "", ""),
        ("compile_error", "", ""),
        ("compile_memory", "", ""),
    ],
)
def test_what_a_failure_denies(shared_daemon, reason, after_three, after_live):
    tried, live = Guard(shared_daemon), Guard(shared_daemon)
    tried.trial()
    for n in (1, 2, 3):
        assert tried.reason() == ""
        tried.trial(reason, n=n)
        assert tried.reason(n=n) == reason
    assert tried.reason() == after_three

    live.trial()
    live.report(reason, n=1, live=True)
    (denial,) = live.denials()
    assert (denial.live, live.reason(n=1), live.reason()) == (True, reason, after_live)
    live.client.call(remove_denials={"ids": [denial.id]})
    assert live.ask().needs_trial == bool(after_live)


def test_first_timeout_lasts_an_hour(make_daemon):
    daemon = make_daemon()
    clock = Clock(daemon)
    guard = Guard(daemon.start())
    guard.trial("compile_timeout")
    (denial,) = guard.denials()
    assert denial.expires - denial.created == 3600
    assert guard.ask().recheck_ms > 3_500_000
    clock.pass_time(3601)
    guard.trial("compile_timeout")
    assert [denial.expires for denial in guard.denials()] == [0]


@needs_root
def test_verdicts_bind_their_own_user_on_every_node(make_daemon):
    def both_users(name=None):
        daemon = start_with_group(make_daemon, NOBODY)
        root = Guard(daemon, name)
        with acting_as(NOBODY, NOBODY):
            return root, Guard(daemon, root.name)

    def scripts(guard):
        page = guard.client.call(list_denials={"scripts": True})
        return {denial.guard.uid: denial.script for denial in page.denials}

    root, user = both_users()
    user.trial(n=1)
    user.trial("wrong_result", script="mine")
    assert root.ask().needs_trial
    assert root.ask(n=1).needs_trial
    assert classes(root.explain()) == {("", "untried")}
    assert len(classes(root.explain(uid=NOBODY))) == 2
    root.trial("launch_fault", n=2, script="#" * (40 << 10))
    assert scripts(user) == {NOBODY: "mine", 0: ""}
    exported = root.client.call(list_denials={"scripts": True}).denials

    root, user = both_users(root.name)
    imported = root.client.call(import_entries={"denials": exported})
    assert (imported.denials_added, imported.denials_foreign) == (2, 0)
    assert (user.reason(), root.reason()) == ("wrong_result", "pending")
    assert scripts(root) == {NOBODY: "mine", 0: "#" * (40 << 10)}
    exported[0].guard.uid = 7
    assert "for uid 7" in root.client.call(import_entries={"denials": exported[:1]}).invalid
    root.client.deny(root.name)
    assert user.reason(n=5) == "operator"


def test_imported_denial_of_a_guard_never_takes_the_place_of_another(daemon):
    def import_as(denial, taken):
        # With a key that this release lacks, a denial keeps the id that it comes with.
        denial.shape.add(name="later", number=1)
        denial.id = taken.id
        return guard.client.call(import_entries={"denials": [denial]}).denials_added

    guard, other = Guard(daemon), Guard(daemon)
    guard.trial("wrong_result")
    other.trial("compile_timeout")
    ban = guard.client.call(add_denial={"override": "lib.banned", "duration_ms": 3_600_000})
    before = list(guard.client.denials())
    for taken in (ban.denials[0], other.denials()[0]):
        assert import_as(guard.denials()[0], taken) == 0
    assert list(guard.client.denials()) == before

    (native,) = guard.denials()
    native.ClearField("guard")
    native.op, native.override, native.variant = "later_op", "later_op.host", "ab" * 32
    assert import_as(native, guard.denials()[0]) == 1


def test_what_a_user_stores_is_bounded(daemon):
    guard, other = Guard(daemon), Guard(daemon)
    ban = guard.client.deny(daemon.shipped)

    def pipeline(batches):
        for batch in batches:
            for request in [guard.client.send(**body) for body in batch]:
                guard.client.result(request)

    def failures(ns, **fields):
        verdict = {"reason": "compile_error", **fields}
        return [{"report_verdict": {"call": guard.call(n=n), **verdict}} for n in ns]

    other.trial("slower", script="#")
    pipeline(failures(range(n, n + 50), script="#" * (40 << 10)) for n in range(0, 450, 50))
    guard.report("wrong_result", n=9999, script="the latest")
    scripts, page = [], guard.client.call(list_denials={"scripts": True})
    while page.denials:
        scripts += [denial.script for denial in page.denials if denial.HasField("guard")]
        page = guard.client.call(list_denials={"scripts": True, "after": page.denials[-1].id})
    assert (len(scripts), "the latest" in scripts, "#" in scripts) == (452, True, False)
    assert 15 << 20 < sum(map(len, scripts)) <= 16 << 20

    pipeline(failures(range(n, n + 250)) for n in range(450, 4200, 250))
    assert len(guard.denials()) in (4095, 4096)
    assert ban.id in [denial.id for denial in guard.client.denials()]
    assert (guard.reason(n=4199), other.ask().needs_trial) == ("compile_error", True)

    def trial(m, n):
        verdict = {"least_tokens": m, "most_tokens": m, "notes": "n" * 8192}
        call = other.call(m=m, n=n)
        return [{"begin_trial": call}, {"report_verdict": {"call": call, **verdict}}]

    pipeline([body for m in range(65, 97) for body in trial(m, n)] for n in range(70))
    proven = [other.ask(m=65, n=n).route == "leased" for n in range(70)]
    assert (sum(proven), proven[-1]) == (63, True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"name": "9lives"}, "cannot name a guard"),
        ({"name": "rms_norm"}, "one of ovd's own ops"),
        ({"name": "rms_norm.host"}, "an installed override"),
        ({"identity": "abc"}, "not a guard's identity"),
        ({"identity": "a" * 64 + "z"}, "not a guard's identity"),
        ({"keys": "m=1 n=1 dtype=f32 grad=no"}, "lacks the key args"),
        ({"keys": "m=1..2 n=1 dtype=f32 grad=no args=1"}, "m: "),
        ({"keys": f"m={2**62 + 1} n=1 dtype=f32 grad=no args=1"}, "over the limit"),
        ({"keys": "m=1 " * 100}, "ERROR_LIMIT"),
        ({"device": "host7"}, "ERROR_NOT_FOUND"),
    ],
)
def test_bad_call_is_refused(guard, change, message):
    call = guard.call() | change
    for request in (
        {"ask_lease": {"guard": call}},
        {"begin_trial": call},
        {"report_verdict": {"call": call, "reason": "wrong_result"}},
    ):
        with pytest.raises(WireError, match=message):
            guard.client.call(**request)


def test_bad_verdict_is_refused_and_keeps_the_turn(guard):
    assert guard.begin(m=0, n=0).granted
    for fields, message in [
        ({"reason": "operator"}, "not the reason of a verdict"),
        ({"live": True}, "must be a failure"),
        ({"least_tokens": 1}, "does not cover its own call"),
        ({"kernel_us": float("nan")}, "the times are"),
        ({"bytes": 2**63}, "`bytes` is"),
        ({"notes": "\x1b"}, "not printable"),
        ({"notes": "n" * 8193}, "`notes` has 8193 bytes"),
        ({"detail": "d" * 1025}, "`detail` has"),
        ({"evidence": "e" * 4097}, "`evidence` has"),
        ({"script": "s" * 40961}, "`script` has"),
    ]:
        with pytest.raises(WireError, match=message):
            guard.report(m=0, n=0, **fields)
    with pytest.raises(WireError, match="has no call"):
        guard.client.call(report_verdict={})
    with pytest.raises(WireError, match="no turn for that class"):
        guard.report()
    guard.report(m=0, n=0, least_tokens=-5, most_tokens=2**63 - 1)
    assert (guard.ask(m=0, n=0).route, guard.reason(m=1, n=0)) == ("leased", "pending")


def test_fault_without_a_daemon_isolates_the_class(daemon):
    guard = Guard(daemon)
    guard.holder.open_fault_file()
    for n in (1, 64):
        guard.trial(n=n)
    lease = guard.ask()
    daemon.kill()
    guard.holder.save_fault(1024, lease.class_id.encode(), ILLEGAL_ADDRESS)
    guard.client.close()

    guard = Guard(daemon.start(), guard.name)
    (fault,) = wait_until(guard.client.faults, "a report")
    lease = guard.ask()
    assert (fault.override, lease.route, guard.ask(n=1).route) == (guard.name, "isolated", "leased")
    assert fault.id in lease.outcome.detail
    assert guard.explain("n=64").route == "isolated"
    guard.client.call(clear_faults={"all": True})
    assert guard.ask().route == "leased"


def test_only_isolated_calls_clear_the_report_of_a_hang(shared_daemon, guard):
    def clean_calls():
        return [fault.hang.clean_calls for fault in guard.client.faults()]

    guard.trial()
    guard.holder.record(guard.ask(), calls=5000)
    hung = Guard(shared_daemon, guard.name)
    hung.holder.record(hung.ask(), fault=HUNG)
    hung.client.close()
    lease = guard.ask()
    assert (lease.route, lease.recheck_ms) == ("isolated", 1000)
    guard.holder.record(lease, calls=40, leased=0, isolated=1)
    assert (guard.ask().route, clean_calls()) == ("isolated", [40])

    brief = Guard(shared_daemon, guard.name)
    brief.holder.record(brief.ask(), calls=50, leased=0, isolated=1)
    brief.client.close()
    assert clean_calls() == [90]
    guard.holder.record(lease, calls=910, leased=0, isolated=1)
    lease = guard.ask()
    assert (lease.route, lease.suspect, clean_calls()) == ("leased", True, [])


def test_explain_lists_the_classes_that_match(guard):
    assert classes(guard.explain()) == {("", "untried")}
    assert guard.explain(eventually=True).outcome.served_by == guard.name
    guard.trial(least_tokens=90, most_tokens=110, notes="private", kernel_us=2)
    guard.trial("compile_timeout", m=1, n=1 << 28, detail="stuck")
    assert guard.begin(m=300).granted
    ready, denied, on_trial = (
        ("m=128 n=64", "ready"),
        ("m=1 n=268435456", "denied"),
        ("m=512 n=64", "trial"),
    )
    assert classes(guard.explain()) == {ready, denied, on_trial}
    assert classes(guard.explain("n=64")) == {ready, on_trial}
    assert classes(guard.explain("m=1..128 dtype=bf16,f16")) == {ready, denied}
    assert classes(guard.explain("m=120")) == {("m=128 n=64", "untried")}
    assert classes(guard.explain("dtype=f32")) == {("", "untried")}

    whole = guard.explain(guard.call(m=95)["keys"])
    assert (whole.outcome.served_by, whole.route) == (guard.name, "leased")
    proof = whole.candidates[0].proof
    assert [(r.least, r.most, r.notes) for r in proof.ranges] == [(90, 110, "")]
    stuck = guard.explain("m=1")
    assert (stuck.outcome.denial, stuck.candidates[0].detail) == (guard.denials()[0].id, "stuck")
    for use, expected in (([guard.name], "isolated"), ([], "declined")):
        suppose = {"settings": {"run": "isolated"}, "use": use}
        assert guard.explain("m=100", suppose=suppose).route == expected

    guard.report("wrong_result", live=True)
    assert guard.explain("m=7 n=9").outcome.reason == "wrong_result"
    with pytest.raises(WireError, match="has no key 'eps'"):
        guard.explain("eps=1")
    with pytest.raises(WireError, match="unknown op 'rms_nrm'"):
        guard.client.explain(op="rms_nrm")
    assert guard.client.explain(op="guard/rms_nrm").candidates[0].name == "rms_nrm"
