"""Carrying denials between nodes with export and import, and sifting them with deny list."""

import json
import time

import pytest

from harness import both_backends
from harness.rms_norm import RmsNorm
from harness.users import NOBODY, acting_as, needs_root, start_with_group
from harness.wire import WireError, verdict

BAN = {"op": "rms_norm", "override": "rms_norm.host", "scope": "pattern", "reason": "operator"}


def stamp(seconds_from_now):
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + seconds_from_now))


def line(denial=BAN, **changes):
    return f"denial {json.dumps(denial | changes)}\n"


def exported(daemon):
    return daemon.ovctl("export", "-").stdout


def denials_in(text):
    return [json.loads(row[7:]) for row in text.splitlines() if row.startswith("denial ")]


def merge(daemon, text, **options):
    (daemon.folder / "fleet.txt").write_text(text)
    if options:
        return daemon.ovctl("import", "fleet.txt", **options).stderr
    return daemon.ovctl.json("import", "fleet.txt")


def fail_once(daemon):
    assert RmsNorm(daemon.connect(), (3, 64), magic=True).run(wait=True).reason == "launch_fault"


@both_backends
def test_one_node_learns_from_another(start_daemon):
    first, second = start_daemon(faulty="fault"), start_daemon(faulty="fault")
    fail_once(first)
    first.connect().deny(first.faulty, "n=128 dtype=f32", note='é "a"\nb', duration_ms=3600_000)
    assert first.ovctl.json("export", "fleet.txt")["denials"] == 2
    text = (first.folder / "fleet.txt").read_text()

    call = RmsNorm(second.connect(), (4, 64))
    assert call.run(wait=True).served_by == second.faulty
    answer = merge(second, text)
    assert (answer["denials_added"], answer["denials_foreign"]) == (2, 0)
    call.plant_magic()
    assert verdict(call.run()) == ("reference", "launch_fault")
    assert call.client.counters()["executor_starts"] == 1

    second.kill()
    second.start()
    assert RmsNorm(second.connect(), (1, 128)).run().reason == "operator"
    lists = [
        [denial | {"hits": 0} for denial in node.ovctl.json("deny", "list")]
        for node in (first, second)
    ]
    assert lists[0] == lists[1]
    assert denials_in(exported(second)) == denials_in(text)
    assert merge(second, text)["denials_known"] == 2


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ({"arch": "sm_80"}, "another architecture"),
        ({"device_model": "Other"}, "another model of device"),
        ({"compiler": "cc 1.0"}, "another compiler"),
    ],
    ids=["arch", "model", "compiler"],
)
def test_a_foreign_denial_is_kept_and_does_not_apply(start_daemon, change, why):
    daemon = start_daemon(faulty="fault")
    fail_once(daemon)
    (own,) = denials_in(exported(daemon))
    # As if a trial had made it, since a denial from live data holds under any compiler.
    del own["live"], own["code_hash"], own["plan_hash"]
    merge(daemon, line(own, **change))
    assert RmsNorm(daemon.connect(), (3, 64)).run().reason == "launch_fault"

    daemon.connect().remove_denials()
    assert merge(daemon, line(own, **change))["denials_foreign"] == 1
    assert verdict(RmsNorm(daemon.connect(), (3, 64)).run(wait=True)) == (daemon.faulty, "")
    assert why in daemon.ovctl("deny", "list").stdout
    (kept,) = denials_in(exported(daemon.restart()))
    assert kept | {"id": ""} == own | change | {"id": ""}


def test_the_order_of_lines_does_not_matter(start_daemon):
    soon, later = stamp(3600), stamp(7200)
    # Without a date, each node would give it the second of its own import.
    ban = BAN | {"created": stamp(-60)}
    lines = [
        "version 1\n",
        line(ban, shape={"n": 1}, expires=soon),
        line(ban, shape={"n": 1}, expires=later),
        line(ban, shape={"n": 2}),
        line(ban, shape={"n": 2}, expires=soon),
        line(shape={"n": 3}, expires=stamp(-5)),
        "rms_norm m=3\n",
        "version 1\n",
    ]
    nodes = start_daemon(), start_daemon()
    assert merge(nodes[0], "".join(lines))["denials_expired"] == 1
    merge(nodes[1], "".join(reversed(lines)))
    assert exported(nodes[0]) == exported(nodes[1])
    ends = {
        denial["shape"]["n"]: denial.get("expires") for denial in denials_in(exported(nodes[0]))
    }
    assert ends == {1: later, 2: None}


def test_a_ban_written_by_hand_is_the_one_that_deny_add_makes(daemon, client):
    merge(daemon, line(id="0" * 16, shape={"dtype": "f32", "n": 64}))
    assert RmsNorm(client, (1, 64)).run().reason == "operator"
    client.deny(daemon.shipped, "n=64 dtype=float32")
    assert len(client.denials()) == 1


def test_a_denial_of_a_later_release_is_carried_along(daemon):
    denial = BAN | {"id": "a" * 16, "op": "attention", "override": "flash", "created": stamp(0)}
    denial["shape"] = {"heads": 8, "mask": "causal"}
    warning = merge(daemon, "attention heads=8\n" + line(denial), status=0)
    assert "fleet.txt:1: unknown op 'attention'" in warning
    assert denials_in(exported(daemon)) == [denial]


@pytest.mark.parametrize(
    ("slip", "why"),
    [
        ({"shape": {"n": 64, "dtpye": "f32"}}, "an op or key that this release lacks"),
        ({"override": "rms_norm.hots"}, "an override that is not installed"),
    ],
    ids=["key", "override"],
)
def test_a_slip_in_an_edited_ban_shows_and_lifts_nothing(daemon, client, slip, why):
    client.deny(daemon.shipped, "n=64 dtype=f32", duration_ms=3600_000)
    (ban,) = denials_in(exported(daemon))
    assert merge(daemon, line(ban, expires=None, **slip))["denials_foreign"] == 1
    assert RmsNorm(client, (1, 64)).run().reason == "operator"
    assert {denial.foreign for denial in client.denials()} == {"", why}


def test_bans_whose_ids_collide_both_hold(daemon, client):
    assert (
        merge(daemon, line(shape={"n": 119015}) + line(shape={"n": 146692}))["denials_added"] == 2
    )
    client.deny(daemon.shipped, "n=146692")
    assert len(daemon.ovctl.json("deny", "list", "--newer-than", "1h")) == 2
    for n in (119015, 146692):
        assert client.explain(f"n={n}").outcome.reason == "operator"


def test_thousands(daemon):
    text = "".join(line(shape={"n": n}, evidence="e" * (n % 7 * 600)) for n in range(3000))
    assert merge(daemon, text)["denials_added"] == 3000
    assert len(denials_in(exported(daemon))) == 3000
    (_, event) = daemon.ovctl.json("events")
    assert event["message"].startswith("denials imported: 3000, by ")


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (line()[:-9], "not JSON"),
        (line(expirse="x"), "unknown field 'expirse'"),
        (line(expires="2030-02-31T00:00:00Z"), "expires: expected a time"),
        (line(override=None), "has no `override`"),
        (line(reason="wrong_result"), "has no `variant`"),
        (line(shape={"width": 3}), "no key 'width'"),
        (line(shape={"dtype": "bfloat16"}), 'write "bf16"'),
        (line(shape={"n": "64"}), "write 64"),
        (line(), 'without keys has the scope "override"'),
        (line(reason="r", variant="v", device_model="d", arch="a"), "unknown scope 'pattern'"),
        (line(op="grouped_gemm", shape={"n": 1}), "is an override of rms_norm"),
        (line().replace("denial", "denail"), "unknown op 'denail'"),
        (line(shape=[1]), "shape: expected an object"),
        (line(detail="\x1b"), "`detail` is not printable"),
        (line(detail="d" * 1025), "the limit is 1024"),
    ],
    ids=lambda value: "" if value.endswith("\n") or "{" in value else value,
)
def test_a_bad_line_is_named_and_nothing_is_merged(shared_daemon, bad, message):
    good = "rms_norm m=1\n" + "".join(line(shape={"n": n}) for n in range(300))
    error = merge(shared_daemon, good + bad, status=1)
    assert error.startswith("fleet.txt:302: ")
    assert message in error
    assert exported(shared_daemon) == "version 1\n"


def test_a_failed_export_leaves_the_old_file(ovctl, tmp_path):
    (tmp_path / "old").write_text("old")
    ovctl("export", "old", status=3)
    assert (tmp_path / "old").read_text() == "old"


@needs_root
def test_only_an_operator_imports(make_daemon):
    daemon = start_with_group(make_daemon, NOBODY)
    with acting_as(NOBODY, NOBODY):
        guest = daemon.connect()
    with pytest.raises(WireError, match="ERROR_PERMISSION"):
        guest.call(import_entries={"denials": [BAN]})


def test_filters(start_daemon):
    daemon = start_daemon(faulty="fault")
    fail_once(daemon)
    merge(
        daemon,
        line(detail="old", shape={"n": 1}, created=stamp(-3 * 86400))
        + line(
            op="grouped_gemm", override="other", shape={"n": 1}, detail="gemm", created=stamp(-7200)
        ),
    )

    def found(*options):
        listed = daemon.ovctl.json("deny", "list", *options)
        return [row["detail"] if row["reason"] == "operator" else row["reason"] for row in listed]

    assert found("--op", "rms_norm") == ["old", "launch_fault"]
    assert found("--override", "other") == ["gemm"]
    assert found("--reason", "operator") == ["old", "gemm"]
    assert found("--newer-than", "1h") == ["launch_fault"]
    assert found("--older-than", "1h", "--newer-than", "1d") == ["gemm"]
    assert found("--op", "grouped_gemm", "--reason", "launch_fault") == []
    daemon.stop()
    assert found("--state", daemon.state, "--older-than", "1d") == ["old"]
    for option in ("--op", "--reason", "--newer-than"):
        assert "'typo'" in daemon.ovctl("deny", "list", option, "typo", status=2).stderr
