"""Collects what the sanitizers report in a build with OVD_SANITIZE, from whichever process."""

import contextlib
import os
import tempfile
from pathlib import Path

from harness import BUILD

# A faulty override must die of its own signal, as it does in any other build.
LEAVE_SIGNALS = "handle_segv=0:handle_sigbus=0:handle_sigfpe=0"


def built_with_asan():
    return b"__asan_init" in (BUILD / "bin/ovd").read_bytes()


@contextlib.contextmanager
def report_folder():
    """Has every program that is started from now on report into the folder that this gives."""
    with tempfile.TemporaryDirectory(prefix="ovd-reports-") as folder:
        # In files, since the daemon survives a child's death and tests expect ovctl to fail.
        options = f"log_path={folder}/report:{LEAVE_SIGNALS}"
        os.environ["ASAN_OPTIONS"] = options
        os.environ["UBSAN_OPTIONS"] = f"{options}:print_stacktrace=1"
        yield Path(folder)


def take_reports(folder):
    """The reports since the last call, as one text."""
    text = ""
    for path in sorted(folder.iterdir()):
        text += f"---- {path.name}\n{path.read_text(errors='replace')}"
        path.unlink()
    return text
