"""A daemon's descendants, found quickly enough to catch one that lives for some milliseconds."""

import os

from harness import processes

# Reading all of /proc takes longer than a small compile, so other people's are read only once.
_strangers = set()


def _below(pid, table):
    children = [process for process in table if process.parent == pid]
    return children + [heir for child in children for heir in _below(child.pid, table)]


def of(pid):
    """Those that are neither stopped nor dead."""
    alive = {int(name) for name in os.listdir("/proc") if name.isdigit()}
    table = list(filter(None, map(processes.find, alive - _strangers)))
    _strangers.clear()
    _strangers.update(alive - {process.pid for process in _below(os.getpid(), table)})
    return [process for process in _below(pid, table) if process.state not in "TZ"]


def pin(ancestor, pid):
    """A pidfd, or None if the pid has gone or has passed to a stranger."""
    try:
        pidfd = os.pidfd_open(pid)
    except ProcessLookupError:
        return None
    while process := processes.find(pid):
        if (pid := process.parent) == ancestor:
            return pidfd
    os.close(pidfd)
    return None
