"""GPU memory that the daemon and a client share through VMM descriptors."""

import pytest

from harness.rms_norm import RmsNorm
from harness.wire import WireError, memfd, verdict

pytestmark = pytest.mark.gpu


def test_auto_chooses_the_gpu(make_daemon):
    daemon = make_daemon()
    daemon.backend = "auto"
    welcome = daemon.start().connect().welcome
    assert welcome.backend == "cuda"
    assert welcome.devices[0].name.startswith("GPU-")
    assert welcome.devices[0].arch.startswith("sm_")


def test_buffers_keep_their_contents_across_an_executor_restart(start_daemon):
    client = start_daemon(faulty="fault").connect()
    calls = [RmsNorm(client, (64, 64), memory=memory) for memory in ("device", "vmm")]
    for call in calls:
        assert verdict(call.run(wait=True)) == ("fault.cuda", "")

    assert (
        RmsNorm(client, (3, 64), memory="vmm", magic=True).run(wait=True).reason == "launch_fault"
    )
    assert client.counters()["executor_starts"] == 2
    for call in calls:
        call.check()
        assert verdict(call.run(wait=True)) == ("fault.cuda", "")


def test_new_device_buffer_is_zeroed(shared_daemon):
    for _ in range(2):
        with shared_daemon.connect() as client:
            buffer = client.device_buffer(1 << 20)
            contents = buffer.memory.read(buffer.size)
            assert not contents.any()
            buffer.memory.write(contents + 1)


def test_wrong_buffers_cost_only_an_error(shared_daemon):
    client = shared_daemon.connect()
    call = RmsNorm(client, (4, 64), memory="vmm")
    with pytest.raises(WireError, match=r"ERROR_(MEMORY|LIMIT)"):
        client.device_buffer(1 << 40)
    with memfd(2 << 20) as fd, pytest.raises(WireError):
        client.call(add_buffer={"kind": "BUFFER_VMM", "size": 2 << 20}, fds=[fd])
    too_large = {"kind": "BUFFER_VMM", "size": 4 * call.y.buffer.size}
    with pytest.raises(WireError):
        client.call(add_buffer=too_large, fds=[client.descriptors[-1]])

    assert verdict(call.run(wait=True)) == ("rms_norm.cuda", "")
    assert not client.denials()
    assert not client.status().devices[0].problem
