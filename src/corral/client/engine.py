"""The blocking API."""

from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import wait
from functools import partial
from queue import SimpleQueue
from typing import Any, Self

from corral.catalog import Progress, Step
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
from corral.client.streams import Closed, Stream
from corral.core.events import Done, Event, Transcription
from corral.core.model_info import Forecast, ModelFacts
from corral.core.requests import Request
from corral.runtime.transport import DEFAULT_CONTEXT, RequestContext, RequestHandle


class Engine(BaseEngine):
    """Runs models. Calls from many threads are batched together. `options` are those of `corral.Options`.

    A call's `keep_alive` says how long its model stays loaded once it is idle, as in "5m".
    """

    def load(
        self,
        model: Model,
        *,
        keep_alive: KeepAlive = None,
        progress: Progress | None = None,
        trusted: bool = True,
        request_context: RequestContext = DEFAULT_CONTEXT,
        **settings: Any,
    ) -> ModelFacts:
        """Download, convert and load the model now, instead of at its first request.

        `settings` come before the model's and the engine's, and hold until `unload` or a `load` with others.
        Without `trusted`, the name is treated as one from other people.
        """
        seconds = seconds_of(keep_alive)
        target = self._look_up_with(self._name_of(model), trusted, progress, settings)
        inbox: SimpleQueue[list[Event] | Step] = SimpleQueue()
        ticket = RequestHandle(
            target, None, inbox.put, keep_alive=seconds, progress=inbox.put, context=request_context
        )
        with self._loading(ticket):
            while isinstance(news := inbox.get(), Step):
                if progress:
                    progress(news)
            unless_failed(news[-1])
        assert ticket.facts
        return ticket.facts

    def estimate(self, model: Model, *, trusted: bool = True, **settings: Any) -> Forecast:
        """What `load` would choose with these settings, and the memory for it. Nothing is loaded or unloaded."""
        with self.transport.estimate(self._preview(self._name_of(model), trusted, settings)) as answer:
            return answer.result()

    def unload(self, model: Model) -> bool:
        """Wait for the model's requests to finish, and free its memory. False if it was not loaded."""
        leaving = self._unload(model)
        wait(leaving)
        return bool(leaving)

    def chat(
        self, model: Model, messages: Messages, *, keep_alive: KeepAlive = None, **options: Any
    ) -> Reply:
        request = inputs.chat(messages, options)
        return Reply.collect(self.run(model, request, keep_alive=keep_alive))

    def stream_chat(
        self, model: Model, messages: Messages, *, keep_alive: KeepAlive = None, **options: Any
    ) -> Stream:
        request = inputs.chat(messages, options)
        return Stream(partial(self.events, model, request, keep_alive=keep_alive))

    def extract(
        self,
        model: Model,
        messages: Messages,
        kind: type[Instance],
        *,
        keep_alive: KeepAlive = None,
        **options: Any,
    ) -> Instance:
        """Chat under the schema of a pydantic class, and give the reply as an instance of it."""
        request = inputs.extract(messages, kind, options)
        return collect_instance(self.run(model, request, keep_alive=keep_alive), kind)

    def complete(
        self,
        model: Model,
        prompt: Prompts,
        *,
        suffix: str | None = None,
        keep_alive: KeepAlive = None,
        **options: Any,
    ) -> Reply:
        """Continue raw text, in which control tokens are parsed.

        With a `suffix`, the reply is what belongs between the two.
        """
        request = inputs.complete(prompt, inputs.options_of(options), suffix)
        return Reply.collect(self.run(model, request, keep_alive=keep_alive))

    def stream_complete(
        self,
        model: Model,
        prompt: Prompts,
        *,
        suffix: str | None = None,
        keep_alive: KeepAlive = None,
        **options: Any,
    ) -> Stream:
        request = inputs.complete(prompt, inputs.options_of(options), suffix)
        return Stream(partial(self.events, model, request, keep_alive=keep_alive))

    def embed(
        self,
        model: Model,
        texts: str | Iterable[str],
        *,
        dimensions: int | None = None,
        truncate: bool = False,
        normalize: bool = True,
        keep_alive: KeepAlive = None,
    ) -> Embeddings:
        """A text longer than the model's window is an error, unless `truncate` allows cutting it."""
        request = inputs.embed(texts, dimensions, truncate, normalize)
        return Embeddings.collect(self.run(model, request, keep_alive=keep_alive))

    def rerank(
        self,
        model: Model,
        query: str,
        documents: Iterable[str],
        *,
        truncate: bool = False,
        keep_alive: KeepAlive = None,
    ) -> Ranking:
        request = inputs.rerank(query, documents, truncate)
        return Ranking.collect(self.run(model, request, keep_alive=keep_alive))

    def speak(
        self,
        model: Model,
        text: str,
        *,
        voice: str = "",
        language: str = "",
        instructions: str = "",
        keep_alive: KeepAlive = None,
    ) -> bytes:
        """A WAV file, from a model on an external backend."""
        request = inputs.speak(text, voice, language, instructions)
        return collect_speech(self.run(model, request, keep_alive=keep_alive))

    def transcribe(
        self, model: Model, audio: bytes, *, keep_alive: KeepAlive = None, **options: Any
    ) -> Transcription:
        """`audio` is a whole file. `options` are filename, language, prompt, temperature and translate."""
        request = inputs.transcribe(audio, options)
        return collect_transcription(self.run(model, request, keep_alive=keep_alive))

    def tokenize(
        self, model: Model, text: Messages, *, add_special: bool = False, **options: Any
    ) -> list[int]:
        """The ids of raw text, or of the prompt that `chat` would make of a list of messages."""
        return collect_tokens(self.run(model, inputs.tokenize(text, add_special, options)))

    def detokenize(self, model: Model, tokens: Sequence[int]) -> str:
        return collect_text(self.run(model, inputs.detokenize(tokens)))

    def events(
        self,
        model: Model,
        request: Request,
        closed: Closed | None = None,
        *,
        keep_alive: KeepAlive = None,
        request_context: RequestContext = DEFAULT_CONTEXT,
    ) -> Generator[Event]:
        """The one path that every call takes. Raises instead of yielding `Failed`; closing it cancels."""
        name, trusted = self._name_of(model), self._trust_names
        target = self.resolver.known(name, trusted=trusted) or self.resolver.look_up(name, trusted)
        inbox: SimpleQueue[list[Event]] = SimpleQueue()
        ticket = RequestHandle(
            target, request, inbox.put, keep_alive=seconds_of(keep_alive), context=request_context
        )
        with self._submitted(ticket, closed):
            while events := inbox.get():
                yield from map(unless_failed, events)
                if isinstance(events[-1], Done):
                    return

    def run(self, model: Model, request: Request, *, keep_alive: KeepAlive = None) -> list[Event]:
        return list(self.events(model, request, keep_alive=keep_alive))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
