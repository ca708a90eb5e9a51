"""Searches Hugging Face for models, and says which of them fit this machine."""

from corral.catalog.hub import search as hub
from corral.catalog.hub.search import Quant, SearchResult
from corral.runtime.survey import capacity

__all__ = ["Quant", "SearchResult", "search"]


def search(words: str, limit: int = 10) -> list[SearchResult]:
    """Return up to `limit` GGUF repositories whose names have these words, best first. This blocks.

    Raises `DownloadError` if the hub cannot be reached or refuses, and `InvalidRequestError` if there is no word.

        [(found.repository, found.best) for found in search("qwen3 8b")]
    """
    return hub.search(words, capacity(), limit)
