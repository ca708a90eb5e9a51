"""File handling that every layer shares: Corral's folders, atomic writes, change detection and text decoding."""

import codecs
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader, BufferedWriter, TextIOWrapper
from pathlib import Path

import platformdirs

Stamp = tuple[int, int, int] | None
"""A path's inode, size and modification time, or None if nothing is there."""

NOT_TEXT = re.compile("[\ud800-\udfff\0]")
"""Matches the characters that `lines_of` yields for a file that is not UTF-8 or UTF-16 text."""

# Modification times come from a coarse clock, so two changes this close together may get the same one.
_CLOCK_TICK_NANOSECONDS = 20_000_000


def home_folder(given: Path | None = None) -> Path:
    """Return the folder for models and keys: the one given, else `CORRAL_HOME`, else the platform's data folder."""
    return _configured_home(given) or platformdirs.user_data_path("corral", False)


def cache_folder(home: Path | None = None) -> Path:
    """Return `cache` under the given home or `CORRAL_HOME`, or else the platform's cache folder."""
    configured = _configured_home(home)
    return configured / "cache" if configured else platformdirs.user_cache_path("corral", False)


def _configured_home(home: Path | None) -> Path | None:
    configured = home or os.environ.get("CORRAL_HOME")
    return Path(os.path.expanduser(configured)).absolute() if configured else None  # noqa: PTH111 (never raises)


@contextmanager
def atomic_write(
    path: Path, *, mode: int = 0o666, durable: bool = False, under_lock: bool = False
) -> Iterator[BufferedWriter]:
    """Write a temporary file that replaces `path` when the block ends, so that readers never see half a file.

    If the block raises, `path` stays as it was and the temporary file is removed. The file's `name` is its
    temporary path, where the block may check it (after a `flush`) or change its owner.

    `mode` holds from the moment of creation, less the umask. `durable` syncs the content to disk before the
    rename; without it, a power cut may leave `path` torn.

    The temporary name is `NAME.<random hex>`, so several writers may race, and a killed one leaves its file
    behind. A caller that is the only writer says `under_lock`: the name is then always `.NAME.part`, and what
    a killed writer left is removed by the next.
    """
    if under_lock:
        temporary = path.with_name(f".{path.name}.part")
        temporary.unlink(missing_ok=True)
    else:
        temporary = path.with_name(f"{path.name}.{os.urandom(8).hex()}")
    try:
        with open(str(temporary), "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def stamp(path: Path) -> Stamp:
    """Return a value that changes when a file or a folder does, without reading it.

    A folder's stamp changes when something in it is added, renamed or removed.
    """
    try:
        status = os.stat(path)  # noqa: PTH116 (this runs for every request)
    except (OSError, ValueError):
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def cache_key(path: Path) -> object:
    """Return a key under which to cache what was read from `path`.

    The key is the stamp. If the last change is so recent that another could leave the stamp as it is, the key
    equals no other, so the path is read again next time.
    """
    seen = stamp(path)
    return object() if seen and abs(time.time_ns() - seen[2]) < _CLOCK_TICK_NANOSECONDS else seen


def persistent_stamp(path: Path) -> tuple[Path, int, int, int]:
    """Return a stamp that may be stored on disk.

    It has no inode, so it survives a remount. It has the ctime, so it notices a rewrite that keeps the size and
    the modification time.
    """
    status = path.stat()
    return path.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def lines_of(file: BufferedReader) -> TextIOWrapper:
    """Decode a file as editors save it: UTF-8, or UTF-16 with a byte order mark, with any line endings.

    A byte that is not UTF-8 becomes a lone surrogate, which `NOT_TEXT` finds.
    """
    if file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return TextIOWrapper(file, "utf-16", "replace")
    return TextIOWrapper(file, "utf-8-sig", "surrogateescape")
