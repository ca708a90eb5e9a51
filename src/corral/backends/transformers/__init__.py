"""Checkpoints that llama.cpp cannot load, on Hugging Face's transformers. Needs the extra `transformers`."""

from corral.backends.transformers.loader import Loader

__all__ = ["Loader"]
