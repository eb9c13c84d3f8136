"""A daemon's descendants, found quickly enough to catch one that lives for some milliseconds."""

import os

from harness import processes

# Reading all of /proc takes longer than a small compile, so unrelated processes are read only once.
_unrelated = set()


def of(pid):
    """The descendants of `pid` that are neither stopped nor dead."""
    alive = {int(name) for name in os.listdir("/proc") if name.isdigit()}
    table = list(filter(None, map(processes.find, alive - _unrelated)))
    ours = {process.pid for process in processes.descendants(os.getpid(), table)}
    _unrelated.clear()
    _unrelated.update(alive - ours)
    return [process for process in processes.descendants(pid, table) if process.state not in "TZ"]


def open_pidfd(ancestor, pid):
    """A pidfd, or None if the pid has gone or has been reused outside the tree of `ancestor`."""
    try:
        pidfd = os.pidfd_open(pid)
    except ProcessLookupError:
        return None
    while process := processes.find(pid):
        if (pid := process.parent) == ancestor:
            return pidfd
    os.close(pidfd)
    return None
