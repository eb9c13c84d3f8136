"""ovctl's output fits a terminal of any width, and loses nothing by it."""

import re
import subprocess
import unicodedata
from collections import Counter

import pytest

from harness.leases import enrolled
from harness.rms_norm import RmsNorm
from harness.terminal import Terminal

WIDTHS = (40, 60, 80, 120)
NOTE = "長い行でずれる" * 12 + " e\u0301te\u0301" * 30 + " /" + "path/" * 30
COMMANDS = [
    "status",
    "top --once",
    "events",
    "shapes",
    "clients",
    "fault list",
    "deny list",
    "deny add {override} --dry-run",
    "deny show {ban}",
    "deny show {failure}",
    "explain rms_norm",
    "explain grouped_gemm m=65..128",
    "override list",
    "policy check other.yaml",
    "explain rms_norm rows=1",
    "help",
    "help run",
    "help override check",
]


def width(line):
    marks = sum(bool(unicodedata.combining(letter)) for letter in line)
    return len(line) - marks + sum(unicodedata.east_asian_width(letter) in "WF" for letter in line)


def shown(daemon, columns, *args):
    with Terminal(daemon.ovctl, *args, columns=columns) as terminal:
        terminal.finish()
    return terminal.shown.replace("\r\n", "\n")


def letters(text):
    return Counter(re.sub(r"[\s\\]", "", text))


def test_every_command_fits_and_loses_nothing(start_daemon):
    daemon = start_daemon(faulty="unwritten_tail", run="leased")
    failure = RmsNorm(daemon.connect(), (4, 66)).run(wait=True).denial
    ban = daemon.ovctl.json("deny", "add", daemon.shipped, "n=7", "--note", NOTE)["id"]
    for fault in (0, 719):
        holder, call = enrolled(daemon)
        holder.record(holder.ask(call, wait=True), fault=fault)
    holder.client.close()
    (daemon.folder / "other.yaml").write_text("version: 1\ndefaults: {use: [rms_norm.host]}")

    for command in COMMANDS:
        args = command.format(ban=ban, failure=failure, override=daemon.faulty).split()
        piped = daemon.ovctl(*args, status=None)
        for columns in WIDTHS:
            text = shown(daemon, columns, *args)
            assert max(map(width, text.splitlines())) <= columns, text
            assert not any(unicodedata.combining(line[0]) for line in text.split())
            if command != "status":  # its counts move
                assert not letters(piped.stdout + piped.stderr) - letters(text), text
            for whole in (ban, failure):
                assert text.count(whole) == piped.stdout.count(whole)
        if args[0] not in ("help", "status"):
            assert shown(daemon, 2000, *args) == piped.stdout + piped.stderr


def test_lines_are_filled_by_columns_and_not_by_bytes(daemon):
    note = "e\u0301" * 47 + " " + "行" * 23
    text = shown(daemon, 60, "deny", "add", daemon.shipped, "--note", note)
    assert f"\ndetail       {note.split()[0]}\n{'':13}{note.split()[1]}\n" in text


@pytest.mark.parametrize("columns", [20, *WIDTHS])
def test_a_wrapped_shape_is_one_command_to_a_shell(shared_daemon, columns):
    keys = ["n=" + ",".join(map(str, range(1000, 1030))), "round_before_weight=yes"]
    text = shown(shared_daemon, columns, "explain", "rms_norm", *keys)
    assert max(map(width, text.splitlines())) <= columns
    shape = re.search(r"\nshape\s+(.*?)\ntaken as", text, re.S)[1]
    words = subprocess.check_output(["sh", "-ec", f"echo {shape}"], text=True)
    assert words.strip() == shared_daemon.ovctl.json("explain", "rms_norm", *keys)["keys"]


def test_live_view_shows_whole_rows_within_the_screen(daemon, client):
    for n in range(1, 11):
        RmsNorm(client, (100, n)).run(reference=True)
    with Terminal(daemon.ovctl, "top", "--interval", "1h", lines=12, columns=60) as terminal:
        terminal.wait_for("m=65..128")
        terminal.type("q")
        assert terminal.finish() == 0
    picture = re.sub(r"\033\[[?\d]*\w", "", terminal.shown)
    assert picture.count("\n") < 12
    assert max(map(width, picture.splitlines())) <= 60
    assert picture.count("\nrms_norm ") == picture.count("dtype=f32") > 1
