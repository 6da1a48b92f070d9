"""The cores and the memory that this process may use. In a container or a Slurm job, that is less than there is."""

import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path

MEMBERSHIP = Path("/proc/self/cgroup")
GROUPS = Path("/sys/fs/cgroup")
MEMORY_FILES = (  # the limit's file, the usage's file, and the prefix of the keys in memory.stat
    ("memory.max", "memory.current", ""),  # cgroup v2
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),  # cgroup v1
)


@functools.cache
def cores() -> int:
    """Return the number of cores that this process may use."""
    count = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        count = len(os.sched_getaffinity(0))
    for group in _own_groups("cpu"):
        quota = _words(group / "cpu.max")  # cgroup v2 has the quota and its period in one file
        if not quota:
            quota = _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if quota and quota[0].isdecimal():  # no limit is "max" or -1
            count = min(count, math.ceil(int(quota[0]) / int(quota[1])))
    return count


def free_ram() -> int:
    """Return the bytes of RAM that this process could still use."""
    import psutil

    free = int(psutil.virtual_memory().available)
    for group in _own_groups("memory"):
        for limit_file, usage_file, prefix in MEMORY_FILES:
            limit = _words(group / limit_file)
            usage = _words(group / usage_file)
            if limit and usage and limit[0].isdecimal():
                free = min(free, int(limit[0]) - int(usage[0]) + _file_cache_bytes(group, prefix))
    return max(free, 0)


def _file_cache_bytes(group: Path, prefix: str) -> int:
    """Return the part of the group's usage that is file cache, which the system gives up when memory is needed."""
    words = _words(group / "memory.stat")
    counters = dict(zip(words[::2], words[1::2], strict=False))
    return sum(int(counters.get(prefix + key, 0)) for key in ("active_file", "inactive_file"))


def _own_groups(controller: str) -> Iterator[Path]:
    """Yield this process's control group and those above it, each of which may set a limit."""
    if not MEMBERSHIP.exists():
        return
    for line in MEMBERSHIP.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (GROUPS / controllers / group for group in (own, *own.parents))


def _words(path: Path) -> list[str]:
    return path.read_text().split() if os.access(path, os.R_OK) else []
