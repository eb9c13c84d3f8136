"""Starting and stopping: flags, default paths, locks and the socket file."""

import signal
import socket
from pathlib import Path

import pytest

from harness import wait_until
from harness.rms_norm import RmsNorm
from harness.wire import Client


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT], ids=["term", "int"])
def test_signal_stops_it_and_removes_the_socket(daemon, client, how):
    RmsNorm(client, (4, 64)).run(reference=True)
    daemon.stop(how)
    assert not client.until_eof()
    assert not daemon.socket.exists()


@pytest.mark.parametrize("shared", ["state", "socket"])
def test_second_daemon_is_refused(daemon, make_daemon, shared):
    second = make_daemon()
    setattr(second, shared, getattr(daemon, shared))
    assert str(getattr(daemon, shared)) in second.refused()

    client = daemon.connect()
    assert client.status().pid == daemon.pid
    assert RmsNorm(client, (4, 64)).run(wait=True).served_by == daemon.shipped


def test_stale_socket_is_no_obstacle(make_daemon):
    daemon = make_daemon()
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(daemon.socket))
    assert daemon.start().connect().status().pid == daemon.pid


def test_file_at_the_socket_path_is_left_alone(make_daemon):
    daemon = make_daemon()
    daemon.socket.write_text("a year of notes")
    assert str(daemon.socket) in daemon.refused()
    assert daemon.socket.read_text() == "a year of notes"


def test_socket_path_that_is_too_long(make_daemon):
    daemon = make_daemon()
    daemon.socket = daemon.folder / ("s" * 120)
    assert "expected 1 to 107" in daemon.refused()


def test_default_paths(make_daemon):
    daemon = make_daemon()
    daemon.socket = daemon.state = None
    del daemon.env["OVD_SOCKET"]
    runtime = Path(daemon.env["XDG_RUNTIME_DIR"])
    runtime.mkdir(0o700)
    daemon.spawn()
    wait_until((runtime / "ovd/ovd.sock").exists, "the socket")
    with Client(runtime / "ovd/ovd.sock") as client:
        assert client.status().state == f"{daemon.env['XDG_STATE_HOME']}/ovd"


def test_paths_with_spaces_and_quotes(make_daemon):
    daemon = make_daemon()
    daemon.state = daemon.folder / 'it\'s a $(state) "folder"; -o'
    outcome = RmsNorm(daemon.start().connect(), (4, 64)).run(wait=True)
    assert outcome.served_by == daemon.shipped


@pytest.mark.parametrize(
    ("args", "status"),
    [
        (["--frobnicate"], 2),
        (["stray"], 2),
        (["--backend", "opencl"], 2),
        (["--idle-exit", "soon"], 2),
        (["--overrides", "no-such-folder"], 1),
        (["--group", "no-such-group"], 1),
    ],
    ids=lambda value: value[-1] if isinstance(value, list) else "",
)
def test_wrong_flags_are_named(make_daemon, args, status):
    assert args[-1] in make_daemon(args=args).refused(status)


def test_broken_override_is_skipped_and_reported(make_daemon):
    daemon = make_daemon()
    broken = daemon.folder / "overrides/broken"
    broken.mkdir(parents=True)
    (broken / "override.yaml").write_text("version: 1\nnmae: broken\n")
    daemon.overrides.append(broken.parent)
    listed = daemon.start().connect().call(list_overrides={})
    assert daemon.shipped in [override.name for override in listed.overrides]
    assert "override.yaml:2:1" in listed.problems[0]


def test_without_a_gpu_auto_says_why_it_chose_the_host(make_daemon):
    daemon = make_daemon(env={"CUDA_VISIBLE_DEVICES": ""})
    daemon.backend = "cuda"
    assert "cuda" in daemon.refused().lower()

    daemon.backend = "auto"
    status = daemon.start().connect().status()
    assert status.backend == "host"
    assert status.backend_reason


def test_broken_link_for_a_default_policy_is_refused(make_daemon):
    daemon = make_daemon()
    policy = Path(daemon.env["XDG_CONFIG_HOME"], "ovd/policy.yaml")
    policy.parent.mkdir(parents=True)
    policy.symlink_to("gone")
    assert "policy.yaml" in daemon.refused()
