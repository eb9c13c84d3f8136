"""A call that adds to `out`, or keeps part of it, finds it as it was when it is tried again."""

import contextlib
import os
import select
import signal
from pathlib import Path

import numpy as np
import pytest

from harness import FAULTY, MAGIC_BOUND, both_backends, processes, wait_until
from harness.grouped_gemm import GroupedGemm
from harness.wire import WireError, verdict

pytestmark = pytest.mark.warm_cache

# The policy tells these apart by m.
FAULTS, HANGS, HANGS_A_WHILE, HANGS_UNWATCHED = 20, 21, 22, 23
REASONS = {FAULTS: "launch_fault", HANGS: "launch_timeout"}
SOUND, FAILING = [0, 5, 5, 17], [MAGIC_BOUND, 5, 5, 17]
CALLS = {
    "add-k": {"form": "k", "accumulate": True, "layouts": ("column", "row", "strided")},
    "add-m": {"form": "m", "accumulate": True, "aligned": False},
    "add-n": {"form": "n", "accumulate": True, "layouts": ("row", "row", "column")},
    "masked": {"form": "masked"},
    "add-masked": {"form": "masked", "accumulate": True, "dtype": "f32"},
}


def on(backend, *rows):
    marks = [pytest.mark.gpu] if backend == "cuda" else []
    return [pytest.param(backend, *row, marks=marks) for row in rows]


@pytest.fixture
def shared_options(backend):
    spin, fault = f"gemm_spin.{backend}", f"gemm_fault.{backend}"
    timeouts = {HANGS: "500ms", HANGS_A_WHILE: "1s", HANGS_UNWATCHED: "1m"}
    return {
        "args": ["--overrides", FAULTY / spin, "--overrides", FAULTY / fault],
        "use": [fault],
        "first_call": "wait",
        "allow_slower": True,
        "audit": "0%",
        "rules": [
            {"match": {"m": m}, "use": [spin], "launch_timeout": timeout}
            for m, timeout in timeouts.items()
        ],
    }


@pytest.fixture
def client(shared_daemon):
    """A daemon for each test would be slow on a GPU, so each takes its denials away instead."""
    client = shared_daemon.connect()
    yield client
    client.remove_denials()


def make_call(client, trouble, name="add-k", memory="device", **options):
    sizes = {"groups": SOUND, "m": trouble, "n": 19, "k": 18}
    return GroupedGemm(client, whole=True, memory=memory, **sizes | CALLS[name] | options)


def is_faulty(outcome):
    return outcome.served_by.startswith("gemm_") and not outcome.reason


def start_failing(call):
    """Returns the request's id. The sound call before it leaves an older copy of `out` behind."""
    call.bounds.store(SOUND)
    assert is_faulty(call.run())
    call.start = np.roll(call.start, 1)
    call.reset()
    call.bounds.store(FAILING)
    return call.send()


def kill_executor(daemon):
    executor = daemon.child("ovd-executor")
    os.kill(executor.pid, signal.SIGKILL)
    # Its kernel can write until then.
    wait_until(lambda: not processes.find(executor.pid), "the executor to be reaped")


@pytest.mark.parametrize(
    ("backend", "name", "memory"),
    [
        *on("host", *((name, "memfd") for name in CALLS), ("add-k", "device")),
        *on("cuda", ("add-k", "device"), ("add-m", "memfd"), ("add-n", "vmm")),
        *on("cuda", ("masked", "device"), ("masked", "memfd")),
    ],
)
@pytest.mark.parametrize("trouble", REASONS, ids=REASONS.values())
def test_reference_answers_after_an_override_spoils_out(client, trouble, name, memory):
    call = make_call(client, trouble, name, memory)
    assert verdict(call.finish(start_failing(call))) == ("reference", REASONS[trouble])
    (denial,) = client.denials()
    assert (denial.op, denial.scope) == ("grouped_gemm", "class")


@both_backends
def test_a_large_out_is_saved_after_a_small_one(client):
    assert is_faulty(make_call(client, FAULTS).run())
    call = make_call(client, FAULTS, m=300, n=700, groups=FAILING)
    assert verdict(call.run()) == ("reference", "launch_fault")


@pytest.mark.parametrize(
    ("backend", "name", "memory"),
    [
        *on("host", ("add-k", "memfd"), ("masked", "device")),
        *on("cuda", ("add-k", "vmm"), ("masked", "device")),
    ],
)
def test_override_runs_again_after_its_executor_is_killed(shared_daemon, client, name, memory):
    call = make_call(client, HANGS_UNWATCHED, name, memory)
    request = start_failing(call)
    call.wait_until_spinning()
    call.bounds.store(SOUND)
    kill_executor(shared_daemon)
    assert is_faulty(call.finish(request))
    assert not client.denials()


@both_backends
def test_a_second_retry_starts_from_the_first_copy(shared_daemon, client):
    call = make_call(client, HANGS_UNWATCHED)
    request = start_failing(call)
    for _ in range(2):
        call.wait_until_spinning()
        kill_executor(shared_daemon)
    assert call.finish(request).served_by == "reference"
    assert not client.denials()


@pytest.mark.serial
@pytest.mark.parametrize(
    ("backend", "name", "memory"),
    [
        *on("host", ("add-k", "memfd"), ("masked", "memfd")),
        *on("cuda", ("add-k", "device"), ("masked", "memfd")),
    ],
)
def test_restoring_leaves_the_gaps_of_out_to_the_client(client, backend, name, memory):
    call = make_call(client, HANGS_A_WHILE, name, memory)
    request = start_failing(call)
    if (backend, memory) == ("cuda", "memfd"):
        # The kernel spoils a copy on the GPU, so the client cannot see it start.
        assert not select.select([client.socket], [], [], 0.3)[0]
    else:
        call.wait_until_spinning()
    call.out.change_gaps(8)
    assert not select.select([client.socket], [], [], 0)[0], "the hang was over too soon"
    assert verdict(call.finish(request)) == ("reference", "launch_timeout")


@pytest.mark.parametrize(
    ("backend", "trouble", "memory"),
    [
        *on("host", (None, "memfd"), (FAULTS, "memfd"), (HANGS, "memfd")),
        *on("cuda", (None, "memfd"), (None, "device"), (FAULTS, "memfd"), (HANGS, "device")),
    ],
)
def test_pipelined_additions_each_count_once(client, trouble, memory):
    call = make_call(client, trouble or FAULTS, memory=memory)
    assert is_faulty(call.run())
    messages = [call.message() for _ in range(12)]
    if trouble:
        failing = make_call(client, trouble, memory=memory, groups=FAILING).bounds.message()
        messages[5]["tensors"][2] = failing
    requests = [client.send(run=message) for message in messages]
    outcomes = [client.result(request) for request in requests]

    assert outcomes[5].reason == REASONS.get(trouble, "")
    call.check(times=13)
    assert np.array_equal(call.out.values(), call.expected(times=13)[0])


@both_backends
def test_a_waiting_call_is_not_given_anothers_copy(shared_daemon, client):
    failing = make_call(client, HANGS)
    others = [make_call(shared_daemon.connect(), FAULTS, name) for name in ("add-k", "masked")]
    assert all(is_faulty(other.run()) for other in others)
    request = start_failing(failing)
    for other in others:
        other.reset()
    for other, waiting in [(other, other.send()) for other in others]:
        assert is_faulty(other.finish(waiting))
    assert verdict(failing.finish(request)) == ("reference", "launch_timeout")


def holders_of_copies(daemon):
    """The client's own memfds have another name."""
    found = set()
    for pid in (daemon.pid, *(child.pid for child in daemon.children("ovd-executor"))):
        held = [Path(f"/proc/{pid}/maps").read_text()]
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                held.append(os.readlink(descriptor))
        if any("ovd-buffer" in text for text in held):
            found.add(pid)
    return found


def test_the_copy_is_held_only_while_it_is_of_use(start_daemon):
    daemon = start_daemon(faulty="gemm_spin", first_call="wait", launch_timeout="500ms")
    client = daemon.connect()
    GroupedGemm(client, memory="memfd").run()
    assert not holders_of_copies(daemon)

    call = make_call(client, HANGS, memory="memfd")
    assert is_faulty(call.run())
    wait_until(lambda: not holders_of_copies(daemon), "the copy to be released", 10)

    request = start_failing(call)
    call.wait_until_spinning()
    assert daemon.pid in holders_of_copies(daemon)
    assert verdict(call.finish(request)) == ("reference", "launch_timeout")


def test_small_calls_do_not_keep_a_large_copy(client, shared_daemon):
    def largest_copy():
        sizes = [0]
        for descriptor in Path(f"/proc/{shared_daemon.pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                if "ovd-buffer" in os.readlink(descriptor):
                    sizes.append(descriptor.stat().st_size)
        return max(sizes)

    large = make_call(client, FAULTS, memory="memfd", m=512, n=512)
    small = make_call(client, FAULTS, "masked", "memfd")
    large.run()
    held = largest_copy()
    wait_until(lambda: small.run() and largest_copy() < held, "the large copy to go", 10)


def test_a_late_retry_does_not_claim_that_nothing_ran(client):
    call = make_call(client, FAULTS, memory="memfd")
    # One of these deadlines is likely to pass while the new executor starts.
    for step in range(80):
        call.bounds.store(SOUND)
        assert is_faulty(call.run())
        call.bounds.store(FAILING)
        call.reset()
        message = ""
        try:
            call.finish(call.send(timeout=step / 10_000))
        except WireError as error:
            message = str(error)
        assert not message or call.out.untouched() or "may have spoilt" in message
        client.remove_denials()
