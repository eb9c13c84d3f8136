"""A client written from proto/ovd.proto alone. It shares no code with libovd."""

import contextlib
import fcntl
import itertools
import mmap
import os
import select
import socket
import struct
import time
from typing import NamedTuple

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from harness import BUILD, PATIENCE_S, cuda

VERSION = 1
POOL_BYTES = 8 << 20

_pool = descriptor_pool.DescriptorPool()
_pool.Add(
    descriptor_pb2.FileDescriptorSet.FromString((BUILD / "tests/ovd.desc").read_bytes()).file[0]
)
Request = message_factory.GetMessageClass(_pool.FindMessageTypeByName("ovd.Request"))
Reply = message_factory.GetMessageClass(_pool.FindMessageTypeByName("ovd.Reply"))


def enum_name(enum, number):
    return _pool.FindEnumTypeByName(f"ovd.{enum}").values_by_number[number].name


class WireError(Exception):
    """An error reply. Its text is like "ERROR_INVALID: tensor 'x' is missing"."""

    def __init__(self, error):
        self.code = enum_name("ErrorCode", error.code)
        super().__init__(f"{self.code}: {error.message}")


def frame(payload):
    return struct.pack("<I", len(payload)) + payload


def encode(**fields):
    return frame(Request(**fields).SerializeToString())


@contextlib.contextmanager
def memfd(size, seals=fcntl.F_SEAL_SHRINK):
    fd = os.memfd_create("test", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    try:
        os.ftruncate(fd, size)
        fcntl.fcntl(fd, fcntl.F_ADD_SEALS, seals)
        yield fd
    finally:
        os.close(fd)


class HostMemory:
    """A mapping of a memfd."""

    def __init__(self, fd, size):
        self.map = mmap.mmap(fd, size)

    def read(self, size, offset=0):
        return np.frombuffer(self.map[offset : offset + size], np.uint8)

    def write(self, data, offset=0):
        self.map[offset : offset + data.nbytes] = data.tobytes()

    def close(self):
        self.map.close()


class Buffer(NamedTuple):
    id: int
    size: int
    memory: HostMemory | cuda.DeviceMemory
    start: int = 0


class Client:
    """One connection. Messages are given as dicts: call(explain={"op": "rms_norm"})."""

    def __init__(self, path, hello=True, watch=False):
        self.socket = socket.socket(socket.AF_UNIX)
        self.ids = itertools.count(1)
        self.early_replies = {}
        self.descriptors = []
        self.executors = {}
        self.buffers = []
        self.pool = None
        try:
            self.socket.connect(str(path))
            self.socket.settimeout(PATIENCE_S)
            self.welcome = self.call(hello={"version": VERSION, "watch": watch}) if hello else None
        except BaseException:
            self.socket.close()
            raise

    def close(self):
        self.socket.close()
        while self.buffers:
            self.buffers.pop().memory.close()
        while self.descriptors:
            os.close(self.descriptors.pop())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def send_bytes(self, data, fds=()):
        sent = socket.send_fds(self.socket, [data], fds) if fds else 0
        if sent < len(data):
            self.socket.sendall(data[sent:])

    def send(self, fds=(), timeout=None, **body):
        """Returns the request's id. `timeout` becomes its deadline."""
        request_id = next(self.ids)
        deadline = 0 if timeout is None else time.monotonic_ns() + int(timeout * 1e9)
        self.send_bytes(encode(id=request_id, deadline_ns=deadline, **body), fds)
        return request_id

    def _read(self, size):
        data = b""
        while len(data) < size:
            try:
                part, fds, _, _ = socket.recv_fds(self.socket, size - len(data), 1)
            except ConnectionResetError:
                raise EOFError from None
            if not part:
                raise EOFError
            data += part
            self.descriptors += fds
        return data

    def receive(self):
        """The next reply, whatever it answers. EOFError at the end of the stream."""
        (size,) = struct.unpack("<I", self._read(4))
        reply = Reply.FromString(self._read(size))
        if reply.HasField("watch"):
            self.executors[reply.watch.device] = self.descriptors[-1]
            return self.receive()
        if reply.HasField("goodbye"):
            self.executors.clear()
        return reply

    def until_eof(self):
        replies = []
        with contextlib.suppress(EOFError):
            while True:
                replies.append(self.receive())
        return replies

    def until_settled(self):
        """End of file, and then the exit of each executor that is still watched."""
        replies = self.until_eof()
        for pidfd in self.executors.values():
            assert select.select([pidfd], [], [], PATIENCE_S)[0], "an executor lives on"
        return replies

    def result(self, request_id):
        """The body of that request's reply. WireError if it is an error."""
        while request_id not in self.early_replies:
            reply = self.receive()
            if reply.id == 0:
                raise WireError(reply.error)
            assert reply.id not in self.early_replies, "a request was answered twice"
            self.early_replies[reply.id] = reply
        reply = self.early_replies.pop(request_id)
        if reply.HasField("error"):
            raise WireError(reply.error)
        return getattr(reply, reply.WhichOneof("body"))

    def call(self, **request):
        return self.result(self.send(**request))

    def _map(self, reply, fd):
        on_host = enum_name("BufferKind", reply.kind) == "BUFFER_MEMFD"
        memory = (HostMemory if on_host else cuda.DeviceMemory)(fd, reply.size)
        self.buffers.append(Buffer(reply.id, reply.size, memory))
        return self.buffers[-1]

    def memfd_buffer(self, size):
        with memfd(size) as fd:
            return self._map(self.call(add_buffer={"kind": "BUFFER_MEMFD"}, fds=[fd]), fd)

    def device_buffer(self, size):
        reply = self.call(add_buffer={"kind": "BUFFER_DEVICE", "size": size})
        return self._map(reply, self.descriptors[-1])

    def pooled_buffer(self, size):
        """A part of a device buffer, since making one for each small tensor is slow on a GPU."""
        size += -size % 256
        if not self.pool or self.pool.size < size:
            self.pool = self.device_buffer(max(size, POOL_BYTES))
        part = self.pool._replace(size=size)
        self.pool = part._replace(size=self.pool.size - size, start=part.start + size)
        return part

    def vmm_buffer(self, size):
        fd, size = cuda.allocate(size)
        self.descriptors.append(fd)
        return self._map(self.call(add_buffer={"kind": "BUFFER_VMM", "size": size}, fds=[fd]), fd)

    def status(self):
        return self.call(status={})

    def counters(self):
        return {counter.name: counter.value for counter in self.status().counters}

    def explain(self, keys="", op="rms_norm"):
        return self.call(explain={"op": op, "keys": keys.split()})

    def denials(self):
        page = self.call(list_denials={})
        found = list(page.denials)
        while page.next:
            page = self.call(list_denials={"after": page.next})
            found += page.denials
        return found

    def faults(self):
        page = self.call(list_faults={})
        found = list(page.faults)
        while page.next:
            page = self.call(list_faults={"after": page.next})
            found += page.faults
        return found

    def remove_denials(self):
        if ids := [denial.id for denial in self.denials()]:
            self.call(remove_denials={"ids": ids})

    def deny(self, override, keys="", **fields):
        request = {"override": override, "keys": keys.split(), **fields}
        return self.call(add_denial=request).denials[0]


def attributes(shape):
    """A repeated Attribute as a dict."""
    return {item.name: getattr(item, item.WhichOneof("value")) for item in shape}


def verdict(outcome):
    return outcome.served_by, outcome.reason
