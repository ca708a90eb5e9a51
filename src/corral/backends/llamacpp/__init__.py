"""GGUF models on llama.cpp."""

from typing import Any

from corral.backends.backend import Backend
from corral.backends.llamacpp.loader import Loader
from corral.core.loading import Loading

__all__ = ["Loader"]


def load(loading: Loading, threads: int, free_bytes: int) -> Backend[Any]:
    return Loader(loading, free_bytes).load(threads, free_bytes)
