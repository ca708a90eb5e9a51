"""The cores and memory that this process may really use, which in a container is less than the machine has."""

import math
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from corral.core import system

_CGROUPS = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    """Count the performance cores that this process may use, within its cgroup's quota."""
    quotas = [*_limits("cpu.max"), *_limits("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")]
    return max(
        1, min([system.performance_cores(), *(math.floor(quota / period) for _, (quota, period) in quotas)])
    )


def free_bytes(held_bytes: int = 0) -> int:
    """Return the RAM that is free, or would be if our workers gave up the `held_bytes` that they have."""
    free = psutil.virtual_memory().available
    for group, limit in _memory_limits():
        free = min(free, limit - _unreclaimable_bytes(group))
    return max(0, min(free + held_bytes, memory_limit() or sys.maxsize))


def total_bytes() -> int:
    """Return the size of RAM and swap together."""
    return int(psutil.virtual_memory().total + psutil.swap_memory().total)


def memory_limit() -> int | None:
    """Return the cgroup's memory limit in bytes, if it has one."""
    return min((limit for _, limit in _memory_limits()), default=None)


def held_bytes(pid: int) -> int:
    """Return the RAM that a process holds, without mapped files, which the system counts as free."""
    try:
        memory = psutil.Process(pid).memory_info()
    except (psutil.Error, OSError):
        return 0
    return memory.rss - getattr(memory, "shared", 0)


def resident_bytes(pid: int) -> int:
    """Return the RAM that a process uses now, with the mapped weights that it has read."""
    try:
        return int(psutil.Process(pid).memory_info().rss)
    except (psutil.Error, OSError):
        return 0


def share_cores(cores: int, models: int) -> list[int]:
    """Divide the cores among busy models. Threads meet at every operation, so one too many slows them all."""
    return [max(1, (cores + index) // models) for index in range(models)]


def _memory_limits() -> list[tuple[Path, int]]:
    limits = [*_limits("memory.max"), *_limits("memory/memory.limit_in_bytes")]
    # Version 1 of cgroups writes "no limit" as a huge number.
    return [(group, limit) for group, (limit,) in limits if limit < 2**62]


def _unreclaimable_bytes(group: Path) -> int:
    """Return a cgroup's anonymous memory. Its own figure for its use counts the page cache too."""
    with suppress(OSError):
        if found := re.search(
            r"^(?:anon|total_rss) (\d+)", (group / "memory.stat").read_text(), re.MULTILINE
        ):
            return int(found[1])
    return 0


def _limits(*names: str) -> Iterator[tuple[Path, list[int]]]:
    """Yield the folder and the numbers of these files, for our cgroup and each above it that sets a limit."""
    own = Path()
    with suppress(OSError):
        own = Path(Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].strip())
    for group in (own, *own.parents):
        with suppress(OSError, ValueError):
            numbers = [int(word) for name in names for word in (_CGROUPS / group / name).read_text().split()]
            if numbers and numbers[0] > 0:
                yield (_CGROUPS / group / names[0]).parent, numbers
