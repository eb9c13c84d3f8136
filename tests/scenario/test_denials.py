"""What a denial covers, how long it lasts, and what an operator can do about it."""

import shutil

import pytest

from harness import FAULTY, both_backends, wait_until
from harness.rms_norm import RmsNorm
from harness.wire import WireError, attributes, verdict

FAULTED = ("reference", "launch_fault")
BANNED = ("reference", "operator")


def served(client, m, n=64, dtype="f32", magic=False):
    return verdict(RmsNorm(client, (m, n), dtype, magic=magic).run(wait=True))


def test_launch_failure_denies_its_class_alone(start_daemon):
    client = start_daemon(faulty="fault").connect()
    assert served(client, 5, magic=True) == FAULTED
    assert served(client, 8) == FAULTED
    assert served(client, 4) == served(client, 10) == served(client, 8, n=32) == ("fault.host", "")
    assert len(client.denials()) == 1


def test_three_classes_deny_the_variant(start_daemon):
    client = start_daemon(faulty="fault").connect()
    for m in (1, 3, 5):
        assert served(client, 64) == ("fault.host", "")
        assert served(client, m, magic=True) == FAULTED
    assert served(client, 64) == FAULTED
    assert served(client, 64, n=32) == ("fault.host", "")
    assert [denial.scope for denial in client.denials()].count("variant") == 1


@both_backends
def test_denial_survives_sigkill_right_after_the_reply(start_daemon):
    daemon = start_daemon(faulty="fault")
    call = RmsNorm(daemon.connect(), (3, 64), magic=True)
    told = call.client.result(call.send(wait=True))
    daemon.kill()

    client = daemon.start().connect()
    assert [denial.id for denial in client.denials()] == [told.denial]
    assert served(client, 3) == FAULTED
    assert client.counters()["executor_starts"] == 1


def test_operators_changes_survive_sigkill(daemon):
    denial = daemon.connect().deny(daemon.shipped, note="until the audit")
    daemon.kill()
    client = daemon.start().connect()
    assert [(kept.id, kept.detail) for kept in client.denials()] == [(denial.id, "until the audit")]

    client.call(remove_denials={"ids": [denial.id]})
    daemon.kill()
    assert not daemon.start().connect().denials()


def test_hits_survive_a_restart(daemon, client):
    client.deny(daemon.shipped)
    for _ in range(3):
        assert served(client, 4) == BANNED
    assert daemon.restart().connect().denials()[0].hits == 3


def test_changed_override_starts_clean_except_for_an_operators_denial(make_daemon):
    daemon = make_daemon(faulty="fault")
    copy = daemon.copy_faulty()
    client = daemon.start().connect()
    assert served(client, 3, magic=True) == FAULTED
    client.deny("fault.host", "n=32")

    shutil.copyfile(FAULTY / "shared/sound/kernel.c", copy / "kernel.c")
    client = daemon.restart().connect()
    assert served(client, 3, magic=True) == ("fault.host", "")
    assert served(client, 4, n=32) == BANNED


@pytest.mark.parametrize(
    ("faulty", "sizes", "counter"),
    [("fault", (3, 64), "executor_starts"), ("compile_error", (2, 4096), "compiles")],
)
def test_removed_denial_is_tried_anew(start_daemon, faulty, sizes, counter):
    client = start_daemon(faulty=faulty).connect()
    call = RmsNorm(client, sizes, magic=True)
    first = call.run(wait=True)
    before = client.counters()[counter]

    client.call(remove_denials={"ids": [first.denial[:6]]})
    assert not client.denials()
    assert verdict(call.run(wait=True)) == verdict(first)
    assert client.counters()[counter] == before + 1


def test_operators_pattern_matches_exact_values(daemon, client):
    denial = client.deny(daemon.shipped, "m=5 dtype=torch.float16")
    assert (denial.scope, attributes(denial.shape)) == ("pattern", {"m": 5, "dtype": "f16"})
    assert served(client, 5, 64, "f16") == served(client, 5, 8, "f16") == BANNED
    assert served(client, 6, 64, "f16") == served(client, 5, 64, "f32") == (daemon.shipped, "")

    candidate = client.explain("m=5 dtype=f16").candidates[0]
    assert (candidate.state, candidate.denial) == ("denied", denial.id)


def test_operators_denial_expires(daemon, client):
    assert served(client, 4) == (daemon.shipped, "")
    assert client.deny(daemon.shipped, duration_ms=2000).scope == "override"
    assert served(client, 4) == BANNED
    wait_until(lambda: not client.denials(), "the denial to expire")
    assert served(client, 4) == (daemon.shipped, "")


def test_wrong_changes_are_refused_whole(daemon, client):
    denial = client.deny(daemon.shipped, "n=8")
    with pytest.raises(WireError, match=r"NOT_FOUND.*rms_norm\.hots"):
        client.deny("rms_norm.hots")
    with pytest.raises(WireError, match=r"INVALID.*rows"):
        client.deny(daemon.shipped, "rows=8")
    with pytest.raises(WireError, match="NOT_FOUND"):
        client.call(remove_denials={"ids": [denial.id, "0" * 16]})
    for too_short in ("", denial.id[:3]):
        with pytest.raises(WireError):
            client.call(remove_denials={"ids": [too_short]})
    assert [kept.id for kept in client.denials()] == [denial.id]


def test_many_denials_are_all_kept_and_listed(daemon, client):
    ids = {client.deny(daemon.shipped, f"n={n}", note="x" * 200).id for n in range(1, 601)}
    assert len(ids) == 600
    assert [denial.id for denial in daemon.restart().connect().denials()] == sorted(ids)


def test_adding_a_denial_again_never_shortens_it(client):
    first = client.deny("rms_norm.host", note="wrong results")
    reply = client.call(add_denial={"override": "rms_norm.host", "duration_ms": 1000})
    assert "already denied for longer" in reply.warning
    assert [(d.id, d.expires, d.detail) for d in client.denials()] == [
        (first.id, 0, "wrong results")
    ]


def test_reading_a_store_leaves_no_new_file(daemon, client):
    denial = client.deny("rms_norm.host")
    daemon.stop()
    files = set(daemon.state.rglob("*"))
    assert [d["id"] for d in daemon.ovctl.json("deny", "list", "--state", daemon.state)] == [
        denial.id
    ]
    assert set(daemon.state.rglob("*")) == files
