"""Reads the headers of GGUF files, and explains what is wrong with a file that is damaged or is no GGUF.

The `gguf` package's reader imports NumPy and builds an array for every token, which takes seconds on a large
vocabulary. This reader skips arrays, so that starting and listing stay quick.
"""

import math
import mmap
import os
import re
import stat
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path

from corral.catalog.filenames import split_parts
from corral.core.errors import ModelError

Value = str | int | float | bool

# Maps the id of each ggml tensor type to (weights in a block, bytes in a block).
BLOCK_SIZES = {
    0: (1, 4), 1: (1, 2), 2: (32, 18), 3: (32, 20), 6: (32, 22), 7: (32, 24), 8: (32, 34), 9: (32, 40),
    10: (256, 84), 11: (256, 110), 12: (256, 144), 13: (256, 176), 14: (256, 210), 15: (256, 292),
    16: (256, 66), 17: (256, 74), 18: (256, 98), 19: (256, 50), 20: (32, 18), 21: (256, 110),
    22: (256, 82), 23: (256, 136), 24: (1, 1), 25: (1, 2), 26: (1, 4), 27: (1, 8), 28: (1, 8),
    29: (256, 56), 30: (1, 2), 34: (256, 54), 35: (256, 66), 39: (32, 17), 40: (64, 36), 41: (128, 18),
    42: (64, 18), 43: (1, 1),
}  # fmt: skip

# Maps the id of each scalar GGUF value type to its `struct` format.
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_DEFAULT_ALIGNMENT = 32
_MAX_DIMENSIONS = 4
_PRE_GGUF_MAGICS = (b"lmgg", b"fmgg", b"tjgg", b"nsgg", b"algg")
_DRAFT_HEAD_ARCHITECTURES = ("eagle3", "dflash", "gemma4-assistant")
_DOWNLOAD_AGAIN = "download it again"
_STRINGS_PER_RUN, _SHORT_STRING_BYTES = 128, 128


@dataclass(frozen=True)
class Header:
    """The header of one GGUF file."""

    metadata: Mapping[str, Value]
    """The value of every key that does not hold an array."""
    tensors: Mapping[str, int]
    """The number of weights in each tensor, by the tensor's name."""
    file_bytes: int
    text_arrays: frozenset[str]
    """The keys that hold arrays of strings."""

    def integer(self, key: str) -> int | None:
        """Return a key's value if it is an integer, and None otherwise."""
        value = self.metadata.get(key)
        return value if type(value) is int else None


def read_model_headers(path: Path) -> list[Header]:
    """Return the header of each part of a model. Raises `ModelError` unless the parts make up a whole model."""
    parts = split_parts(path)
    for part in parts:
        if len(parts) > 1 and not os.path.lexists(part):
            raise ModelError(f"{part} is missing; put all {len(parts)} parts of the model in that folder.")
    headers = [read_header(part) for part in parts]
    metadata = headers[0].metadata
    if (count := metadata.get("split.count") or 1) != len(parts):
        raise ModelError(f"{path} is one of {count} parts, but is not named so; restore the parts' names.")
    role = "mmproj" if metadata.get("general.architecture") == "clip" else metadata.get("general.type")
    if role in ("mmproj", "adapter", "imatrix"):
        raise ModelError(f"{path} is an {role} file, not a model; name the model that it belongs to.")
    if _are_of_draft_head(headers):
        raise ModelError(
            f"{path} is a draft head, not a model, and Corral does not run draft heads; "
            "name the model that it belongs to."
        )
    if "general.architecture" not in metadata or not any(header.tensors for header in headers):
        raise ModelError(f"{path} is a GGUF file without a model in it; download the model's own file.")
    return headers


def is_draft_head(path: Path) -> bool:
    """Return whether a file holds only layers that draft tokens from another model's hidden states."""
    return _are_of_draft_head([read_header(part) for part in split_parts(path)])


def _are_of_draft_head(headers: list[Header]) -> bool:
    architecture = headers[0].metadata.get("general.architecture")
    # An MTP head has the architecture of its model, and the model's last layers without the ones before.
    has_mtp_layers = bool(headers[0].integer(f"{architecture}.nextn_predict_layers"))
    return architecture in _DRAFT_HEAD_ARCHITECTURES or (
        has_mtp_layers and not any(name.startswith("blk.0.") for header in headers for name in header.tensors)
    )


def read_header(path: Path) -> Header:
    """Return one file's header. Raises `ModelError` unless the file holds all the data that the header promises."""
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise ModelError(f"{path} is not a regular file; name a GGUF file.")
        if status.st_size == 0:
            raise ModelError(f"{path} is empty; {_DOWNLOAD_AGAIN}.")
        return _read_cached(path, (status.st_ino, status.st_size, status.st_mtime_ns))
    except OSError as error:
        raise ModelError(f"{path} cannot be read ({error.strerror}); check its path and rights.") from error


@lru_cache(maxsize=1024)
def _read_cached(path: Path, _revision: tuple[int, ...]) -> Header:
    """Parse a file's header. `_revision` only invalidates the cache when the file changes."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        if data[:4] != b"GGUF":
            raise ModelError(f"{path} {_explain_other_format(data[:256])}.")
        try:
            return _parse(path, _Cursor(data))
        except (struct.error, OverflowError) as error:
            raise ModelError(f"{path} is truncated: it ends inside its header; {_DOWNLOAD_AGAIN}.") from error
        except ValueError as error:
            raise ModelError(f"{path} has a damaged header ({error}); {_DOWNLOAD_AGAIN}.") from error


def _explain_other_format(start: bytes) -> str:
    """Say from a file's first bytes what it is instead of a GGUF file, and what to do about it."""
    if start.startswith(_PRE_GGUF_MAGICS):
        return "is in the GGML format that came before GGUF; download a GGUF version of the model"
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the model; run `git lfs pull` in its repository"
    if start.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"<"):
        return f"is an HTML page, not a model; {_DOWNLOAD_AGAIN} from the file's direct link"
    if start.startswith((b"PK\x03\x04", b"\x80\x02")):
        return "is a PyTorch or zip file; download a GGUF or safetensors version of the model"
    if start[8:10] == b'{"':
        return "holds safetensors; name the folder that holds it and its config.json"
    return "is not a GGUF file; download a GGUF version of the model"


class _Cursor:
    """Reads little-endian values in order. Reading past the end raises `struct.error`."""

    def __init__(self, data: mmap.mmap) -> None:
        self.data = data
        self.offset = len(b"GGUF")

    def scalar(self, code: str) -> int:
        value: int = struct.unpack_from("<" + code, self.data, self.offset)[0]
        self.offset += struct.calcsize("<" + code)
        return value

    def text(self) -> str:
        length = self.scalar("Q")
        self.offset += length
        if self.offset > len(self.data):
            raise struct.error("a string runs past the end")
        return self.data[self.offset - length : self.offset].decode(errors="replace")

    def value(self, kind: int) -> Value:
        return self.text() if kind == _STRING else self.scalar(self._code(kind))

    def skip_array(self) -> int:
        """Move past an array, and return the value type of its items."""
        kind, count = self.scalar("I"), self.scalar("Q")
        if kind != _STRING:
            self.offset += count * struct.calcsize("<" + self._code(kind))
            return kind
        for _ in range(count // _STRINGS_PER_RUN):
            if run := _short_strings_pattern().match(self.data, self.offset):
                self.offset = run.end()
            else:
                self._skip_strings(_STRINGS_PER_RUN)
        self._skip_strings(count % _STRINGS_PER_RUN)
        return kind

    def _skip_strings(self, count: int) -> None:
        for _ in range(count):
            self.offset += 8 + struct.unpack_from("<Q", self.data, self.offset)[0]

    @staticmethod
    def _code(kind: int) -> str:
        if kind not in _SCALARS:
            raise ValueError(f"unknown value type {kind}")
        return _SCALARS[kind]


def _parse(path: Path, cursor: _Cursor) -> Header:
    version = cursor.scalar("I")
    if version not in (2, 3):
        raise ModelError(f"{path} is GGUF version {version}, not 2 or 3; download a current version of it.")
    tensor_count, key_count = cursor.scalar("Q"), cursor.scalar("Q")

    metadata: dict[str, Value] = {}
    text_arrays = set()
    for _ in range(key_count):
        key, kind = cursor.text(), cursor.scalar("I")
        if not key:
            raise ValueError("a key has no name")
        if kind != _ARRAY:
            metadata[key] = cursor.value(kind)
        elif cursor.skip_array() == _STRING:
            text_arrays.add(key)

    tensors: dict[str, int] = {}
    data_bytes = 0
    for _ in range(tensor_count):
        name, dimensions = cursor.text(), cursor.scalar("I")
        if name in tensors or dimensions > _MAX_DIMENSIONS:
            raise ValueError("a tensor's name or shape is impossible")
        tensors[name] = math.prod(cursor.scalar("Q") for _ in range(dimensions))
        # Whether a type newer than our table can be loaded is for llama.cpp to say.
        block_weights, block_bytes = BLOCK_SIZES.get(cursor.scalar("I"), (1, 0))
        data_bytes = max(data_bytes, cursor.scalar("Q") + tensors[name] // block_weights * block_bytes)

    alignment = metadata.get("general.alignment", _DEFAULT_ALIGNMENT)
    if not isinstance(alignment, int) or alignment < 1:
        raise ValueError("its alignment is impossible")
    padding = -cursor.offset % alignment if tensors else 0
    needed_bytes, file_bytes = cursor.offset + padding + data_bytes, len(cursor.data)
    if file_bytes < needed_bytes:
        raise ModelError(
            f"{path} is truncated: it has {file_bytes:,} of {needed_bytes:,} bytes; {_DOWNLOAD_AGAIN}."
        )
    return Header(metadata, tensors, file_bytes, frozenset(text_arrays))


@cache
def _short_strings_pattern() -> re.Pattern[bytes]:
    """Return a regex for a run of length-prefixed strings. It skips a vocabulary several times faster than a loop."""
    strings = (
        re.escape(struct.pack("<Q", length)) + b".{%d}" % length for length in range(_SHORT_STRING_BYTES)
    )
    return re.compile(b"(?:%b){%d}" % (b"|".join(strings), _STRINGS_PER_RUN), re.DOTALL)
