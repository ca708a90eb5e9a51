"""The blocking API."""

from collections.abc import Generator, Iterable, Sequence
from functools import partial
from queue import SimpleQueue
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
from corral.client.streams import Closed, Stream
from corral.core.events import Done, Event
from corral.core.facts import ModelFacts
from corral.core.options import Options
from corral.core.requests import Request


class Engine(BaseEngine):
    """Runs models. Calls from many threads are batched together. `options` are those of `corral.Options`."""

    def load(self, model: ModelName) -> ModelFacts:
        """Download, convert and load the model now, instead of at its first request."""
        return self._workers.load(name_of(model), trusted=True).facts

    def chat(self, model: ModelName, messages: Messages, **options: Any) -> Reply:
        return Reply.collect(self.run(model, requests.chat(messages, options)))

    def stream_chat(self, model: ModelName, messages: Messages, **options: Any) -> Stream:
        return Stream(partial(self.events, model, requests.chat(messages, options)))

    def extract(self, model: ModelName, messages: Messages, kind: type[Instance], **options: Any) -> Instance:
        """Chat under the schema of a pydantic class, and give the reply as an instance of it."""
        return collect_instance(self.run(model, requests.extract(messages, kind, options)), kind)

    def complete(self, model: ModelName, prompt: Prompts, *, echo: bool = False, **options: Any) -> Reply:
        """Continue raw text, in which control tokens are parsed. `echo` puts the prompt before the reply."""
        return Reply.collect(self.run(model, requests.complete(prompt, Options.from_keywords(options), echo)))

    def stream_complete(
        self, model: ModelName, prompt: Prompts, *, echo: bool = False, **options: Any
    ) -> Stream:
        return Stream(
            partial(self.events, model, requests.complete(prompt, Options.from_keywords(options), echo))
        )

    def embed(
        self,
        model: ModelName,
        texts: str | Iterable[str],
        *,
        dimensions: int | None = None,
        truncate: bool = False,
    ) -> Embeddings:
        """A text longer than the model's window is an error, unless `truncate` allows cutting it."""
        return Embeddings.collect(self.run(model, requests.embed(texts, dimensions, truncate)))

    def rerank(
        self, model: ModelName, query: str, documents: Iterable[str], *, truncate: bool = False
    ) -> Ranking:
        return Ranking.collect(self.run(model, requests.rerank(query, documents, truncate)))

    def tokenize(
        self, model: ModelName, text: Messages, *, add_special: bool = False, **options: Any
    ) -> list[int]:
        """The ids of raw text, or of the prompt that `chat` would make of a list of messages."""
        return collect_tokens(self.run(model, requests.tokenize(text, add_special, options)))

    def detokenize(self, model: ModelName, tokens: Sequence[int]) -> str:
        return collect_text(self.run(model, requests.detokenize(tokens)))

    def events(
        self,
        model: ModelName,
        request: Request,
        closed: Closed | None = None,
        *,
        keep_alive: KeepAlive = None,
    ) -> Generator[Event]:
        """The one path that every call takes. Raises instead of yielding `Failed`; closing it cancels."""
        worker = self._workers.load(name_of(model), trusted=self._trust_names)
        inbox: SimpleQueue[list[Event]] = SimpleQueue()
        request_id = worker.submit(request, inbox.put)
        cancel_when(closed, worker, request_id, inbox.put)
        try:
            while events := inbox.get():
                yield from map(unless_failed, events)
                if isinstance(events[-1], Done):
                    return
        finally:
            worker.cancel(request_id)

    def run(self, model: ModelName, request: Request, *, keep_alive: KeepAlive = None) -> list[Event]:
        return list(self.events(model, request, keep_alive=keep_alive))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
