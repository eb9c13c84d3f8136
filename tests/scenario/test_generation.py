"""The generation file: when its number changes, and that every daemon keeps to the same file."""

import contextlib
import fcntl
import grp
import mmap
import os
import stat
import struct
import subprocess
from pathlib import Path

import pytest

from harness import wait_until
from harness.leases import Holder
from harness.rms_norm import RmsNorm
from harness.wire import WireError

pytestmark = pytest.mark.warm_cache


def file_of(daemon):
    return Path(f"{daemon.socket}.generation")


@contextlib.contextmanager
def changes(holder, expected=True):
    before = holder.generation
    yield
    assert (holder.generation != before) == expected


def test_denials_change_it_before_their_replies(start_daemon):
    daemon = start_daemon(faulty="fault")
    holder = Holder(daemon.connect())
    client = holder.client
    with changes(holder, False):
        RmsNorm(client, (3, 64)).run(wait=True)
    with changes(holder):
        assert RmsNorm(client, (3, 64), magic=True).run().reason == "launch_fault"
    with changes(holder, False):
        assert RmsNorm(client, (3, 64)).run().reason == "launch_fault"
    with changes(holder):
        client.remove_denials()
    with changes(holder):
        client.deny(daemon.faulty)


def test_only_real_edits_change_it(make_daemon):
    daemon = make_daemon(faulty="fault")
    folder = daemon.copy_faulty()
    holder = Holder(daemon.start().connect())
    with changes(holder, False):
        daemon.change()
    with changes(holder):
        daemon.change(run="leased")
    with changes(holder):
        with open(folder / "kernel.c", "a") as source:
            source.write("/* edited */\n")
        daemon.change()
    with changes(holder, False):
        daemon.write_policy("version: 1\ndefaults: {run: sometimes}\n")
        assert "sometimes" in holder.client.call(reload_policy={}).error

    before = holder.generation
    daemon.write_policy({"defaults": {"run": "isolated"}})
    wait_until(lambda: holder.generation != before, "the saved policy to take effect")
    assert holder.client.explain().settings.run == "isolated"


@pytest.mark.parametrize("how", ["stop", "kill"])
def test_next_daemon_changes_the_same_file(daemon, how):
    holder = Holder(daemon.connect())
    with changes(holder, False):
        getattr(daemon, how)()
    with changes(holder):
        daemon.start()
    assert Holder(daemon.connect()).generation == holder.generation
    assert os.path.samestat(file_of(daemon).stat(), os.fstat(holder.generation_fd))
    assert file_of(daemon).stat().st_size == 8


def test_refused_daemon_leaves_it_alone(daemon, make_daemon):
    second = make_daemon()
    second.socket = daemon.socket
    with changes(Holder(daemon.connect()), False):
        second.refused()


def test_fresh_files_start_from_different_numbers(start_daemon):
    first, second = (Holder(start_daemon().connect()).generation for _ in range(2))
    assert 0 != first != second != 0


def test_clients_can_only_read_it(make_daemon):
    daemon = make_daemon(args=["--group", grp.getgrgid(os.getgid()).gr_name])
    daemon.wrapper = ["sh", "-c", 'umask 077 && exec "$@"', "sh"]
    holder = Holder(daemon.start().connect())
    assert fcntl.fcntl(holder.generation_fd, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
    assert stat.S_IMODE(file_of(daemon).stat().st_mode) == 0o640
    daemon.args = []
    assert stat.S_IMODE(file_of(daemon.restart()).stat().st_mode) == 0o600


def test_page_is_sealed_and_shows_the_daemons_end(daemon):
    holder = Holder(daemon.connect())
    fd = holder.open_page()
    for attempt in (lambda: os.ftruncate(fd, 0), lambda: os.pwrite(fd, b"0", 0)):
        with pytest.raises(PermissionError):
            attempt()
    page = mmap.mmap(fd, 20, prot=mmap.PROT_READ)
    holder.client.deny(daemon.shipped)
    assert struct.unpack("=Q8xI", page) == (holder.generation, daemon.pid)
    daemon.kill()
    assert struct.unpack("=Q8xI", page) == (holder.generation, 1 << 30)


@pytest.mark.parametrize("contents", [b"", b"abc", b"something else"])
def test_damaged_file_is_written_again(daemon, contents):
    holder = Holder(daemon.connect())
    before = holder.generation
    file_of(daemon).write_bytes(contents)
    holder.client.deny(daemon.shipped)
    number = os.pread(holder.open_page(), 8, 0)
    wait_until(lambda: file_of(daemon).read_bytes()[:8] == number, "the file to be written")
    assert holder.generation != before


def test_stop_voids_a_file_that_the_next_daemon_cannot_find(daemon):
    holder = Holder(daemon.connect())
    file_of(daemon).unlink()
    wait_until(file_of(daemon).exists, "a new file")
    with changes(holder):
        daemon.stop()


def assert_serves_without_leases(daemon, why, mend):
    client = daemon.connect()
    with pytest.raises(WireError, match=f"ERROR_SYSTEM.*generation: {why}"):
        Holder(client)
    assert "nothing can be leased" in client.status().problems[0]
    call = RmsNorm(client, (4, 64))
    assert call.run(wait=True).served_by == daemon.shipped

    mend()
    assert Holder(client).ask(call).route == "leased"
    assert not client.status().problems


def test_link_in_its_place_is_not_followed(make_daemon):
    daemon = make_daemon()
    notes = daemon.folder / "notes"
    notes.write_text("a year of notes")
    file_of(daemon).symlink_to(notes)
    assert_serves_without_leases(daemon.start(), "Too many levels", file_of(daemon).unlink)
    assert notes.read_text() == "a year of notes"


def test_no_room_for_it(make_daemon):
    daemon = make_daemon()
    volume = daemon.folder / "run"
    volume.mkdir()
    mount = 'mount -t tmpfs -o size=4k none "$0" && echo > "$0/filler" && exec "$@"'
    daemon.wrapper = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, volume]
    if subprocess.run([*daemon.wrapper, "true"], capture_output=True).returncode:
        pytest.skip("cannot mount a tmpfs here")
    daemon.socket = volume / "ovd.sock"
    daemon.spawn()
    wait_until(lambda: "is listening" in daemon.log(), "the daemon to start")
    daemon.socket = Path(f"/proc/{daemon.pid}/root{daemon.socket}")
    assert_serves_without_leases(daemon, "No space", (daemon.socket.parent / "filler").unlink)
