"""Overrides that are added, edited, broken and removed under a running daemon."""

import shutil
import signal

import pytest

from harness import FAULTY, wait_until
from harness.overrides import flat_copy
from harness.rms_norm import Bystander, RmsNorm
from harness.wire import verdict

SIZES = (4, 64)
MANIFEST = "version: 1\nname: mine\nop: rms_norm\nbackend: host\nsource: kernel.c\npriority: 200\n"


def write_override(folder, kernel_from="shared/sound"):
    flat_copy(FAULTY / "spin.host", folder)
    shutil.copy(FAULTY / kernel_from / "kernel.c", folder / "kernel.c")
    (folder / "override.yaml").write_text(MANIFEST)


def append(path, text):
    path.write_text(path.read_text() + text)


def hashes(client):
    return {override.name: override.hash for override in client.call(list_overrides={}).overrides}


def run(client):
    return verdict(RmsNorm(client, SIZES).run(wait=True))


@pytest.fixture
def mine(tmp_path):
    return tmp_path / "mine"


@pytest.fixture
def start(start_daemon, tmp_path):
    return lambda **settings: start_daemon(
        args=["--overrides", tmp_path], allow_slower=True, **settings
    )


def test_new_override_serves_after_a_reload(start, mine):
    daemon = start()
    client = daemon.connect()
    write_override(mine)
    assert run(client) == (daemon.shipped, "")
    daemon.ovctl("policy", "reload")
    assert run(client) == ("mine", "")
    assert not client.status().problems
    assert f"override mine added: {mine}" in daemon.log()


def test_one_save_of_the_policy_can_name_a_new_override(start, mine):
    daemon = start()
    client = daemon.connect()
    write_override(mine)
    daemon.write_policy({"defaults": {"use": "mine", "allow_slower": True}})
    wait_until(lambda: run(client) == ("mine", ""), "the new override")


def test_sighup_rescans_under_the_shipped_policy(start_daemon, tmp_path, mine):
    daemon = start_daemon(args=["--overrides", tmp_path])
    client = daemon.connect()
    write_override(mine)
    daemon.process.send_signal(signal.SIGHUP)
    wait_until(lambda: "mine" in hashes(client), "the new override")


def test_each_version_has_its_own_fate(start, mine):
    write_override(mine)
    daemon = start(use="mine")
    client = daemon.connect()
    assert run(client) == ("mine", "")
    sound = hashes(client)

    append(mine / "kernel.c", "#error a slip\n")
    daemon.ovctl("policy", "reload")
    assert hashes(client)["mine"] != sound["mine"]
    assert run(client) == ("reference", "compile_error")

    compiles = client.counters()["compiles"]
    write_override(mine)
    daemon.ovctl("policy", "reload")
    assert hashes(client) == sound
    assert run(client) == ("mine", "")
    assert client.counters()["compiles"] == compiles


def test_edited_planner_plans_afresh(start, mine):
    write_override(mine)
    daemon = start(use="mine")
    client = daemon.connect()
    assert run(client) == ("mine", "")
    header = mine / "plan.h"
    header.write_text(header.read_text().replace("== OVD_F32", "== OVD_F16"))
    daemon.ovctl("policy", "reload")
    assert run(client) == ("reference", "unsupported")


@pytest.mark.parametrize("whole_folder", [False, True])
def test_removed_override_stops_serving(start, tmp_path, mine, whole_folder):
    write_override(mine)
    daemon = start()
    client = daemon.connect()
    assert run(client) == ("mine", "")
    shutil.rmtree(tmp_path if whole_folder else mine)
    daemon.ovctl("policy", "reload")
    assert run(client) == (daemon.shipped, "")
    assert "mine" not in hashes(client)
    assert any(str(tmp_path) in problem for problem in client.status().problems)


def test_removed_override_stays_while_the_policy_names_it(start, mine):
    write_override(mine)
    daemon = start(use="mine")
    client = daemon.connect()
    shutil.rmtree(mine)
    assert "unknown override 'mine'" in daemon.ovctl("policy", "reload", status=1).stderr
    assert run(client) == ("mine", "")
    daemon.change(use="auto")
    assert run(client) == (daemon.shipped, "")


@pytest.mark.parametrize("use", ["auto", "mine"])
def test_broken_manifest_leaves_the_last_good_version(start, mine, use):
    write_override(mine)
    daemon = start(use=use)
    client = daemon.connect()
    good = hashes(client)
    append(mine / "override.yaml", "prority: 1\n")
    for _ in range(2):
        message = daemon.ovctl("policy", "reload", status=1).stderr
        assert f"{mine}/override.yaml:7:1: unknown key 'prority'" in message
        assert "mine stays as it last loaded" in message
        assert hashes(client) == good
        assert run(client) == ("mine", "")
    assert daemon.log().count("prority") == 1

    (mine / "override.yaml").write_text(MANIFEST + "description: mended\n")
    daemon.ovctl("policy", "reload")
    assert hashes(client) != good
    assert not client.status().problems


def test_broken_manifest_does_not_hold_up_a_rollback(start, mine):
    write_override(mine)
    daemon = start(use="mine")
    client = daemon.connect()
    (mine / "override.yaml").write_text("version: [")
    daemon.write_policy({"defaults": {"use": "reference"}})
    wait_until(lambda: run(client) == ("reference", "policy"), "the rollback")
    assert f"{mine}/override.yaml" in client.status().policy.error


def test_new_override_that_is_broken_is_only_a_problem(start, mine):
    daemon = start()
    client = daemon.connect()
    write_override(mine)
    (mine / "kernel.c").unlink()
    daemon.ovctl("policy", "reload")
    (problem,) = client.status().problems
    assert "'kernel.c' is not a file in this folder" in problem
    assert run(client) == (daemon.shipped, "")


def test_invalid_policy_holds_back_new_overrides(start, mine):
    daemon = start()
    client = daemon.connect()
    write_override(mine)
    daemon.write_policy({"defaults": {"uze": "mine"}})
    daemon.ovctl("policy", "reload", status=1)
    assert "mine" not in hashes(client)


@pytest.mark.parametrize("change", ["edit", "remove"])
def test_running_call_is_blamed_on_the_version_that_it_began_with(start, mine, change):
    write_override(mine, "spin.host")
    daemon = start(launch_timeout="2s", audit="0%")
    client = daemon.connect()
    call = RmsNorm(client, SIZES)
    request = call.start_spinning()
    if change == "edit":
        write_override(mine)
    else:
        shutil.rmtree(mine)
    assert not client.call(reload_policy={}).error
    call.finish(request)
    assert [(d.override, d.reason) for d in client.denials()] == [("mine", "launch_timeout")]
    assert run(client) == ("mine" if change == "edit" else daemon.shipped, "")


def test_call_that_waits_for_a_compile_moves_to_the_new_version(start, mine):
    write_override(mine, "unroll.host")
    daemon = start(use="mine", compile_timeout="10m")
    client = daemon.connect()
    call = RmsNorm(client, (2, 32768))
    request = call.send(wait=True)
    wait_until(lambda: client.status().compiling, "the endless compile")
    write_override(mine)
    daemon.ovctl("policy", "reload")
    assert verdict(call.finish(request)) == ("mine", "")


def test_callers_get_right_answers_through_many_edits(start, mine):
    write_override(mine)
    daemon = start(use="mine")
    client = daemon.connect()
    with Bystander(daemon) as bystander:
        for edit in range(5):
            append(mine / "kernel.c", f"/* {edit} */\n")
            daemon.ovctl("policy", "reload")
            assert run(client) == ("mine", "")
    verdicts = {verdict(outcome) for outcome in bystander.outcomes}
    assert verdicts <= {("mine", ""), ("reference", "pending")}
    assert not client.denials()
