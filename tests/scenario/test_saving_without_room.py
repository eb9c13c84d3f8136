"""A call that updates `out`, when there is no memory to back it up in."""

import contextlib
import os
import resource
import signal

import numpy as np
import pytest

from harness import MAGIC_BOUND, both_backends, wait_until
from harness.grouped_gemm import BlankGemm, GroupedGemm
from harness.wire import WireError, verdict


@contextlib.contextmanager
def no_room(daemon):
    """The host's backup is a file in memory. On a GPU, another client takes all that is left."""
    executor = daemon.child("ovd-executor").pid
    if daemon.backend == "host":
        before = resource.prlimit(executor, resource.RLIMIT_FSIZE)
        resource.prlimit(executor, resource.RLIMIT_FSIZE, (1, before[1]))
        yield
        with contextlib.suppress(ProcessLookupError):
            resource.prlimit(executor, resource.RLIMIT_FSIZE, before)
        return
    wait_until(lambda: not daemon.children("ovd-trial"), "trials to give their memory back")
    with daemon.connect() as hog:
        for bits in range(38, 23, -1):
            with contextlib.suppress(WireError):
                hog.call(add_buffer={"kind": "BUFFER_DEVICE", "size": 1 << bits})
        yield


@both_backends
def test_only_the_reference_runs(start_daemon):
    daemon = start_daemon(faulty="gemm_fault", first_call="wait")
    sizes = {"m": 2048, "n": 2048, "k": 2}
    proving = GroupedGemm(daemon.connect(), form="k", groups=[1, 2], accumulate=True, **sizes)
    assert proving.run().served_by == daemon.faulty
    # The proof lasts, and the backup that this call had does not.
    client = daemon.restart().connect()
    small = GroupedGemm(client, form="k", groups=[1, 2], m=3, n=4, k=2, accumulate=True)
    assert small.run().served_by == daemon.faulty
    # Its first offset would make the override spoil `out`.
    call = GroupedGemm(client, form="k", groups=[MAGIC_BOUND, 2], accumulate=True, **sizes)

    with no_room(daemon):
        outcome = call.run()
    assert verdict(outcome) == ("reference", "pending")
    assert "no memory to back up" in outcome.detail
    assert not client.denials()
    wait_until(lambda: call.run().reason == "launch_fault", "the override to run again")


@pytest.mark.gpu
def test_the_backup_gives_way_to_the_call(start_daemon):
    daemon = start_daemon(use="reference")
    client = daemon.connect()
    GroupedGemm(client).run()
    # The GPU will have room for one copy of this 64 MiB `out`, but not for two.
    sizes = {"groups": [1, 2], "m": 2048, "n": 4096, "k": 2}
    call = GroupedGemm(client, form="k", accumulate=True, memory="memfd", **sizes)
    spare = client.call(add_buffer={"kind": "BUFFER_DEVICE", "size": 96 << 20})

    def served():
        with contextlib.suppress(WireError):
            return call.run()

    with no_room(daemon):
        os.close(client.descriptors.pop())
        client.call(release_buffer={"id": spare.id})
        wait_until(served, "the spare buffer's memory to be enough", 10)


def test_an_interrupted_addition_is_an_error_and_not_a_wrong_sum(start_daemon):
    daemon = start_daemon()
    client = daemon.connect()
    GroupedGemm(client).run()
    call = BlankGemm(client, form="batched", groups=8, m=512, n=512, k=8192, accumulate=True)
    for tensor in (call.a, call.b):
        tensor.store(np.ones(1, np.float32))

    with no_room(daemon):
        request = client.send(run=call.message())
        wait_until(lambda: call.out.raw().any(), "the reference to start")
        os.kill(daemon.child("ovd-executor").pid, signal.SIGKILL)
        with pytest.raises(WireError, match=r"ERROR_DEVICE.*no memory to back up"):
            client.result(request)
    GroupedGemm(client, accumulate=True).run()
