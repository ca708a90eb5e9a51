"""Tells whether a file or a folder has changed, without reading it."""

import os
from pathlib import Path

Stamp = tuple[int, int, int] | None


def stamp(path: Path) -> Stamp:
    """None for what is absent. A folder's stamp changes when something in it is added, renamed or removed."""
    try:
        status = os.stat(path)  # noqa: PTH116 (this runs for every request)
    except (OSError, ValueError):
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns
