"""What the catalog tells the layers above it about a model."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from corral.catalog.weights.header import read_header
from corral.config import backends
from corral.config.load_spec import Reference
from corral.core.files import Stamp, stamp
from corral.core.model_info import Kind

# Any file in any models folder may claim a name, and those are too many to watch on every request.
_TRUSTED_SECONDS = 5.0


@dataclass(frozen=True)
class ModelFile:
    """A checked model and the name that clients call it by. Two are equal if they load and answer alike."""

    name: str
    path: Path
    """The GGUF file, the first part of a split one, or a checkpoint's config.json."""
    kind: Kind
    settings: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """The fields of `Settings` that the model's own files set: checked, and with absolute paths."""
    defaults: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """The same for `Options` and `ChatOptions`. A request's own values come first."""
    revision: tuple[Stamp, ...] = ()
    """Of the weights, and of each file that the settings name."""
    source: Path | None = field(default=None, compare=False)
    """The model file or manifest that describes it, if there is one."""
    warnings: tuple[str, ...] = field(default=(), compare=False)
    """The keys in its files that have no effect, and why."""
    paired: bool = field(default=False, compare=False)
    """Its `mmproj` only lies beside the weights, and nobody asked for it."""
    reference: Reference | None = None
    """Set for a model on an external backend. Its `path` is its model file, unless the weights are here."""
    trusts_code: bool = False
    watched: Mapping[Path, Stamp] = field(default_factory=dict, compare=False, repr=False)
    found_at: float = field(default_factory=time.monotonic, compare=False, repr=False)

    def is_current(self) -> bool:
        """Costs a few `stat` calls. If not, look the name up again: the answer may well be an equal one."""
        recent = time.monotonic() - self.found_at < _TRUSTED_SECONDS
        return recent and all(stamp(path) == seen for path, seen in self.watched.items())


@dataclass(frozen=True)
class ModelInfo:
    """What a model's headers say. With a `problem` it cannot be loaded, and the fields after it are None."""

    name: str
    path: Path
    size_bytes: int
    modified: float
    stored: bool
    """Corral downloaded or converted it, and so may delete it."""
    problem: str | None = None
    architecture: str | None = None
    parameters: int | None = None
    quantization: str | None = None
    trained_context: int | None = None
    kind: Kind | None = None
    source: Path | None = None
    """The model file or manifest that describes it, if there is one."""
    settings: Mapping[str, Any] = field(default_factory=dict, hash=False)
    defaults: Mapping[str, Any] = field(default_factory=dict, hash=False)
    warnings: tuple[str, ...] = ()
    """These three are as in `ModelFile`."""
    backend: str | None = None
    reference: Reference | None = None


# MERGED: A model's metadata under GGUF's keys, as far as its backend has any.


def metadata_of(info: ModelInfo) -> Mapping[str, Any]:
    if info.reference:
        return {}
    if backends.of_file(info.path) == backends.LLAMA_CPP:
        return read_header(info.path).metadata
    from corral.catalog.weights import checkpoints  # With NumPy and gguf, which a GGUF file does not need.

    return {
        "general.architecture": info.architecture,
        f"{info.architecture}.context_length": info.trained_context,
        "tokenizer.chat_template": checkpoints.chat_template(info.path.parent),
    }
