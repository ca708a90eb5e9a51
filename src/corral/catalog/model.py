"""What the catalog tells the layers above it about a model."""

from dataclasses import dataclass
from pathlib import Path

from corral.core.facts import Kind


@dataclass(frozen=True)
class ModelFile:
    """A checked GGUF file, or the first part of a split one, and the name that clients call it by."""

    name: str
    path: Path
    kind: Kind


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
