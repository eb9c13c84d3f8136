"""A greedy client leaves room for the others, and the cache stays within its limit."""

import itertools
import os
import signal

import pytest

from harness import both_backends, wait_until
from harness.rms_norm import RmsNorm
from harness.wire import WireError, memfd


@both_backends
def test_clients_take_turns_and_each_keeps_its_order(daemon):
    greedy, modest = (RmsNorm(daemon.connect(), (4, 64)) for _ in range(2))
    for call in (greedy, modest):
        call.run(reference=True)
    executor = daemon.child("ovd-executor").pid
    os.kill(executor, signal.SIGSTOP)
    sent = [greedy.send(reference=True) for _ in range(200)]
    greedy.client.status()
    turn = modest.send(reference=True)
    after = modest.client.send(run=RmsNorm(modest.client, (4, 32)).message(reference=True))
    assert modest.client.status().executors[0].queued == 201
    os.kill(executor, signal.SIGCONT)
    modest.finish(turn)
    modest.client.result(after)
    assert [greedy.client.receive().id for _ in sent] == sent
    # In order of arrival, the call of n=32 would have been the last to finish.
    latest = modest.client.call(list_activity={}).shapes
    assert [row.shape_class.split()[1] for row in latest] == ["n=64", "n=32"]


@both_backends
def test_bytes_of_one_client(start_daemon):
    daemon = start_daemon(args=["--client-memory", "8MiB"])
    client = daemon.connect()
    first = client.device_buffer(4 << 20)
    client.memfd_buffer(4 << 20)
    with pytest.raises(WireError, match=r"ERROR_LIMIT.* 8MiB \(--client-memory\)"):
        client.device_buffer(1)
    with memfd(1) as fd, pytest.raises(WireError, match="ERROR_LIMIT"):
        client.call(add_buffer={"kind": "BUFFER_MEMFD"}, fds=[fd])
    daemon.connect().device_buffer(8 << 20)
    client.call(release_buffer={"id": first.id})
    client.device_buffer(4 << 20)


def test_one_process_cannot_take_every_place(daemon, client):
    wait_until(lambda: client.status().clients == 1, "earlier clients to be gone")
    for _ in range(511):
        daemon.connect()
    (refusal,) = daemon.connect(hello=False).until_eof()
    assert "512 of them this process's" in refusal.error.message
    assert daemon.ovctl.json("status")["clients"] == 513


def cached(daemon):
    return {path.name: path.stat().st_size for path in daemon.state.glob("cache/" + "?" * 32)}


def test_the_cache_drops_the_least_recently_used_and_never_a_denial(start_daemon):
    daemon = start_daemon(faulty="compile_error")

    def use(n):
        client = daemon.connect()
        assert RmsNorm(client, (1, n)).run(wait=True).served_by == daemon.faulty
        return client.explain(f"m=1 n={n} dtype=f32").candidates[0].variant

    denial = RmsNorm(daemon.connect(), (1, 4096)).run(wait=True).denial
    oldest, idle = use(8), use(16)
    wait_until(lambda: len(cached(daemon)) == 3, "the planner and two variants")
    limit = sum(cached(daemon).values()) + 1000
    daemon.args += ["--cache-limit", f"{limit}B"]
    daemon.restart()
    assert [use(8), use(16), use(8)] == [oldest, idle, oldest]
    newest = use(24)
    wait_until(lambda: daemon.connect().counters()["cache_evictions"] == 1, "an eviction")
    assert cached(daemon).keys() & {oldest, idle, newest} == {oldest, newest}

    daemon.args[-1] = "1B"
    client = daemon.restart().connect()
    wait_until(lambda: not cached(daemon), "the cache to be emptied")
    assert use(16) == idle
    assert (client.counters()["compiles"], client.counters()["trials"]) == (1, 0)
    assert [found.id for found in client.denials()] == [denial]
    daemon.ovctl("deny", "repro", denial, "again")


def test_a_full_queue_of_compiles_costs_no_call_its_answer(start_daemon):
    daemon = start_daemon(faulty="unroll", compile_timeout="10m")
    client = daemon.connect()

    def queue_is_full():
        keys = ["m=1", f"n={next(widths)}", "dtype=f32"]
        outcome = client.call(warm={"shape": {"op": "rms_norm", "keys": keys}}).outcome
        return client.status().problems or outcome.reason != "pending"

    widths = itertools.count(32768)
    assert wait_until(queue_is_full, "the queue to fill") == ["256 compiles are waiting already"]
    assert client.status().compiling <= 256 + 4
    assert RmsNorm(client, (1, 64)).run().reason == "pending"
    assert not client.denials()
