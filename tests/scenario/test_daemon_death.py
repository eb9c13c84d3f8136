"""The daemon dies in the middle of work. Daemon.kill and Daemon.stop check that no child lives."""

import pytest

from harness import both_backends
from harness.rms_norm import RmsNorm
from harness.wire import verdict


def assert_clean_start(daemon):
    client = daemon.start().connect()
    assert not list(daemon.state.glob("tmp/*"))
    assert verdict(RmsNorm(client, (2, 32)).run(wait=True)) == (daemon.faulty, "")
    assert not client.denials()
    assert not client.status().problems


def start_long_compile(daemon):
    client = daemon.connect()
    RmsNorm(client, (2, 64)).run(wait=True)
    assert RmsNorm(client, (2, 32768)).run().reason == "pending"
    daemon.child("cc1" if daemon.backend == "host" else "ovd-compiler")


@both_backends
def test_sigkill_during_a_compile(start_daemon):
    daemon = start_daemon(faulty="unroll")
    start_long_compile(daemon)
    daemon.kill()
    assert_clean_start(daemon)


def test_sigterm_during_a_compile(start_daemon):
    daemon = start_daemon(faulty="unroll")
    start_long_compile(daemon)
    daemon.stop()
    assert_clean_start(daemon)


def test_sigkill_during_a_spin(start_daemon):
    daemon = start_daemon(faulty="spin", launch_timeout="30s")
    RmsNorm(daemon.connect(), (3, 64), memory="device").start_spinning()
    daemon.kill()
    assert_clean_start(daemon)


@pytest.mark.parametrize("how", ["kill", "stop"])
def test_death_while_a_planner_hangs(start_daemon, how):
    daemon = start_daemon(faulty="planner_hang")
    client = daemon.connect()
    RmsNorm(client, (2, 64)).run(wait=True)
    RmsNorm(client, (3, 64)).send()
    client.status()
    getattr(daemon, how)()
    assert_clean_start(daemon)
