"""What a worker is told in order to load its model."""

from dataclasses import dataclass
from pathlib import Path

from corral.core.facts import Kind
from corral.core.settings import Settings


@dataclass(frozen=True)
class Loading:
    parts: list[Path]
    """The model's file, or the parts of a split one."""
    kind: Kind
    draft_model: Path | None
    cache_folder: Path
    settings: Settings
    mmproj: Path | None = None
    """The projector: the setting, or else one that lies beside the model."""
