"""Recorded exchanges: a JSON line for each request's bytes and its reply, as version 1 reads it."""

import contextlib
import json
import struct

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from compat.history import V1
from harness.leases import HEADER, LEDGER_BYTES, TOKEN
from harness.wire import Client, HostMemory, memfd

SCHEMA = descriptor_pb2.FileDescriptorSet.FromString((V1 / "ovd.desc").read_bytes()).file[0]
BUFFER_BYTES = 4096
# Each recorded run is an f32 rms_norm of 3 x 8, with x at the buffer's start.
Y_OFFSET, EPS = 2048, 0.25

# These depend on the machine, the time or the release, or are prose. They must only be there.
ANY = "*"
VARYING = {
    "Welcome": {"release"},
    "Device": {"model", "arch"},
    "Error": {"message"},
    "Outcome": {"detail", "kernel_us"},
    "Candidate": {"detail", "variant"},
    "Explanation": {"route_detail"},
    "Proof": {"id", "variant", "device_model", "kernel_us", "reference_us", "created", "release"},
    "Lease": {"generation", "class_id", "variant"},
    "Denial": {"created", "release"},
    "Status": {"release", "pid", "started", "socket", "state"},
    "PolicyStatus": {"path", "loaded"},
    "Override": {"path"},
}
# Timing decides whether these are set at all.
IGNORED = {"Proof": {"slower"}, "Denial": {"hits"}}
# Lists of named things, which may gain members.
GROWING = {"shape", "counters", "overrides", "candidates"}
# Fields that later releases set in more replies than version 1 did, and where its clients do not
# read them. Any other that was empty must stay so, since an empty `reason` means something too.
SET_MORE_OFTEN = {("lease", "shape_class")}

_pool = descriptor_pool.DescriptorPool()
_pool.Add(SCHEMA)


def parse(name, data):
    """Fields that version 1 lacks are passed over, as an old client would."""
    kind = message_factory.GetMessageClass(_pool.FindMessageTypeByName(f"ovd.{name}"))
    return kind.FromString(data)


def plain(message, exact=False):
    """A message as a dict of the fields that are set."""
    fields, kind = {}, None if exact else message.DESCRIPTOR.name
    for field, value in message.ListFields():
        if field.name in VARYING.get(kind, ()):
            fields[field.name] = ANY
        elif field.name not in IGNORED.get(kind, ()):
            fields[field.name] = _plain_value(value, exact)
    return fields


def _plain_value(value, exact):
    if hasattr(value, "ListFields"):
        return plain(value, exact)
    if isinstance(value, str | int | float):
        return value
    return [_plain_value(item, exact) for item in value]


def without_gains(value, recorded, key=None):
    """Drops what a later release may add: members of lists, and attributes in a class's keys."""
    if isinstance(value, dict) and isinstance(recorded, dict):
        return {
            name: without_gains(item, recorded.get(name), name)
            for name, item in value.items()
            if name in recorded or (key, name) not in SET_MORE_OFTEN
        }
    if isinstance(value, list) and isinstance(recorded, list):
        if key in GROWING:
            value = [item for item in value if item["name"] in {old["name"] for old in recorded}]
        return [*map(without_gains, value, recorded), *value[len(recorded) :]]
    if key == "shape_class" and recorded:
        names = {word.partition("=")[0] for word in recorded.split()}
        return " ".join(word for word in value.split() if word.partition("=")[0] in names)
    return value


def ruling(explanation):
    """What the policy had to do with an explanation."""
    old = parse("Explanation", explanation.SerializeToString())
    candidates = [{"name": candidate.name} for candidate in old.candidates]
    return {"rule": old.outcome.rule, "settings": plain(old.settings), "candidates": candidates}


def listing(client):
    """The denials in force and the fault reports, with every field of version 1."""
    found = [*client.denials(), *client.faults()]
    return [plain(parse(item.DESCRIPTOR.name, item.SerializeToString()), True) for item in found]


class Player(Client):
    """A connection that sends given bytes. `memory` is the last buffer that it has passed."""

    def __init__(self, daemon):
        super().__init__(daemon.socket, hello=False)
        daemon.clients.append(self)
        self.memory = None

    def play(self, request, carries=None):
        """`request` is a whole frame in hex. `carries` is "buffer" or "ledger"."""
        known, fds = len(self.descriptors), []
        with contextlib.ExitStack() as stack:
            if carries == "buffer":
                fds = [stack.enter_context(memfd(BUFFER_BYTES))]
                self.memory = HostMemory(fds[0], BUFFER_BYTES)
            elif carries == "ledger":
                fds = [stack.enter_context(memfd(LEDGER_BYTES))]
                HostMemory(fds[0], HEADER.size).map[:] = HEADER.pack(TOKEN, 0)
            self.send_bytes(bytes.fromhex(request), fds)
        (size,) = struct.unpack("<I", self._read(4))
        reply = plain(parse("Reply", self._read(size)))
        return {"reply": reply, "descriptors": len(self.descriptors) - known}


def load(name):
    return [json.loads(line) for line in (V1 / name).read_text().splitlines()]


def save(name, lines):
    (V1 / name).write_text("".join(json.dumps(line) + "\n" for line in lines))
