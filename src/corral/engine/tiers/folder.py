"""The disk tier as a whole: a folder for each model, under one size limit. Any of it may be deleted at any time."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_MODEL_FOLDER = re.compile(r"[0-9a-f]{32}")
_ENTRY = re.compile(r"[0-9a-f]{64}\.kv(\.\w+)?")
NAME_FILE = "model"


@dataclass(frozen=True)
class CacheFile:
    """A block's file, or what a killed process left of one."""

    path: Path
    size: int
    used: float


def model_folders(cache: Path) -> list[Path]:
    with suppress(OSError):
        return sorted(folder for folder in cache.iterdir() if _MODEL_FOLDER.fullmatch(folder.name))
    return []


def entries(folder: Path) -> Iterator[CacheFile]:
    with suppress(OSError), os.scandir(folder) as files:
        for file in files:
            if _ENTRY.fullmatch(file.name) and file.is_file():
                with suppress(OSError):
                    yield CacheFile(Path(file.path), file.stat().st_size, file.stat().st_mtime)


def model_of(folder: Path) -> str:
    with suppress(OSError):
        return os.fsdecode((folder / NAME_FILE).read_bytes())
    return folder.name


def prune(cache: Path, limit_bytes: int) -> list[CacheFile]:
    """Delete the least recently used entries above the limit. Gives what went."""
    found = sorted(
        (entry for folder in model_folders(cache) for entry in entries(folder)), key=lambda e: -e.used
    )
    total, deleted = sum(entry.size for entry in found), []
    while found and total > limit_bytes:
        deleted.append(entry := found.pop())
        entry.path.unlink(missing_ok=True)
        total -= entry.size
    return deleted


def clear(cache: Path) -> int:
    """Delete all that Corral wrote there, and nothing else. Gives the bytes freed."""
    freed = sum(entry.size for entry in prune(cache, -1))
    for folder in model_folders(cache):
        (folder / NAME_FILE).unlink(missing_ok=True)
        with suppress(OSError):
            folder.rmdir()
    return freed
