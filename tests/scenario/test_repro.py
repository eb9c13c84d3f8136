"""ovctl deny repro: the folder that it writes shows the failure again, with no daemon."""

import json
import shutil
import subprocess

import numpy as np
import pytest
from safetensors.numpy import save_file

from harness import BUILD, FAULTY, MAGIC, MAGIC_BOUND, both_backends
from harness.ovctl import Ovctl
from harness.overrides import files_in, flat_copy
from harness.rms_norm import RmsNorm

pytestmark = pytest.mark.warm_cache


def replay(ovctl, command, status=1):
    done = subprocess.run(
        command, shell=True, cwd=ovctl.cwd, env=ovctl.env, capture_output=True, text=True
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout


def deny_on_trial(daemon, *keys):
    return daemon.ovctl.json("run", "rms_norm", "dtype=f32", *keys, "--wait")["denial"]


@both_backends
def test_it_replays_the_exact_call_on_the_files_as_they_were(start_daemon, backend, tmp_path):
    folder = flat_copy(FAULTY / f"gap_write.{backend}", tmp_path / "mine")
    before = files_in(folder)
    daemon = start_daemon(args=["--overrides", folder], use=[f"gap_write.{backend}"])
    # No keys can ask for this: gaps in y alone.
    views = {"y": {"strides": (77, 1), "offset": 1}}
    outcome = RmsNorm(daemon.connect(), (24, 64), eps=1 / 3, views=views).run(wait=True)
    assert outcome.reason == "stray_write"
    shutil.rmtree(folder)

    ovctl, bug = daemon.ovctl, daemon.folder / "bug"
    answer = ovctl.json("deny", "repro", outcome.denial[:6], "bug")
    assert (answer["id"], answer["live"]) == (outcome.denial, False)
    assert sorted(answer["files"]) == sorted(path.name for path in bug.iterdir())
    assert files_in(bug / "override") == before
    denial = ovctl.json("deny", "show", outcome.denial)
    assert json.loads((bug / "denial.json").read_text())["detail"] == denial["detail"]
    call = json.loads((bug / "call.json").read_text())
    assert {
        "name": "y",
        "dtype": "f32",
        "sizes": [24, 64],
        "strides": [77, 1],
        "offset": 4,
    } in call["tensors"]
    assert call["scalars"]["eps"] == pytest.approx(1 / 3, rel=1e-7)
    assert "y: f32 [24 64], strides [77 1], offset 4" in ovctl("deny", "show", denial["id"]).stdout

    daemon.stop()
    bug.rename(daemon.folder / "moved")
    (shape,) = json.loads(replay(ovctl, "moved/repro.sh --json"))["shapes"]
    assert (shape["result"], shape["detail"]) == ("stray_write", denial["detail"])

    kernel = next(daemon.folder.glob("moved/override/kernel.c*"))
    kernel.write_text(kernel.read_text().replace("i < Y_STRIDE", "i < N"))
    with open(daemon.folder / "moved/policy.yaml", "a") as policy:
        policy.write("rules: [{match: {op: rms_norm}, allow_slower: true}]\n")
    replay(ovctl, "moved/repro.sh", status=0)


@pytest.mark.parametrize(
    ("faulty", "keys", "reason", "words"),
    [
        ("always_spin", "n=64", "launch_timeout", "after 250ms"),
        ("compile_error", "n=4096", "compile_error", "does not fit in a tile"),
        ("planner_crash", "m=3", "planner_fault", "planner"),
    ],
)
def test_it_works_from_the_state_folder_with_the_denials_settings(
    start_daemon, faulty, keys, reason, words
):
    daemon = start_daemon(faulty=faulty, launch_timeout="250ms", audit="0.5%", max_local_bytes=8)
    denial = deny_on_trial(daemon, keys)
    daemon.stop()
    text = daemon.ovctl("deny", "repro", denial, "bug", "--state", daemon.state).stdout
    assert text.endswith("\ncommand      bug/repro.sh\n")
    report = replay(daemon.ovctl, "bug/repro.sh")
    assert f"result       {reason}\n" in report
    assert words in report


def test_paths_stay_text(start_daemon, tmp_path):
    odd = '-it\'s $(touch made) `touch made` "é" a=b; *:%s\\\n'
    programs = tmp_path / odd / "bin"
    shutil.copytree(BUILD / "bin", programs)
    (programs.parent / "share").symlink_to(BUILD / "share")
    daemon = start_daemon(faulty="overrun")
    ovctl = Ovctl(daemon.env, daemon.folder, programs)
    command = ovctl.json("deny", "repro", deny_on_trial(daemon, "n=64"), "--", odd)["command"]
    assert "stray_write" in replay(ovctl, command)
    assert not list(daemon.folder.rglob("made"))


@both_backends
def test_a_live_denial_is_replayed_on_the_users_tensors(start_daemon):
    daemon = start_daemon(faulty="live_wrong", audit="100%")
    outcome = RmsNorm(daemon.connect(), (8, 64), eps=0.25, magic=True).run(wait=True)
    assert outcome.reason == "wrong_result"
    ovctl = daemon.ovctl
    assert ovctl.json("deny", "show", outcome.denial)["live"]
    assert "client's own data" in ovctl("deny", "show", outcome.denial).stdout
    text = ovctl("deny", "repro", outcome.denial, "bug").stdout
    assert "client's own data" in text
    assert text.endswith(" bug/repro.sh INPUTS.safetensors\n")
    assert " eps=0.25 " in (daemon.folder / "bug/repro.sh").read_text()

    x = np.ones((8, 64), np.float32)
    save_file({"x": x}, daemon.folder / "plain.safetensors")
    x[0, 0] = x[-1, 0] = MAGIC
    save_file({"x": x}, daemon.folder / "my data.safetensors")
    ovctl.env["TMPDIR"] = str(daemon.folder / "bug")
    assert "wrong_result" in replay(ovctl, "bug/repro.sh 'my data.safetensors'")
    assert f"by    {daemon.faulty}" in replay(ovctl, "bug/repro.sh plain.safetensors", status=0)
    replay(ovctl, "bug/repro.sh", status=2)
    assert not list(daemon.folder.glob("bug/tmp.*"))


def test_a_live_replay_has_the_keys_that_choose_outputs(start_daemon):
    daemon = start_daemon(faulty="gemm_fault")
    ones = np.ones((2, 8, 8), np.float32)
    tensors = {"a": ones[0], "b": ones, "offs": np.array([MAGIC_BOUND, 8], np.int32)}
    save_file(tensors, daemon.folder / "in")
    keys = ("accumulate=yes", "b_layout=column", "--wait")
    denial = daemon.ovctl.json("run", "grouped_gemm", "--in", "in", "--out", "out", *keys)["denial"]
    daemon.ovctl("deny", "repro", denial, "bug")
    report = replay(daemon.ovctl, "bug/repro.sh in")
    assert all(words in report for words in (*keys[:2], "launch_fault"))


def test_what_it_refuses_leaves_everything_as_it_was(start_daemon):
    daemon = start_daemon(faulty="overrun")
    ovctl, folder = daemon.ovctl, daemon.folder
    denial = deny_on_trial(daemon, "n=64")

    def refusal(*args):
        return ovctl("deny", "repro", *args, status=1).stderr

    banned = ovctl.json("deny", "add", "rms_norm.host")["id"]
    assert "added by an operator" in refusal(banned, "bug")
    assert "no denial has the id" in refusal("nonesuch", "bug")

    (folder / "used").mkdir()
    (folder / "used/call.json").write_text("mine")
    assert "not empty" in refusal(denial, "used")
    assert "not a folder" in refusal(denial, "used/call.json")
    assert files_in(folder / "used") == {"call.json": b"mine"}

    (folder / "empty").mkdir()
    (kept,) = (daemon.state / "sources").iterdir()
    (kept / "extra.h").touch()
    assert "have changed" in refusal(denial, "empty")
    (kept / "extra.h").unlink()
    ovctl("deny", "repro", denial, "empty")

    shutil.rmtree(kept)
    assert str(kept) in refusal(denial, "bug")
    assert not (folder / "bug").exists()
