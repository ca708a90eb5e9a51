"""Corral runs local language models on llama.cpp.

Start with `Engine`, or with `AsyncEngine` under asyncio:

    with corral.Engine() as engine:
        print(engine.chat("HuggingFaceTB/SmolLM2-360M-Instruct", "Hello").text)

`Options`, `ChatOptions`, `Settings` and `Hosting` declare the keywords that an engine takes. `ChatKeywords` and its
like are the same keywords as `TypedDict`s, to type a function that passes them on: `**options: Unpack[ChatKeywords]`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from corral.catalog import Step
from corral.client.async_engine import AsyncEngine
from corral.client.engine import Engine
from corral.client.results import (
    Choice,
    Classification,
    Embeddings,
    Ranked,
    Ranking,
    Reply,
    ToolCall,
    Transcript,
)
from corral.client.streams import AsyncStream, Stream
from corral.config.chat import ChatOptions, Tool
from corral.config.keywords import (
    ActKeywords,
    ChatKeywords,
    CompleteKeywords,
    EngineKeywords,
    EstimateKeywords,
    ExtractKeywords,
    LoadKeywords,
    TokenizeKeywords,
    TranscribeKeywords,
)
from corral.config.model import Settings
from corral.config.options import Options
from corral.config.server import Hosting
from corral.core.errors import (
    ContextOverflowError,
    CorralError,
    DownloadError,
    ExtractionError,
    InvalidRequestError,
    ModelError,
    ModelNotFoundError,
    WorkerError,
)
from corral.core.events import CallDelta, Delta, Logprob, Transcription, Usage
from corral.core.model_info import Forecast, ModelFacts
from corral.core.stats import ModelStatus

if TYPE_CHECKING:
    from corral.batch import BatchResult, run_batch, run_table

__all__ = [
    "ActKeywords",
    "AsyncEngine",
    "AsyncStream",
    "BatchResult",
    "CallDelta",
    "ChatKeywords",
    "ChatOptions",
    "Choice",
    "Classification",
    "CompleteKeywords",
    "ContextOverflowError",
    "CorralError",
    "Delta",
    "DownloadError",
    "Embeddings",
    "Engine",
    "EngineKeywords",
    "EstimateKeywords",
    "ExtractKeywords",
    "ExtractionError",
    "Forecast",
    "Hosting",
    "InvalidRequestError",
    "LoadKeywords",
    "Logprob",
    "ModelError",
    "ModelFacts",
    "ModelNotFoundError",
    "ModelStatus",
    "Options",
    "Ranked",
    "Ranking",
    "Reply",
    "Settings",
    "Step",
    "Stream",
    "TokenizeKeywords",
    "Tool",
    "ToolCall",
    "TranscribeKeywords",
    "Transcript",
    "Transcription",
    "Usage",
    "WorkerError",
    "run_batch",
    "run_table",
]


def __getattr__(name: str) -> Any:
    # These are imported at first use, since they bring in OpenAI's protocol, which is slow to import.
    if name in ("BatchResult", "run_batch", "run_table"):
        return getattr(import_module("corral.batch"), name)
    raise AttributeError(f"module 'corral' has no attribute {name!r}")
