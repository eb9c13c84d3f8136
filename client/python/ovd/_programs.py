"""The commands of a pip installation, which exec the real programs."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn


def environment() -> dict[str, str]:
    """For ovd's programs, which then find NVRTC among this Python's packages."""
    folders = filter(None, [os.environ.get("OVD_CUDA_PATH"), *map(str, sys.path)])
    return {**os.environ, "OVD_CUDA_PATH": os.pathsep.join(dict.fromkeys(folders))}


def _exec(name: str) -> NoReturn:
    # Python ignores these two, and an ignored signal stays ignored across exec.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    os.execve(Path(__file__).with_name("bin") / name, [name, *sys.argv[1:]], environment())


def ovd() -> NoReturn:
    _exec("ovd")


def ovctl() -> NoReturn:
    _exec("ovctl")


def ovd_run() -> NoReturn:
    _exec("ovd-run")
