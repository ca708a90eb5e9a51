"""What a worker is told in order to load its model."""

from dataclasses import dataclass
from pathlib import Path

from corral.config.model import Settings
from corral.core.model_info import Kind


@dataclass(frozen=True)
class Reference:
    """How a model's file names its weights. An external backend finds them by itself."""

    name: str
    folder: Path


@dataclass(frozen=True)
class LoadSpec:
    parts: list[Path]
    """The model's file, the parts of a split one, or a checkpoint's config.json and weights."""
    kind: Kind
    draft_model: Path | None
    cache_folder: Path
    settings: Settings
    mmproj: Path | None = None
    """The projector: the setting, or else one that lies beside the model."""
    reference: Reference | None = None
    trusts_code: bool = False
    """The model's file lets transformers run the code that came with the checkpoint."""
