"""The asyncio API."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, Self, TypeVar

from corral.catalog import ModelFile, Progress, Step
from corral.client import inputs
from corral.client.base import BaseEngine, KeepAlive, Model, seconds_of, unless_failed
from corral.client.inputs import Messages, Prompts
from corral.client.results import (
    Embeddings,
    Instance,
    Ranking,
    Reply,
    collect_instance,
    collect_speech,
    collect_text,
    collect_tokens,
    collect_transcription,
)
from corral.client.streams import AsyncStream, Closed, EventQueue
from corral.core.events import Done, Event, Transcription
from corral.core.model_info import Forecast, ModelFacts
from corral.core.requests import Request
from corral.runtime.resolver import ResolvedModel
from corral.runtime.transport import DEFAULT_CONTEXT, RequestContext, RequestHandle

T = TypeVar("T")

_LOOK_UP_THREADS = 64


class AsyncEngine(BaseEngine):
    """`Engine`, method for method, without blocking the event loop. Cancelling a task cancels its request."""

    async def load(
        self,
        model: Model,
        *,
        keep_alive: KeepAlive = None,
        progress: Progress | None = None,
        trusted: bool = True,
        request_context: RequestContext = DEFAULT_CONTEXT,
        **settings: Any,
    ) -> ModelFacts:
        """`progress` is called on the event loop."""
        name, seconds = self._name_of(model), seconds_of(keep_alive)
        inbox: asyncio.Queue[list[Event] | Step] = asyncio.Queue()
        deliver = from_any_thread(inbox.put_nowait)
        if progress or settings:
            fetching = from_any_thread(progress) if progress else None
            target = await self._aside(partial(self._look_up_with, name, trusted, fetching, settings))
        else:
            target = await self._target(name, trusted)
        ticket = RequestHandle(
            target, None, deliver, keep_alive=seconds, progress=deliver, context=request_context
        )
        with self._loading(ticket):
            while isinstance(news := await inbox.get(), Step):
                if progress:
                    progress(news)
            unless_failed(news[-1])
        assert ticket.facts
        return ticket.facts

    async def estimate(self, model: Model, *, trusted: bool = True, **settings: Any) -> Forecast:
        target = await self._aside(partial(self._preview, self._name_of(model), trusted, settings))
        with self.transport.estimate(target) as answer:
            return await asyncio.wrap_future(answer)

    async def unload(self, model: Model) -> bool:
        leaving = self._unload(model)
        await asyncio.gather(*map(asyncio.wrap_future, leaving))
        return bool(leaving)

    async def chat(
        self, model: Model, messages: Messages, *, keep_alive: KeepAlive = None, **options: Any
    ) -> Reply:
        request = inputs.chat(messages, options)
        return Reply.collect(await self.run(model, request, keep_alive=keep_alive))

    def stream_chat(
        self, model: Model, messages: Messages, *, keep_alive: KeepAlive = None, **options: Any
    ) -> AsyncStream:
        request = inputs.chat(messages, options)
        return AsyncStream(partial(self.events, model, request, keep_alive=keep_alive))

    async def extract(
        self,
        model: Model,
        messages: Messages,
        kind: type[Instance],
        *,
        keep_alive: KeepAlive = None,
        **options: Any,
    ) -> Instance:
        request = inputs.extract(messages, kind, options)
        return collect_instance(await self.run(model, request, keep_alive=keep_alive), kind)

    async def complete(
        self,
        model: Model,
        prompt: Prompts,
        *,
        suffix: str | None = None,
        keep_alive: KeepAlive = None,
        **options: Any,
    ) -> Reply:
        request = inputs.complete(prompt, inputs.options_of(options), suffix)
        return Reply.collect(await self.run(model, request, keep_alive=keep_alive))

    def stream_complete(
        self,
        model: Model,
        prompt: Prompts,
        *,
        suffix: str | None = None,
        keep_alive: KeepAlive = None,
        **options: Any,
    ) -> AsyncStream:
        request = inputs.complete(prompt, inputs.options_of(options), suffix)
        return AsyncStream(partial(self.events, model, request, keep_alive=keep_alive))

    async def embed(
        self,
        model: Model,
        texts: str | Iterable[str],
        *,
        dimensions: int | None = None,
        truncate: bool = False,
        normalize: bool = True,
        keep_alive: KeepAlive = None,
    ) -> Embeddings:
        request = inputs.embed(texts, dimensions, truncate, normalize)
        events = await self.run(model, request, keep_alive=keep_alive)
        return await asyncio.to_thread(Embeddings.collect, events)

    async def rerank(
        self,
        model: Model,
        query: str,
        documents: Iterable[str],
        *,
        truncate: bool = False,
        keep_alive: KeepAlive = None,
    ) -> Ranking:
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
        request = inputs.speak(text, voice, language, instructions)
        return collect_speech(await self.run(model, request, keep_alive=keep_alive))

    async def transcribe(
        self, model: Model, audio: bytes, *, keep_alive: KeepAlive = None, **options: Any
    ) -> Transcription:
        request = inputs.transcribe(audio, options)
        return collect_transcription(await self.run(model, request, keep_alive=keep_alive))

    async def tokenize(
        self, model: Model, text: Messages, *, add_special: bool = False, **options: Any
    ) -> list[int]:
        return collect_tokens(await self.run(model, inputs.tokenize(text, add_special, options)))

    async def detokenize(self, model: Model, tokens: Sequence[int]) -> str:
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
        target = await self._target(self._name_of(model), self._trust_names)
        inbox = EventQueue(request_context.max_unread, give_up=lambda: self.transport.cancel(ticket))
        ticket: RequestHandle = RequestHandle(
            target,
            request,
            from_any_thread(inbox.put),
            keep_alive=seconds_of(keep_alive),
            context=request_context,
        )
        with self._submitted(ticket, closed):
            while events := await inbox.get():
                for event in events:
                    yield unless_failed(event)
                if isinstance(events[-1], Done):
                    return

    async def run(self, model: Model, request: Request, *, keep_alive: KeepAlive = None) -> list[Event]:
        return [event async for event in self.events(model, request, keep_alive=keep_alive)]

    async def find(self, model: Model, *, progress: Progress | None = None) -> ModelFile:
        """What a request with this name would get. Nothing is loaded. `progress` follows a download."""
        name, trusted = self._name_of(model), self._trust_names
        if progress:
            return (
                await self._aside(partial(self.resolver.look_up, name, trusted, from_any_thread(progress)))
            ).file
        return (await self._target(name, trusted)).file

    async def _target(self, name: str, trusted: bool) -> ResolvedModel:
        if target := self.resolver.known(name, trusted=trusted):
            return target
        # One thread for each name, however many tasks wait for it.
        key = (asyncio.get_running_loop(), name, trusted)
        if key not in self._look_ups:
            self._look_ups[key] = self._aside(partial(self.resolver.look_up, name, trusted))
            self._look_ups[key].add_done_callback(lambda _: self._look_ups.pop(key))
        return await asyncio.shield(self._look_ups[key])

    def _aside(self, look_up: Callable[[], ResolvedModel]) -> asyncio.Future[ResolvedModel]:
        return asyncio.get_running_loop().run_in_executor(self._threads, look_up)

    @cached_property
    def _threads(self) -> ThreadPoolExecutor:
        """The loop's own has so few that some downloads would hold up the models that are loaded."""
        return ThreadPoolExecutor(_LOOK_UP_THREADS, "corral-look-up")

    @cached_property
    def _look_ups(self) -> dict[object, asyncio.Future[ResolvedModel]]:
        return {}

    async def aclose(self) -> None:
        await asyncio.to_thread(self.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()


def from_any_thread(function: Callable[[T], object]) -> Callable[[T], None]:
    loop = asyncio.get_running_loop()

    def call(value: T) -> None:
        with suppress(RuntimeError):  # The loop has closed, and nobody is left to tell.
            loop.call_soon_threadsafe(function, value)

    return call
