"""Each stated limit: up to it works, and past it costs only the client that went there."""

import collections
import resource

import pytest

from harness import wait_until, within
from harness.rms_norm import Bystander, RmsNorm
from harness.wire import Request, WireError, encode, enum_name, frame, memfd

pytestmark = pytest.mark.warm_cache

ADD_MEMFD = {"kind": "BUFFER_MEMFD"}


def test_frame_of_exactly_the_limit(client):
    request = Request(id=9, list_denials={"after": "f" * 65000})
    request.list_denials.after += "f" * ((64 << 10) - request.ByteSize())
    client.send_bytes(frame(request.SerializeToString()))
    assert client.receive().id == 9


def test_clients(daemon):
    watcher = daemon.connect()
    wait_until(lambda: watcher.status().clients == 1, "earlier clients to be gone")
    others = [daemon.connect() for _ in range(511)]
    extra = daemon.connect(hello=False)
    assert [enum_name("ErrorCode", reply.error.code) for reply in extra.until_eof()] == [
        "ERROR_LIMIT"
    ]

    others.pop().close()
    wait_until(lambda: watcher.status().clients == 511, "a free place")
    RmsNorm(daemon.connect(), (4, 64)).run()


def test_buffers(daemon, client):
    with memfd(4096) as fd:
        ids = [client.call(add_buffer=ADD_MEMFD, fds=[fd]).id for _ in range(1024)]
        with pytest.raises(WireError, match=r"ERROR_LIMIT.*1024"):
            client.call(add_buffer=ADD_MEMFD, fds=[fd])
        RmsNorm(daemon.connect(), (4, 64)).run()

        client.call(release_buffer={"id": ids[0]})
        assert client.call(add_buffer=ADD_MEMFD, fds=[fd]).id not in ids


def test_buffer_larger_than_memory(client):
    with memfd(1 << 50) as fd, pytest.raises(WireError, match=r"ERROR_(LIMIT|MEMORY)"):
        client.call(add_buffer=ADD_MEMFD, fds=[fd])
    for size in (1 << 50, (1 << 64) - 1):
        with pytest.raises(WireError, match=r"ERROR_(LIMIT|MEMORY)"):
            client.device_buffer(size)


def test_requests_in_flight(start_daemon):
    daemon = start_daemon(faulty="spin", launch_timeout="1500ms")
    call = RmsNorm(daemon.connect(), (2, 64))
    call.run(wait=True)
    RmsNorm(daemon.connect(), (3, 64)).start_spinning()
    sent = [call.send() for _ in range(300)]
    replies = [call.client.receive() for _ in sent]
    assert sorted(reply.id for reply in replies) == sent
    codes = collections.Counter(enum_name("ErrorCode", reply.error.code) for reply in replies)
    assert codes == {"ERROR_UNSPECIFIED": 256, "ERROR_LIMIT": 44}
    call.check()


def test_client_that_never_reads_is_dropped(daemon, client):
    def flood():
        for _ in range(1000):
            client.send_bytes(encode(id=9, status={}) * 1000)

    with Bystander(daemon), pytest.raises(ConnectionError):
        flood()


def test_silent_connection_is_closed_and_an_idle_client_is_not(daemon, client):
    silent = daemon.connect(hello=False)
    silent.send_bytes(b"\x10")
    with within(12):
        assert all(reply.id == 0 for reply in silent.until_eof())
    assert client.status().clients == 1


def test_daemon_out_of_descriptors_recovers(daemon, client):
    call = RmsNorm(client, (4, 64))
    call.run(wait=True)
    limits = resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    waiting = daemon.connect(hello=False)
    wait_until(lambda: "cannot accept a client" in daemon.log(), "the daemon to try")
    call.run()

    resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE, limits)
    waiting.call(hello={"version": 1})
    assert RmsNorm(waiting, (4, 64)).run().served_by == daemon.shipped
    assert not client.denials()
