"""What `policy check` says of a valid file: its hidden rules, and the shapes that it would move."""

import json

import pytest

from harness import FAULTY, ROOT, both_backends
from harness.rms_norm import RmsNorm
from harness.users import NOBODY, acting_as, needs_root, start_with_group
from harness.wire import WireError


def write(folder, *rules, **defaults):
    lines = "".join(f"  - {json.dumps(rule)}\n" for rule in rules)
    (folder / "new.yaml").write_text(
        f"version: 1\ndefaults: {json.dumps(defaults)}\nrules:\n{lines}"
    )
    return "new.yaml"


def test_a_hidden_rule_is_a_warning(ovctl, tmp_path):
    path = write(
        tmp_path,
        {"name": "wide", "match": {"op": "rms_norm", "n": {"min": 1024}}, "use": "auto"},
        {"name": "ban", "match": {"op": "rms_norm", "n": 4096}, "use": "reference"},
    )
    done = ovctl("policy", "check", path)
    assert done.stderr == (
        "new.yaml:5:5: warning: rule 'ban' can never match: "
        "rule 'wide' on line 4 takes all of its calls\n"
    )
    answer = ovctl.json("policy", "check", path)
    assert (answer["warnings"], answer["changes"]) == (done.stderr.splitlines(), None)


def test_the_examples_have_none(ovctl):
    for path in (ROOT / "policies").glob("*.yaml"):
        assert ovctl.json("policy", "check", path)["warnings"] == []


@both_backends
def test_shapes_that_would_change_hands(daemon, client):
    for n in (64, 128, 256, 512):
        RmsNorm(client, (4, n)).run(reference=True)
    client.deny(daemon.shipped, "n=512")
    path = write(
        daemon.folder,
        {"name": "ban", "match": {"n": [64, 512]}, "use": "reference"},
        {"match": {"n": 128}, "run": "isolated"},
        {"name": "same", "match": {"n": 256}, "use": [daemon.shipped], "launch_timeout": "9s"},
    )
    answer = daemon.ovctl.json("policy", "check", path)
    assert answer["compared"] == 4
    assert {change["shape"]["n"]: change["to"] for change in answer["changes"]} == {
        64: {"served_by": "reference", "route": "declined", "rule": "ban"},
        128: {"served_by": daemon.shipped, "route": "isolated", "rule": None},
    }
    assert {change["from"]["served_by"] for change in answer["changes"]} == {daemon.shipped}
    assert "2 in 4 would change hands" in daemon.ovctl("policy", "check", path).stdout
    assert client.counters()["compiles"] == 0
    assert client.explain("m=4 n=64 dtype=f32").outcome.rule == ""


def test_it_knows_what_an_override_takes_and_how_fast_it_was(make_daemon):
    daemon = make_daemon(use=["slow.host"])
    daemon.overrides.append(FAULTY / "slow.host")
    client = daemon.start().connect()
    assert RmsNorm(client, (16, 2048)).run(wait=True).reason == "slower"
    assert RmsNorm(client, (16, 2048), "bf16").run(wait=True).reason == "unsupported"

    path = write(daemon.folder, use=["slow.host"], allow_slower=True)
    (change,) = daemon.ovctl.json("policy", "check", path)["changes"]
    assert (change["shape"]["dtype"], change["to"]["served_by"]) == ("f32", "slow.host")
    assert RmsNorm(client, (16, 2048)).run().reason == "slower"


@needs_root
def test_only_an_operator_may_suppose(make_daemon):
    daemon = start_with_group(make_daemon, NOBODY)
    with acting_as(NOBODY, NOBODY):
        guest = daemon.connect()
    with pytest.raises(WireError, match="ERROR_PERMISSION"):
        guest.call(explain={"op": "rms_norm", "suppose": {"settings": {"run": "auto"}}})
