"""ovctl's status, explain, deny, policy and override list commands."""

import hashlib
import json
import platform
import re
import resource
import shutil
import statistics
import time
from datetime import datetime

import pytest

from harness import FAULTY, wait_until
from harness.overrides import flat_copy

MISSPELT = "version: 1\nrules:\n  - match: {op: rms_nrom}\n    use: reference\n"
USES_SPIN = "version: 1\ndefaults:\n  use: [spin.host]\n"


def seconds(text):
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ", text)
    return datetime.fromisoformat(text).timestamp()


def test_status(daemon):
    daemon.ovctl("run", "rms_norm", "--wait")
    status = daemon.ovctl.json("status")
    assert (status["backend"], status["pid"], status["health"]) == ("host", daemon.pid, "ok")
    assert (status["policy"]["path"], status["policy"]["error"]) == (None, None)
    assert status["driver"] is None
    assert re.search(r"\d+\.\d+", status["compiler"])
    assert status["counters"].items() >= {"requests": 1, "fallbacks": 0, "compiles": 1}.items()
    assert abs(seconds(status["started"]) - time.time()) < 600
    (executor,) = status["executors"]
    assert (executor["pid"], executor["device"]) == (daemon.child("ovd-executor").pid, "host0")

    text = daemon.ovctl().stdout
    assert re.search(rf"host0 .* idle +{executor['pid']}\b", text)
    assert re.search(r"^requests +1$", text, re.MULTILINE)
    assert re.search(rf"^on trial +{status['on_trial']}$", text, re.MULTILINE)


def test_explain(start_daemon):
    rule = {"name": "wide", "match": {"n": {"min": 9000}}, "use": "reference"}
    ovctl = start_daemon(policy={"defaults": {"launch_timeout": "750ms"}, "rules": [rule]}).ovctl

    answer = ovctl.json("explain", "rms_norm", "n=9000")
    assert [answer[key] for key in ("served_by", "reason", "rule")] == [
        "reference",
        "policy",
        "wide",
    ]
    assert (answer["shape"]["n"], answer["settings"]["launch_timeout_ms"]) == (9000, 750)

    answer = ovctl.json("explain", "rms_norm", "layout=strided")
    assert answer["rule"] is None
    first, *_, last = answer["candidates"]
    assert (first["name"], first["state"]) == ("rms_norm.host", "unsupported")
    assert (last["name"], last["state"]) == ("reference", "ready")

    text = ovctl("explain", "rms_norm", "layout=strided").stdout
    assert "launch_timeout 750ms" in text
    assert first["detail"] in text
    assert re.search(r"^would serve +reference$", text, re.MULTILINE)
    assert ovctl.json("status")["counters"]["compiles"] == 0


def test_explain_shows_every_setting_as_a_policy_has_it(start_daemon):
    given = {"trial_memory": "96MiB", "max_local_bytes": 48, "audit": "0.25%", "allow_ptx": "true"}
    ovctl = start_daemon(**given).ovctl
    fields = {"trial_memory_bytes": 96 << 20, "max_local_bytes": 48, "audit_ppm": 2500}
    fields |= {"allow_ptx": True, "allow_nondeterministic": False, "allow_slower": False}
    assert ovctl.json("explain", "rms_norm")["settings"].items() >= fields.items()
    text = ovctl("explain", "rms_norm").stdout
    for key, value in {**given, "allow_slower": "false", "run": "auto"}.items():
        assert f"{key} {value}" in text


def test_explain_shows_what_the_trial_measured(daemon):
    keys = ("rms_norm", "m=100", "n=256")
    assert daemon.ovctl.json("explain", *keys)["candidates"][0]["proof"] is None
    daemon.ovctl("run", *keys, "--wait")
    proof = daemon.ovctl.json("explain", *keys)["candidates"][0]["proof"]
    assert proof["tokens"] == [100, 65, 128]
    assert proof["gb_per_s"] == pytest.approx(proof["bytes"] / proof["kernel_us"] / 1000)
    text = daemon.ovctl("explain", *keys).stdout
    assert f"of rms_norm.host, at {proof['created']}\ncases        {proof['cases']}, at " in text
    assert f"{proof['token_counts']} token counts from 65 to 128; timed at 100\n" in text


def test_a_denial_from_add_to_rm(daemon):
    ovctl = daemon.ovctl
    assert ovctl.json("deny", "list") == []
    keys = ["n=128", "dtype=bfloat16"]
    added = ovctl.json("deny", "add", "rms_norm.host", *keys, "--for", "1h", "--note", "drift")
    assert (added.pop("warning"), added.pop("holders")) == (None, [])
    assert added["shape"] == {"n": 128, "dtype": "bf16"}
    assert (added["op"], added["reason"], added["detail"]) == ("rms_norm", "operator", "drift")
    assert seconds(added["expires"]) - seconds(added["created"]) in (3600, 3601)
    assert ovctl.json("deny", "list") == [added]
    assert ovctl.json("deny", "show", added["id"][:5]) == added
    assert ovctl("deny", "list").stdout.endswith("  n=128 dtype=bf16\n")

    assert added["id"] in ovctl("run", "rms_norm", *keys).stdout
    assert ovctl.json("deny", "list")[0]["hits"] == 1
    assert "f" * 16 in ovctl("deny", "rm", added["id"], "f" * 16, status=1).stderr
    assert ovctl.json("deny", "rm", added["id"])["removed"][0]["id"] == added["id"]
    assert added["id"] in ovctl("deny", "show", added["id"], status=1).stderr
    assert ovctl("deny", "list").stdout == "No denials.\n"


def test_deny_add_tells_bad_keys_from_an_unknown_override(shared_daemon):
    ovctl = shared_daemon.ovctl
    assert "no key 'rows'" in ovctl("deny", "add", "rms_norm.host", "rows=4", status=2).stderr
    assert "rms_norm.hots" in ovctl("deny", "add", "rms_norm.hots", status=1).stderr
    assert ovctl.json("deny", "list") == []


def test_a_change_that_is_not_on_disk_comes_with_a_warning(daemon):
    stored = daemon.ovctl.json("deny", "add", "rms_norm.host", "n=1")
    resource.prlimit(daemon.pid, resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
    done = daemon.ovctl("deny", "add", "rms_norm.host", "--json")
    added = json.loads(done.stdout)
    assert done.stderr == f"ovctl: warning: {added['warning']}\n"
    assert re.search(r"^health +degraded$", daemon.ovctl("status").stdout, re.MULTILINE)
    assert "warning: " in daemon.ovctl("deny", "rm", stored["id"]).stderr


def test_a_note_stays_text(daemon):
    note = 'é "%s" $(id)\x1b[2J\udcff'
    added = daemon.ovctl.json("deny", "add", "rms_norm.host", "--note", note)
    assert (added["detail"], added["shape"], added["expires"]) == ('é "%s" $(id)?[2J?', {}, None)
    assert added["detail"] in daemon.ovctl("deny", "show", added["id"]).stdout


def test_a_long_list_is_whole_and_oldest_first(daemon, client):
    first = [client.deny("rms_norm.host", f"n={n}") for n in range(300)]
    wait_until(lambda: time.time() > first[-1].created + 1.1, "a later second")
    last = client.deny("rms_norm.host", "m=1")
    assert client.call(list_denials={}).next, "the test needs more than a page"

    listed = daemon.ovctl.json("deny", "list")
    assert sorted(row["id"] for row in listed) == sorted(row.id for row in [*first, last])
    assert listed[-1]["id"] == last.id
    crowded = statistics.mode(row["id"][0] for row in listed)
    assert "give more digits" in daemon.ovctl("deny", "show", crowded, status=1).stderr
    daemon.stop()
    assert daemon.ovctl.json("deny", "list", "--state", daemon.state) == listed


def test_evidence_is_readable_with_and_without_the_daemon(start_daemon):
    daemon = start_daemon(faulty="compile_error")
    denial = daemon.ovctl.json("run", "rms_norm", "dtype=f32", "--wait")["denial"]
    live = daemon.ovctl("deny", "show", denial).stdout
    assert "the row does not fit in a tile" in live.partition("\nEvidence:\n")[2]
    assert denial in daemon.ovctl("deny", "list", "--state", daemon.state).stdout
    daemon.stop()
    assert daemon.ovctl("deny", "show", denial, "--state", "state").stdout == live


def test_a_mistyped_state_folder_is_not_an_empty_list(ovctl, tmp_path):
    assert "typo" in ovctl("deny", "list", "--state", "typo", status=1).stderr
    assert not (tmp_path / "typo").exists()


def test_policy_check(ovctl, tmp_path):
    (tmp_path / "good.yaml").write_text("version: 1\nrules:\n  - {match: {n: 1}, use: reference}\n")
    good = {"ok": True, "path": "good.yaml", "error": None, "rules": 1}
    good |= {"warnings": [], "compared": 0, "changes": None, "bans": 0, "lifts": 0}
    good["hash"] = hashlib.sha256((tmp_path / "good.yaml").read_bytes()).hexdigest()
    assert ovctl.json("policy", "check", "good.yaml") == good

    (tmp_path / "bad.yaml").write_text(MISSPELT)
    done = ovctl("policy", "check", "bad.yaml", status=1)
    assert re.match(r"bad\.yaml:3:17: .*rms_nrom", done.stderr)
    assert done.stdout == ""
    done = ovctl("policy", "check", "bad.yaml", "--json", status=1)
    answer = json.loads(done.stdout)
    assert not answer["ok"]
    assert answer["error"] == done.stderr.strip()
    assert not ovctl.json("policy", "check", "absent.yaml", status=1)["ok"]


def test_checks_borrow_the_folders_of_a_daemon_that_answers(start_daemon):
    daemon = start_daemon(faulty="spin")
    (daemon.folder / "new.yaml").write_text(USES_SPIN)
    check = ("policy", "check", "new.yaml")
    daemon.ovctl(*check)
    daemon.ovctl("override", "check", "spin.host", "dtype=f32", "--arch", platform.machine())
    daemon.ovctl(*check, "--overrides", FAULTY / "fault.host", status=1)

    daemon.freeze()
    assert "spin.host" in daemon.ovctl(*check, status=1, timeout=10).stderr
    daemon.ovctl(*check, "--overrides", FAULTY / "fault.host", "--overrides", FAULTY / "spin.host")


def test_a_daemons_deleted_folder_does_not_spoil_a_check(make_daemon, tmp_path):
    daemon = make_daemon(policy={})
    daemon.overrides.append(flat_copy(FAULTY / "spin.host", tmp_path / "spin"))
    daemon.start()
    shutil.rmtree(tmp_path / "spin")
    assert daemon.ovctl.json("policy", "check", daemon.policy)["ok"]


def test_policy_reload(start_daemon):
    daemon = start_daemon(policy={})
    daemon.write_policy({"rules": [{"match": {"n": 1}, "use": "reference"}]})
    assert "in force, with 1 rule." in daemon.ovctl("policy", "reload").stdout

    daemon.write_policy(MISSPELT)
    error = daemon.ovctl("policy", "reload", status=1).stderr.strip()
    assert error.startswith(f"{daemon.policy}:3:17: ")
    status = daemon.ovctl.json("status")
    assert (status["policy"]["error"], status["health"]) == (error, "degraded")
    assert daemon.ovctl("status").stdout.count(error) == 1


def test_override_list(shared_daemon, ovctl, tmp_path):
    shipped = {row["name"]: row for row in shared_daemon.ovctl.json("override", "list")}
    assert shipped["rms_norm.host"].items() >= {"op": "rms_norm", "backend": "host"}.items()

    flat_copy(FAULTY / "spin.host", tmp_path / "mine/spin")
    (tmp_path / "mine/broken").mkdir()
    (tmp_path / "mine/broken/override.yaml").write_text("version: 1\nnmae: x\n")
    done = ovctl("override", "list", "--overrides", "mine")
    assert re.search(r"^rms_norm\.host .*\(shipped\)", done.stdout, re.MULTILINE)
    assert re.search(r"^spin\.host .*mine/spin", done.stdout, re.MULTILINE)
    assert re.search(r"warning: .*nmae", done.stderr)
