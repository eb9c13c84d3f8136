"""Bash completion, called as readline calls it."""

import re

import pytest
import usage
from system import run

from harness import BUILD, ROOT
from harness.daemon import private_environment

DRIVER = """
source "$0"
COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
_ovd "$1"
printf '%s\\n' "${COMPREPLY[@]}"
"""


@pytest.fixture
def complete(tmp_path):
    def offers(line):
        program, *words = re.findall(r"=|[^ =]+|(?<= )$", line)
        script = ROOT / "packaging/completion/ovd.bash"
        command = ("bash", "-c", DRIVER, script, BUILD / "bin" / program, *words)
        done = run(*command, cwd=tmp_path, env=private_environment(tmp_path))
        assert done.stderr == ""
        return set(done.stdout.splitlines()) - {""}

    return offers


def test_every_command_and_option_is_offered(complete):
    commands = usage.commands()
    assert complete("ovd ") == usage.options("ovd")
    assert complete("ovctl ") == {command.split()[0] for command in commands} | {"help"}
    for command in commands:
        assert command.split()[-1] in complete(f"ovctl {command}")
        assert complete(f"ovctl {command} --") == usage.options("ovctl", command)


@pytest.mark.parametrize(
    ("line", "offers"),
    [
        ("ovd --backend ", "auto cuda host"),
        ("ovd --busy-poll=o", "on off"),
        ("ovd --state ", "folder"),
        ("ovd --idle-exit ", ""),
        ("ovctl --timeout 1s --json pol", "policy"),
        ("ovctl help fault ", "list clear"),
        ("ovctl help run ", ""),
        ("ovctl policy check ", "folder file.yaml"),
        ("ovctl run rms", "rms_norm rms_norm_backward"),
        ("ovctl run --seed 3 grouped_gemm gr", "groups="),
        ("ovctl run rms_norm m=8 dtype=", "f32 f16 bf16"),
        ("ovctl explain rms_norm layout=s", "sliced strided"),
        ("ovctl run rms_norm --in fi", "file.yaml"),
        ("ovctl deny add rms_norm.host dt", "dtype="),
        ("ovctl deny repro 1234 ", "folder"),
        ("ovctl deny rm ", ""),
        ("ovctl override new mine pre", "prenorm_gemm"),
        ("ovctl status ", ""),
        ("ovctl nonsense ", ""),
    ],
)
def test_values(complete, tmp_path, line, offers):
    (tmp_path / "folder").mkdir()
    (tmp_path / "file.yaml").touch()
    assert complete(line) == set(offers.split())


def test_names_and_ids_come_from_the_daemon(complete, daemon):
    denial = daemon.ovctl.json("deny", "add", "rms_norm.host")
    assert complete(f"ovctl --socket {daemon.socket} deny rm 1234 ") == {denial["id"]}
    assert complete(f"ovctl deny add --socket={daemon.socket} rms_norm.h") == {"rms_norm.host"}
