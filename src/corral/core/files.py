"""Where Corral keeps its own files: under the home that was given, `CORRAL_HOME`, or the platform's folders."""

import codecs
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader, BufferedWriter, TextIOWrapper
from pathlib import Path

import platformdirs


def home_folder(given: Path | None = None) -> Path:
    return _chosen(given) or platformdirs.user_data_path("corral", False)


def cache_folder(home: Path | None = None) -> Path:
    chosen = _chosen(home)
    return chosen / "cache" if chosen else platformdirs.user_cache_path("corral", False)


def _chosen(home: Path | None) -> Path | None:
    chosen = home or os.environ.get("CORRAL_HOME")
    return Path(os.path.expanduser(chosen)).absolute() if chosen else None  # noqa: PTH111 (never raises)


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


# MERGED: Tells whether a file or a folder has changed, without reading it.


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


def persistent_stamp(path: Path) -> tuple[Path, int, int, int]:
    """For what is stored: it outlives a new mount, and notices a rewrite that keeps the size and the date."""
    status = path.stat()
    return path.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns


# MERGED: Reads text as people's editors save it.


NOT_TEXT = re.compile("[\ud800-\udfff\0]")
"""What `lines_of` makes of a file in another encoding."""


def lines_of(file: BufferedReader) -> TextIOWrapper:
    """UTF-8 or marked UTF-16, with any line ends. A byte that is not UTF-8 becomes half a surrogate pair."""
    if file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return TextIOWrapper(file, "utf-16", "replace")
    return TextIOWrapper(file, "utf-8-sig", "surrogateescape")
