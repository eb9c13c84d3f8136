"""What release 0.1.0 stored, read and said must hold in every later one: see tests/compat."""

import hashlib
import json
import os
import re
import shutil
import struct

import numpy as np
import pytest
from google.protobuf import descriptor_pb2

from compat import database, history, transcript
from compat.history import V1
from compat.record_state import V1_STATE, listing
from harness import BUILD
from harness.leases import Holder
from harness.rms_norm import RmsNorm, exact

STORES = {"denials": "Denial", "proofs": "Proof", "faults": "Fault"}
FORMAT_KEY = "~format"
CHECKSUM_BYTES = 8


@pytest.fixture
def blank(make_daemon):
    """Not started, and with no state."""
    return make_daemon(**history.SETTINGS)


@pytest.fixture
def heir(make_daemon):
    """Not started, and with the recorded state."""
    daemon = make_daemon(**history.SETTINGS)
    shutil.copytree(V1 / "state", daemon.state)
    return daemon


def contents(state):
    """Every file but the state's lock, which a start makes."""
    files = (path for path in state.rglob("*") if path.is_file() and path.name != "lock")
    return {path.relative_to(state): path.read_bytes() for path in files}


def stored(daemon):
    """Each store's records, from a daemon that is not running."""
    found = {}
    for name, kind in STORES.items():
        _, records = messages(daemon.state / name)
        found[name] = [transcript.parse(kind, value) for value in records.values()]
        assert [record.id for record in found[name]] == list(records)
    return found


def digest(*texts):
    parts = (struct.pack("<Q", len(text.encode())) + text.encode() for text in texts)
    return hashlib.blake2b(b"".join(parts), digest_size=16).hexdigest()


def member_id(first, second, member):
    return digest(first, second)[:8] + digest(first, second, member)[:8]


def id_of(record):
    """Format 1's ids, written down a second time."""
    if record.DESCRIPTOR.name == "Fault":
        return digest(str(record.uid), record.class_id)[:16]
    if record.DESCRIPTOR.name == "Proof":
        return member_id(record.variant, record.device_model, record.shape_class)
    if record.reason == "operator":
        keys = " ".join(f"{item.name}={item.word or item.number}" for item in record.shape)
        return member_id("operator", record.override, keys)
    # The history has one denied class. Its keys leave out whatever is at its default.
    member = "m=4 n=13 dtype=f32 weight=none rstd=no" if record.scope == "class" else "*"
    return member_id(record.variant, record.device_model, member)


def test_recorded_state_is_listed_whole(heir):
    recorded = transcript.load("state.jsonl")
    assert {item.get("scope") for item in recorded} >= {"class", "variant", "override", "pattern"}
    assert transcript.listing(history.start(heir).connect()) == recorded


def messages(folder):
    """A database's format, and its packed messages by id."""
    records = database.read(folder)
    number = int(records.pop(FORMAT_KEY))
    if number == 1:
        return number, records
    del records["~summary"]
    return number, {key: value[:-CHECKSUM_BYTES] for key, value in records.items()}


def only_fields_of(then, now):
    """Later releases may add fields, at any depth."""
    if not isinstance(then, dict):
        return now
    return {key: only_fields_of(value, now[key]) for key, value in then.items()}


def test_every_database_is_migrated_whole(blank):
    shutil.copytree(V1_STATE / "state", blank.state)
    old = {name: messages(blank.state / name) for name in (*STORES, "events", "shapes")}
    recorded = json.loads((V1_STATE / "listing.json").read_text())

    listed = listing(history.start(blank))
    assert not blank.connect().status().problems
    later = listed["events"][len(recorded["events"]) :]
    assert [event["kind"] for event in later] == ["stop", "start"]
    # Each token count has gained its class's range.
    assert re.sub(r",\d+\.\.\d+|\d+\.\.", "", listed["shapes"]) == recorded["shapes"]
    for name in ("denials", "faults", "events"):
        assert len(listed[name]) == len(recorded[name]) + (len(later) if name == "events" else 0)
        for now, then in zip(listed[name], recorded[name], strict=False):
            assert transcript.without_gains(only_fields_of(then, now), then) == then
    blank.restart().stop()
    for name, (number, records) in old.items():
        new_number, new_records = messages(blank.state / name)
        assert (number, new_number) == (1, 2)
        assert records
        assert records.items() <= new_records.items()


def test_reading_without_a_daemon_migrates_nothing(blank):
    shutil.copytree(V1_STATE / "state", blank.state)
    recorded = json.loads((V1_STATE / "listing.json").read_text())["denials"]
    listed = blank.ovctl.json("deny", "list", "--state", blank.state)
    assert [denial["id"] for denial in listed] == [denial["id"] for denial in recorded]
    assert contents(blank.state) == contents(V1_STATE / "state")


@pytest.mark.parametrize("harm", [os.unlink, lambda path: os.truncate(path, 0)])
def test_a_lost_file_of_format_1_is_not_an_empty_store(blank, harm):
    shutil.copytree(V1_STATE / "state", blank.state)
    harm(blank.state / "denials/data.mdb")
    blank.overrides += history.OVERRIDES
    assert "denials is damaged" in blank.refused()


@pytest.mark.parametrize("other", ["proofs", "faults", "events", "shapes"])
def test_another_kinds_database_of_format_1_is_refused(blank, other):
    shutil.copytree(V1_STATE / "state", blank.state)
    shutil.copy(blank.state / other / "data.mdb", blank.state / "denials")
    blank.overrides += history.OVERRIDES
    assert "denials is damaged" in blank.refused()


def test_recorded_operators_denials_apply_on_any_machine(heir):
    client = history.start(heir).connect()
    assert RmsNorm(client, (7, 32), "f16").run(wait=True).denial == "77ff71fc6e1c3c9d"
    # That of m=9 has run out.
    assert RmsNorm(client, (9, 32), "f16").run(wait=True).served_by == heir.shipped
    again = client.deny("rms_norm.host", "dtype=bf16 n=128")
    assert (again.id, again.detail) == ("77ff71fc7e7449d0", "wrong in a nightly run")


def test_recorded_denial_can_be_reproduced(heir):
    (denial,) = (item for item in history.start(heir).connect().denials() if item.scope == "class")
    heir.ovctl("deny", "repro", denial.id, "repro")
    (kernel,) = (heir.folder / "repro").rglob("kernel.c")
    assert kernel.read_bytes() == (V1 / "override/kernel.c").read_bytes()


def role_of(record):
    """What a record of the history has in common with its like from another machine."""
    if record.DESCRIPTOR.name == "Denial":
        return record.override, record.scope, record.reason
    return record.override, record.DESCRIPTOR.name == "Proof" and record.shape_class


def test_ids_are_made_as_before_and_recorded_verdicts_bind(blank, heir):
    history.live_through(history.start(blank))
    blank.stop()
    old, new = stored(heir), stored(blank)

    # A variant goes by the compiler and ovd's headers, and an id by that, the CPU and the user.
    # So each recorded verdict gets this machine's in place of its own, and keeps all else.
    for name in STORES:
        assert len(old[name]) == len(new[name]) > 0
        for record in old[name] + new[name]:
            assert record.id == id_of(record)
        twins = {role_of(record): record for record in new[name]}
        for record in old[name]:
            twin = twins[role_of(record)]
            record.variant = twin.variant
            if name == "faults":
                record.uid, record.class_id = os.geteuid(), twin.class_id
            else:
                record.device_model = twin.device_model
            record.id = id_of(record)
        assert {record.id for record in old[name]} == {record.id for record in new[name]}
        database.write(heir.state / name, {item.id: item.SerializeToString() for item in old[name]})

    client = history.start(heir).connect()
    history.make_calls(client)
    counters = client.counters()
    # A recorded proof does not say what it covers, so its class is tried once more.
    assert counters["denials"] == 0
    assert 0 < counters["trials"] <= len(old["proofs"])
    assert history.ask_lease(Holder(client)).route == "isolated"
    assert all(fault.code_hash for fault in client.faults())


@pytest.mark.parametrize("newer", STORES)
def test_state_of_a_later_format_is_refused_untouched(heir, newer):
    database.write(heir.state / newer, {FORMAT_KEY: b"3", "a key of format 3": b"\xff\xff"})
    (heir.state / "tmp").mkdir()
    (heir.state / "tmp/kept").write_text("a later release may keep something here")
    before = contents(heir.state)
    heir.overrides += history.OVERRIDES
    assert f"{newer} has format 3, from a later release" in heir.refused()
    assert contents(heir.state) == before


def test_recorded_policy_means_the_same(blank):
    blank.policy = V1 / "policy.yaml"
    client = history.start(blank).connect()
    for line in transcript.load("policy.jsonl"):
        op, keys = line.pop("op"), line.pop("keys")
        ruling = transcript.ruling(client.explain(keys, op))
        assert transcript.without_gains(ruling, line) == line, keys


def test_recorded_requests_get_the_recorded_replies(blank):
    player = transcript.Player(history.start(blank))
    x = np.arange(24, dtype=np.float32).reshape(3, 8) - 9
    checked = 0
    for line in transcript.load("wire.jsonl"):
        asks, request, carries = line.pop("asks"), line.pop("request"), line.pop("carries")
        if asks == "run":
            player.memory.write(x)
            player.memory.write(np.zeros_like(x), transcript.Y_OFFSET)
        assert transcript.without_gains(player.play(request, carries), line) == line, asks
        if "outcome" in line["reply"]:
            y = player.memory.read(x.nbytes, transcript.Y_OFFSET).view(np.float32).reshape(x.shape)
            np.testing.assert_allclose(y, exact(x, eps=transcript.EPS)[0], rtol=1e-5)
            checked += 1
    assert checked == 3


def declarations(schema):
    fields = {
        (message.name, field.name, field.number, field.label, field.type, field.type_name)
        for message in schema.message_type
        for field in message.field
    }
    return fields | {
        (enum.name, value.name, value.number) for enum in schema.enum_type for value in enum.value
    }


def test_schema_has_only_gained():
    now = descriptor_pb2.FileDescriptorSet.FromString((BUILD / "tests/ovd.desc").read_bytes())
    assert declarations(transcript.SCHEMA) - declarations(now.file[0]) == set()
