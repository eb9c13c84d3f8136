"""ovctl's command line, exit statuses and output streams."""

import os
import re
import subprocess
import time

import pytest

from harness import BUILD

COMMANDS = [
    *("status", "run", "explain", "deny list", "deny show", "deny add", "deny rm"),
    *("deny repro", "fault list", "fault clear", "clients", "policy check", "policy reload"),
    *("override list", "override new", "override check"),
]
NEED_A_DAEMON = [
    *("", "status", "run rms_norm", "explain rms_norm", "deny list", "deny show abcd"),
    *("deny add rms_norm.host", "deny rm abcd", "deny repro abcd bug", "policy reload"),
    *("override list", "fault list", "fault clear abcd", "fault clear --all", "clients"),
]


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(ovctl, command):
    text = ovctl(*command.split(), "--help").stdout
    assert text.startswith(f"Usage: ovctl {command} ")
    assert ovctl("help", *command.split()).stdout == text
    assert f"\n  {command} " in ovctl("--help").stdout


@pytest.mark.parametrize("command", ["run", "explain"])
@pytest.mark.parametrize(
    ("op", "scalars"),
    [("rms_norm", ["eps"]), ("rms_norm_backward", []), ("grouped_gemm", []), ("prenorm_gemm", [])],
)
def test_help_gives_the_defaults_that_apply(shared_daemon, command, op, scalars):
    ovctl = shared_daemon.ovctl
    section = ovctl("help", command).stdout.partition(f"Keys of {op},")[2].partition("\n\n")[0]
    defaults = dict(re.findall(r"^  (\w+)=(\S+)", section, re.MULTILINE))
    shape = ovctl.json(command, op)["shape"]
    assert set(defaults) == {*shape, *scalars}
    assert all(
        defaults[key] == str(value) or defaults[key][0] == "(" for key, value in shape.items()
    )


def test_version(ovctl):
    assert re.fullmatch(r"ovctl \d+\.\d+\.\d+\n", ovctl("--version").stdout)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("stats", "unknown command 'stats'"),
        ("run", "needs OP"),
        ("run layer_norm", "unknown op 'layer_norm'"),
        ("run rms_norm rows=4", "no key 'rows'"),
        ("run rms_norm dtype=f64", "'f64' is not one of"),
        ("run rms_norm m=-1", "'-1' is not a whole number"),
        ("run rms_norm 64", "'64' is not KEY=VALUE"),
        ("run rms_norm m=1 m=2", "given twice"),
        ("run rms_norm --seed x", "--seed: 'x'"),
        ("run rms_norm --in a", "--in and --out go together"),
        ("run rms_norm --out a", "--in and --out go together"),
        ("run rms_norm --in a --out b rows=4", "no key 'rows'"),
        ("run rms_norm --in a --out b eps=small", "'small' is not a number"),
        ("run rms_norm --in a --out b --seed 1", "--seed"),
        ("explain rms_norm dtype=f16 weight=bf16", "tensor 'weight'"),
        ("deny add rms_norm.host --for soon", "--for: 'soon'"),
        ("override check rms_norm.host rows=4", "no key 'rows'"),
        ("override check rms_norm.cuda --arch hopper", "--arch: 'hopper'"),
        ("override check rms_norm.cuda --arch sm_90 --device 0", "not with --device"),
        ("override check rms_norm.host --call call.json m=1", "not with keys"),
        ("override new mine", "needs NAME OP"),
        ("override new mine layer_norm", "unknown op 'layer_norm'"),
        ("override new mine rms_norm --backend rocm", "--backend: 'rocm'"),
        ("deny repro", "needs ID [DIR]"),
        ("fault clear", "either ids or --all"),
        ("fault clear abcd --all", "either ids or --all"),
    ],
)
def test_wrong_usage_needs_no_daemon(ovctl, line, message):
    done = ovctl("--json", *line.split(), status=2)
    assert message in done.stderr
    assert done.stdout == ""


def test_an_empty_argument_is_not_a_wildcard(ovctl):
    assert "empty" in ovctl("deny", "show", "", status=2).stderr


@pytest.mark.parametrize("line", NEED_A_DAEMON)
def test_no_daemon(ovctl, line):
    done = ovctl(*line.split(), "--json", status=3)
    assert ovctl.env["OVD_SOCKET"] in done.stderr
    assert done.stdout == ""


def test_the_socket_option_beats_the_environment(ovctl, shared_daemon):
    assert ovctl.json("--socket", shared_daemon.socket)["pid"] == shared_daemon.pid
    assert ovctl.json("status", f"--socket={shared_daemon.socket}")["pid"] == shared_daemon.pid


def test_a_frozen_daemon_is_a_failure_and_no_hang(daemon):
    daemon.freeze()
    for line in NEED_A_DAEMON:
        done = daemon.ovctl(*line.split(), "--timeout", "100ms", status=1, timeout=4)
        assert "Use --timeout" in done.stderr
    started = time.monotonic()
    daemon.ovctl("run", "rms_norm", status=1, timeout=15)
    assert time.monotonic() - started >= 5


def test_arguments_cannot_drive_the_terminal(ovctl):
    assert "'?[2J?x?'" in ovctl("run", "\x1b[2J\nx\udcff", status=2).stderr


def test_a_failed_write_is_a_failure(shared_daemon):
    def status_into(stdout):
        command = [BUILD / "bin/ovctl", "status"]
        return subprocess.run(command, env=shared_daemon.env, stdout=stdout, stderr=subprocess.PIPE)

    with open("/dev/full", "w") as full:
        done = status_into(full)
    assert done.returncode == 1
    assert b"cannot write to standard output: No space" in done.stderr

    reader, writer = os.pipe()
    os.close(reader)
    done = status_into(writer)
    os.close(writer)
    assert (done.returncode, done.stderr) == (1, b"")
