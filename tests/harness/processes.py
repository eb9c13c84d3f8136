"""The process tree, as /proc shows it."""

import contextlib
import ctypes
import os
import sys
from pathlib import Path
from typing import NamedTuple

PR_SET_CHILD_SUBREAPER = 36
# How this process's command line starts. That of a pytest-xdist worker does not name pytest.
OWN_COMMAND = " ".join(sys.orig_argv)[:40].strip()


class Process(NamedTuple):
    pid: int
    name: str
    state: str
    parent: int
    session: int


def find(pid):
    """None if there is no such process."""
    try:
        head, _, tail = Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(")")
    except (FileNotFoundError, ProcessLookupError):
        return None
    state, parent, _, session = tail.split()[:4]
    return Process(int(pid), head.partition("(")[2], state, int(parent), int(session))


def everything():
    return [process for pid in os.listdir("/proc") if pid.isdigit() and (process := find(pid))]


def descendants(pid, table=None):
    """Of the processes in `table`, or else of all."""
    table = everything() if table is None else table
    found, parents = [], {pid}
    while generation := [process for process in table if process.parent in parents]:
        found += generation
        parents = {process.pid for process in generation}
    return found


def adopt_orphans():
    """Makes whatever outlives a daemon a child of this process, where it cannot be missed."""
    assert ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0) == 0


def orphans(daemon_pids):
    """Adopted processes, of which the dead are reaped. Daemons have sessions of their own."""
    found = [
        process
        for process in everything()
        if process.parent == os.getpid()
        and process.session != os.getsid(0)
        and process.pid not in daemon_pids
    ]
    for process in found:
        with contextlib.suppress(ChildProcessError):
            os.waitpid(process.pid, os.WNOHANG)
    return found
