"""Converts a transformers checkpoint to GGUF without PyTorch, and refuses what llama.cpp could not reproduce.

Start at `Conversion`, in conversion.py. To support another architecture, add it to architectures.py.
"""

from corral.catalog.convert.checkpoint import Checkpoint, is_settings_file
from corral.catalog.convert.config import read_embedding_prompts
from corral.catalog.convert.conversion import Conversion

__all__ = ["Checkpoint", "Conversion", "is_settings_file", "read_embedding_prompts"]
