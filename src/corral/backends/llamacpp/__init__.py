"""The backend that runs GGUF models on llama.cpp."""

from corral.backends.llamacpp.loader import Loader

__all__ = ["Loader"]
