"""Once a call is settled, by a reply or by end-of-file, nothing writes to its output."""

import os
import signal
import socket
import time
from pathlib import Path

import pytest

from harness import both_backends, stays_true, wait_until, within
from harness.rms_norm import RmsNorm
from harness.wire import WireError, verdict


def test_request_past_its_deadline_never_starts(client):
    call = RmsNorm(client, (4, 64))
    call.run(wait=True)
    with pytest.raises(WireError, match="ERROR_TIMEOUT"):
        call.run(timeout=-0.001)
    stays_true(call.y.untouched, "y is untouched")


@pytest.mark.serial
def test_queued_request_times_out_and_never_starts(start_daemon):
    daemon = start_daemon(faulty="spin", launch_timeout="2s")
    spinner, queued = RmsNorm(daemon.connect(), (3, 64)), RmsNorm(daemon.connect(), (64, 64))
    request = spinner.start_spinning()
    with within(1.5), pytest.raises(WireError, match="ERROR_TIMEOUT"):
        queued.run(timeout=0.2)
    spinner.finish(request)
    stays_true(queued.y.untouched, "y is untouched")


def test_started_request_is_answered_only_once_it_is_over(start_daemon):
    client = start_daemon(faulty="spin", launch_timeout="1500ms").connect()
    call = RmsNorm(client, (3, 64))
    call.run(wait=True)
    request = call.start_spinning(timeout=0.7)
    with pytest.raises(WireError, match="ERROR_TIMEOUT"):
        client.result(request)
    call.assert_settled()


def test_frozen_daemon_does_not_start_a_late_request(daemon, client):
    call = RmsNorm(client, (4, 64))
    call.run(wait=True)
    daemon.freeze()
    request = call.send(timeout=0.1)
    stays_true(call.y.untouched, "y is untouched")
    daemon.thaw()
    with pytest.raises(WireError, match="ERROR_TIMEOUT"):
        client.result(request)
    stays_true(call.y.untouched, "y is untouched")


@both_backends
def test_daemon_frozen_mid_kernel_does_not_write_after_settling(start_daemon):
    daemon = start_daemon(faulty="spin", launch_timeout="1s")
    client = daemon.connect()
    call = RmsNorm(client, (3, 64), memory="device")
    call.run(wait=True)
    request = call.start_spinning(timeout=1)
    daemon.freeze()
    client.socket.settimeout(1.2)
    with pytest.raises(TimeoutError):
        client.result(request)

    daemon.thaw()
    client.socket.settimeout(5)
    with pytest.raises(WireError, match="ERROR_TIMEOUT"):
        client.result(request)
    call.y.clear()
    RmsNorm(client, (64, 64)).run()
    stays_true(call.y.untouched, "y is untouched")


@both_backends
@pytest.mark.parametrize("how", ["kill", "stop"])
def test_nothing_writes_after_end_of_file(start_daemon, how):
    daemon = start_daemon(faulty="spin", launch_timeout="30s")
    call = RmsNorm(daemon.connect(watch=True), (3, 64), memory="device")
    call.start_spinning()
    daemon.process.send_signal(signal.SIGKILL if how == "kill" else signal.SIGTERM)
    with within(3):
        call.client.until_settled()
    call.assert_settled()
    assert daemon.wait() == (-signal.SIGKILL if how == "kill" else 0)


def test_live_daemon_says_goodbye_so_that_nobody_waits_for_its_executor(daemon):
    client = daemon.connect(watch=True)
    RmsNorm(client, (4, 64)).run()
    (pidfd,) = client.executors.values()
    (executor,) = client.status().executors
    assert f"Pid:\t{executor.pid}\n" in Path(f"/proc/self/fdinfo/{pidfd}").read_text()

    client.socket.shutdown(socket.SHUT_WR)
    assert [reply.WhichOneof("body") for reply in client.until_settled()] == ["goodbye"]


def pause(daemon, children, seconds):
    """Stops the supervisor and `children`, as a suspended machine or container would be."""
    daemon.freeze()
    for child in children:
        os.kill(child.pid, signal.SIGSTOP)
    end = time.monotonic() + seconds
    wait_until(lambda: time.monotonic() > end, "the watchdog's deadline to pass")
    for child in children:
        os.kill(child.pid, signal.SIGCONT)
    daemon.thaw()


@pytest.mark.parametrize("whole_tree", [False, True], ids=["supervisor", "tree"])
def test_pause_during_a_sound_kernel_denies_nothing(start_daemon, whole_tree):
    daemon = start_daemon(faulty="spin", launch_timeout="1s", trial_memory="4MiB")
    client = daemon.connect()
    call = RmsNorm(client, (8192, 2048), rstd=False)
    client.call(run=call.message(wait=True))
    children = [daemon.child("ovd-executor")] if whole_tree else []
    request = call.send(wait=True)
    wait_until(lambda: (call.y.buffer.memory.read(4) != call.y.stored[:4]).any(), "the kernel")
    pause(daemon, children, 1.3)
    call.finish(request)
    assert not client.denials()


def test_pause_during_a_sound_compile_denies_nothing(start_daemon):
    daemon = start_daemon(faulty="spin", compile_timeout="3s")
    client = daemon.connect()
    call = RmsNorm(client, (2, 64))
    request = call.send(wait=True)
    daemon.child("ovd-compiler")
    pause(daemon, [], 3.3)
    assert verdict(call.finish(request)) == ("spin.host", "")
    assert not client.denials()
