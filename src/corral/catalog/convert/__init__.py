"""Converts a transformers checkpoint to GGUF without PyTorch. What cannot be carried over is refused."""

from corral.catalog.convert.checkpoint import Checkpoint, is_settings_file
from corral.catalog.convert.conversion import Conversion

__all__ = ["Checkpoint", "Conversion", "is_settings_file"]
