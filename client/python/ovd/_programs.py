"""The `ovd` and `ovctl` commands of a pip installation, which exec the real programs."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn


def _exec(name: str) -> NoReturn:
    # Python ignores these two, and an ignored signal stays ignored across exec.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    os.execv(Path(__file__).with_name("bin") / name, [name, *sys.argv[1:]])


def ovd() -> NoReturn:
    _exec("ovd")


def ovctl() -> NoReturn:
    _exec("ovctl")
