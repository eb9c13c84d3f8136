"""Whatever clients hold of the daemon's descriptors, an operator gets in and the daemon works."""

import contextlib
import os
import socket

import pytest

from harness import wait_until
from harness.leases import Holder
from harness.metrics import fetch, http_port
from harness.rms_norm import RmsNorm
from harness.wire import WireError, encode, enum_name, memfd

ADD_MEMFD = {"kind": "BUFFER_MEMFD"}
ADD_DEVICE = {"kind": "BUFFER_DEVICE", "size": 4096}


def start_with_limit(make_daemon, limit):
    daemon = make_daemon(args=["--http", "127.0.0.1:0"], first_call="wait")
    daemon.wrapper = ["prlimit", f"--nofile={limit}"]
    return daemon.start()


def repeat_until_refused(action):
    """Gives what each try before the refusal returned."""
    results = []
    with pytest.raises(WireError, match=r"ERROR_LIMIT.*RLIMIT_NOFILE"):  # noqa: PT012
        while True:
            results.append(action())
    return results


def take_every_buffer(daemon):
    """Gives the last client, and the ids of its buffers."""
    with memfd(4096) as fd:
        while True:
            client, ids = daemon.connect(), []
            try:
                while len(ids) < 1024:
                    ids.append(client.call(add_buffer=ADD_MEMFD, fds=[fd]).id)
            except WireError as error:
                assert "ERROR_LIMIT: the daemon has too many open files" in str(error)  # noqa: PT017
                return client, ids


def connect_as_new_process(daemon):
    """A connection belongs to the process that made it, whoever uses it afterwards."""
    client = daemon.connect(hello=False)
    client.socket.close()
    client.socket = socket.socket(socket.AF_UNIX)
    if not (pid := os.fork()):
        os._exit(client.socket.connect_ex(str(daemon.socket)))
    assert os.waitpid(pid, 0)[1] == 0
    client.socket.settimeout(30)
    client.call(hello={"version": 1})
    return client


def assert_operator_gets_in(daemon):
    daemon.ovctl("health")
    daemon.ovctl("status")
    daemon.ovctl("policy", "reload")
    assert fetch(daemon, "/metrics")[0] == 200
    ban = daemon.ovctl.json("deny", "add", daemon.shipped)["id"]
    daemon.kill()
    assert [denial.id for denial in daemon.start().connect().denials()] == [ban]


@pytest.mark.parametrize("limit", [128, 1024])
def test_with_every_buffer_taken(make_daemon, limit):
    daemon = start_with_limit(make_daemon, limit)
    call = RmsNorm(daemon.connect(), (4, 64))
    greedy, ids = take_every_buffer(daemon)
    with pytest.raises(WireError, match=f"ERROR_LIMIT.*{limit} .RLIMIT_NOFILE"):
        greedy.call(add_buffer=ADD_DEVICE)

    assert call.run().served_by == daemon.shipped
    assert Holder(call.client).ask(call).route == "leased"
    greedy.call(release_buffer={"id": ids[0]})
    greedy.call(add_buffer=ADD_DEVICE)
    assert_operator_gets_in(daemon)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("limit", [64, 256])
def test_with_everything_taken_by_the_operators_own_user(make_daemon, limit):
    daemon = start_with_limit(make_daemon, limit)
    take_every_buffer(daemon)
    with contextlib.ExitStack() as stack:
        fd = stack.enter_context(memfd(4096))
        for _ in range(limit // 2):
            stack.enter_context(socket.create_connection(("127.0.0.1", http_port(daemon))))
        for _ in range(limit // 3):
            client = connect_as_new_process(daemon)
            with contextlib.suppress(WireError):
                Holder(client)
            client.send_bytes(encode(id=9, add_buffer=ADD_MEMFD)[:5], [fd])
        with pytest.raises(WireError, match=r"ERROR_LIMIT.*clients already"):
            connect_as_new_process(daemon).call(add_buffer=ADD_DEVICE)
        assert_operator_gets_in(daemon)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_job_in_an_operators_place_becomes_a_client_once_there_is_room(make_daemon):
    daemon = start_with_limit(make_daemon, 128)
    jobs = []

    def start_job():
        jobs.append(connect_as_new_process(daemon))
        jobs[-1].call(release_buffer={"id": jobs[-1].call(add_buffer=ADD_DEVICE).id})

    repeat_until_refused(start_job)
    jobs[0].close()
    wait_until(lambda: jobs[-1].status().clients == len(jobs) - 1, "a free place")
    RmsNorm(jobs[-1], (4, 64)).run()


def test_a_half_sent_descriptor_that_found_no_room_is_a_limit_error(make_daemon):
    daemon = start_with_limit(make_daemon, 128)
    slow = daemon.connect()
    greedy, _ = take_every_buffer(daemon)
    request = encode(id=9, add_buffer=ADD_MEMFD)
    with memfd(4096) as fd:
        slow.send_bytes(request[:5], [fd])
    greedy.status()
    slow.send_bytes(request[5:])
    with pytest.raises(WireError, match=r"ERROR_LIMIT.*RLIMIT_NOFILE"):
        slow.result(9)
    slow.status()


def test_descriptors_that_a_client_leaves_unread(make_daemon):
    daemon = start_with_limit(make_daemon, 128)
    call = RmsNorm(daemon.connect(), (4, 64))
    holder = Holder(daemon.connect())
    assert holder.ask(call).route == "leased"
    leases = call.client.counters()["leases"]
    sent = [holder.client.send(ask_lease={"call": call.message()}) for _ in range(600)]
    wait_until(lambda: call.client.counters()["leases"] == leases + len(sent), "every answer")

    assert call.run().served_by == daemon.shipped
    codes = [enum_name("ErrorCode", holder.client.receive().error.code) for _ in sent]
    assert set(codes) == {"ERROR_UNSPECIFIED", "ERROR_LIMIT"}
    assert codes.count("ERROR_UNSPECIFIED") <= 64
    assert holder.ask(call).route == "leased"
    assert_operator_gets_in(daemon)


def test_compiled_code_makes_room_for_more(make_daemon):
    daemon = make_daemon(faulty="compile_error", first_call="wait")
    daemon.wrapper = ["prlimit", "--nofile=80"]
    client = daemon.start().connect()
    for n in range(8, 16):
        keys = ["m=1", f"n={n}", "dtype=f32"]
        answer = daemon.ovctl.json("run", "rms_norm", *keys)
        assert answer["served_by"] == daemon.faulty
    assert client.counters()["compiles"] == 8
    files = [os.readlink(entry) for entry in os.scandir(f"/proc/{daemon.pid}/fd")]
    assert sum("ovd-code" in file for file in files) < 8
