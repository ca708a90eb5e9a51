"""Tells a worker that hangs from one that is slow.

A worker speaks after each step. While it is silent, it is slow if it uses the processor or the disk, and hangs if it
uses neither. One that spins is known only by using far more of the processor than any step could.
"""

from contextlib import suppress

import psutil

CHECK_SECONDS = 0.5
_WORKING_CORES = 0.01
# A silence may use this many timeouts of processor time, for each thread and each gigabyte of the model.
_SPIN_TIMEOUTS = 20


class Watchdog:
    def __init__(self, pid: int, timeout_seconds: float, threads: int) -> None:
        self._pid = pid
        self._timeout_seconds = timeout_seconds
        self._threads = threads
        self.heard = False
        """Set for each message from the worker."""
        self._cpu_seconds = self._heard_cpu_seconds = self._working_cpu_seconds = 0.0
        self._disk_bytes = 0
        self._still_seconds = 0.0

    def fault(self, memory_bytes: int) -> str | None:
        """Call it every `CHECK_SECONDS` while the worker has work.

        Time is counted in calls, so that a machine that was suspended does not seem to hang.
        """
        disk_bytes = self._disk_bytes
        self._measure()
        if self.heard:
            self._heard_cpu_seconds = self._cpu_seconds
        computed = self._cpu_seconds - self._working_cpu_seconds > _WORKING_CORES * self._timeout_seconds
        if self.heard or computed or disk_bytes != self._disk_bytes:
            self._still_seconds, self._working_cpu_seconds = 0, self._cpu_seconds
        else:
            self._still_seconds += CHECK_SECONDS
        self.heard = False
        if self._still_seconds >= self._timeout_seconds:
            return f"it stood still for {self._still_seconds:.0f} s"
        spent = self._cpu_seconds - self._heard_cpu_seconds
        if spent > _SPIN_TIMEOUTS * self._timeout_seconds * (self._threads + memory_bytes / 1e9):
            return f"one step took {spent:.0f} s of processor time"
        return None

    def _measure(self) -> None:
        with suppress(psutil.Error, AttributeError, RuntimeError, ValueError):  # Not every system counts I/O.
            process = psutil.Process(self._pid)
            self._cpu_seconds = sum(process.cpu_times()[:2])
            counters = process.io_counters()
            self._disk_bytes = counters.read_bytes + counters.write_bytes
