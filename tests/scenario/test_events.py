"""ovctl events."""

import json
import os
import signal
import subprocess

from harness import PATIENCE_S, both_backends, wait_until
from harness.leases import enrolled
from harness.rms_norm import RmsNorm
from harness.users import NOBODY, acting_as, needs_root, start_with_group


def kinds(daemon):
    return [event["kind"] for event in daemon.ovctl.json("events")]


@both_backends
def test_denials_restarts_and_reloads(start_daemon):
    daemon = start_daemon(faulty="fault")
    client = daemon.connect()
    denial = RmsNorm(client, (3, 64), magic=True).run(wait=True).denial
    client.remove_denials()
    daemon.change(launch_timeout="3s")
    daemon.write_policy("version: 1\nrules: 7\n")
    daemon.ovctl("policy", "reload", status=1)

    events = daemon.ovctl.json("events")
    assert [(event["kind"], event["subject"]) for event in events] == [
        ("start", None),
        ("executor_restart", client.welcome.devices[0].name),
        ("denial", denial),
        ("denial_removed", denial),
        ("reload", str(daemon.policy)),
        ("reload_failed", str(daemon.policy)),
    ]
    assert "launch_fault" in events[2]["message"]
    assert "policy.yaml:2:" in events[5]["message"]


def test_they_outlive_the_daemon_and_tell_a_crash_from_a_stop(daemon):
    daemon.restart()
    daemon.connect().deny(daemon.shipped, note="the last before the crash")
    stored = daemon.state / "events/data.mdb"
    wait_until(lambda: b"before the crash" in stored.read_bytes(), "the event to be written")
    # Its pages are written before its commit, which the next event has to wait for.
    daemon.connect().deny(daemon.shipped, "n=1", note="one more")
    wait_until(lambda: b"one more" in stored.read_bytes(), "the next event to be written")
    daemon.kill()
    daemon.start()
    found = kinds(daemon)
    assert found[:4] == ["start", "stop", "start", "denial"]
    assert found[-2:] == ["crash", "start"]


def test_only_the_latest_are_kept(daemon, client):
    for first in range(1, 1101, 100):
        keys = ([f"n={n}"] for n in range(first, first + 100))
        sent = [client.send(add_denial={"override": daemon.shipped, "keys": k}) for k in keys]
        for request in sent:
            client.result(request)
    events = daemon.restart().ovctl.json("events")
    assert len(events) == 1024
    assert "for n=79," in events[0]["message"]


def test_a_note_stays_one_line_of_text(daemon, client):
    client.deny(daemon.shipped, note='a\nb \x1b[2J "%s"')
    assert daemon.ovctl("events").stdout.splitlines()[1].endswith('a?b ?[2J "%s"')


def test_following_goes_through_a_restart_and_ends_with_its_reader(daemon):
    command = [daemon.programs / "ovctl", "events", "--follow", "--json"]
    with subprocess.Popen(command, env=daemon.env, stdout=subprocess.PIPE) as follower:
        try:

            def next_kind():
                return json.loads(follower.stdout.readline())["kind"]

            assert next_kind() == "start"
            daemon.connect().deny(daemon.shipped)
            assert next_kind() == "denial"
            daemon.restart()
            assert [next_kind(), next_kind()] == ["stop", "start"]
            follower.stdout.close()
            assert follower.wait(PATIENCE_S) == 0
        finally:
            if follower.poll() is None:
                os.kill(follower.pid, signal.SIGKILL)


@needs_root
def test_fault_reports_are_not_shown_to_other_users(make_daemon):
    daemon = start_with_group(make_daemon, NOBODY)
    holder, call = enrolled(daemon)
    holder.record(holder.ask(call, wait=True), fault=719)
    holder.client.close()
    assert kinds(daemon) == ["start", "fault"]
    with acting_as(NOBODY, NOBODY):
        guest = daemon.connect()
    assert [event.kind for event in guest.call(list_events={}).events] == ["start"]


def test_a_state_folder_is_read_with_no_daemon(daemon, client, ovctl):
    client.deny(daemon.shipped, "n=77", note="drifts")
    RmsNorm(client, (100, 64)).run(reference=True)
    events, exported = daemon.ovctl.json("events"), daemon.ovctl("export", "-").stdout
    assert "rms_norm m=100 n=64" in exported
    assert "drifts" in exported
    daemon.stop()

    *earlier, last = ovctl.json("events", "--state", daemon.state)
    assert (earlier, last["kind"]) == (events, "stop")
    assert "drifts" in ovctl("events", "--state", daemon.state).stdout
    answer = ovctl.json("export", "saved.txt", "--state", daemon.state)
    assert (answer["denials"], answer["shapes"]) == (1, 1)
    assert (ovctl.cwd / "saved.txt").read_text() == exported


def test_denials_are_exported_from_a_folder_whose_shapes_are_damaged(daemon, client, ovctl):
    client.deny(daemon.shipped, note="drifts")
    RmsNorm(client, (100, 64)).run(reference=True)
    daemon.stop()
    stored = daemon.state / "shapes/data.mdb"
    stored.write_bytes(b"\xa5" * stored.stat().st_size)
    done = ovctl("export", "-", "--state", daemon.state)
    assert "drifts" in done.stdout
    assert "no shapes were exported" in done.stderr


def test_a_folder_that_holds_no_state_is_refused(ovctl, tmp_path):
    (tmp_path / "saved.txt").write_text("kept")
    for command in (["events"], ["export", "saved.txt"]):
        assert "nowhere" in ovctl(*command, "--state", "nowhere", status=1).stderr
    assert (tmp_path / "saved.txt").read_text() == "kept"
    assert not (tmp_path / "nowhere").exists()
    assert "not with --state" in ovctl("events", "--follow", "--state", ".", status=2).stderr
