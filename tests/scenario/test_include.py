"""An override that takes files from other folders, through `include` in its manifest."""

import shutil

import pytest

from harness import FAULTY, ROOT
from harness.overrides import files_in, flat_copy
from harness.rms_norm import RmsNorm
from harness.wire import verdict

NAME = "live_wrong.host"
SERVED = (NAME, "")
DENIED = ("reference", "wrong_result")


@pytest.fixture
def shared(tmp_path):
    """All of an override's files but its manifest, which is in the folder `mine` beside them."""
    shared, mine = flat_copy(FAULTY / NAME, tmp_path / "all/shared"), tmp_path / "all/mine"
    mine.mkdir()
    (shared / "override.yaml").rename(mine / "override.yaml")
    append(mine / "override.yaml", "include:\n  - ../shared\n")
    return shared


@pytest.fixture
def daemon(start_daemon, shared):
    settings = {"use": [NAME], "allow_slower": True, "audit": "100%", "first_call": "wait"}
    return start_daemon(args=["--overrides", shared.parent], **settings)


def append(path, text):
    path.write_text(path.read_text() + text)


def run(daemon, **options):
    return RmsNorm(daemon.connect(), (4, 32), **options).run()


def hash_of(ovctl, *options):
    listed = ovctl.json("override", "list", *options)
    return next(each["hash"] for each in listed if each["name"] == NAME)


def test_it_serves_and_has_the_hash_of_the_same_files_as_links(daemon, shared, tmp_path):
    assert verdict(run(daemon)) == SERVED
    assert not daemon.connect().status().problems

    linked = flat_copy(FAULTY / NAME, tmp_path / "linked")
    for path in shared.iterdir():
        (linked / path.name).unlink()
        (linked / path.name).symlink_to(path)
    assert hash_of(daemon.ovctl) == hash_of(daemon.ovctl, "--overrides", linked)


def test_an_absolute_folder(ovctl, shared, tmp_path):
    before = hash_of(ovctl, "--overrides", shared.parent)
    manifest = shared.with_name("mine").rename(tmp_path / "moved") / "override.yaml"
    manifest.write_text(manifest.read_text().replace("../shared", f"{shared}/"))
    assert hash_of(ovctl, "--overrides", manifest.parent) == before


def test_a_reload_sees_edits_and_only_new_code_lifts_a_live_denial(daemon, shared):
    assert verdict(run(daemon, magic=True)) == DENIED
    for added, expected in [("/* A comment. */\n", DENIED), ("int mended;\n", SERVED)]:
        before = hash_of(daemon.ovctl)
        append(shared / "kernel.h", added)
        daemon.ovctl("policy", "reload")
        assert hash_of(daemon.ovctl) != before
        assert verdict(run(daemon)) == expected


def test_a_lost_folder_leaves_the_last_good_version(daemon, shared):
    shutil.rmtree(shared)
    daemon.connect().call(reload_policy={})
    (problem,) = daemon.connect().status().problems
    assert "mine/override.yaml:8:5: include: " in problem
    assert "../shared: No such file" in problem
    assert verdict(run(daemon)) == SERVED


def test_copies_need_no_other_folder(daemon, shared, tmp_path):
    denial, original = run(daemon, magic=True).denial, hash_of(daemon.ovctl)
    shutil.rmtree(shared.parent)
    daemon.ovctl("deny", "repro", denial, "bug")
    expected = files_in(flat_copy(FAULTY / NAME, tmp_path / "flat"))
    for copy in (daemon.state / "sources" / original, daemon.folder / "bug/override"):
        assert files_in(copy) == expected
        assert hash_of(daemon.ovctl, "--overrides", copy) == original


def test_a_compiler_error_names_the_included_file(ovctl, shared):
    (shared / "kernel.h").write_text("\n#error planted\n")
    done = ovctl("override", "check", shared.with_name("mine"), "dtype=f32", "n=32", status=1)
    assert "kernel.h:2" in done.stdout + done.stderr


@pytest.mark.parametrize("source", sorted(ROOT.glob("kernels/ops/*/starter/*/override.yaml")))
def test_a_new_override_is_its_starter_made_flat(ovctl, source, tmp_path):
    op, backend = source.parents[2].name, source.parent.name
    made = ovctl.json("override", "new", "starter", op, "--backend", backend)
    expected = files_in(flat_copy(source.parent, tmp_path / "flat"))
    expected["override.yaml"] = expected["override.yaml"].replace(b": starter", b': "starter"')
    assert files_in(ovctl.cwd / made["path"]) == expected
