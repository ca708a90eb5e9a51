"""The cores and memory that this process may really use, which in a container is less than the machine has."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")
_CPUS = Path("/sys/devices/system/cpu")


def usable_cores() -> int:
    """Physical cores: two threads on one core's hyperthreads slow each other's every barrier."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    with suppress(AttributeError, OSError):  # Only Linux has these.
        allowed = os.sched_getaffinity(0)
        cores = min(cores, len(allowed))
        cores = len({(_CPUS / f"cpu{cpu}/topology/thread_siblings_list").read_text() for cpu in allowed})
    quotas = [*_limits("cpu.max"), *_limits("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")]
    return max(1, min([cores, *(math.floor(quota / period) for quota, period in quotas)]))


def free_bytes() -> int:
    # A cgroup's own figure for its use counts the page cache, so only its limit is read.
    limits = [*_limits("memory.max"), *_limits("memory/memory.limit_in_bytes")]
    return min([psutil.virtual_memory().available, *(limit for (limit,) in limits)])


def _limits(*names: str) -> Iterator[list[int]]:
    """The numbers in these files, for our cgroup and each above it that sets a limit."""
    own = Path()
    with suppress(OSError):
        own = Path(Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].strip())
    for group in (own, *own.parents):
        with suppress(OSError, ValueError):
            numbers = [int(word) for name in names for word in (_CGROUPS / group / name).read_text().split()]
            if numbers and numbers[0] > 0:
                yield numbers
