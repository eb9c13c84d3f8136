"""What Linux tells of memory and scheduling. A sandbox may lack any of these files."""

import contextlib
import functools
import os
import re
import sys
from pathlib import Path

from ovd.torch._guard.workers import reaper

_CGROUPS = Path("/sys/fs/cgroup")
# For each version of cgroups: the limit, the usage, and the prefix of its statistics.
_V2 = ("memory.max", "memory.current", "")
_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")


def _read(path: str | Path) -> str:
    try:
        return Path(path).read_text()
    except OSError:
        return ""


def _field(text: str, key: str) -> int | None:
    found = re.search(rf"^{key}:?\s+(\d+)", text, re.M)
    return int(found[1]) if found else None


@functools.cache
def _cgroups() -> list[tuple[Path, tuple[str, str, str]]]:
    """This process's memory cgroup and those above it."""
    found = []
    for line in _read("/proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            root, files = (_CGROUPS / "memory", _V1) if controllers else (_CGROUPS, _V2)
            path = Path(name.lstrip("/"))
            found += [(root / each, files) for each in (path, *path.parents)]
    return found


def available_bytes() -> int:
    """MemAvailable, or what the tightest cgroup has left."""
    kib = _field(_read("/proc/meminfo"), "MemAvailable")
    least = sys.maxsize if kib is None else kib << 10
    for folder, (limit, usage, prefix) in _cgroups():
        with contextlib.suppress(ValueError):
            left = int(_read(folder / limit)) - int(_read(folder / usage))
            if left < least:
                stats = _read(folder / "memory.stat")
                cached = (_field(stats, f"{prefix}{kind}_file") for kind in ("active", "inactive"))
                least = min(least, left + sum(filter(None, cached)))
    return max(least, 0)


def anonymous_bytes(pid: int) -> int:
    """The process's resident memory, without that of files."""
    pages = [int(word) for word in _read(f"/proc/{pid}/statm").split()[1:3]]
    return (pages[0] - pages[1]) * os.sysconf("SC_PAGE_SIZE") if pages else 0


def tree_bytes(pid: int) -> int:
    """
    The memory of a process and its descendants. One that has its parent's name is taken for a fork,
    which shares its parent's pages, and so counts only for what it has beyond them.
    """
    root = reaper.find(pid)
    tree = {each.pid: each for each in (root, *reaper.descendants(pid)) if each}
    sizes = {each: anonymous_bytes(each) for each in tree}
    total = 0
    for process in tree.values():
        parent = tree.get(process.parent)
        shared = sizes[parent.pid] if parent and parent.name == process.name else 0
        total += max(sizes[process.pid] - shared, 0)
    return total


def starved_s(pid: int) -> float:
    """How long the process's main thread has waited for a CPU, in all."""
    words = _read(f"/proc/{pid}/schedstat").split()
    return int(words[1]) / 1e9 if words else 0.0


def die_first_without_memory() -> None:
    """Has the OOM killer prefer this process and its descendants to the job."""
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
