"""A drop-in replacement for CodeGate's inference engine, which wraps llama-cpp-python's `Llama`.

A call's keywords get `Llama`'s defaults and become a request of the OpenAI API. The reply is then cut down to the
fields that `Llama` returns.
"""

from __future__ import annotations

import asyncio
import logging
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, cached_property
from itertools import chain, islice
from typing import Any, ClassVar, Self, TypedDict, TypeVar, Unpack

from corral.apis.common.encoding import Json
from corral.apis.openai.convert import translate
from corral.apis.openai.protocol import ChatCompletionRequest, ChoicesRequest, CompletionRequest
from corral.apis.openai.stream import OpenAIWriter
from corral.client import inputs
from corral.client.base import ModelName
from corral.client.engine import Engine
from corral.client.results import Embeddings
from corral.client.streams import Closed
from corral.core import system
from corral.core.errors import InvalidRequestError, ModelError, ModelNotFoundError
from corral.core.events import Delta, Event
from corral.core.requests import Request

log = logging.getLogger(__name__)

T = TypeVar("T")

_KEEP_ALIVE = "30m"
_MIN_CONTEXT_LENGTH = 16
_EMBEDDING_CONTEXT_LENGTH = 512

_REPLY_FIELDS = ("id", "object", "created", "model", "choices")
_USAGE_FIELDS = ("prompt_tokens", "completion_tokens", "total_tokens")
# The keywords that take Python callbacks, which are refused, and what to use instead of each.
_CALLBACKS = {"logits_processor": "logit_bias or grammar", "stopping_criteria": "stop or max_tokens"}
# Every keyword of `Llama.create_completion` and `Llama.create_chat_completion`, with its default there.
_SHARED_DEFAULTS: dict[str, Any] = {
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
_COMPLETION_DEFAULTS = _SHARED_DEFAULTS | {
    "temperature": 0.8,
    "max_tokens": 16,
    **dict.fromkeys(("prompt", "suffix", "echo", "stopping_criteria")),
}
_CHAT_DEFAULTS = _SHARED_DEFAULTS | {
    "temperature": 0.2,
    **dict.fromkeys(("messages", "max_tokens", "response_format", "top_logprobs")),
    **dict.fromkeys(("tools", "tool_choice", "functions", "function_call")),
}


class _SharedKeywords(TypedDict, total=False):
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    typical_p: float | None
    tfs_z: float | None
    repeat_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    mirostat_mode: int | None
    mirostat_tau: float | None
    mirostat_eta: float | None
    max_tokens: int | None
    stop: str | Sequence[str] | None
    seed: int | None
    stream: bool | None
    model: str | None
    grammar: object
    """A `LlamaGrammar`, or GBNF text."""
    logit_bias: Mapping[int, float] | None
    logits_processor: None


class LlamaCompletionKeywords(_SharedKeywords, total=False):
    """The keywords of `Llama.create_completion`. `prompt` is required."""

    prompt: str | Sequence[int]
    suffix: str | None
    echo: bool | None
    logprobs: int | None
    stopping_criteria: None


class LlamaChatKeywords(_SharedKeywords, total=False):
    """The keywords of `Llama.create_chat_completion`. `messages` is required."""

    messages: Sequence[Mapping[str, Any]]
    response_format: Mapping[str, Any] | None
    logprobs: bool | None
    top_logprobs: int | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    functions: Sequence[Mapping[str, Any]] | None
    function_call: str | Mapping[str, Any] | None


class LlamaCppInferenceEngine:
    """CodeGate's inference engine, with the keywords and results of llama-cpp-python's `Llama`.

        engine = LlamaCppInferenceEngine()
        reply = await engine.chat("model.gguf", 4096, messages=[{"role": "user", "content": "Hello"}])
        print(reply["choices"][0]["message"]["content"])

    The class is a singleton. A model is loaded on first use, and unloaded after 30 idle minutes. Calls run
    concurrently, none blocks the event loop, and cancelling a task cancels its request.

    In every method, `model_path` is a local file, and `n_gpu_layers` is the number of layers to put on the GPU,
    where -1 lets Corral choose. A missing or damaged file raises `ValueError`.
    """

    _instance: ClassVar[Any] = None

    def __new__(cls) -> Self:
        cls._instance = cls._instance or super().__new__(cls)
        instance: Self = cls._instance
        return instance

    async def complete(
        self,
        model_path: ModelName,
        n_ctx: int = 512,
        n_gpu_layers: int = 0,
        **completion_request: Unpack[LlamaCompletionKeywords],
    ) -> Json | Chunks:
        """Continue `prompt`, with the keywords and defaults of `Llama.create_completion`.

        The result is a dict with the text at `["choices"][0]["text"]`. With `stream=True` it is an iterator of
        chunks, which works with `for` and with `async for`.

        `n_ctx` is the context length, or 0 for the model's own; a longer prompt raises `ValueError`. `max_tokens`
        is 16 by default, and None lifts the limit. `logits_processor` and `stopping_criteria` are refused, because
        the model runs in another process.
        """
        body = _completion_request(completion_request, n_ctx)
        return await self._generate(os.fspath(model_path), n_ctx, n_gpu_layers, body)

    async def chat(
        self,
        model_path: ModelName,
        n_ctx: int = 512,
        n_gpu_layers: int = 0,
        **chat_completion_request: Unpack[LlamaChatKeywords],
    ) -> Json | Chunks:
        """Reply to `messages`, with the keywords and defaults of `Llama.create_chat_completion`.

        The result is a dict with the reply at `["choices"][0]["message"]`. With `stream=True` it is an iterator of
        chunks, which works with `for` and with `async for`.

        `n_ctx` is the context length, or 0 for the model's own; a longer prompt raises `ValueError`.
        `logits_processor` is refused, because the model runs in another process.
        """
        body = _chat_request(chat_completion_request, n_ctx)
        return await self._generate(os.fspath(model_path), n_ctx, n_gpu_layers, body)

    async def embed(
        self, model_path: ModelName, content: str | list[str], n_gpu_layers: int = 0
    ) -> list[float] | list[list[float]]:
        """Return the embedding of one text, or a list of embeddings for a list of texts.

        As with `Llama.embed`, the vectors are not normalized and each text is truncated to 512 tokens.
        """
        if content == []:
            return []
        models, path = self._embedding_models, os.fspath(model_path)
        request = inputs.embed(
            content, dimensions=None, truncate=None, normalize=False, truncate_fallback=True
        )

        def answer(closed: Closed) -> Embeddings:
            return Embeddings.collect(
                [*models.start(path, _EMBEDDING_CONTEXT_LENGTH, n_gpu_layers, request, closed)]
            )

        result = await _run_in_thread(answer)
        if result.warning:
            log.warning("%s", result.warning)
        return result.vectors[0] if isinstance(content, str) else result.vectors

    async def _generate(
        self, path: str, n_ctx: int, n_gpu_layers: int, body: ChoicesRequest
    ) -> Json | Chunks:
        models, prepared = self._generation_models, translate(body.model or path, body)

        def answer(closed: Closed) -> Json | Chunks:
            events = models.start(path, n_ctx, n_gpu_layers, prepared.request, closed)
            if isinstance(prepared.writer, OpenAIWriter):
                return Chunks(prepared.writer, events, closed)
            return _llama_reply(prepared.whole([*events]))

        return await _run_in_thread(answer)

    @cached_property
    def _generation_models(self) -> _Models:
        return _Models()

    @cached_property
    def _embedding_models(self) -> _Models:
        """A second engine, so that a file used for both chat and embeddings is not reloaded at each switch."""
        return _Models(embeddings=True)

    def _close_models(self) -> None:
        """Unload every model, as the end of the process does. A later call loads its model again."""
        for name in ("_generation_models", "_embedding_models"):
            if models := vars(self).pop(name, None):
                models.close()


async def _run_in_thread(answer: Callable[[Closed], T]) -> T:
    """Run a blocking call off the event loop. Cancelling the task cancels the `Closed` that the call was given."""
    closed: Closed = Future()
    try:
        return await asyncio.wrap_future(_threads().submit(answer, closed))
    except asyncio.CancelledError:
        closed.cancel()
        raise


@cache
def _threads() -> ThreadPoolExecutor:
    """Return the threads for calls, of which the event loop's default executor has too few.

    CodeGate reads a stream by blocking, so every call uses the blocking `Engine`.
    """
    return ThreadPoolExecutor(64, "corral-codegate")


system.after_fork(_threads.cache_clear)  # The child would wait for threads that it does not have.


class _Models:
    """An engine whose models go by their paths, each loaded with the settings of its latest call. Thread-safe."""

    def __init__(self, **settings: Any) -> None:
        self._engine = Engine(keep_alive=_KEEP_ALIVE, **settings)
        self._locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)
        self._context_lengths: dict[str, int] = {}

    def start(
        self, path: str, n_ctx: int, n_gpu_layers: int, request: Request, closed: Closed
    ) -> Iterator[Event]:
        """Load the model if needed, submit the request, and return its events once the first has arrived."""
        # Otherwise the engine would take the path for the name of something to download.
        if not os.path.exists(path):  # noqa: PTH110 (never raises)
            raise InvalidRequestError(f"Model path does not exist: {path}")
        path = os.path.realpath(path)
        # Settings belong to the model, so no other call may change them between the load and the request.
        with self._locks[path]:
            self._load(path, n_ctx, n_gpu_layers)
            events = self._engine.events(path, request, closed)
            return chain([*islice(events, 1)], events)

    def _load(self, path: str, n_ctx: int, n_gpu_layers: int) -> None:
        """Load the model with a context length of at least `n_ctx`, or with its own if that is 0.

        Each request enforces its own `n_ctx`, so a smaller one than before costs no reload.
        """
        context = max(n_ctx, self._context_lengths.get(path, 0)) if n_ctx else 0
        gpu_layers = None if n_gpu_layers == -1 else n_gpu_layers
        try:
            self._engine.load(path, context=context or None, gpu_layers=gpu_layers)
        except (ModelError, ModelNotFoundError) as error:
            raise InvalidRequestError(f"Failed to load model from file: {error}") from error
        self._context_lengths[path] = context

    def close(self) -> None:
        self._engine.close()


def _completion_request(keywords: Mapping[str, Any], n_ctx: int) -> CompletionRequest:
    _check_keywords("complete", "prompt", _COMPLETION_DEFAULTS, keywords)
    return CompletionRequest.from_keywords(_request_fields(_COMPLETION_DEFAULTS, keywords, n_ctx))


def _chat_request(keywords: Mapping[str, Any], n_ctx: int) -> ChatCompletionRequest:
    _check_keywords("chat", "messages", _CHAT_DEFAULTS, keywords)
    return ChatCompletionRequest.from_keywords(_request_fields(_CHAT_DEFAULTS, keywords, n_ctx))


def _check_keywords(
    method: str, required: str, known: Mapping[str, Any], keywords: Mapping[str, Any]
) -> None:
    """Raise `TypeError` for an unknown or missing keyword, as `Llama` would, and refuse callbacks."""
    if unknown := keywords.keys() - known.keys():
        raise TypeError(f"{method}() got an unexpected keyword argument {min(unknown)!r}")
    if keywords.get(required) is None:
        raise TypeError(f"{method}() missing 1 required keyword argument: {required!r}")
    for name, instead in _CALLBACKS.items():
        if keywords.get(name):
            raise InvalidRequestError(
                f"{name} is not supported, since the model runs in another process. Use {instead}."
            )


def _request_fields(defaults: Mapping[str, Any], keywords: Mapping[str, Any], n_ctx: int) -> dict[str, Any]:
    """Return the fields of the OpenAI request: the given keywords over their defaults, limited to `n_ctx`."""
    if not isinstance(n_ctx, int) or (n_ctx and n_ctx < _MIN_CONTEXT_LENGTH):
        raise InvalidRequestError(f"n_ctx must be at least {_MIN_CONTEXT_LENGTH}, or 0 for the model's own.")
    fields = {**defaults, **{name: value for name, value in keywords.items() if value is not None}}
    # For `max_tokens` alone, None means no limit and not the default.
    max_tokens = keywords.get("max_tokens", defaults["max_tokens"])
    fields["max_tokens"] = None if isinstance(max_tokens, int) and max_tokens <= 0 else max_tokens
    fields["grammar"] = getattr(fields["grammar"], "_grammar", fields["grammar"])  # A `LlamaGrammar`'s text.
    context_limit = {"max_context_length": n_ctx, "truncate": False}
    return {name: value for name, value in fields.items() if name not in _CALLBACKS} | context_limit


def _llama_reply(reply: Json) -> Json:
    """Cut a complete OpenAI reply down to what `Llama` returns."""
    return _llama_fields(reply) | {"usage": {name: reply["usage"][name] for name in _USAGE_FIELDS}}


class Chunks:
    """An iterator over the chunks of a streamed reply.

    `for` blocks until the next chunk, and `async for` does not. Closing or dropping it cancels the request.
    """

    def __init__(self, writer: OpenAIWriter, events: Iterator[Event], closed: Closed) -> None:
        """Block until the first chunk, so that a reader on the event loop never waits for the prefill."""
        self._closed = closed
        chunks = _llama_chunks(writer, events)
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
            chunk = await asyncio.wrap_future(_threads().submit(lambda: next(self, None)))
        except asyncio.CancelledError:
            self.close()
            raise
        if chunk is None:
            raise StopAsyncIteration
        return chunk

    def close(self) -> None:
        """Cancel the request and end the iteration."""
        self._closed.cancel()

    __del__ = close


def _llama_chunks(writer: OpenAIWriter, events: Iterator[Event]) -> Iterator[Json]:
    for event in events:
        if isinstance(event, Delta):
            for chunk in map(_llama_fields, writer.chunks(event)):
                yield from (chunk | {"choices": [choice]} for choice in _split_choice(*chunk["choices"]))


def _split_choice(choice: Json) -> list[Json]:
    """Split a streamed choice as `Llama` does: the role and the finish reason each get a chunk without text."""
    match choice:
        case {"delta": {"role": role}}:
            return [choice | {"delta": {"role": role}}]
        case {"text": text, "finish_reason": str()} if text or choice["logprobs"]:
            return [choice | {"finish_reason": None}, choice | {"text": "", "logprobs": None}]
    return [choice]


def _llama_fields(reply: Json) -> Json:
    """Keep the fields that `Llama` has in both replies and chunks. Corral's own `warning` is logged instead."""
    if "warning" in reply:
        log.warning("%s", reply["warning"])
    return {key: reply[key] for key in _REPLY_FIELDS}
