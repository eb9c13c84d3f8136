"""What is done to the state folder, the socket and the generation file. See disruptions.py."""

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


def _spoil_databases(stage):
    """Gives whether the denials were among them."""
    spoilt = [
        name
        for name in DATABASES
        for file, times in (("data.mdb", [1, 1, 4]), ("data.witness", [0, 0, 1]))
        for _ in range(stage.random.choice(times))
        if damage.spoil(stage.state / name / file, stage.random)
    ]
    return "denials" in spoilt


def _ids_on_disk(stage):
    """Reads a copy, so that looking changes nothing for the daemon."""
    copy = stage.daemon.folder / "copy"
    shutil.rmtree(copy, ignore_errors=True)
    with contextlib.suppress(FileNotFoundError, shutil.Error):
        shutil.copytree(stage.state / "denials", copy / "denials")
    listing = stage.daemon.ovctl("deny", "list", "--state", copy, status=None)
    return set(listing.stdout.split())


def _start_as_operator(stage, remedies):
    """It may refuse once over each of these databases, which is removed and perhaps restored."""
    while refusal := stage.try_start():
        named = [name for name in remedies if f"{stage.daemon.state}/{name}" in refusal]
        assert named, f"the daemon refuses to start:\n{refusal}"
        assert "move" in refusal.lower(), f"the refusal does not say what to do:\n{refusal}"
        print(f"refused: {refusal}", end="")
        shutil.rmtree(stage.state / named[0])
        if restore := remedies.pop(named[0]):
            restore(stage)


def _see_repaired(stage):
    """The daemon must put every ban back on disk: at its next write, unasked, or as it stops."""
    stage.audit()
    stage.free_disk()
    prompt = stage.random.choice(["write", "wait", "stop"] if stage.stormy else ["write", "wait"])
    print(f"repair by: {prompt}")
    if prompt == "stop":
        stage.daemon.stop()
        stage.start()
        return
    if prompt == "write":
        assert not stage.ban_any().warning
    if prompt == "wait" or not stage.stormy:
        # The offline list goes by the date alone.
        stored = {denial.id for denial in stage.audit() if not (denial.expires or denial.source)}
        due = stored & stage.ledger.due()
        wait_until(lambda: stage.idle(0.05) or due <= _ids_on_disk(stage), "the bans to be saved")
    if stage.stormy:
        stage.daemon.kill()
        # Nothing has shown that the other databases were repaired yet.
        _start_as_operator(stage, {"faults": None})
        stage.reconnect()


def damage_state(stage):
    stage.ban_any()
    spoilt = _spoil_databases(stage)
    _see_repaired(stage)
    return spoilt


def remove_state(stage):
    stage.ban_any()
    stage.make_work()
    damage.remove(stage.state)
    _see_repaired(stage)
    return True


def remove_parts_of_state(stage):
    stage.ban_any()
    stage.make_work()
    for part in stage.random.sample(PARTS, 5):
        damage.remove(stage.state / part)
        stage.idle(stage.random.uniform(0, 0.02))
    _see_repaired(stage)
    return True


def _put_copy_back(stage):
    shutil.copytree(stage.daemon.folder / "backup", stage.state / "denials")


def _import_export(listed, stage):
    """On another socket, so that no client is served before the bans are back."""
    daemon, began = stage.daemon, time.monotonic_ns()
    socket, daemon.socket = daemon.socket, daemon.folder / "spare.sock"
    _start_as_operator(stage, {"faults": None})
    daemon.ovctl("--socket", daemon.socket, "import", "export.txt")
    daemon.stop()
    daemon.socket = socket
    # An import goes by the date alone, and skips what seems to have expired.
    date = time.time() + stage.clock.wall_s
    stage.ledger.note_removed([denial.id for denial in listed if 0 < denial.expires < date], began)


def damage_stopped_state(stage):
    """The daemon must start with every ban, or refuse. The test then does as an operator would."""
    stage.free_disk()
    stage.ban_any()
    restore = _put_copy_back
    if stage.random.random() < 0.5:
        # What the daemon learns after the export is not in it.
        stage.ledger.begin_doubt()
        stage.daemon.ovctl("export", "export.txt")
        restore = partial(_import_export, stage.audit())
    stage.random.choice([stage.daemon.stop, stage.daemon.kill])()
    shutil.rmtree(stage.daemon.folder / "backup", ignore_errors=True)
    shutil.copytree(stage.state / "denials", stage.daemon.folder / "backup")
    spoilt = _spoil_databases(stage)
    _start_as_operator(stage, {"faults": None, "denials": restore})
    stage.reconnect()
    return spoilt


def _listens(daemon):
    with contextlib.suppress(FileNotFoundError, ConnectionRefusedError), Client(daemon.socket):
        return True
    return False


def remove_socket(stage):
    """With its folder, the generation file goes too."""
    socket = stage.daemon.socket
    with stage.revoking():
        damage.remove(stage.random.choice([socket, socket.parent, socket.parent]))
    wait_until(lambda: _listens(stage.daemon), "the daemon to listen again")
    return True


def damage_generation(stage):
    path = stage.daemon.socket.with_name(f"{stage.daemon.socket.name}.generation")
    with stage.revoking():
        if stage.random.random() < 0.3:
            damage.remove(path)
        else:
            damage.spoil(path, stage.random)
        if stage.stormy and stage.random.random() < 0.5:
            stage.daemon.kill()
            stage.start()
    return True
