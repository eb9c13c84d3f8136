"""Who is connected and what they hold: `ovctl clients`, and the holders that `deny add` names."""

import os
import pwd
import re
import subprocess
import sys

import pytest

from harness import wait_until
from harness.leases import MAX_RECORDS, Holder, enrolled
from harness.processes import OWN_COMMAND
from harness.rms_norm import RmsNorm
from harness.users import NOBODY, acting_as, needs_root, start_with_group

pytestmark = pytest.mark.warm_cache

CONNECTS = "import socket as s,sys;c=s.socket(1);c.connect(sys.argv[1]);sys.stdin.read()"


def test_leases_and_captured_kernels(daemon):
    ovctl = daemon.ovctl
    assert (ovctl.json("clients"), ovctl("clients").stdout) == ([], "No other clients.\n")
    holder, call = enrolled(daemon)
    small = holder.ask(call, wait=True)
    large = holder.ask(RmsNorm(holder.client, (9, 64)), wait=True)
    holder.record(small, leased=3, calls=1 << 40)
    holder.record(large, leased=0, calls=2, captured=1)
    holder.record(large, leased=0, isolated=4)
    daemon.connect()

    first, second = ovctl.json("clients")
    assert (first["pid"], first["user"]) == (os.getpid(), pwd.getpwuid(os.geteuid()).pw_name)
    assert first["command"].startswith(OWN_COMMAND)
    assert (first["buffers"], first["omitted"]) == (8, 0)
    assert (second["buffers"], second["leases"], second["captured"]) == (0, [], [])
    shape = ovctl.json("explain", "rms_norm", *small.shape_class.split())["shape"]
    keys = small.shape_class.replace("m=8", "m=5..8"), large.shape_class.replace("m=16", "m=9..16")
    held = {"override": daemon.shipped, "variant": small.variant, "keys": keys[0]}
    assert first["leases"] == [{**held, "shape": shape, "shapes": 3, "calls": 1 << 40}]
    held |= {"variant": large.variant, "keys": keys[1]}
    assert first["captured"] == [{**held, "shape": {**shape, "m": 16}, "shapes": 0, "calls": 2}]

    text = ovctl("clients").stdout
    assert re.search(
        rf"^{os.getpid()} +\S+ +8 +1 +1 +.*{re.escape(OWN_COMMAND)}", text, re.MULTILINE
    )
    assert re.search(rf" leased +{daemon.shipped} +3 +{1 << 40} +{keys[0]}$", text, re.M)
    assert re.search(rf" captured +{daemon.shipped} +0 +2 +{keys[1]}$", text, re.M)

    holder.client.close()
    assert ovctl.json("clients") == [second]


def test_command_and_ledger_stay_text(daemon):
    words = ['é "%s" $(id)\x1b[2J\n\udcff', "é" * 300]
    command = ["py", "-c", CONNECTS, daemon.socket, *words]
    with subprocess.Popen(command, executable=sys.executable, stdin=subprocess.PIPE) as process:
        (client,) = wait_until(lambda: daemon.ovctl.json("clients"), "the client to connect")
        assert client["pid"] == process.pid
        assert f'{daemon.socket} é "%s" $(id)?[2J?? éé' in client["command"]
        assert len(client["command"].encode()) == 255
        assert client["command"] in daemon.ovctl("clients").stdout

    holder, call = enrolled(daemon)
    texts = {"override": b"%n\x1b\xff" * 16, "shape_class": b"m=\n = bare n=-1 k=7 " * 30}
    holder.record(holder.ask(call, wait=True), **texts)
    (lease,) = daemon.ovctl.json("clients")[0]["leases"]
    assert lease["override"] == ("%n??" * 16)[:63]
    assert lease["shape"].items() >= {"n": "-1", "k": 7}.items()
    assert "\x1b" not in daemon.ovctl("clients").stdout


def test_full_ledgers_share_a_reply_and_captured_kernels_come_first(daemon, client):
    holder, call = enrolled(daemon)
    lease = holder.ask(call, wait=True)
    longest = {"variant": b"v" * 72, "shape_class": b"s" * 384}
    for each in [holder, *(Holder(daemon.connect()) for _ in range(7))]:
        for i in range(MAX_RECORDS):
            each.record(lease, calls=2**63, captured=i == MAX_RECORDS - 1, **longest)

    daemon.freeze()
    listing, status = client.send(list_clients={}), client.send(status={})
    daemon.thaw()
    assert client.receive().id == status, "the list held up the loop"
    reply = client.result(listing)
    assert reply.ByteSize() < 4 << 20
    assert len(reply.clients) == 8
    for each in reply.clients:
        assert (len(each.holdings), each.omitted) == (768, MAX_RECORDS - 768)
        assert each.holdings[0].captured
    assert "NOT SHOWN" in daemon.ovctl("clients").stdout
    assert len(client.call(add_denial={"override": daemon.shipped}).holders) == 8


@needs_root
def test_other_users_see_only_their_own(make_daemon):
    daemon = start_with_group(make_daemon, NOBODY)
    root, _ = daemon.connect(), daemon.connect()
    with acting_as(NOBODY, NOBODY):
        member, _ = daemon.connect(), daemon.connect()
    assert [each.uid for each in member.call(list_clients={}).clients] == [NOBODY]
    assert [each.uid for each in root.call(list_clients={}).clients] == [NOBODY, NOBODY, 0]


def test_deny_add_names_the_graphs_that_it_covers(daemon):
    holder, call = enrolled(daemon)
    lease = holder.ask(call, wait=True)
    holder.record(lease, captured=1)
    holder.record(holder.ask(RmsNorm(holder.client, (9, 64)), wait=True))
    bystander, _ = enrolled(daemon)
    bystander.record(lease)
    bystander.record(lease, captured=1, override=b"another.host")

    for keys, covered in [
        ("", True),
        ("m=5", True),
        ("m=8 n=64 dtype=float32", True),
        ("m=4", False),
        ("m=9", False),
        ("n=63", False),
        ("m=8 dtype=bf16", False),
        (f"m={2**63 - 1}", False),
    ]:
        holders = daemon.ovctl.json("deny", "add", daemon.shipped, *keys.split())["holders"]
        classes = [[held["shape"]["m"] for held in client["captured"]] for client in holders]
        assert classes == ([[8]] if covered else []), keys

    warning = daemon.ovctl("deny", "add", daemon.shipped).stderr
    assert "until they capture again" in warning
    assert re.search(
        rf"^  pid {os.getpid()}, user .*{re.escape(OWN_COMMAND)}", warning, re.MULTILINE
    )
    holder.client.close()
    assert daemon.ovctl("deny", "add", daemon.shipped).stderr == ""
