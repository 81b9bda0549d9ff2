"""The cores and memory that this process may use, which in a container are fewer than the machine has."""

import functools
import math
import os
from pathlib import Path

MEMBERSHIP, GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return math.ceil(min(allowed, _limits()[0]))


def host_memory() -> int:
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 2**36
    return int(min(physical, _limits()[1]))


@functools.cache
def _limits() -> tuple[float, float]:
    """The tightest CPU quota and memory limit of this process's Linux control groups and their ancestors."""
    quota = memory = math.inf
    for line in _read(MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)  # version 2 names no controller
        group = Path(path.lstrip("/"))
        for folder in (GROUPS / controllers / level for level in (group, *group.parents)):
            if cpu := _numbers(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
                quota = min(quota, cpu[0] / cpu[-1] if cpu[0] < math.inf else math.inf)
            memory = min([memory, *_numbers(folder, "memory.max", "memory.limit_in_bytes")])
    return quota, memory


def _numbers(folder: Path, *files: str) -> list[float]:
    """No limit is written as "max" or as −1."""
    return [
        int(word) if word.isdigit() else math.inf for name in files for word in _read(folder / name).split()
    ]


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
