"""One model's files in the disk tier. Reading and writing block, so neither is done between two tokens.

A file is MAGIC, the length of the header, the header (a `IndexedBlock` as MessagePack), the states, and a CRC-32 of
all that. Its name is the block's id. The format is disposable: a change needs only a new MAGIC.
"""

import hashlib
import logging
import os
import re
import shutil
import tempfile
import time
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import msgspec
import numpy as np

from corral.core.types import KVState
from corral.engine.kv_cache.blocks import IndexedBlock

# MERGED: The disk tier as a whole: a folder for each model, under one size limit. Any of it may be deleted at any time.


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


MAGIC = b"corral-kv-1\n"
# The cache never takes a disk's last space.
_SPARE_BYTES = 2**28

log = logging.getLogger(__name__)


class DiskCache:
    def __init__(
        self, cache: Path, limit_bytes: int, model: Path, identity: str, *, read_only: bool = False
    ) -> None:
        """`identity` holds everything but the tokens and the scope that shapes a state."""
        self._cache, self._limit, self._model = cache, limit_bytes, model
        self._stamp = MAGIC + hashlib.sha256(MAGIC + os.fsencode(identity)).digest()[:16]
        self._folder = cache / self._stamp[len(MAGIC) :].hex()
        self._room = 0
        """The bytes that may be written before the folder is measured again; other processes write there too."""
        self._failing, self._read_only = False, read_only
        self.sure_bytes = limit_bytes * 7 // 8
        """This much of the latest states survives any pruning, headers and all."""

    def _path(self, block: IndexedBlock) -> Path:
        return self._folder / f"{block.id.hex()}.kv"

    def blocks(self) -> Iterator[IndexedBlock]:
        for entry in entries(self._folder):
            if entry.path.suffix == ".kv":
                try:
                    with entry.path.open("rb") as file:
                        yield self._read_header(file, entry.path)[0]
                except (OSError, ValueError) as error:
                    self._reject(entry.path, error)

    def holds(self, block: IndexedBlock) -> bool:
        return os.path.isfile(self._path(block))  # noqa: PTH113 (never raises)

    def read(self, block: IndexedBlock) -> list[KVState] | None:
        path = self._path(block)
        try:
            with path.open("rb") as file:
                found, checksum = self._read_header(file, path)
                if found != block:  # Another process has stored the same tokens with other checkpoints.
                    return None
                states = [np.empty(size, np.uint8) for size in block.sizes]
                for state in states:
                    file.readinto(state.data)
                    checksum = zlib.crc32(state.data, checksum)
                if file.read() != checksum.to_bytes(4):
                    raise ValueError("its checksum is wrong")
        except FileNotFoundError:
            return None
        except (OSError, ValueError) as error:
            self._reject(path, error)
            return None
        self.touch([block])
        return states

    def _read_header(self, file: BinaryIO, path: Path) -> tuple[IndexedBlock, int]:
        size = os.fstat(file.fileno()).st_size
        opening = file.read(len(self._stamp) + 4)
        if not opening.startswith(self._stamp):
            raise ValueError("it is of another model or format")
        header = file.read(min(int.from_bytes(opening[-4:]), size))
        block = msgspec.msgpack.decode(header, type=IndexedBlock)
        if self._path(block) != path or len(opening) + len(header) + block.size + 4 != size:
            raise ValueError("it is cut short, or is not what its name says")
        return block, zlib.crc32(opening + header)

    def _reject(self, path: Path, error: Exception) -> None:
        log.warning("The cache entry %s is ignored: %s.", path, error)
        self._unlink(path)

    def write(self, block: IndexedBlock, states: list[KVState]) -> list[bytes]:
        """Gives the ids that are not on disk now: those deleted to make room, or the block's own."""
        header = msgspec.msgpack.encode(block)
        parts: list[bytes | memoryview] = [
            self._stamp,
            len(header).to_bytes(4),
            header,
            *(state.data for state in states),
        ]
        size = sum(map(len, parts)) + 4
        gone: list[bytes] = []
        if self._read_only or size > self._limit:
            return [block.id]
        try:
            self._make_room(size, gone)
            self._write_atomically(self._path(block), parts)
        except OSError as error:
            if not self._failing:
                log.warning("The cache cannot be written to %s: %s.", self._cache, error.strerror or error)
            self._failing = True
            return [*gone, block.id]
        self._failing = False
        return gone

    def _make_room(self, size: int, gone: list[bytes]) -> None:
        if not self._folder.exists():
            self._cache.mkdir(0o700, parents=True, exist_ok=True)
            self._folder.mkdir(0o700, exist_ok=True)
            with open(self._folder / NAME_FILE, "wb", opener=_private) as name:
                name.write(os.fsencode(self._model))
        if shutil.disk_usage(self._folder).free < size + _SPARE_BYTES:
            raise OSError("the disk is nearly full")
        if size > self._room:
            self._room = max(size, self._limit // 32)
            deleted = prune(self._cache, self._limit - self._room)
            gone += [
                bytes.fromhex(entry.path.name[:64]) for entry in deleted if entry.path.parent == self._folder
            ]
        self._room -= size

    def _write_atomically(self, path: Path, parts: list[bytes | memoryview]) -> None:
        # No fsync: what a power cut tears fails its checksum.
        descriptor, scratch = tempfile.mkstemp(prefix=f"{path.name}.", dir=path.parent)
        try:
            with os.fdopen(descriptor, "wb") as file:
                checksum = 0
                for part in parts:
                    file.write(part)
                    checksum = zlib.crc32(part, checksum)
                file.write(checksum.to_bytes(4))
            Path(scratch).replace(path)
        finally:
            Path(scratch).unlink(missing_ok=True)

    def touch(self, blocks: list[IndexedBlock]) -> None:
        """Mark as used, in this order."""
        for block in () if self._read_only else blocks:
            with suppress(OSError):
                now = time.time_ns()
                os.utime(self._path(block), ns=(now, now))

    def delete(self, block: IndexedBlock) -> None:
        self._unlink(self._path(block))

    def _unlink(self, path: Path) -> None:
        if not self._read_only:
            with suppress(OSError):
                path.unlink()


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
