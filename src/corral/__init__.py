"""Corral runs local language models on llama.cpp.

with corral.Engine() as engine:
    print(engine.chat("HuggingFaceTB/SmolLM2-360M-Instruct", "Hello").text)
"""

from corral.client.async_engine import AsyncEngine
from corral.client.engine import Engine
from corral.client.results import Choice, Embeddings, Ranked, Ranking, Reply
from corral.client.streams import AsyncStream, Stream
from corral.core.errors import (
    ContextOverflowError,
    CorralError,
    DownloadError,
    InvalidRequestError,
    ModelError,
    ModelNotFoundError,
    WorkerError,
)
from corral.core.events import Delta, Logprob, Usage
from corral.core.facts import ModelFacts
from corral.core.options import Options
from corral.core.settings import Settings

__all__ = [
    "AsyncEngine",
    "AsyncStream",
    "Choice",
    "ContextOverflowError",
    "CorralError",
    "Delta",
    "DownloadError",
    "Embeddings",
    "Engine",
    "InvalidRequestError",
    "Logprob",
    "ModelError",
    "ModelFacts",
    "ModelNotFoundError",
    "Options",
    "Ranked",
    "Ranking",
    "Reply",
    "Settings",
    "Stream",
    "Usage",
    "WorkerError",
]
