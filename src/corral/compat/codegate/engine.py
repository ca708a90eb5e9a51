"""The class that CodeGate calls."""

import asyncio
import logging
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from typing import Any, ClassVar, Self, TypeVar

from corral.apis.common.encoding import Json
from corral.apis.openai.convert import translate
from corral.apis.openai.protocol import ChoicesRequest
from corral.apis.openai.stream import OpenAIWriter
from corral.client import inputs
from corral.client.base import ModelName
from corral.client.results import Embeddings
from corral.client.streams import Closed
from corral.compat.codegate import keywords, results
from corral.compat.codegate.models import Models
from corral.compat.codegate.results import Chunks

log = logging.getLogger(__name__)

T = TypeVar("T")

_EMBEDDED_TOKENS = 512
# A stream is read by blocking, so the blocking API serves every call. The loop's own threads are too few for that.
_THREADS = ThreadPoolExecutor(64, "corral-codegate")


class LlamaCppInferenceEngine:
    """Every construction gives the same object. Calls run side by side, and cancelling a task cancels its request."""

    _instance: ClassVar[Any] = None

    def __new__(cls) -> Self:
        cls._instance = cls._instance or super().__new__(cls)
        instance: Self = cls._instance
        return instance

    async def complete(
        self, model_path: ModelName, n_ctx: int = 512, n_gpu_layers: int = 0, **completion_request: Any
    ) -> Json | Chunks:
        """Takes the keywords of `Llama.create_completion`."""
        body = keywords.completion(completion_request, n_ctx)
        return await self._generate(os.fspath(model_path), n_ctx, n_gpu_layers, body)

    async def chat(
        self, model_path: ModelName, n_ctx: int = 512, n_gpu_layers: int = 0, **chat_completion_request: Any
    ) -> Json | Chunks:
        """Takes the keywords of `Llama.create_chat_completion`."""
        body = keywords.chat(chat_completion_request, n_ctx)
        return await self._generate(os.fspath(model_path), n_ctx, n_gpu_layers, body)

    async def embed(
        self, model_path: ModelName, content: str | list[str], n_gpu_layers: int = 0
    ) -> list[float] | list[list[float]]:
        """Vectors are not normalised, and each text is cut to 512 tokens."""
        if content == []:
            return []
        models, path = self._embedding, os.fspath(model_path)
        request = inputs.embed(content, dimensions=None, truncate=True, normalize=False)

        def answer(closed: Closed) -> Embeddings:
            return Embeddings.collect([*models.start(path, _EMBEDDED_TOKENS, n_gpu_layers, request, closed)])

        result = await _aside(answer)
        if result.warning:
            log.warning("%s", result.warning)
        return result.vectors[0] if isinstance(content, str) else result.vectors

    async def _generate(
        self, path: str, n_ctx: int, n_gpu_layers: int, body: ChoicesRequest
    ) -> Json | Chunks:
        models, call = self._generating, translate(body.model or path, body)

        def answer(closed: Closed) -> Json | Chunks:
            events = models.start(path, n_ctx, n_gpu_layers, call.request, closed)
            if isinstance(call.streamer, OpenAIWriter):
                return Chunks(call.streamer, events, closed, _THREADS)
            return results.whole(call.whole([*events]))

        return await _aside(answer)

    @cached_property
    def _generating(self) -> Models:
        return Models()

    @cached_property
    def _embedding(self) -> Models:
        """Apart, so that a file that serves both is not reloaded at each change."""
        return Models(embeddings=True)

    def _close_models(self) -> None:
        """Free every model, as the end of the process does. A later call loads its own again."""
        for name in ("_generating", "_embedding"):
            if models := vars(self).pop(name, None):
                models.close()


async def _aside(answer: Callable[[Closed], T]) -> T:
    closed: Closed = Future()
    try:
        return await asyncio.wrap_future(_THREADS.submit(answer, closed))
    except asyncio.CancelledError:
        closed.cancel()
        raise
