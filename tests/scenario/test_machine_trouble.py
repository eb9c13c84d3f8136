"""The machine's troubles are not an override's: calls still succeed, and nothing is denied."""

import contextlib
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from harness import both_backends, wait_until
from harness.rms_norm import RmsNorm
from harness.wire import verdict

PENDING = ("reference", "pending")


def assert_recovers(call, override):
    wait_until(lambda: call.run().served_by == override, f"{override} to serve")
    assert not call.client.denials()


@both_backends
def test_executor_killed_with_a_request_in_hand(start_daemon):
    daemon = start_daemon(launch_timeout="30s")
    call = RmsNorm(daemon.connect(), (4, 64))
    call.run(wait=True)
    executor = daemon.child("ovd-executor")
    os.kill(executor.pid, signal.SIGSTOP)
    request = call.send()
    wait_until(lambda: call.client.status().executors[0].state == "busy", "the request to start")
    os.kill(executor.pid, signal.SIGKILL)
    call.finish(request)
    assert_recovers(call, daemon.shipped)


@pytest.mark.parametrize("child", ["ovd-executor", "ovd-planner"])
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stopped"])
def test_child_signalled_between_requests(start_daemon, child, how):
    daemon = start_daemon(launch_timeout="500ms")
    client = daemon.connect()
    RmsNorm(client, (4, 64)).run(wait=True)
    os.kill(daemon.child(child).pid, how)
    call = RmsNorm(client, (100, 32))
    call.run(wait=True)
    assert_recovers(call, daemon.shipped)


@pytest.mark.parametrize("child", ["ovd-compiler", "cc1"])
def test_killed_compile_is_tried_again(start_daemon, child):
    daemon = start_daemon(faulty="unroll")
    client = daemon.connect()
    RmsNorm(client, (2, 64)).run(wait=True)
    call = RmsNorm(client, (2, 32768))
    assert verdict(call.run()) == PENDING
    first = daemon.child("cc1")
    os.kill(daemon.child(child).pid, signal.SIGKILL)

    def compiling_again():
        assert verdict(call.run()) == PENDING
        return [cc1 for cc1 in daemon.children("cc1") if cc1.pid != first.pid]

    wait_until(compiling_again, "a second compile")
    assert not client.denials()


def test_missing_compiler(make_daemon):
    daemon = make_daemon()
    compiler = daemon.folder / "cc"
    daemon.env["OVD_CC"] = str(compiler)
    call = RmsNorm(daemon.start().connect(), (4, 64))
    outcome = call.run(wait=True)
    assert verdict(outcome) == PENDING
    assert str(compiler) in outcome.detail + daemon.log()

    compiler.symlink_to(shutil.which("cc"))
    assert_recovers(call, daemon.shipped)


@pytest.fixture
def small_volume(make_daemon):
    """A daemon whose state is a tmpfs in a mount namespace, and the way in from outside."""
    daemon = make_daemon(faulty="fault")
    daemon.state.mkdir()
    mount = 'mount -t tmpfs -o size=4m,mode=700 none "$0" && exec "$@"'
    daemon.wrapper = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, daemon.state]
    if subprocess.run([*daemon.wrapper, "true"], capture_output=True).returncode:
        pytest.skip("cannot mount a tmpfs here")
    return daemon.start(), Path(f"/proc/{daemon.pid}/root{daemon.state}")


def fill(volume):
    wait_until(lambda: not list(volume.glob("tmp/*")), "compiles to give their space back")
    with open(volume / "filler", "wb", buffering=0) as filler, contextlib.suppress(OSError):
        while True:
            filler.write(bytes(4096))
    return volume / "filler"


def test_full_volume_blames_no_override(small_volume):
    daemon, volume = small_volume
    filler = fill(volume)
    call = RmsNorm(daemon.connect(), (4, 64))
    assert call.run(wait=True).reason in ("", "pending")
    wait_until(lambda: call.client.status().problems, "status to say degraded")
    assert not call.client.denials()

    filler.unlink()
    assert_recovers(call, daemon.faulty)


def test_denial_on_a_full_volume_holds_and_is_written_later(small_volume, make_daemon):
    daemon, volume = small_volume
    client = daemon.connect()
    RmsNorm(client, (3, 64)).run(wait=True)
    filler = fill(volume)
    call = RmsNorm(client, (3, 64), magic=True)
    for _ in range(2):
        assert verdict(call.run(wait=True)) == ("reference", "launch_fault")
    assert client.counters()["executor_starts"] == 2
    assert client.call(add_denial={"override": "rms_norm.host"}).warning
    assert client.status().problems

    filler.unlink()
    wait_until(lambda: not client.status().problems, "the denials to be written")
    reader = make_daemon(faulty="fault")
    shutil.copytree(volume, reader.state)
    reasons = {denial.reason for denial in reader.start().connect().denials()}
    assert reasons == {"launch_fault", "operator"}
