"""The commands and options that the built programs say they have."""

import re

from system import run

from harness import BUILD


def help_of(program, command=""):
    return run(BUILD / "bin" / program, *command.split(), "--help").stdout


def commands():
    rows = help_of("ovctl").split("Commands:\n")[1].split("\n\n")[0].splitlines()
    return [re.split(r" [^a-z]", row.strip())[0] for row in rows]


def options(program, command=""):
    return set(re.findall(r"^ +(--[\w-]+)", help_of(program, command), re.MULTILINE))
