"""Follows the memory, file descriptors and threads of a server and its workers, and says if any of them grew."""

import asyncio
import time
from collections import defaultdict
from contextlib import suppress
from statistics import median

import psutil

from tests.processes import workers_of

# Growth up to this is noise. Descriptors and threads vary with the open connections and the loaded models.
SLACK = {"MB": 8, "descriptors": 8, "threads": 4}


class Footprints:
    """Samples of the resources that a server and each of its workers hold."""

    def __init__(self, pid: int) -> None:
        self._server = psutil.Process(pid)
        self._samples: defaultdict[int, list[tuple[float, dict[str, float]]]] = defaultdict(list)

    async def follow(self, end: float) -> None:
        """Take a sample every second until `end`."""
        while (now := time.monotonic()) < end:
            with suppress(psutil.NoSuchProcess):
                for process in (self._server, *workers_of(self._server.pid)):
                    sizes = process.memory_info().rss / 1e6, process.num_fds(), process.num_threads()
                    self._samples[process.pid].append((now, dict(zip(SLACK, sizes, strict=True))))
            await asyncio.sleep(1)

    def faults(self, start: float, steady_from: float, end: float) -> list[str]:
        """Return what grew: in the server over the whole run, and in each worker over the steady phase."""
        faults = self._growth("The server", self._server.pid, start, end)
        for worker in workers_of(self._server.pid):
            faults += self._growth(f"Worker {worker.pid}", worker.pid, steady_from, end)
        return faults

    def _growth(self, who: str, pid: int, start: float, end: float) -> list[str]:
        """Compare a process's second quarter of the period, when the caches are warm, with its last quarter."""
        quarter = (end - start) / 4
        early, late = (
            [sizes for at, sizes in self._samples[pid] if begin <= at < begin + quarter]
            for begin in (start + quarter, end - quarter)
        )
        if not (early and late):
            return [f"{who} did not live long enough to be measured."]
        medians = {name: [median(one[name] for one in part) for part in (early, late)] for name in SLACK}
        print(f"{who}:", ", ".join(f"{a:.0f} to {b:.0f} {name}" for name, (a, b) in medians.items()))
        return [
            f"{who} grew from {a:.0f} to {b:.0f} {name}."
            for name, (a, b) in medians.items()
            if b - a > SLACK[name]
        ]
