"""The asyncio API."""

import asyncio
from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, Self

from corral.client import requests
from corral.client.base import BaseEngine, KeepAlive, ModelName, cancel_when, name_of, unless_failed
from corral.client.messages import Messages
from corral.client.requests import Prompts
from corral.client.results import (
    Embeddings,
    Instance,
    Ranking,
    Reply,
    collect_instance,
    collect_text,
    collect_tokens,
)
from corral.client.streams import AsyncStream, Closed
from corral.core.events import Done, Event
from corral.core.facts import ModelFacts
from corral.core.options import Options
from corral.core.requests import Request
from corral.runtime.worker import Worker


class AsyncEngine(BaseEngine):
    """`Engine`, method for method, without blocking the event loop. Cancelling a task cancels its request."""

    async def load(self, model: ModelName) -> ModelFacts:
        return (await self._worker(model, trusted=True)).facts

    async def chat(self, model: ModelName, messages: Messages, **options: Any) -> Reply:
        return Reply.collect(await self.run(model, requests.chat(messages, options)))

    def stream_chat(self, model: ModelName, messages: Messages, **options: Any) -> AsyncStream:
        return AsyncStream(partial(self.events, model, requests.chat(messages, options)))

    async def extract(
        self, model: ModelName, messages: Messages, kind: type[Instance], **options: Any
    ) -> Instance:
        return collect_instance(await self.run(model, requests.extract(messages, kind, options)), kind)

    async def complete(
        self, model: ModelName, prompt: Prompts, *, echo: bool = False, **options: Any
    ) -> Reply:
        return Reply.collect(
            await self.run(model, requests.complete(prompt, Options.from_keywords(options), echo))
        )

    def stream_complete(
        self, model: ModelName, prompt: Prompts, *, echo: bool = False, **options: Any
    ) -> AsyncStream:
        return AsyncStream(
            partial(self.events, model, requests.complete(prompt, Options.from_keywords(options), echo))
        )

    async def embed(
        self,
        model: ModelName,
        texts: str | Iterable[str],
        *,
        dimensions: int | None = None,
        truncate: bool = False,
    ) -> Embeddings:
        events = await self.run(model, requests.embed(texts, dimensions, truncate))
        return await asyncio.to_thread(Embeddings.collect, events)

    async def rerank(
        self, model: ModelName, query: str, documents: Iterable[str], *, truncate: bool = False
    ) -> Ranking:
        return Ranking.collect(await self.run(model, requests.rerank(query, documents, truncate)))

    async def tokenize(
        self, model: ModelName, text: Messages, *, add_special: bool = False, **options: Any
    ) -> list[int]:
        return collect_tokens(await self.run(model, requests.tokenize(text, add_special, options)))

    async def detokenize(self, model: ModelName, tokens: Sequence[int]) -> str:
        return collect_text(await self.run(model, requests.detokenize(tokens)))

    async def events(
        self,
        model: ModelName,
        request: Request,
        closed: Closed | None = None,
        *,
        keep_alive: KeepAlive = None,
    ) -> AsyncGenerator[Event]:
        worker = await self._worker(model, trusted=self._trust_names)
        loop = asyncio.get_running_loop()
        inbox: asyncio.Queue[list[Event]] = asyncio.Queue()

        def deliver(events: list[Event]) -> None:
            with suppress(RuntimeError):  # The loop has closed, and nobody is left to tell.
                loop.call_soon_threadsafe(inbox.put_nowait, events)

        request_id = worker.submit(request, deliver)
        cancel_when(closed, worker, request_id, deliver)
        try:
            while events := await inbox.get():
                for event in events:
                    yield unless_failed(event)
                if isinstance(events[-1], Done):
                    return
        finally:
            worker.cancel(request_id)

    async def run(self, model: ModelName, request: Request, *, keep_alive: KeepAlive = None) -> list[Event]:
        return [event async for event in self.events(model, request, keep_alive=keep_alive)]

    async def _worker(self, model: ModelName, *, trusted: bool) -> Worker:
        name = name_of(model)
        if worker := self._workers.running(name, trusted=trusted):
            return worker
        # One thread for each model, however many tasks wait for it.
        key = (asyncio.get_running_loop(), name, trusted)
        if key not in self._loads:
            self._loads[key] = asyncio.create_task(
                asyncio.to_thread(self._workers.load, name, trusted=trusted)
            )
            self._loads[key].add_done_callback(lambda _: self._loads.pop(key))
        return await asyncio.shield(self._loads[key])

    @cached_property
    def _loads(self) -> dict[object, asyncio.Task[Worker]]:
        return {}

    async def aclose(self) -> None:
        await asyncio.to_thread(self.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()
