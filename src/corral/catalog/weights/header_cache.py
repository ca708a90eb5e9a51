"""Keeps each model's summary between runs, since one header can hold several megabytes of vocabulary."""

import contextlib
import os
import threading
import uuid
from functools import cache
from pathlib import Path

import msgspec

from corral.catalog.filenames import model_parts
from corral.catalog.weights.summary import Summary, summarize
from corral.core.files import Stamp, stamp

# Raise it when a summary would come out differently.
_FORMAT = 1
_MAX_MODELS = 20_000


class CachedHeader(msgspec.Struct, frozen=True):
    stamps: tuple[Stamp, ...]
    summary: Summary
    quantization: str | None


class _Saved(msgspec.Struct):
    format: int
    models: dict[bytes, CachedHeader]


class HeaderCache:
    """Only listings use it, so losing the file costs time and nothing else."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._models: dict[bytes, CachedHeader] | None = None
        self._unsaved = False
        self._lock = threading.Lock()

    def look_at(self, path: Path) -> CachedHeader:
        key, stamps = os.fsencode(path), tuple(map(stamp, model_parts(path)))
        with self._lock:
            models = self._models = self._load() if self._models is None else self._models
            if (known := models.get(key)) and known.stamps == stamps:
                return known
        summary = summarize(path)
        with self._lock:
            models[key] = CachedHeader(
                stamps, summary, summary.precision or _quantizations().get(summary.file_type)
            )
            self._unsaved = True
            return models[key]

    def save(self) -> None:
        with self._lock:
            if not (self._unsaved and self._models):
                return
            self._unsaved = False
            newest = dict(list(self._models.items())[-_MAX_MODELS:])
        temporary = self._file.with_suffix(f".{uuid.uuid4().hex}")
        # A home that cannot be written to, or a size that only a damaged header has.
        with contextlib.suppress(OSError, OverflowError):
            self._file.parent.mkdir(parents=True, exist_ok=True)
            try:
                temporary.write_bytes(msgspec.msgpack.encode(_Saved(_FORMAT, newest)))
                temporary.replace(self._file)
            finally:
                temporary.unlink(missing_ok=True)

    def _load(self) -> dict[bytes, CachedHeader]:
        try:
            saved = msgspec.msgpack.decode(self._file.read_bytes(), type=_Saved)
        except (OSError, ValueError):
            return {}
        return saved.models if saved.format == _FORMAT else {}


@cache
def _quantizations() -> dict[int | None, str]:
    from gguf import LlamaFileType  # Slow to import, and not needed to load a model.

    return {
        member.value: member.name.removeprefix("MOSTLY_").removeprefix("ALL_") for member in LlamaFileType
    }
