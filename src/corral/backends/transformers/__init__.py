"""The backend that runs what llama.cpp cannot load on Hugging Face's transformers. It needs that extra."""

from corral.backends.transformers.loader import Loader

__all__ = ["Loader"]
