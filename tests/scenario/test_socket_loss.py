"""The socket, its lock, the generation file or their folder goes while the daemon runs."""

import os
import shutil
import socket
import stat
from pathlib import Path

import pytest

from harness import wait_until
from harness.leases import Holder, enrolled
from harness.users import NOBODY, needs_root
from harness.wire import Client

pytestmark = pytest.mark.warm_cache

FAILING = "will keep trying"


@pytest.fixture
def daemon(make_daemon):
    """Its socket is two folders down, and open to a group."""
    daemon = make_daemon(args=["--group", str(NOBODY if os.geteuid() == 0 else os.getgid())])
    daemon.socket = daemon.folder / "run/ovd/ovd.sock"
    (daemon.folder / "run").mkdir()
    (daemon.folder / "run").chmod(0o711)
    return daemon.start()


def paths_of(daemon):
    path = daemon.socket
    return {
        "socket": path,
        "lock": Path(f"{path}.lock"),
        "generation": Path(f"{path}.generation"),
        "folder": path.parent,
        "parent": path.parent.parent,
    }


def rights_of(daemon):
    infos = {name: path.lstat() for name, path in paths_of(daemon).items()}
    return {name: (info.st_mode, info.st_uid, info.st_gid) for name, info in infos.items()}


def remove(path):
    shutil.rmtree(path) if path.is_dir() else path.unlink()


def move_away(path):
    path.rename(f"{path}.old")


def await_log(daemon, words, count=1):
    wait_until(lambda: daemon.log().count(words) >= count, f"the log to say '{words}'")


def socket_events(client):
    return [event for event in client.call(list_events={}).events if event.kind == "socket"]


@pytest.mark.parametrize(
    ("damage", "name", "words"),
    [
        (remove, "socket", "listening there again"),
        (remove, "lock", "taken again"),
        (remove, "generation", "written again"),
        (move_away, "folder", "listening there again"),
        (remove, "parent", "listening there again"),
    ],
)
def test_puts_it_back_and_still_revokes(daemon, make_daemon, damage, name, words):
    holder, call = enrolled(daemon)
    lease = holder.ask(call, wait=True)
    rights = rights_of(daemon)
    damage(paths_of(daemon)[name])
    await_log(daemon, words)
    assert rights_of(daemon) == rights

    operator = daemon.connect()
    assert socket_events(operator)
    assert not operator.status().problems
    assert holder.generation == lease.generation == Holder(operator).generation
    operator.deny(daemon.shipped)
    answer = holder.ask(call)
    assert lease.generation != holder.generation == answer.generation
    assert answer.route == "declined"

    second = make_daemon()
    second.socket = daemon.socket
    assert "in use by another daemon" in second.refused()


def test_leaks_no_descriptor(daemon):
    client = daemon.connect()
    counts = []
    for turn in (1, 2):
        remove(daemon.socket.parent)
        await_log(daemon, "listening there again", turn)
        client.status()
        counts.append(daemon.descriptor_count())
    assert counts[0] == counts[1]


def test_file_in_the_way_is_kept_until_it_goes(daemon):
    client = daemon.connect()
    notes = daemon.folder / "notes"
    notes.write_text("a year of notes")
    notes.replace(daemon.socket)
    await_log(daemon, FAILING)
    assert "is not a socket" in client.status().problems[0]
    assert daemon.socket.read_text() == "a year of notes"

    daemon.socket.unlink()
    await_log(daemon, "listening there again")
    assert not daemon.connect().status().problems
    assert daemon.log().count(FAILING) == 1


def test_dead_socket_in_its_place_is_replaced(daemon):
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind(str(daemon.folder / "dead"))
    (daemon.folder / "dead").replace(daemon.socket)
    await_log(daemon, "listening there again")
    assert not daemon.connect().status().problems


@needs_root
@pytest.mark.parametrize("kind", ["folder", "link"])
def test_does_not_listen_in_another_users_folder(daemon, kind):
    folder, elsewhere = daemon.socket.parent, daemon.folder / "elsewhere"
    elsewhere.mkdir()
    daemon.freeze()
    remove(folder)
    folder.mkdir() if kind == "folder" else folder.symlink_to(elsewhere)
    os.lchown(folder, NOBODY, NOBODY)
    daemon.thaw()
    await_log(daemon, f"now belongs to user {NOBODY}")
    assert not list(folder.iterdir())

    move_away(folder)
    await_log(daemon, "listening there again")
    assert stat.S_IMODE(folder.stat().st_mode) == 0o750


def displace(daemon, make_daemon, *names):
    """Starts a second daemon in its place, while it is frozen."""
    daemon.freeze()
    for name in names:
        remove(paths_of(daemon)[name])
    second = make_daemon()
    second.socket = daemon.socket
    return second.start()


@pytest.mark.parametrize("names", [["folder"], ["socket", "lock"]])
@pytest.mark.parametrize("noticed", [False, True])
def test_leaves_a_second_daemons_files_alone(daemon, make_daemon, names, noticed):
    client = daemon.connect()
    second = displace(daemon, make_daemon, *names)
    holder = Holder(second.connect())
    generation = holder.generation
    inodes = [path.stat().st_ino for path in paths_of(second).values()]
    if noticed:
        daemon.thaw()
        await_log(daemon, f"in use by another daemon (pid {second.pid})")
        client.deny(daemon.shipped)
    daemon.stop()
    assert [path.stat().st_ino for path in paths_of(second).values()] == inodes
    assert holder.generation == generation
    assert not socket_events(second.connect())


def test_comes_back_when_the_second_daemon_goes(daemon, make_daemon):
    second = displace(daemon, make_daemon, "socket", "lock")
    holder = Holder(second.connect())
    generation = holder.generation
    daemon.thaw()
    await_log(daemon, FAILING)
    second.kill()
    await_log(daemon, "listening there again")
    with Client(daemon.socket) as client:
        assert client.status().pid == daemon.pid
    assert holder.generation != generation
