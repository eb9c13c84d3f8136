"""A shape that ovctl prints can be given back to it. As a ban, it stops the calls it showed."""

import re

import pytest

from harness import wait_until
from harness.leases import enrolled
from harness.rms_norm import RmsNorm

pytestmark = pytest.mark.warm_cache

KEYS = r"(?:\w+=\S+ )+\w+=\w+"
# Each op's keys with a gap for the token count.
OPS = [
    ("rms_norm", "m={} n=64 round_before_weight=yes"),
    ("rms_norm_backward", "m={} n=64 dweight=none"),
    ("prenorm_gemm", "m={} n=8 k=64"),
    ("grouped_gemm", "groups=2 m={} n=16 k=16"),
    ("grouped_gemm", "form=k groups=2 m=16 n=16 k={}"),
    ("grouped_gemm", "form=n groups=2 m=16 n={} k=16"),
]


def printed(daemon, *command):
    """The last shape of the text."""
    return re.findall(KEYS, daemon.ovctl(*command).stdout)[-1]


def is_banned(daemon, override, op, keys):
    candidates = daemon.ovctl.json("explain", op, *keys.split())["candidates"]
    return any((row["name"], row["reason"]) == (override, "operator") for row in candidates)


def assert_bans_the_class(daemon, override, pasted, op, keys):
    ban = daemon.ovctl.json("deny", "add", override, *pasted.split())
    found = [is_banned(daemon, override, op, keys.format(m)) for m in (64, 65, 100, 128, 129)]
    assert found == [False, True, True, True, False], pasted
    assert daemon.ovctl.json("deny", "add", override, *ban["keys"].split())["id"] == ban["id"]
    daemon.ovctl("deny", "rm", ban["id"])
    daemon.ovctl("explain", op, *pasted.split())


@pytest.mark.parametrize(("op", "keys"), OPS)
def test_the_class_of_each_op(make_daemon, op, keys):
    daemon = make_daemon(use=["mine"], allow_slower=True)
    daemon.ovctl("override", "new", "mine", op, "--backend", "host")
    daemon.overrides.append(daemon.folder / "mine")
    daemon.start()
    call = [op, *keys.format(100).split()]
    assert daemon.ovctl.json("run", *call, "--wait")["served_by"] == "mine"
    (daemon.folder / "other.yaml").write_text("version: 1\ndefaults: {use: [reference]}")
    shapes = {
        printed(daemon, "top"),
        printed(daemon, "shapes"),
        printed(daemon, "deny", "add", "mine", "--dry-run"),
        printed(daemon, "policy", "check", "other.yaml"),
        daemon.ovctl.json("top")["shapes"][0]["keys"],
        daemon.ovctl.json("shapes")[0]["keys"],
        daemon.ovctl.json("policy", "check", "other.yaml")["changes"][0]["keys"],
        daemon.ovctl.json("explain", *call)["classes"][0]["keys"],
        daemon.ovctl.json("explain", op, *keys.format("65..128").split())["keys"],
    }
    for pasted in shapes:
        assert_bans_the_class(daemon, "mine", pasted, op, keys)

    daemon.ovctl("deny", "add", "mine", *printed(daemon, "top").split())
    assert daemon.ovctl.json("run", *call, "--wait")["reason"] == "operator"
    (daemon.folder / "list").write_text(daemon.ovctl("shapes").stdout)
    assert printed(daemon, "warm", "list") in shapes


def test_the_class_of_a_lease_and_of_a_fault_report(start_daemon):
    daemon = start_daemon(allow_slower=True)
    holder, call = enrolled(daemon, (100, 64))
    holder.record(holder.ask(call, wait=True), fault=719)
    (client,) = daemon.ovctl.json("clients")
    shapes = {printed(daemon, "clients"), client["leases"][0]["keys"]}
    holder.client.close()
    (report,) = wait_until(lambda: daemon.ovctl.json("fault", "list"), "the report")
    shapes |= {report["keys"], printed(daemon, "fault", "list"), printed(daemon, "events")}
    for pasted in shapes:
        assert_bans_the_class(daemon, daemon.shipped, pasted, "rms_norm", "m={} n=64 dtype=f32")


def test_the_class_of_a_denial(start_daemon):
    daemon = start_daemon(faulty="unwritten_tail")
    denial = RmsNorm(daemon.connect(), (100, 66)).run(wait=True).denial
    shown = daemon.ovctl("deny", "show", denial).stdout
    shapes = {
        printed(daemon, "deny", "list"),
        printed(daemon, "events"),
        re.search(KEYS, shown)[0],
        daemon.ovctl.json("deny", "show", denial)["keys"],
    }
    daemon.change(use=[daemon.shipped])
    for pasted in shapes:
        assert_bans_the_class(daemon, daemon.shipped, pasted, "rms_norm", "m={} n=66 dtype=f32")
        assert daemon.ovctl.json("run", "rms_norm", *pasted.split())["shape"]["m"] == 100
    assert '"keys"' not in daemon.ovctl("export", "-").stdout


def test_run_and_override_check_take_a_representative(shared_daemon):
    ovctl = shared_daemon.ovctl
    assert ovctl.json("run", "rms_norm", "m=65..128", "n=8,16")["shape"]["m"] == 128
    checked = ovctl.json("override", "check", "rms_norm.host", "m=5..8", "n=4096..", status=None)
    assert [(row["shape"]["m"], row["shape"]["n"]) for row in checked["shapes"]] == [(8, 4096)]
