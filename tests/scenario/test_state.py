"""The state folder: others' files in it, damage to it, and its loss under a running daemon."""

import fcntl
import os
import shutil
import signal
import socket

import pytest

from harness import wait_until
from harness.leases import enrolled
from harness.rms_norm import RmsNorm

REBUILDABLE = ("proofs", "events", "shapes")
HASH = "0123456789abcdef" * 2


def write(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"the user's {name}")


def assert_kept(folder, names):
    assert [(folder / name).read_text() for name in names] == [f"the user's {n}" for n in names]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def ban(daemon, n):
    """Gives the reply's warning."""
    request = {"override": daemon.shipped, "keys": [f"n={n}"]}
    return daemon.connect().call(add_denial=request).warning


def bans(daemon):
    return sorted(denial.shape[0].number for denial in daemon.connect().denials())


def count_on_disk(daemon):
    done = daemon.ovctl("--json", "deny", "list", "--state", daemon.state, status=None)
    return done.stdout.count('"operator"')


def state_events(daemon):
    return [event for event in daemon.ovctl.json("events") if event["kind"] == "state"]


def assert_serves(daemon, n=64):
    assert RmsNorm(daemon.connect(), (4, n)).run(wait=True).served_by == daemon.shipped


def overwrite(path):
    """All but the two pages that LMDB looks at when it opens a file."""
    with open(path, "r+b") as file:
        file.seek(2 * os.sysconf("SC_PAGESIZE"))
        file.write(b"\xa5" * (path.stat().st_size - file.tell()))


def test_a_users_files_are_left_alone(make_daemon):
    daemon = make_daemon(args=["--cache-limit", "1KiB"])
    names = [
        *("tmp/ckpt/model.pt", "tmp/1700000000000/source/a.c", "tmp/ovd-compile-1-00000000/a"),
        *(f"cache/{HASH}", f"cache/{HASH}.new", "cache/notes", f"sources/{HASH}/a.c"),
        *("denials/notes", "events/log.txt", "notes"),
    ]
    write(daemon.state, names)
    link = daemon.state / "cache" / HASH[::-1]
    link.symlink_to(daemon.state / "notes")
    assert_serves(daemon.start())
    client = daemon.connect()
    wait_until(lambda: client.counters()["cache_evictions"], "ovd's own entries to be trimmed")
    daemon.restart().stop()
    assert_kept(daemon.state, names)
    assert link.is_symlink()


def test_a_failed_start_does_not_trim_the_cache(daemon):
    assert_serves(daemon)
    cache = daemon.state / "cache"
    daemon.stop()
    entries = set(cache.iterdir())
    assert entries
    # Storing a new ban wakes the scheduler, even while a failed start is being undone.
    daemon.write_policy({"deny": [{"override": daemon.shipped}]})
    with socket.create_server(("127.0.0.1", 0)) as taken:
        daemon.args += ["--cache-limit", "1B", "--http", f"127.0.0.1:{taken.getsockname()[1]}"]
        assert "address already in use" in daemon.refused()
    assert set(cache.iterdir()) == entries


@pytest.mark.parametrize("kind", ["link", "file"])
def test_a_users_tmp_need_not_be_a_folder(make_daemon, kind):
    daemon = make_daemon()
    daemon.state.mkdir()
    if kind == "link":
        (daemon.folder / "elsewhere").mkdir()
        (daemon.state / "tmp").symlink_to(daemon.folder / "elsewhere")
    names = ["tmp/model.pt" if kind == "link" else "tmp"]
    write(daemon.state, names)
    assert_serves(daemon.start())
    daemon.restart()
    assert_kept(daemon.state, names)


def test_its_own_leftovers_are_removed(start_daemon):
    daemon = start_daemon(faulty="unroll")
    client = daemon.connect()
    RmsNorm(client, (2, 64)).run(wait=True)
    RmsNorm(client, (2, 32768)).run()
    daemon.child("cc1")
    entry = wait_until(lambda: list(daemon.state.glob("cache/" + "?" * 32)), "an entry")[0]
    daemon.kill()
    scratch = next(daemon.state.glob("tmp/*/source")).parent
    shutil.copytree(scratch, scratch.with_name("86400123456789"))  # as release 0.1.0 named it
    half_written = shutil.copy(entry, f"{entry}.new")
    daemon.start()
    assert not list(daemon.state.glob("tmp/*"))
    assert (os.path.exists(half_written), entry.exists()) == (False, True)


@pytest.mark.parametrize("store", ["denials", "faults"])
def test_a_damaged_vital_store_is_refused_until_it_is_moved_away(daemon, store):
    ban(daemon, 1)
    daemon.stop()
    overwrite(daemon.state / store / "data.mdb")
    overwrite(daemon.state / "events/data.mdb")
    before = contents(daemon.state)
    refusal = daemon.refused()
    assert f"{daemon.state / store} is damaged" in refusal
    assert "move it away" in refusal
    if store == "denials":
        offline = daemon.ovctl("deny", "list", "--state", daemon.state, status=1)
        assert refusal.removeprefix("ovd: ") in offline.stderr
    assert contents(daemon.state) == before

    (daemon.state / store).rename(daemon.folder / "moved")
    assert bans(daemon.start()) == ([] if store == "denials" else [1])


def test_another_kinds_database_is_refused(daemon):
    ban(daemon, 1)
    daemon.stop()
    for store, other, files in (
        ("denials", "proofs", "data.*"),
        ("denials", "events", "data.mdb"),
        ("denials", "faults", "data.*"),
        ("faults", "denials", "data.*"),
    ):
        kept = shutil.copytree(daemon.state / store, daemon.folder / "kept")
        for file in (daemon.state / other).glob(files):
            shutil.copy(file, daemon.state / store)
        refusal = daemon.refused()
        assert f"is a database of {other}, not of {store}" in refusal
        assert "witness" not in refusal
        shutil.rmtree(daemon.state / store)
        kept.rename(daemon.state / store)
    assert bans(daemon.start()) == [1]


@pytest.mark.parametrize(
    ("store", "emptied"), [("denials", "denials"), ("faults", "faults"), ("denials", "*")]
)
def test_an_emptied_folder_is_refused(daemon, store, emptied):
    daemon.stop()
    for file in daemon.state.glob(f"{emptied}/data.*"):
        file.unlink()
    before = contents(daemon.state)
    refusal = daemon.refused()
    assert f"{daemon.state / store} is damaged: data.mdb is missing" in refusal
    assert "move it away" in refusal
    assert contents(daemon.state) == before


@pytest.mark.parametrize("store", ["denials", "faults"])
def test_a_removed_folder_is_told_of_once(daemon, store):
    daemon.stop()
    shutil.rmtree(daemon.state / store)
    daemon.start().restart()
    assert [event["subject"] for event in state_events(daemon)] == [store]
    assert f"{daemon.state / store} has gone since the last start" in daemon.log()


@pytest.mark.parametrize("how", ["folders made", "crashed", "seeded"])
def test_a_first_start_is_no_loss(daemon, make_daemon, how):
    ban(daemon, 1)
    daemon.stop()
    new = make_daemon()
    if how == "seeded":
        for store in ("denials", "proofs", "shapes"):
            shutil.copytree(daemon.state / store, new.state / store)
    else:
        for store in ("denials", "events") if how == "folders made" else ("denials",):
            (new.state / store).mkdir(parents=True)
    if how == "crashed":
        write(new.state, ["lock", "denials/ovd-draft.tmp"])
    assert (bans(new.start()), state_events(new)) == ([1] if how == "seeded" else [], [])


def test_a_stalled_store_does_not_hold_up_the_policy(make_daemon):
    daemon = make_daemon(run="leased", env={"UV_THREADPOOL_SIZE": "1"}).start()
    holder, call = enrolled(daemon)
    assert holder.ask(call, wait=True).route == "leased"
    with open(f"/proc/{daemon.child('ovd-planner').pid}/environ", "rb") as environment:
        assert b"UV_THREADPOOL_SIZE=1" in environment.read().split(b"\0")

    folder = os.open(daemon.state / "events", os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        daemon.change(launch_timeout="9s")  # its event cannot be written
        daemon.write_policy({"deny": [{"override": daemon.shipped}]})
        wait_until(lambda: holder.ask(call).route == "declined", "the policy's ban")
    finally:
        os.close(folder)


def test_damaged_rebuildable_stores_are_set_aside(daemon):
    assert_serves(daemon)
    ban(daemon, 1)
    for _ in range(4):
        daemon.stop()
        for store in REBUILDABLE:
            overwrite(daemon.state / store / "data.mdb")
        daemon.start()
    assert sorted(event["subject"] for event in state_events(daemon)) == sorted(REBUILDABLE)
    for store in REBUILDABLE:
        assert f"{daemon.state / store} is damaged" in daemon.log()
        assert len(list((daemon.state / store).glob("ovd-damaged-*"))) == 3
    assert_serves(daemon)
    assert (bans(daemon), list(daemon.connect().status().problems)) == ([1], [])


def test_a_file_in_a_rebuildable_stores_place_is_kept_and_reported(make_daemon):
    daemon = make_daemon()
    write(daemon.state, ["proofs"])
    assert_serves(daemon.start())
    assert "proofs are held in memory only" in daemon.connect().status().problems[0]
    assert_kept(daemon.state, ["proofs"])


def remove(path):
    """At once, so that the daemon cannot fill a folder while it is being emptied."""
    gone = path.rename(path.with_name("gone"))
    # A write that is under way can still add a file.
    shutil.rmtree(gone, ignore_errors=True) if gone.is_dir() else gone.unlink()


def replace_by_copy(path):
    moved = path.rename(path.with_name("moved"))
    if moved.is_dir():
        shutil.copytree(moved, path, dirs_exist_ok=True)
    else:
        shutil.copy(moved, path)


LOSSES = {
    "state removed": (remove, ""),
    "state renamed": (lambda path: path.rename(path.with_name("moved")), ""),
    "state replaced": (replace_by_copy, ""),
    "denials removed": (remove, "denials"),
    "data removed": (remove, "denials/data.mdb"),
    "data replaced": (replace_by_copy, "denials/data.mdb"),
    "data emptied": (lambda path: os.truncate(path, 0), "denials/data.mdb"),
    "data overwritten": (overwrite, "denials/data.mdb"),
    "lock removed": (remove, "lock"),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_a_ban_after_a_loss_reaches_the_disk_with_all_before_it(daemon, make_daemon, loss):
    ban(daemon, 1)
    ban(daemon.restart(), 2)
    harm, name = LOSSES[loss]
    harm(daemon.state / name)
    assert RmsNorm(daemon.connect(), (4, 1)).run(wait=True).reason == "operator"
    assert not ban(daemon, 3)

    second = make_daemon()
    second.state = daemon.state
    assert "in use by another daemon" in second.refused()
    daemon.kill()
    assert bans(daemon.start()) == [1, 2, 3]


def test_a_removed_state_comes_back_unasked_and_compiles_work(daemon):
    ban(daemon, 1)
    remove(daemon.state)
    wait_until(lambda: count_on_disk(daemon) == 1, "the denials to be written anew")
    wait_until(lambda: "denials" in [e["subject"] for e in state_events(daemon)], "the event")
    assert_serves(daemon)
    wait_until(lambda: list(daemon.state.glob("cache/*")), "code to be cached")


def test_a_removed_state_comes_back_at_a_stop(daemon):
    ban(daemon, 1)
    remove(daemon.state)
    assert bans(daemon.restart()) == [1]


def test_a_state_that_another_daemon_took_is_left_to_it(daemon, make_daemon):
    ban(daemon, 1)
    daemon.freeze()
    remove(daemon.state)
    second = make_daemon()
    second.state = daemon.state
    ban(second.start(), 2)
    before = contents(daemon.state / "denials")
    daemon.thaw()
    assert f"in use by another daemon (pid {second.pid})" in ban(daemon, 3)
    assert contents(daemon.state / "denials") == before

    second.stop()
    client = daemon.connect()
    wait_until(lambda: not client.status().problems, "the folder to be taken back")
    assert bans(daemon.restart()) == [1, 2, 3]


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stopped"])
def test_the_stores_child_is_replaced(daemon, how):
    def signal_child():
        ban(daemon, 1)
        return [os.kill(child.pid, how) for child in daemon.children("ovd-store")]

    wait_until(signal_child, "the store's child")
    assert not ban(daemon, 2)
    daemon.kill()
    assert bans(daemon.start()) == [1, 2]


def test_losing_its_sources_in_a_compile_is_not_an_overrides_fault(make_daemon):
    daemon = make_daemon()
    armed = daemon.folder / "armed"
    compiler = daemon.folder / "cc"
    compiler.write_text(f'#!/bin/sh\nwhile [ -e "{armed}" ]; do sleep 0.01; done\nexec cc "$@"\n')
    compiler.chmod(0o755)
    daemon.env["OVD_CC"] = str(compiler)
    call = RmsNorm(daemon.start().connect(), (4, 64))
    armed.touch()
    request = call.send(wait=True)
    daemon.child("cc")
    shutil.rmtree(daemon.state / "tmp")
    armed.unlink()
    call.finish(request)
    assert call.client.denials() == []
    wait_until(lambda: call.run().served_by == daemon.shipped, "the override to serve")
