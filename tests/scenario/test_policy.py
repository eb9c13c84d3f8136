"""The policy file in a running daemon. The parser's details are in the unit tests."""

import signal

import pytest

from harness import wait_until, within
from harness.rms_norm import RmsNorm
from harness.wire import verdict

pytestmark = pytest.mark.warm_cache

BAN = """\
version: 1
rules:
  - name: short-rows
    match: {op: rms_norm, n: {max: 64}, dtype: [Float32, f16], backend: host}
    use: reference
"""
INVALID = {
    "key": (BAN.replace("use:", "uze:"), ":5:5: ", "uze"),
    "op": (BAN.replace("rms_norm", "rms_nrom"), ":4:17: ", "rms_nrom"),
    "attribute": (BAN.replace("dtype", "dtpye"), ":4:41: ", "dtpye"),
    "override": (BAN.replace("reference", "[rms_norm.hots]"), ":5:11: ", "rms_norm.hots"),
    "empty": ("", ":", "empty"),
}


def rule(client):
    return client.explain("n=64 dtype=f32").outcome.rule


def test_first_matching_rule_wins(start_daemon):
    rest = "  - {name: the-rest, match: {op: rms_norm}, first_call: wait, launch_timeout: 5s}\n"
    daemon = start_daemon(policy=BAN + rest)
    client = daemon.connect()
    banned, allowed = RmsNorm(client, (4, 64)).run(), RmsNorm(client, (4, 65)).run()
    assert (*verdict(banned), banned.rule) == ("reference", "policy", "short-rows")
    assert (*verdict(allowed), allowed.rule) == (daemon.shipped, "", "the-rest")
    assert client.explain("n=65").settings.launch_timeout_ms == 5000
    assert client.counters()["fallbacks"] == 0


@pytest.mark.serial
@pytest.mark.parametrize("save", ["rename", "in_place"])
def test_saved_file_takes_effect_within_a_second(start_daemon, save):
    daemon = start_daemon(policy="version: 1\n")
    call = RmsNorm(daemon.connect(), (4, 64))
    assert call.run(wait=True).served_by == daemon.shipped
    for text, expected in [(BAN, "reference"), ("version: 1\n", daemon.shipped)] * 2:
        (daemon.write_policy if save == "rename" else daemon.policy.write_text)(text)
        with within(1.5):
            wait_until(lambda expected=expected: call.run().served_by == expected, "the reload")


def test_invalid_or_deleted_file_leaves_the_old_policy(start_daemon):
    daemon = start_daemon(policy=BAN)
    client = daemon.connect()
    for text, position, word in INVALID.values():
        daemon.write_policy(text)
        wait_until(lambda word=word: word in client.status().policy.error, f"an error about {word}")
        assert client.status().policy.error.startswith(f"{daemon.policy}{position}")
        assert rule(client) == "short-rows"

    daemon.write_policy(BAN.replace("short-rows", "mended"))
    wait_until(lambda: rule(client) == "mended", "the mended policy")
    assert not client.status().policy.error

    daemon.policy.unlink()
    wait_until(lambda: client.status().policy.error, "an error about the missing file")
    assert rule(client) == "mended"


def test_reload_request_and_sighup(start_daemon):
    daemon = start_daemon(policy="version: 1\n")
    client = daemon.connect()
    # A write through a hard link in another folder is one that no folder watch sees.
    (daemon.folder / "elsewhere").mkdir()
    link = daemon.folder / "elsewhere/policy.yaml"
    link.hardlink_to(daemon.policy)

    link.write_text(BAN)
    assert client.call(reload_policy={}).rules == 1
    assert rule(client) == "short-rows"

    link.write_text("version: 1\n")
    daemon.process.send_signal(signal.SIGHUP)
    wait_until(lambda: not rule(client), "the reload")


def test_file_that_appears_at_the_default_path(daemon, client):
    assert not client.status().policy.path
    daemon.policy = daemon.folder / "xdg-config/ovd/policy.yaml"
    daemon.policy.parent.mkdir(parents=True)
    daemon.write_policy(BAN)
    wait_until(lambda: rule(client) == "short-rows", "the new file")
    assert client.status().policy.path == str(daemon.policy)


@pytest.mark.parametrize(("text", "position", "word"), INVALID.values(), ids=INVALID)
def test_invalid_policy_stops_a_start(make_daemon, text, position, word):
    daemon = make_daemon(policy=text)
    message = daemon.refused()
    assert f"{daemon.policy}{position}" in message
    assert word in message
    assert not daemon.socket.exists()


def test_missing_policy_stops_a_start(make_daemon):
    daemon = make_daemon()
    daemon.policy = daemon.folder / "polcy.yaml"
    assert str(daemon.policy) in daemon.refused()
