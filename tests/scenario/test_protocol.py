"""Bad frames cost their sender the connection, and wrong requests only an error."""

import fcntl
import os
import random
import struct

import pytest

from harness import both_backends, wait_until
from harness.rms_norm import Bystander, RmsNorm
from harness.wire import VERSION, Request, WireError, encode, enum_name, frame, memfd

STATUS = encode(id=9, status={})
ADD_MEMFD = encode(id=9, add_buffer={"kind": "BUFFER_MEMFD"})


@pytest.fixture
def daemon(shared_daemon):
    """Another client works all through each test, and no descriptor is left behind."""
    daemon = shared_daemon
    with Bystander(daemon) as bystander:
        watcher = daemon.connect()
        wait_until(lambda: watcher.status().clients == 2, "earlier clients to be gone")
        before = daemon.descriptor_count()
        yield daemon
        for client in daemon.clients:
            if client not in (watcher, bystander.call.client):
                client.close()
        wait_until(lambda: daemon.descriptor_count() <= before, "descriptors to be closed")
        assert not watcher.denials()


def assert_dropped(client, code="ERROR_PROTOCOL"):
    (reply,) = client.until_eof()
    assert (reply.id, enum_name("ErrorCode", reply.error.code)) == (0, code)
    assert reply.error.message


@pytest.mark.parametrize(
    ("data", "descriptors"),
    [
        pytest.param(frame(b""), 0, id="empty"),
        pytest.param(struct.pack("<I", (64 << 10) + 1), 0, id="over-the-limit"),
        pytest.param(b"\xff" * 4, 0, id="4GiB"),
        pytest.param(b"GET / HTTP/1.1\r\n\r\n", 0, id="http"),
        pytest.param(frame(b"\xff" * 32), 0, id="not-protobuf"),
        pytest.param(frame(ADD_MEMFD[4:-1]), 0, id="cut-message"),
        pytest.param(encode(id=0, status={}), 0, id="id-0"),
        pytest.param(STATUS, 1, id="stray-descriptor"),
        pytest.param(ADD_MEMFD, 0, id="missing-descriptor"),
        pytest.param(ADD_MEMFD, 2, id="two-descriptors"),
        pytest.param(ADD_MEMFD, 200, id="many-descriptors"),
    ],
)
def test_bad_frame_ends_the_connection(client, data, descriptors):
    with memfd(4096) as fd:
        client.send_bytes(data, [fd] * descriptors)
    assert_dropped(client)


def test_descriptors_spread_over_one_frame(client):
    with memfd(4096) as fd:
        client.send_bytes(ADD_MEMFD[:2], [fd])
        client.send_bytes(ADD_MEMFD[2:], [fd])
    assert_dropped(client)


def test_first_frame_must_be_hello(daemon):
    client = daemon.connect(hello=False)
    client.send_bytes(STATUS)
    assert_dropped(client)


def test_version_is_negotiated(daemon):
    assert daemon.connect(hello=False).call(hello={"version": VERSION + 5}).version == VERSION
    with pytest.raises(WireError, match="ERROR_VERSION"):
        daemon.connect(hello=False).call(hello={"version": 0})


def test_frames_may_be_split_or_joined(client):
    for byte in STATUS:
        client.send_bytes(bytes([byte]))
    client.send_bytes(b"".join(encode(id=i, status={}) for i in range(10, 60)))
    assert sorted(client.receive().id for _ in range(51)) == list(range(9, 60))


def test_later_releases_fields_are_ignored_and_their_requests_refused(client):
    field_1000 = b"\xc2\x3e\x00"
    client.send_bytes(frame(STATUS[4:] + field_1000))
    assert client.result(9).backend == "host"
    client.send_bytes(frame(Request(id=9).SerializeToString() + field_1000))
    with pytest.raises(WireError, match="ERROR_UNSUPPORTED"):
        client.result(9)
    assert client.status().backend == "host"


@pytest.mark.parametrize(
    ("name", "change", "error"),
    [
        ("x", {"offset": 128}, "INVALID.*outside"),
        ("y", {"offset": 128}, "INVALID.*outside"),
        ("weight", {"strides": [2]}, "INVALID.*outside"),
        ("rstd", {"strides": [1000]}, "INVALID.*outside"),
        ("x", {"strides": [1 << 40, 1]}, "INVALID.*outside"),
        ("x", {"offset": (1 << 64) - 4}, "INVALID.*offset"),
        ("x", {"offset": 2}, "INVALID.*offset"),
        ("x", {"strides": [1 << 62, 1]}, "LIMIT.*'x'"),
        ("x", {"sizes": [1 << 32, 1 << 32]}, "LIMIT.*'x'"),
        ("x", {"sizes": [0, 1 << 62, 1 << 62]}, "LIMIT.*'x'"),
        ("x", {"strides": [-64, 1]}, "INVALID.*negative"),
        ("x", {"sizes": [-4, 64]}, "INVALID.*negative"),
        ("x", {"sizes": []}, "INVALID.*'x'"),
        ("x", {"sizes": [1] * 9}, "INVALID.*'x'"),
        ("x", {"strides": [1]}, "INVALID.*'x'"),
        ("x", {"dtype": 77}, "INVALID.*dtype"),
        ("x", {"buffer": 12345678}, "NOT_FOUND.*12345678"),
        ("x", {"name": "z"}, "INVALID.*'z'"),
        ("x", {"name": "y"}, "INVALID.*twice"),
        ("y", {"strides": [0, 1]}, "INVALID.*overlap"),
        ("y", {"sizes": [2, 64]}, "INVALID.*'y'"),
        ("y", {"dtype": "DTYPE_F16"}, "INVALID.*'y'"),
        ("weight", {"sizes": [63]}, "INVALID.*'weight'"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else None,
)
def test_wrong_tensor_is_refused(client, name, change, error):
    call = RmsNorm(client, (4, 64))
    call.y.clear()
    message = call.message()
    next(tensor for tensor in message["tensors"] if tensor["name"] == name).update(change)
    with pytest.raises(WireError, match=error):
        client.call(run=message)
    assert call.y.untouched()
    call.run()


@both_backends
def test_tensor_may_end_at_its_buffers_last_byte_and_no_later(client):
    call = RmsNorm(client, (4, 64), weight=None, rstd=False)
    message = call.message(reference=True)
    message["tensors"][1]["offset"] = call.y.buffer.size - 4 * 64 * 4
    assert client.call(run=message).served_by
    message["tensors"][1]["offset"] += 4
    with pytest.raises(WireError, match="outside"):
        client.call(run=message)


def test_wrong_run_is_refused(client):
    call = RmsNorm(client, (4, 64), weight=None, rstd=False)
    x, y = call.message()["tensors"]
    for change, error in [
        ({"op": "rms_nrom"}, "NOT_FOUND.*rms_nrom"),
        ({"tensors": [x]}, "INVALID.*'y' is missing"),
        ({"tensors": [x, {**y, "buffer": x["buffer"], "offset": 4}]}, "INVALID.*overlaps"),
        ({"tensors": [x, y] * 100}, "INVALID"),
        ({"scalars": [{"name": "epsilon"}]}, "INVALID.*epsilon"),
    ]:
        with pytest.raises(WireError, match=error):
            client.call(run=call.message(**change))
    call.run(reference=True)


def test_output_may_not_overlap_an_input_through_a_second_registration(client):
    call = RmsNorm(client, (4, 64), weight=None, rstd=False)
    message = call.message()
    with memfd(4096) as fd:
        for tensor in message["tensors"]:
            tensor["buffer"] = client.call(add_buffer={"kind": "BUFFER_MEMFD"}, fds=[fd]).id
    message["tensors"][1]["offset"] = 16
    with pytest.raises(WireError, match="overlaps"):
        client.call(run={**message, "reference": True})


def test_released_buffer_cannot_be_named(client):
    call = RmsNorm(client, (4, 64))
    call.run()
    client.call(release_buffer={"id": call.x.buffer.id})
    for request in ({"run": call.message()}, {"release_buffer": {"id": call.x.buffer.id}}):
        with pytest.raises(WireError, match="ERROR_NOT_FOUND"):
            client.call(**request)


def test_unfit_descriptors_are_refused(client, tmp_path):
    sealed_for_writing = fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_WRITE
    (tmp_path / "file").write_bytes(bytes(4096))
    with (
        memfd(4096, seals=0) as unsealed,
        memfd(4096, seals=sealed_for_writing) as unwritable,
        memfd(0) as empty,
        memfd(4096) as sound,
        open(f"/proc/self/fd/{sound}", "rb") as read_only,
        open(tmp_path / "file", "r+b") as file,
    ):
        others = [stream.fileno() for stream in (read_only, file, client.socket)]
        for fd in (unsealed, unwritable, empty, *others):
            with pytest.raises(WireError, match="ERROR_INVALID"):
                client.call(add_buffer={"kind": "BUFFER_MEMFD"}, fds=[fd])
        with pytest.raises(WireError, match="ERROR_UNSUPPORTED"):
            client.call(add_buffer={"kind": "BUFFER_VMM", "size": 4096}, fds=[sound])
    RmsNorm(client, (4, 64)).run()


def test_device_buffer_cannot_be_shrunk_under_the_executor(client):
    assert not client.device_buffer(4096).memory.read(4096).any()
    with pytest.raises(PermissionError):
        os.ftruncate(client.descriptors[-1], 0)


def test_control_characters_do_not_reach_the_log(daemon, client):
    client.deny(daemon.shipped, "n=3", note="one\nforged line \x1b[2J")
    client.call(remove_denials={"ids": [client.denials()[0].id]})
    assert "\x1b" not in daemon.log()
    assert "\nforged" not in daemon.log()


def test_corrupted_requests_cost_only_their_sender(daemon):
    generator = random.Random(1)
    for _ in range(300):
        with daemon.connect() as client:
            message = RmsNorm(client, (4, 64)).message(reference=True)
            data = bytearray(encode(id=9, run=message))
            for _ in range(generator.randint(1, 3)):
                data[generator.randrange(4, len(data))] = generator.randrange(256)
            client.send_bytes(data)
            # Parsing the reply also checks that what it quotes is UTF-8.
            assert client.receive().WhichOneof("body")
    assert daemon.connect().counters()["executor_starts"] == 1
