"""Disruptions of the state folder, the socket and the generation file. See disruptions.py."""

import contextlib
import shutil
import time
from functools import partial

from chaos import damage
from harness import wait_until
from harness.wire import Client

DATABASES = ["denials", "proofs", "faults", "events", "shapes"]
PARTS = [*DATABASES, "denials/data.mdb", "denials/data.witness"]
PARTS += ["sources", "cache", "jobs", "tmp", "lock"]


def _corrupt_databases(run):
    """Returns whether the denials were among them."""
    corrupted = [
        name
        for name in DATABASES
        for file, times in (("data.mdb", [1, 1, 4]), ("data.witness", [0, 0, 1]))
        for _ in range(run.random.choice(times))
        if damage.corrupt(run.state / name / file, run.random)
    ]
    return "denials" in corrupted


def _ids_on_disk(run):
    """Reads a copy, so that looking changes nothing for the daemon."""
    copy = run.daemon.folder / "copy"
    shutil.rmtree(copy, ignore_errors=True)
    with contextlib.suppress(FileNotFoundError, shutil.Error):
        shutil.copytree(run.state / "denials", copy / "denials")
    listing = run.daemon.ovctl("deny", "list", "--state", copy, status=None)
    return set(listing.stdout.split())


def _start_as_operator(run, remedies):
    """It may refuse once over each of these databases, which is removed and perhaps restored."""
    while refusal := run.try_start():
        named = [name for name in remedies if f"{run.daemon.state}/{name}" in refusal]
        assert named, f"the daemon refuses to start:\n{refusal}"
        assert "move" in refusal.lower(), f"the refusal does not say what to do:\n{refusal}"
        print(f"refused: {refusal}", end="")
        shutil.rmtree(run.state / named[0])
        if restore := remedies.pop(named[0]):
            restore(run)


def _check_repair(run):
    """The daemon must put every ban back on disk: at its next write, unasked, or as it stops."""
    run.audit()
    run.free_disk()
    prompt = run.random.choice(
        ["write", "wait", "stop"] if run.with_restarts else ["write", "wait"]
    )
    print(f"repair by: {prompt}")
    if prompt == "stop":
        run.daemon.stop()
        run.start()
        return
    if prompt == "write":
        assert not run.ban_any().warning
    if prompt == "wait" or not run.with_restarts:
        # The offline list goes by the date alone.
        stored = {denial.id for denial in run.audit() if not (denial.expires or denial.source)}
        due = stored & run.checker.due()
        wait_until(lambda: run.idle(0.05) or due <= _ids_on_disk(run), "the bans to be saved")
    if run.with_restarts:
        run.daemon.kill()
        # Nothing has shown that the other databases were repaired yet.
        _start_as_operator(run, {"faults": None})
        run.reconnect()


def damage_state(run):
    run.ban_any()
    corrupted = _corrupt_databases(run)
    _check_repair(run)
    return corrupted


def remove_state(run):
    run.ban_any()
    run.make_work()
    damage.remove(run.state)
    _check_repair(run)
    return True


def remove_parts_of_state(run):
    run.ban_any()
    run.make_work()
    for part in run.random.sample(PARTS, 5):
        damage.remove(run.state / part)
        run.idle(run.random.uniform(0, 0.02))
    _check_repair(run)
    return True


def _put_copy_back(run):
    shutil.copytree(run.daemon.folder / "backup", run.state / "denials")


def _import_export(listed, run):
    """On another socket, so that no client is served before the bans are back."""
    daemon, began = run.daemon, time.monotonic_ns()
    socket, daemon.socket = daemon.socket, daemon.folder / "spare.sock"
    _start_as_operator(run, {"faults": None})
    daemon.ovctl("--socket", daemon.socket, "import", "export.txt")
    daemon.stop()
    daemon.socket = socket
    # An import goes by the date alone, and skips what seems to have expired.
    date = time.time() + run.clock.wall_s
    run.checker.note_removed([denial.id for denial in listed if 0 < denial.expires < date], began)


def damage_stopped_state(run):
    """The daemon must start with every ban, or refuse. The test then does as an operator would."""
    run.free_disk()
    run.ban_any()
    restore = _put_copy_back
    if run.random.random() < 0.5:
        # What the daemon learns after the export is not in it.
        run.checker.begin_unsaved()
        run.daemon.ovctl("export", "export.txt")
        restore = partial(_import_export, run.audit())
    run.random.choice([run.daemon.stop, run.daemon.kill])()
    shutil.rmtree(run.daemon.folder / "backup", ignore_errors=True)
    shutil.copytree(run.state / "denials", run.daemon.folder / "backup")
    corrupted = _corrupt_databases(run)
    _start_as_operator(run, {"faults": None, "denials": restore})
    run.reconnect()
    return corrupted


def _listens(daemon):
    with contextlib.suppress(FileNotFoundError, ConnectionRefusedError), Client(daemon.socket):
        return True
    return False


def remove_socket(run):
    """With its folder, the generation file goes too."""
    socket = run.daemon.socket
    with run.revoking():
        damage.remove(run.random.choice([socket, socket.parent, socket.parent]))
    wait_until(lambda: _listens(run.daemon), "the daemon to listen again")
    return True


def damage_generation(run):
    path = run.daemon.socket.with_name(f"{run.daemon.socket.name}.generation")
    with run.revoking():
        if run.random.random() < 0.3:
            damage.remove(path)
        else:
            damage.corrupt(path, run.random)
        if run.with_restarts and run.random.random() < 0.5:
            run.daemon.kill()
            run.start()
    return True
