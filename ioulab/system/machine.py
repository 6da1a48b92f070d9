"""The cores and the memory that this process may use. In a container or a Slurm job, that is less than there is."""

import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path

MEMBERSHIP, GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# Each version of control groups: the limit, the use, and what of that use is file cache that would be given up.
MEMORY_FILES = (("memory.max", "memory.current", ""), ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"))


@functools.cache
def cores() -> int:
    present = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    shares = [
        _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        for group in _own_groups("cpu")
    ]
    return min(
        [present, *(math.ceil(int(share[0]) / int(share[1])) for share in shares if share and share[0].isdecimal())]
    )


def free_ram() -> int:
    import psutil

    room = [psutil.virtual_memory().available]
    for group in _own_groups("memory"):
        for limit_file, use_file, prefix in MEMORY_FILES:
            limit, use, stat = (_words(group / name) for name in (limit_file, use_file, "memory.stat"))
            if limit and use and limit[0].isdecimal():
                figures = dict(zip(stat[::2], stat[1::2], strict=False))
                cache = sum(int(figures.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
                room.append(int(limit[0]) - int(use[0]) + cache)
    return max(int(min(room)), 0)


def _own_groups(controller: str) -> Iterator[Path]:
    """This process's control group and those above it, each of which may set a limit."""
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (GROUPS / controllers / group for group in (own, *own.parents))


def _words(path: Path) -> list[str]:
    return path.read_text().split() if os.access(path, os.R_OK) else []
