"""`AsyncEngine`, the asyncio API."""

import asyncio
import inspect
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, Literal, Self, TypeVar, Unpack, overload
from weakref import WeakKeyDictionary

from typing_extensions import TypeForm

from corral.catalog import ModelFile, Progress, Step
from corral.client import bulk, inputs, tasks
from corral.client.base import (
    BaseEngine,
    KeepAlive,
    Model,
    keep_alive_seconds,
    raise_if_failed,
    with_keep_alive,
)
from corral.client.engine import Engine
from corral.client.inputs import Messages, Prompts
from corral.client.results import (
    Classification,
    Embeddings,
    Instance,
    Ranking,
    Reply,
    Transcript,
    collect_speech,
    collect_text,
    collect_tokens,
    collect_transcription,
)
from corral.client.streams import AsyncStream, Closed, EventQueue
from corral.client.tool_loop import ToolLoop
from corral.config.keywords import (
    ActKeywords,
    ChatKeywords,
    CompleteKeywords,
    EstimateKeywords,
    ExtractKeywords,
    LoadKeywords,
    TokenizeKeywords,
    TranscribeKeywords,
)
from corral.core.errors import CorralError
from corral.core.events import Done, Event, Transcription
from corral.core.model_info import Forecast, ModelFacts
from corral.core.requests import Request
from corral.runtime.resolver import NewSettings, ResolvedModel
from corral.runtime.transport import DEFAULT_CONTEXT, RequestContext, RequestHandle

T = TypeVar("T")

_RESOLVER_THREADS = 64


def _with_help_of_engine(cls: type[T]) -> type[T]:
    """Append the docstring of each method of `Engine` to that of its twin, so that `help()` shows all of it."""
    for name, method in vars(cls).items():
        twin = vars(Engine).get(name)
        if inspect.isfunction(twin) and twin.__doc__:
            method.__doc__ += f"\n\nThe help of `Engine.{name}` follows.\n\n{inspect.getdoc(twin)}"
    return cls


@_with_help_of_engine
class AsyncEngine(BaseEngine):
    """Runs local language models without blocking the event loop. Its methods are those of `Engine`.

    The requests of concurrent tasks are batched together, and cancelling a task cancels its request.

        async with corral.AsyncEngine() as engine:
            replies = await asyncio.gather(*(engine.chat(model, question) for question in questions))
    """

    async def load(
        self,
        model: Model,
        *,
        keep_alive: KeepAlive = None,
        progress: Progress | None = None,
        reset: bool = False,
        save: bool = False,
        trusted: bool = True,
        request_context: RequestContext = DEFAULT_CONTEXT,
        **settings: Unpack[LoadKeywords],
    ) -> ModelFacts:
        """Download, convert and load a model now, like `Engine.load`. `progress` is called on the event loop."""
        name, seconds = self._name_of(model), keep_alive_seconds(keep_alive)
        inbox: asyncio.Queue[list[Event] | Step] = asyncio.Queue()
        deliver = from_any_thread(inbox.put_nowait)
        given = with_keep_alive(settings, seconds) if reset or save else settings
        if progress or given or reset or save:
            on_step = from_any_thread(progress) if progress else None
            resolved = await self._in_thread(
                partial(self._resolve_with, name, trusted, on_step, NewSettings(given, reset, save))
            )
        else:
            resolved = await self._resolve(name, trusted)
        if reset:  # The worker may stay, and has the keep_alive of an earlier load or request.
            seconds = resolved.model.keep_alive
        handle = RequestHandle(
            resolved, None, deliver, keep_alive=seconds, progress=deliver, context=request_context
        )
        with self._submitted(handle):
            while isinstance(update := await inbox.get(), Step):
                if progress:
                    progress(update)
            raise_if_failed(update[-1])
        assert handle.facts
        return handle.facts

    async def estimate(
        self, model: Model, *, reset: bool = False, trusted: bool = True, **settings: Unpack[EstimateKeywords]
    ) -> Forecast:
        """Return the sizes that `load` would choose and their memory, like `Engine.estimate`."""
        resolved = await self._in_thread(
            partial(self._resolve_with, self._name_of(model), trusted, None, NewSettings(settings, reset))
        )
        with self.transport.estimate(resolved) as forecast:
            return await asyncio.wrap_future(forecast)

    async def unload(self, model: Model) -> bool:
        """Wait for a model's requests to finish and free its memory, like `Engine.unload`."""
        exits = self._unload(model)
        await asyncio.gather(*map(asyncio.wrap_future, exits))
        return bool(exits)

    async def chat(
        self,
        model: Model,
        messages: Messages,
        *,
        keep_alive: KeepAlive = None,
        **options: Unpack[ChatKeywords],
    ) -> Reply:
        """Generate the assistant's next message in a conversation, like `Engine.chat`."""
        request = inputs.chat(messages, options)
        return Reply.collect(await self.run(model, request, keep_alive=keep_alive))

    def stream_chat(
        self,
        model: Model,
        messages: Messages,
        *,
        keep_alive: KeepAlive = None,
        **options: Unpack[ChatKeywords],
    ) -> AsyncStream:
        """Stream a chat's reply, like `Engine.stream_chat`. Read it with `async for`, and do not await this call."""
        request = inputs.chat(messages, options)
        return AsyncStream(partial(self.events, model, request, keep_alive=keep_alive))

    async def extract(
        self,
        model: Model,
        messages: Messages,
        kind: TypeForm[Instance],
        *,
        keep_alive: KeepAlive = None,
        **options: Unpack[ExtractKeywords],
    ) -> Instance:
        """Chat, and return the reply as an instance of a type, like `Engine.extract`."""
        task: tasks.Task[Instance] = tasks.extract(kind, options)
        return task.result(await self.run(model, task.request(messages), keep_alive=keep_alive))

    @overload
    async def map(
        self,
        model: Model,
        prompts: Iterable[Messages],
        kind: None = None,
        *,
        progress: bool = True,
        keep_alive: KeepAlive = None,
        **options: Unpack[ChatKeywords],
    ) -> list[Reply | CorralError]: ...

    @overload
    async def map(
        self,
        model: Model,
        prompts: Iterable[Messages],
        kind: TypeForm[Instance],
        *,
        progress: bool = True,
        keep_alive: KeepAlive = None,
        **options: Unpack[ExtractKeywords],
    ) -> list[Instance | CorralError]: ...

    async def map(
        self,
        model: Model,
        prompts: Iterable[Messages],
        kind: Any = None,
        *,
        progress: bool = True,
        keep_alive: KeepAlive = None,
        **options: Any,
    ) -> list[Any]:
        """Reply to many prompts together, like `Engine.map`."""
        task = tasks.chat(options) if kind is None else tasks.extract(kind, options)
        rows = bulk.rows_of(prompts, "prompts")
        await self.load(model, trusted=self._trust_names)  # A wrong name is one error, not one for each row.
        return await bulk.run_async(self, model, task, rows, keep_alive, progress)

    async def classify(
        self,
        model: Model,
        texts: Iterable[str],
        labels: Iterable[str],
        instruction: str | None = None,
        *,
        progress: bool = True,
        keep_alive: KeepAlive = None,
    ) -> list[Classification | CorralError]:
        """Give each text its likeliest label, like `Engine.classify`."""
        task, rows = tasks.classify(labels, instruction), bulk.rows_of(texts, "texts")
        await self.load(model, trusted=self._trust_names)
        return await bulk.run_async(self, model, task, rows, keep_alive, progress)

    async def act(
        self,
        model: Model,
        messages: Messages,
        tools: Iterable[Callable[..., Any]],
        *,
        max_rounds: int = 10,
        keep_alive: KeepAlive = None,
        **options: Unpack[ActKeywords],
    ) -> Transcript:
        """Run the tool loop, like `Engine.act`. A coroutine function is awaited, and any other runs on a thread."""
        loop = ToolLoop(messages, tools, max_rounds, options)
        while True:
            reply = Reply.collect(await self.run(model, loop.request(), keep_alive=keep_alive))
            if transcript := loop.add(reply):
                return transcript
            loop.messages += [await loop.run_async(call) for call in reply.tool_calls]

    async def complete(
        self,
        model: Model,
        prompt: Prompts,
        *,
        suffix: str | None = None,
        keep_alive: KeepAlive = None,
        **options: Unpack[CompleteKeywords],
    ) -> Reply:
        """Continue raw text, with no chat template, like `Engine.complete`."""
        request = inputs.complete(prompt, inputs.options_of(options), suffix)
        return Reply.collect(await self.run(model, request, keep_alive=keep_alive))

    def stream_complete(
        self,
        model: Model,
        prompt: Prompts,
        *,
        suffix: str | None = None,
        keep_alive: KeepAlive = None,
        **options: Unpack[CompleteKeywords],
    ) -> AsyncStream:
        """Stream a completion, like `Engine.stream_complete`. Read it with `async for`, and do not await this call."""
        request = inputs.complete(prompt, inputs.options_of(options), suffix)
        return AsyncStream(partial(self.events, model, request, keep_alive=keep_alive))

    async def embed(
        self,
        model: Model,
        texts: str | Iterable[str],
        *,
        input_type: Literal["query", "document"] | None = None,
        dimensions: int | None = None,
        truncate: bool | None = None,
        normalize: bool = True,
        keep_alive: KeepAlive = None,
    ) -> Embeddings:
        """Compute a vector for each text, like `Engine.embed`."""
        request = inputs.embed(texts, dimensions, truncate, normalize, input_type=input_type)
        events = await self.run(model, request, keep_alive=keep_alive)
        return await asyncio.to_thread(Embeddings.collect, events)

    async def rerank(
        self,
        model: Model,
        query: str,
        documents: Iterable[str],
        *,
        truncate: bool | None = None,
        keep_alive: KeepAlive = None,
    ) -> Ranking:
        """Score each document's relevance to the query, like `Engine.rerank`."""
        request = inputs.rerank(query, documents, truncate)
        return Ranking.collect(await self.run(model, request, keep_alive=keep_alive))

    async def speak(
        self,
        model: Model,
        text: str,
        *,
        voice: str = "",
        language: str = "",
        instructions: str = "",
        keep_alive: KeepAlive = None,
    ) -> bytes:
        """Turn text into the bytes of a WAV file, like `Engine.speak`."""
        request = inputs.speak(text, voice, language, instructions)
        return collect_speech(await self.run(model, request, keep_alive=keep_alive))

    async def transcribe(
        self,
        model: Model,
        audio: bytes,
        *,
        keep_alive: KeepAlive = None,
        **options: Unpack[TranscribeKeywords],
    ) -> Transcription:
        """Turn an audio file into text, like `Engine.transcribe`."""
        request = inputs.transcribe(audio, options)
        return collect_transcription(await self.run(model, request, keep_alive=keep_alive))

    async def tokenize(
        self, model: Model, text: Messages, *, add_special: bool = False, **options: Unpack[TokenizeKeywords]
    ) -> list[int]:
        """Return the token ids of raw text or of a conversation's prompt, like `Engine.tokenize`."""
        return collect_tokens(await self.run(model, inputs.tokenize(text, add_special, options)))

    async def detokenize(self, model: Model, tokens: Sequence[int]) -> str:
        """Return the text of token ids, like `Engine.detokenize`."""
        return collect_text(await self.run(model, inputs.detokenize(tokens)))

    async def events(
        self,
        model: Model,
        request: Request,
        closed: Closed | None = None,
        *,
        keep_alive: KeepAlive = None,
        request_context: RequestContext = DEFAULT_CONTEXT,
    ) -> AsyncGenerator[Event]:
        """Send an internal request and yield its events, like `Engine.events`."""
        resolved = await self._resolve(self._name_of(model), self._trust_names)
        inbox = EventQueue(request_context.max_unread, cancel=lambda: self.transport.cancel(handle))
        make_handle = partial(
            RequestHandle,
            resolved,
            request,
            from_any_thread(inbox.put),
            keep_alive=keep_alive_seconds(keep_alive),
            context=request_context,
        )
        handle: RequestHandle = (
            await asyncio.to_thread(make_handle) if request_context.is_large else make_handle()
        )
        with self._submitted(handle, closed):
            while events := await inbox.get():
                for event in events:
                    yield raise_if_failed(event)
                if isinstance(events[-1], Done):
                    return

    async def run(self, model: Model, request: Request, *, keep_alive: KeepAlive = None) -> list[Event]:
        """Send an internal request and return all of its events, like `Engine.run`."""
        return [event async for event in self.events(model, request, keep_alive=keep_alive)]

    async def find(self, model: Model, *, progress: Progress | None = None) -> ModelFile:
        """Return the model that a request with this name would get, without loading it.

        A model that is not on this machine is downloaded, and `progress` follows that on the event loop. An unknown
        name raises `ModelNotFoundError`.
        """
        return (await self.resolve(model, progress=progress)).file

    async def resolve(self, model: Model, *, progress: Progress | None = None) -> ResolvedModel:
        """Like `find`, but with the settings that the model is loaded with, or would be. This is for servers."""
        name, trusted = self._name_of(model), self._trust_names
        if progress:
            return await self._in_thread(
                partial(self.resolver.look_up, name, trusted, from_any_thread(progress))
            )
        return await self._resolve(name, trusted)

    async def _resolve(self, name: str, trusted: bool) -> ResolvedModel:
        """Resolve a name, on a thread unless it is known already."""
        if resolved := self.resolver.known(name, trusted=trusted):
            return resolved
        # One thread for each name, however many tasks wait for it.
        key = (asyncio.get_running_loop(), name, trusted)
        if key not in self._resolving:
            self._resolving[key] = self._in_thread(partial(self.resolver.look_up, name, trusted))
            self._resolving[key].add_done_callback(lambda _: self._resolving.pop(key))
        return await asyncio.shield(self._resolving[key])

    def _in_thread(self, look_up: Callable[[], ResolvedModel]) -> asyncio.Future[ResolvedModel]:
        return asyncio.get_running_loop().run_in_executor(self._threads, look_up)

    @cached_property
    def _threads(self) -> ThreadPoolExecutor:
        """The threads that resolve names.

        The loop's default executor has so few that a handful of downloads would hold up the models that are loaded.
        """
        return ThreadPoolExecutor(_RESOLVER_THREADS, "corral-look-up")

    @cached_property
    def _resolving(self) -> dict[object, asyncio.Future[ResolvedModel]]:
        """The resolutions in progress, by event loop, name and trust."""
        return {}

    def _after_fork(self) -> None:
        super()._after_fork()
        for name in ("_threads", "_resolving"):
            vars(self).pop(name, None)

    async def aclose(self) -> None:
        """Unload every model, like `close`, without blocking the event loop. Leaving `async with` does this."""
        await asyncio.to_thread(self.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()


def from_any_thread(function: Callable[[T], object]) -> Callable[[T], None]:
    """Wrap a function so that a call from any thread runs it on the current event loop.

    Calls that come together, as those for one message of a worker do, wake the loop only once.
    """
    loop = asyncio.get_running_loop()
    mailbox = _mailboxes.setdefault(loop, _Mailbox())

    def call(value: T) -> None:
        if loop.is_closed():
            return
        mailbox.calls.append(partial(function, value))
        if not mailbox.has_woken_loop:
            mailbox.has_woken_loop = True
            with suppress(RuntimeError):  # The loop has just closed, and nobody is left to tell.
                loop.call_soon_threadsafe(mailbox.deliver)

    return call


class _Mailbox:
    """The calls that other threads have made for one event loop."""

    def __init__(self) -> None:
        self.calls: deque[Callable[[], object]] = deque()
        self.has_woken_loop = False

    def deliver(self) -> None:
        self.has_woken_loop = False  # This comes first, so that a call that is added meanwhile is not missed.
        while self.calls:
            asyncio.get_running_loop().call_soon(self.calls.popleft())


_mailboxes: WeakKeyDictionary[asyncio.AbstractEventLoop, _Mailbox] = WeakKeyDictionary()
