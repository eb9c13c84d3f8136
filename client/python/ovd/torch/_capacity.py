"""The cores and memory that this process may use, which in a container are not the machine's."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _number(path: Path, pattern: str = r"^(\d+)") -> int:
    """0 if there is none, as when the file is absent or says that there is no limit."""
    found = re.search(pattern, _read(path), re.MULTILINE)
    return int(found[1]) if found else 0


def _cgroups() -> Iterator[Path]:
    """This process's groups and those above them, in either version of the hierarchy."""
    for controllers, group in re.findall(
        r"^\d+:(.*?):/(.*)", _read(Path("/proc/self/cgroup")), re.M
    ):
        for folder in (Path(group), *Path(group).parents):
            yield _CGROUPS / controllers / folder


def cores() -> int:
    counts = [len(os.sched_getaffinity(0))]
    for group in _cgroups():
        quota = _number(group / "cpu.max") or _number(group / "cpu.cfs_quota_us")
        period = _number(group / "cpu.max", r" (\d+)") or _number(group / "cpu.cfs_period_us")
        if quota and period:
            counts.append(quota // period)
    return min(counts)


def free_bytes() -> int:
    sizes = [1024 * _number(Path("/proc/meminfo"), r"^MemAvailable: *(\d+)")]
    for group in _cgroups():
        if limit := _number(group / "memory.max") or _number(group / "memory.limit_in_bytes"):
            # Not the group's whole usage, which counts the page cache.
            sizes.append(limit - _number(group / "memory.stat", r"^(?:anon|total_rss) (\d+)"))
    return min(sizes)
