"""A daemon's descendants, found quickly enough to catch one that lives for some milliseconds."""

import os

from harness import processes

# Reading all of /proc takes longer than a small compile, so other people's are read only once.
_strangers = set()


def of(pid):
    """Those that are neither stopped nor dead."""
    alive = {int(name) for name in os.listdir("/proc") if name.isdigit()}
    table = list(filter(None, map(processes.find, alive - _strangers)))
    ours = {process.pid for process in processes.descendants(os.getpid(), table)}
    _strangers.clear()
    _strangers.update(alive - ours)
    return [process for process in processes.descendants(pid, table) if process.state not in "TZ"]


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
