"""Tells whether a file or a folder has changed, without reading it."""

import os
import time
from pathlib import Path

Stamp = tuple[int, int, int] | None

_CLOCK_TICK_NANOSECONDS = 20_000_000


def stamp(path: Path) -> Stamp:
    """None for what is absent. A folder's stamp changes when something in it is added, renamed or removed."""
    try:
        status = os.stat(path)  # noqa: PTH116 (this runs for every request)
    except (OSError, ValueError):
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def cache_key(path: Path) -> object:
    """The stamp, unless it is so new that a second change could leave it as it is."""
    seen = stamp(path)
    return object() if seen and abs(time.time_ns() - seen[2]) < _CLOCK_TICK_NANOSECONDS else seen


def lasting_stamp(path: Path) -> tuple[Path, int, int, int]:
    """For what is stored: it outlives a new mount, and notices a rewrite that keeps the size and the date."""
    status = path.stat()
    return path.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns
