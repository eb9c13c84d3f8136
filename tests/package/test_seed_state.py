"""What seed-state copies from a baked state folder, and what it leaves."""

import os

import pytest
from system import run

from harness import ROOT

SEED = ROOT / "packaging/seed-state"
DATABASES = ("denials/data.mdb", "proofs/data.mdb", "shapes/data.mdb")
KEPT = (*DATABASES, "cache/a", "cache/b", "sources/c/kernel.c")
# Root reads everything, unless it gives up the right to.
BOUND_BY_MODES = [] if os.geteuid() else ["setpriv", "--bounding-set=-all", "--inh-caps=-all"]


def write(folder, names, text):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def contents(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    return {str(path.relative_to(folder)): path.read_text() for path in files}


@pytest.fixture
def baked(tmp_path):
    left = ("events/data.mdb", "faults/data.mdb", "tmp/1/kernel.c", "lock")
    write(tmp_path / "baked", KEPT + left, "baked")
    run("chmod", "-R", "a=rX", tmp_path / "baked")
    yield tmp_path / "baked"
    run("chmod", "-R", "u+rwX", tmp_path / "baked")


@pytest.fixture
def state(tmp_path):
    return tmp_path / "state"


def seed(baked, state, status=0):
    return run(*BOUND_BY_MODES, SEED, baked, state, "echo", "started", status=status)


def test_a_new_state_gets_a_private_writable_copy(baked, state):
    assert seed(baked, state).stdout == "started\n"
    assert contents(state) == dict.fromkeys(KEPT, "baked")
    assert {path.stat().st_mode & 0o677 for path in state.rglob("*")} == {0o600}


def test_what_the_state_has_is_left_alone(baked, state):
    own = ("denials/data.mdb", "cache/a", "tmp/seed/model.pt")
    write(state, own, "own")
    seed(baked, state)
    assert contents(state) == dict.fromkeys(KEPT, "baked") | dict.fromkeys(own, "own")


def test_it_warns_when_baked_denials_stand_in_for_lost_ones(baked, state):
    write(state, ["events/data.mdb"], "own")
    assert "denials has gone" in seed(baked, state).stderr
    assert not seed(baked, state).stderr


def test_with_nothing_baked_it_only_runs_the_command(tmp_path, state):
    assert seed(tmp_path / "none", state).stdout == "started\n"
    assert not state.exists()


@pytest.mark.parametrize("closed", [".", "denials", "denials/data.mdb", "cache"])
def test_a_closed_folder_stops_the_start_and_can_be_mended(baked, state, closed):
    (baked / closed).chmod(0)
    refused = seed(baked, state, status=1)
    assert (refused.stdout, "seed-state: cannot" in refused.stderr) == ("", True)
    (baked / closed).chmod(0o555)
    seed(baked, state)
    assert contents(state) == dict.fromkeys(KEPT, "baked")


def test_a_cache_entry_that_cannot_be_copied_is_only_a_warning(baked, state):
    (baked / "cache/b").chmod(0)
    done = seed(baked, state)
    assert (done.stdout, "going on" in done.stderr) == ("started\n", True)
    assert set(contents(state)) == set(KEPT) - {"cache/b"}
