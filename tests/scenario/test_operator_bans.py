"""`deny add` and `deny rm`: ranges, dry runs, who did it, and a clock that is set."""

import os
import pwd

import pytest

from harness import wait_until
from harness.clock import Clock
from harness.leases import enrolled
from harness.metrics import metrics
from harness.rms_norm import RmsNorm

pytestmark = pytest.mark.warm_cache

NORM = "rms_norm.host"
HOUR = 3600


@pytest.fixture
def shared_options():
    return {"first_call": "wait", "allow_slower": True}


@pytest.fixture
def daemon(start_daemon, shared_options):
    return start_daemon(**shared_options)


def is_banned(client, keys):
    return client.explain(keys).outcome.reason == "operator"


@pytest.mark.parametrize(
    ("keys", "stored", "covered", "spared"),
    [
        ("m=65..128", {"m": "65..128"}, ["m=65", "m=100", "m=128"], ["m=64", "m=129"]),
        ("n=4_096..", {"n": "4096.."}, ["n=4096", "n=99999"], ["n=4095"]),
        ("m=..8", {"m": "..8"}, ["m=1", "m=8"], ["m=9"]),
        ("n=256../128", {"n": "256../128"}, ["n=256", "n=384"], ["n=128", "n=300"]),
        ("m=9,2..3,9", {"m": "2..3,9"}, ["m=2", "m=9"], ["m=4"]),
        ("m=7..7", {"m": 7}, ["m=7"], ["m=8"]),
        ("dtype=bfloat16,F16", {"dtype": "f16,bf16"}, ["dtype=f16", "dtype=bf16"], ["dtype=f32"]),
    ],
)
def test_ranges_and_lists_bind_and_travel(shared_daemon, keys, stored, covered, spared):
    ovctl, client = shared_daemon.ovctl, shared_daemon.connect()
    ban = ovctl.json("deny", "add", NORM, keys)
    assert ban["shape"] == stored
    (pasted,) = (f"{key}={value}" for key, value in stored.items())
    assert ovctl.json("deny", "add", NORM, pasted)["id"] == ban["id"]
    ovctl("export", "bans.txt")
    ovctl("deny", "rm", ban["id"])
    assert not is_banned(client, covered[0])
    ovctl("import", "bans.txt")
    assert [shape for shape in covered + spared if is_banned(client, shape)] == covered
    ovctl("deny", "rm", ban["id"])


@pytest.mark.parametrize(
    "keys", ["m=9..3", "m=1..3/7", "m=1..x", "m=4,", "m=1,048,576", "dtype=f16..f32", "align=5..7"]
)
def test_a_range_that_means_nothing_is_refused(shared_daemon, keys):
    name = keys.split("=")[0]
    assert f"{name}: " in shared_daemon.ovctl("deny", "add", NORM, keys, status=2).stderr
    assert shared_daemon.ovctl.json("deny", "list") == []


def test_a_dry_run_shows_the_traffic_and_bans_nothing(daemon):
    holder, call = enrolled(daemon, (100, 64))
    holder.record(holder.ask(call), calls=40, captured=1)
    for m in (3, 3, 200):
        RmsNorm(holder.client, (m, 64)).run()
    RmsNorm(holder.client, (8, 64)).run(reference=True)
    generation = holder.generation

    preview = daemon.ovctl.json("deny", "add", NORM, "m=..100", "--dry-run")
    assert {(row["calls"], row["partly"]) for row in preview["traffic"]} == {(2, False), (40, True)}
    assert [client["pid"] for client in preview["holders"]] == [os.getpid()]
    assert "m=65..128" in daemon.ovctl("deny", "add", NORM, "m=..100", "--dry-run").stdout
    assert "covers no call" in daemon.ovctl("deny", "add", NORM, "n=65", "--dry-run").stdout
    assert (daemon.ovctl.json("deny", "list"), holder.generation) == ([], generation)


def test_removing_an_overrides_denials(daemon):
    client = daemon.connect()
    for m in range(1, 251):
        client.deny(NORM, f"m={m}")
    other = client.deny("grouped_gemm.portable")
    remove = ("deny", "rm", "--override", NORM)

    assert len(daemon.ovctl.json(*remove, "--dry-run")["removed"]) == 250
    assert "no such denial" in daemon.ovctl(*remove, "--reason", "slower", status=1).stderr
    daemon.ovctl(*remove, other.id, status=2)
    daemon.ovctl("deny", "rm", status=2)
    assert len(daemon.ovctl.json(*remove)["removed"]) == 250
    assert [denial.id for denial in daemon.restart().connect().denials()] == [other.id]


def test_who_added_and_who_removed_is_kept(daemon):
    uid = os.geteuid()
    daemon.env["SUDO_USER"] = "ann\x1b"
    ban = daemon.ovctl.json("deny", "add", NORM, "n=8")
    del daemon.env["SUDO_USER"]
    assert daemon.restart().ovctl.json("deny", "show", ban["id"])["added_by"] == f"ann? (uid {uid})"
    daemon.ovctl("deny", "rm", ban["id"], "--note", "fixed")
    added, removed = (item for item in daemon.ovctl.json("events") if item["subject"] == ban["id"])
    assert added["message"].endswith(f"for n=8, by ann? (uid {uid})")
    assert removed["message"].endswith(f"by {pwd.getpwuid(uid).pw_name} (uid {uid}): fixed")
    assert removed["created"] >= ban["created"]


def test_metrics_count_bans_by_override(daemon):
    hostile = r"a\"b\\c"  # escaped alike in JSON and in a label
    fields = f'"op": "rms_norm", "override": "{hostile}", "scope": "override", "reason": "operator"'
    (daemon.folder / "ban.txt").write_text(f"denial {{{fields}}}\n")
    daemon.ovctl("import", "ban.txt")
    for keys in ("m=1", "m=2", "m=2"):
        daemon.ovctl("deny", "add", NORM, keys)

    def sample(name, override):
        labels = f'override="{override}",reason="operator",source="state"'
        return metrics(daemon)[f"ovd_{name}{{{labels}}}"]

    assert sample("denials_by_override_total", NORM) == 3
    daemon.restart()
    assert (sample("denials_in_force", NORM), sample("denials_in_force", hostile)) == (2, 1)


def test_what_is_listed_binds_however_the_clock_is_set(make_daemon, shared_options):
    daemon = make_daemon(**shared_options)
    clock = Clock(daemon)
    daemon.start().ovctl("deny", "add", NORM, "--for", "1h")

    def state():
        holder, call = enrolled(daemon)
        return len(daemon.ovctl.json("deny", "list")), call.run().reason, holder.ask(call).route

    for step in (2 * HOUR, -2 * HOUR, -5 * HOUR, 100 * HOUR):
        clock.step(step)
        assert state() == (1, "operator", "declined")
    daemon.stop()
    assert len(daemon.ovctl.json("deny", "list", "--state", daemon.state)) == 1
    daemon.start()
    assert state() == (1, "operator", "declined")

    clock.pass_time(HOUR + 5)
    assert state() == (0, "", "leased")
    holder, call = enrolled(daemon)
    lease = holder.ask(call)
    clock.step(-200 * HOUR)
    wait_until(lambda: holder.generation != lease.generation, "the lease to be revoked")
    assert state() == (1, "operator", "declined")
