"""
Starts the fork server, and kills it and all its descendants once it or the job has ended.

The job runs this file as a script, so it imports only the standard library and starts at once.
Its standard input is a pipe that the job holds open.
"""

import contextlib
import ctypes
import os
import select
import signal
import sys
import time
from collections.abc import Collection
from typing import NamedTuple

_PR_SET_PDEATHSIG, _PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 1, 15, 36
# A process that is stuck in a driver can outlive SIGKILL. It is given up after this long.
KILL_TIMEOUT_S = 10.0
_CHECK_S = 1.0
# A server that stays stopped while this process runs is killed, since the job may wait for it.
_MAX_STOPPED_CHECKS = 10


class Process(NamedTuple):
    pid: int
    name: bytes
    state: str
    parent: int


def find(pid: int) -> Process | None:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            head, _, tail = file.read().rpartition(b")")
        state, parent = tail.split()[:2]
    except (OSError, ValueError):
        return None
    return Process(pid, head.partition(b"(")[2], state.decode(), int(parent))


def descendants(pid: int, spared: Collection[int] = ()) -> list[Process]:
    """Leaves out the `spared` processes, and their own descendants."""
    pids = (int(name) for name in os.listdir("/proc") if name.isdigit())
    table = [process for each in pids if each not in spared and (process := find(each))]
    found: list[Process] = []
    parents = {pid}
    while generation := [process for process in table if process.parent in parents]:
        found += generation
        parents = {process.pid for process in generation}
    return found


def kill_descendants(spared: Collection[int] = ()) -> None:
    """Kills and reaps them. The caller must adopt orphans, or some could escape."""
    deadline = time.monotonic() + KILL_TIMEOUT_S
    while (left := descendants(os.getpid(), spared)) and time.monotonic() < deadline:
        for process in left:
            with contextlib.suppress(OSError):
                os.kill(process.pid, signal.SIGKILL)
        time.sleep(0.005)
        for process in left:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(process.pid, os.WNOHANG)


def _prctl(option: int, value: int | bytes) -> None:
    zero = ctypes.c_ulong(0)
    argument = ctypes.c_ulong(value) if isinstance(value, int) else value
    ctypes.CDLL(None).prctl(option, argument, zero, zero, zero)


def adopt_orphans(name: str) -> None:
    """Keeps all that this process starts among its descendants, and gives it a name in ps."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    _prctl(_PR_SET_NAME, name.encode())


def signal_at_parents_death(number: int) -> None:
    _prctl(_PR_SET_PDEATHSIG, number)


def _state(pid: int) -> str:
    """As in ps. A process that is gone counts as a zombie."""
    process = find(pid)
    return process.state if process else "Z"


def _main(command: list[str]) -> None:
    job = os.getppid()
    # The job reaps this first process at once, and so has no child for its os.wait() to find.
    if os.fork():
        os._exit(0)
    adopt_orphans("ovd-reaper")
    signals, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wakeup)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    no_input = (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)
    server = os.posix_spawnp(command[0], command, os.environ, file_actions=[no_input])
    stopped = 0
    try:
        # A child that the job forks from C keeps the pipe open, hence the look at the job itself.
        while "Z" not in (_state(job), _state(server)) and stopped < _MAX_STOPPED_CHECKS:
            stopped = stopped + 1 if _state(server) == "T" else 0
            ready = select.select([0, signals], [], [], _CHECK_S)[0]
            if 0 in ready or (ready and set(os.read(signals, 256)) != {signal.SIGCHLD}):
                break
    finally:
        kill_descendants()


if __name__ == "__main__":
    _main(sys.argv[1:])
