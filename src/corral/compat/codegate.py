"""The class that CodeGate calls."""

import asyncio
import logging
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from functools import cached_property
from itertools import chain, islice
from typing import Any, ClassVar, Self, TypeVar

from corral.apis.common.encoding import Json
from corral.apis.openai.convert import translate
from corral.apis.openai.protocol import ChatCompletionRequest, ChoicesRequest, CompletionRequest
from corral.apis.openai.stream import OpenAIWriter
from corral.client import inputs
from corral.client.base import ModelName
from corral.client.engine import Engine
from corral.client.results import Embeddings
from corral.client.streams import Closed
from corral.core.errors import InvalidRequestError, ModelError, ModelNotFoundError
from corral.core.events import Delta, Event
from corral.core.requests import Request

# MERGED: Models by their paths, each loaded as its latest call asks.


_IDLE = "30m"


class Models:
    """Safe from any thread."""

    def __init__(self, **settings: Any) -> None:
        self._engine = Engine(keep_alive=_IDLE, **settings)
        self._turns: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)
        self._contexts: dict[str, int] = {}

    def start(
        self, path: str, n_ctx: int, n_gpu_layers: int, request: Request, closed: Closed
    ) -> Iterator[Event]:
        """Blocks until the model is loaded and has taken the request."""
        # Or the engine would take the path for the name of something to download.
        if not os.path.exists(path):  # noqa: PTH110 (never raises)
            raise InvalidRequestError(f"Model path does not exist: {path}")
        path = os.path.realpath(path)
        # Settings belong to the model, so no other call may change them between the load and the request.
        with self._turns[path]:
            self._load(path, n_ctx, n_gpu_layers)
            events = self._engine.events(path, request, closed)
            return chain([*islice(events, 1)], events)

    def _load(self, path: str, n_ctx: int, n_gpu_layers: int) -> None:
        """A request holds itself to its `n_ctx`, so a smaller one costs no reload. 0 is the model's own."""
        context = n_ctx and max(n_ctx, self._contexts.get(path, 0))
        gpu_layers = None if n_gpu_layers == -1 else n_gpu_layers
        try:
            self._engine.load(path, context=context or None, gpu_layers=gpu_layers)
        except (ModelError, ModelNotFoundError) as error:
            raise InvalidRequestError(f"Failed to load model from file: {error}") from error
        self._contexts[path] = context

    def close(self) -> None:
        self._engine.close()


# MERGED: OpenAI's replies in the narrower shapes of llama-cpp-python.


log = logging.getLogger(__name__)

_COUNTS = ("prompt_tokens", "completion_tokens", "total_tokens")
_KEYS = ("id", "object", "created", "model", "choices")


def whole(reply: Json) -> Json:
    return _narrowed(reply) | {"usage": {name: reply["usage"][name] for name in _COUNTS}}


class Chunks:
    """A stream's chunks. `for` blocks from one to the next, and `async for` does not. Dropping it cancels."""

    def __init__(
        self, writer: OpenAIWriter, events: Iterator[Event], closed: Closed, threads: Executor
    ) -> None:
        """Blocks until the first chunk, so that a reader on the event loop never waits for a prompt."""
        self._closed, self._threads = closed, threads
        chunks = _chunks(writer, events)
        self._chunks = chain([*islice(chunks, 1)], chunks)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Json:
        if self._closed.cancelled():
            raise StopIteration
        return next(self._chunks)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Json:
        try:
            chunk = await asyncio.wrap_future(self._threads.submit(lambda: next(self, None)))
        except asyncio.CancelledError:
            self.close()
            raise
        if chunk is None:
            raise StopAsyncIteration
        return chunk

    def close(self) -> None:
        self._closed.cancel()

    __del__ = close


def _chunks(writer: OpenAIWriter, events: Iterator[Event]) -> Iterator[Json]:
    for event in events:
        if isinstance(event, Delta):
            for chunk in map(_narrowed, writer.chunks(event)):
                yield from (chunk | {"choices": [choice]} for choice in _apart(*chunk["choices"]))


def _apart(choice: Json) -> list[Json]:
    """The role and the finish reason each come in a chunk without text."""
    match choice:
        case {"delta": {"role": role}}:
            return [choice | {"delta": {"role": role}}]
        case {"text": text, "finish_reason": str()} if text or choice["logprobs"]:
            return [choice | {"finish_reason": None}, choice | {"text": "", "logprobs": None}]
    return [choice]


def _narrowed(reply: Json) -> Json:
    if "warning" in reply:
        log.warning("%s", reply["warning"])
    return {key: reply[key] for key in _KEYS}


# MERGED: The keywords of llama-cpp-python's `Llama`, with its defaults, as OpenAI's bodies.


_SHARED: dict[str, Any] = {
    "top_p": 0.95,
    "top_k": 40,
    "min_p": 0.05,
    "typical_p": 1.0,
    "tfs_z": 1.0,
    "repeat_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "mirostat_mode": 0,
    "mirostat_tau": 5.0,
    "mirostat_eta": 0.1,
    **dict.fromkeys(
        ("stop", "seed", "stream", "model", "grammar", "logit_bias", "logits_processor", "logprobs")
    ),
}
_COMPLETION = _SHARED | {
    "temperature": 0.8,
    "max_tokens": 16,
    **dict.fromkeys(("prompt", "suffix", "echo", "stopping_criteria")),
}
_CHAT = _SHARED | {
    "temperature": 0.2,
    **dict.fromkeys(("messages", "max_tokens", "response_format", "top_logprobs")),
    **dict.fromkeys(("tools", "tool_choice", "functions", "function_call")),
}
_LEAST_CONTEXT = 16
_CALLBACKS = {"logits_processor": "logit_bias or grammar", "stopping_criteria": "stop or max_tokens"}


def completion(keywords: Mapping[str, Any], n_ctx: int) -> CompletionRequest:
    _check("complete", "prompt", _COMPLETION, keywords)
    return CompletionRequest.from_keywords(_fields(_COMPLETION, keywords, n_ctx))


def chat(keywords: Mapping[str, Any], n_ctx: int) -> ChatCompletionRequest:
    _check("chat", "messages", _CHAT, keywords)
    return ChatCompletionRequest.from_keywords(_fields(_CHAT, keywords, n_ctx))


def _check(method: str, required: str, known: Mapping[str, Any], keywords: Mapping[str, Any]) -> None:
    if unknown := keywords.keys() - known.keys():
        raise TypeError(f"{method}() got an unexpected keyword argument {min(unknown)!r}")
    if keywords.get(required) is None:
        raise TypeError(f"{method}() missing 1 required keyword argument: {required!r}")
    for name, instead in _CALLBACKS.items():
        if keywords.get(name):
            raise InvalidRequestError(
                f"{name} is not supported, since the model runs in another process. Use {instead}."
            )


def _fields(defaults: Mapping[str, Any], keywords: Mapping[str, Any], n_ctx: int) -> dict[str, Any]:
    if not isinstance(n_ctx, int) or (n_ctx and n_ctx < _LEAST_CONTEXT):
        raise InvalidRequestError(f"n_ctx must be at least {_LEAST_CONTEXT}, or 0 for the model's own.")
    fields = {**defaults, **{name: value for name, value in keywords.items() if value is not None}}
    # Only here does None differ from absence.
    most = keywords.get("max_tokens", defaults["max_tokens"])
    fields["max_tokens"] = None if isinstance(most, int) and most <= 0 else most
    fields["grammar"] = getattr(fields["grammar"], "_grammar", fields["grammar"])  # A `LlamaGrammar`'s text.
    window = {"max_context_length": n_ctx, "truncate": False}
    return {name: value for name, value in fields.items() if name not in _CALLBACKS} | window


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
        body = completion(completion_request, n_ctx)
        return await self._generate(os.fspath(model_path), n_ctx, n_gpu_layers, body)

    async def chat(
        self, model_path: ModelName, n_ctx: int = 512, n_gpu_layers: int = 0, **chat_completion_request: Any
    ) -> Json | Chunks:
        """Takes the keywords of `Llama.create_chat_completion`."""
        body = chat(chat_completion_request, n_ctx)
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
            return whole(call.whole([*events]))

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
