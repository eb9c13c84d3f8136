"""An executor for each device: started on use, gone when idle, and outlived by buffers."""

import pytest

from harness import both_backends, wait_until
from harness.rms_norm import RmsNorm
from harness.wire import WireError, verdict

pytestmark = pytest.mark.warm_cache


def executors(client):
    return {executor.device: executor for executor in client.status().executors}


def test_as_many_devices_as_eight_gpus_have_mig_instances(start_daemon):
    client = start_daemon(args=["--devices", ",".join(map(str, range(56)))]).connect()
    names = [f"host{number}" for number in range(56)]
    assert [device.name for device in client.welcome.devices] == names
    call = RmsNorm(client, (3, 64))
    for name in names:
        outcome = call.run(wait=True, device=name)
        assert (outcome.served_by, outcome.device) == ("rms_norm.host", name)
    assert sorted(executors(client)) == sorted(names)


def test_hang_on_one_device_stalls_no_other(start_daemon):
    daemon = start_daemon(faulty="spin", launch_timeout="3s", args=["--devices", "0,1"])
    client = daemon.connect()
    assert [device.name for device in client.welcome.devices] == ["host0", "host1"]
    spinner, other = RmsNorm(client, (3, 64)), RmsNorm(client, (64, 64))
    other.run(wait=True, device="1")
    request = spinner.start_spinning(device="host0")
    before = executors(client)

    for _ in range(20):
        outcome = other.run(device="host1")
        assert (outcome.served_by, outcome.device) == ("spin.host", "host1")
    assert request not in client.early_replies
    assert executors(client)["host0"].pid == before["host0"].pid

    assert verdict(spinner.finish(request)) == ("reference", "launch_timeout")
    assert executors(client)["host0"].pid != before["host0"].pid
    assert executors(client)["host1"].pid == before["host1"].pid


def test_unknown_device(client):
    with pytest.raises(WireError, match=r"NOT_FOUND.*host7"):
        RmsNorm(client, (4, 64)).run(device="host7")


@both_backends
def test_idle_executor_leaves_and_buffers_outlive_it(start_daemon):
    daemon = start_daemon(args=["--idle-exit", "500ms"])
    client = daemon.connect()
    assert not daemon.children("ovd-executor")
    calls = [RmsNorm(client, (4, 64), memory=memory) for memory in ("memfd", "device")]
    for _ in range(2):
        starts = client.counters()["executor_starts"]
        for call in calls:
            assert verdict(call.run(wait=True)) == (daemon.shipped, "")
        wait_until(lambda: not executors(client), "the executor to leave")
        assert not daemon.children("ovd-executor")
    assert client.counters()["executor_starts"] > starts


def test_failing_reference_is_an_error_and_marks_the_device(start_daemon):
    client = start_daemon(args=["--reference-timeout", "300ms"]).connect()
    small = RmsNorm(client, (4, 64))
    small.run(reference=True)

    # 2^28 elements take the reference seconds, and only what it writes in time takes memory.
    sizes = (1 << 14, 1 << 14)
    x, y = client.memfd_buffer(64), client.memfd_buffer(2 << 28)
    tensors = [
        {"name": "x", "buffer": x.id, "dtype": "DTYPE_F16", "sizes": sizes, "strides": (0, 0)},
        {"name": "y", "buffer": y.id, "dtype": "DTYPE_F16", "sizes": sizes},
    ]
    with pytest.raises(WireError, match="ERROR_DEVICE"):
        client.call(run={"op": "rms_norm", "tensors": tensors, "reference": True})
    assert client.status().devices[0].problem
    assert not client.denials()

    small.run(reference=True)
    assert not client.status().devices[0].problem
