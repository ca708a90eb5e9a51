"""The disk cache of offloaded KV blocks: a folder for each model, all under one size limit.

Any of it may be deleted at any time. Reading and writing block, so the step loop's thread does neither.

A block's file is named by the block's id. It holds `_MAGIC`, a hash of the model's identity, the length of the
header, the header (an `IndexedBlock` as MessagePack), the state, and a CRC-32 of all that. The format is
disposable: a change needs only a new `_MAGIC`.
"""

import hashlib
import logging
import os
import re
import shutil
import time
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import msgspec
import numpy as np

from corral.core.files import atomic_write
from corral.core.types import KVState
from corral.engine.kv_cache.blocks import IndexedBlock

log = logging.getLogger(__name__)

_MAGIC = b"corral-kv-2\n"
_MODEL_FOLDER = re.compile(r"[0-9a-f]{32}")
# The name of a block's file. The temporary file of a write has a further suffix.
_ENTRY = re.compile(r"[0-9a-f]{64}\.kv(\.\w+)?")
# The file in a model's folder that holds the model's path.
_MODEL_PATH_FILE = "model"
# The cache never takes the last of a disk's space.
_MIN_FREE_BYTES = 2**28


class DiskCache:
    """Reads and writes the files of one model's blocks. A damaged or missing file is a cache miss."""

    def __init__(
        self, cache: Path, limit_bytes: int, model: Path, identity: str, *, read_only: bool = False
    ) -> None:
        """`identity` must hold everything that shapes a state, other than its tokens and its cache salt."""
        self._root, self._limit_bytes, self._model = cache, limit_bytes, model
        identity_hash = hashlib.sha256(_MAGIC + os.fsencode(identity)).digest()[:16]
        self._signature = _MAGIC + identity_hash
        self._folder = cache / identity_hash.hex()
        self._read_only = read_only
        self._room_bytes = 0
        """How much may be written before the cache is measured again, since other processes write there too."""
        self._failing = False
        """Whether the last write failed, so that a run of failures is logged once."""
        self.guaranteed_bytes = limit_bytes * 7 // 8
        """How much of the most recently used state survives any pruning, with room for the headers."""

    def blocks(self) -> Iterator[IndexedBlock]:
        """Yield the header of each of the model's files, and delete the files whose header is damaged."""
        for entry in cache_files(self._folder):
            if entry.path.suffix == ".kv":
                try:
                    with entry.path.open("rb") as file:
                        yield self._read_header(file, entry.path)[0]
                except (OSError, ValueError) as error:
                    self._reject(entry.path, error)

    def holds(self, block: IndexedBlock) -> bool:
        return os.path.isfile(self._path(block))  # noqa: PTH113 (never raises)

    def read(self, block: IndexedBlock) -> KVState | None:
        """Return a block's state and mark it as used, or return None if its file is missing or damaged."""
        path = self._path(block)
        try:
            with path.open("rb") as file:
                found, checksum = self._read_header(file, path)
                state = np.empty(found.size, np.uint8)
                file.readinto(state.data)
                if file.read() != zlib.crc32(state.data, checksum).to_bytes(4):
                    raise ValueError("its checksum is wrong")
        except FileNotFoundError:
            return None
        except (OSError, ValueError) as error:
            self._reject(path, error)
            return None
        self.touch([block])
        return state

    def _read_header(self, file: BinaryIO, path: Path) -> tuple[IndexedBlock, int]:
        """Return a file's header, and the checksum of the bytes read. Raise ValueError if it is not valid."""
        size = os.fstat(file.fileno()).st_size
        opening = file.read(len(self._signature) + 4)
        if not opening.startswith(self._signature):
            raise ValueError("it is of another model or format")
        header = file.read(min(int.from_bytes(opening[-4:]), size))
        block = msgspec.msgpack.decode(header, type=IndexedBlock)
        if self._path(block) != path or len(opening) + len(header) + block.size + 4 != size:
            raise ValueError("it is cut short, or is not what its name says")
        return block, zlib.crc32(opening + header)

    def _reject(self, path: Path, error: Exception) -> None:
        log.warning("The cache entry %s is ignored: %s.", path, error)
        self._unlink(path)

    def write(self, block: IndexedBlock, state: KVState) -> list[bytes]:
        """Write a block, and return the ids that were lost: those pruned for it, and its own if it is not written."""
        header = msgspec.msgpack.encode(block)
        parts: list[bytes | memoryview] = [self._signature, len(header).to_bytes(4), header, state.data]
        size = sum(map(len, parts)) + 4
        if self._read_only or size > self._limit_bytes:
            return [block.id]
        pruned_ids: list[bytes] = []
        try:
            self._create_folder()
            pruned_ids = self._make_room(size)
            # There is no fsync, since a file that a power cut tears fails its checksum.
            with atomic_write(self._path(block), mode=0o600) as file:
                checksum = 0
                for part in parts:
                    file.write(part)
                    checksum = zlib.crc32(part, checksum)
                file.write(checksum.to_bytes(4))
        except OSError as error:
            if not self._failing:
                log.warning("The cache cannot be written to %s: %s.", self._root, error.strerror or error)
            self._failing = True
            return [*pruned_ids, block.id]
        self._failing = False
        # The system dates a new file by a clock that lags, so it could seem older than those that were used before it.
        self.touch([block])
        return pruned_ids

    def _create_folder(self) -> None:
        if not self._folder.exists():
            self._root.mkdir(0o700, parents=True, exist_ok=True)
            self._folder.mkdir(0o700, exist_ok=True)
            with open(self._folder / _MODEL_PATH_FILE, "wb", opener=_open_private) as file:
                file.write(os.fsencode(self._model))

    def _make_room(self, size: int) -> list[bytes]:
        """Prune the cache so that `size` more bytes fit, and return the ids of this model's pruned blocks."""
        if shutil.disk_usage(self._folder).free < size + _MIN_FREE_BYTES:
            raise OSError("the disk is nearly full")
        pruned: list[CacheFile] = []
        if size > self._room_bytes:
            self._room_bytes = max(size, self._limit_bytes // 32)
            pruned = _prune(self._root, self._limit_bytes - self._room_bytes)
        self._room_bytes -= size
        return [bytes.fromhex(entry.path.name[:64]) for entry in pruned if entry.path.parent == self._folder]

    def touch(self, blocks: list[IndexedBlock]) -> None:
        """Mark blocks as used, in the given order, by their files' modification times."""
        if self._read_only:
            return
        for block in blocks:
            with suppress(OSError):
                now = time.time_ns()
                os.utime(self._path(block), ns=(now, now))

    def delete(self, block: IndexedBlock) -> None:
        self._unlink(self._path(block))

    def _unlink(self, path: Path) -> None:
        if not self._read_only:
            with suppress(OSError):
                path.unlink()

    def _path(self, block: IndexedBlock) -> Path:
        return self._folder / f"{block.id.hex()}.kv"


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


# The cache as a whole, over all models.


@dataclass(frozen=True)
class CacheFile:
    """A block's file, or the temporary file that a killed process left of one."""

    path: Path
    size: int
    last_used: float


def model_folders(cache: Path) -> list[Path]:
    """List the cache's folders, one for each model."""
    with suppress(OSError):
        return sorted(folder for folder in cache.iterdir() if _MODEL_FOLDER.fullmatch(folder.name))
    return []


def cache_files(folder: Path) -> Iterator[CacheFile]:
    """Yield the files of blocks in a model's folder."""
    with suppress(OSError), os.scandir(folder) as files:
        for file in files:
            if _ENTRY.fullmatch(file.name) and file.is_file():
                with suppress(OSError):
                    yield CacheFile(Path(file.path), file.stat().st_size, file.stat().st_mtime)


def model_path_of(folder: Path) -> str:
    """Return the path of the model that a folder belongs to, or the folder's name if that is not recorded."""
    with suppress(OSError):
        return os.fsdecode((folder / _MODEL_PATH_FILE).read_bytes())
    return folder.name


def clear(cache: Path) -> int:
    """Delete all that Corral wrote in the cache, and nothing else. Return the number of bytes freed."""
    freed = sum(entry.size for entry in _prune(cache, -1))
    for folder in model_folders(cache):
        (folder / _MODEL_PATH_FILE).unlink(missing_ok=True)
        with suppress(OSError):
            folder.rmdir()
    return freed


def _prune(cache: Path, limit_bytes: int) -> list[CacheFile]:
    """Delete the least recently used files until the cache is within the limit, and return them."""
    found = [entry for folder in model_folders(cache) for entry in cache_files(folder)]
    found.sort(key=lambda entry: -entry.last_used)
    total, deleted = sum(entry.size for entry in found), []
    while found and total > limit_bytes:
        deleted.append(entry := found.pop())
        entry.path.unlink(missing_ok=True)
        total -= entry.size
    return deleted
