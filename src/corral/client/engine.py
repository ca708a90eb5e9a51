"""`Engine`, the blocking Python API."""

import inspect
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import wait
from functools import partial
from queue import SimpleQueue
from typing import Any, Literal, Self, Unpack, overload

from typing_extensions import TypeForm

from corral.catalog import Progress
from corral.client import bulk, inputs, tasks
from corral.client.base import (
    BaseEngine,
    KeepAlive,
    Model,
    keep_alive_seconds,
    load_blocking,
    raise_if_failed,
    with_keep_alive,
)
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
from corral.client.streams import Closed, Stream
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
from corral.core.errors import CorralError, InvalidRequestError
from corral.core.events import Done, Event, Transcription
from corral.core.model_info import Forecast, ModelFacts
from corral.core.requests import Request
from corral.runtime.resolver import NewSettings
from corral.runtime.threads import Call
from corral.runtime.transport import DEFAULT_CONTEXT, RequestContext, RequestHandle


class Engine(BaseEngine):
    """Runs local language models, each in a worker process of its own.

        with corral.Engine() as engine:
            print(engine.chat("HuggingFaceTB/SmolLM2-360M-Instruct", "Hello").text)

    An engine is safe to use from many threads, and their requests are batched together. Most methods take these:

    - `model` is a GGUF file, a folder, `owner/repo[:quant]` on Hugging Face, a name that `corral list` shows, or None
      for the engine's `default_model`. It is downloaded and loaded at its first use.
    - `keep_alive` says how long the model stays loaded once it is idle, in seconds or as in "5m".
    - `options` are the fields of `corral.Options`, such as `temperature`, `max_tokens` and `stop`.

    Errors derive from `CorralError`. A method that uses a model may raise `InvalidRequestError` for a wrong argument,
    `ModelNotFoundError`, `DownloadError` or `ModelError` if the model cannot be loaded, and `WorkerError` if its
    process ends during the request.
    """

    def load(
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
        """Download, convert and load a model now, instead of at its first request, and return its `ModelFacts`.

        `settings` are the fields of `corral.Settings`. They override the saved ones, the model's and the engine's, and
        hold until `unload` or a `load` with others. `reset` leaves out the saved ones and those of the last load.
        `save` saves the result, for every later engine and server with the same home. `progress` is called with each
        `Step` of the work. With `trusted` off, the name is treated as one from other people, as under
        `trust_names=False`. `request_context` is for servers.

        This raises `ModelNotFoundError`, `DownloadError`, or `ModelError` if the model cannot run or does not fit.
        The model then keeps the settings that it had, as it does when the load is interrupted.

            engine.load(model, context=8192, progress=print).memory.total
        """
        seconds = keep_alive_seconds(keep_alive)
        given = with_keep_alive(settings, seconds) if reset or save else settings
        resolved = self._resolve_with(
            self._name_of(model), trusted, progress, NewSettings(given, reset, save)
        )
        if reset:  # The worker may stay, and has the keep_alive of an earlier load or request.
            seconds = resolved.model.keep_alive
        return load_blocking(self, resolved, seconds, progress, request_context)

    def estimate(
        self, model: Model, *, reset: bool = False, trusted: bool = True, **settings: Unpack[EstimateKeywords]
    ) -> Forecast:
        """Return a `Forecast` of the sizes that `load` would choose with these settings, and of their memory.

        Nothing is loaded or unloaded, though a model that is not on this machine is downloaded. The arguments and
        errors are those of `load`.

            engine.estimate(model, context=32768).memory.total
        """
        resolved = self._resolve_with(self._name_of(model), trusted, None, NewSettings(settings, reset))
        with self.transport.estimate(resolved) as forecast:
            return forecast.result()

    def unload(self, model: Model) -> bool:
        """Wait for a model's requests to finish, and free its memory. Return False if it was not loaded.

        The settings that were given to `load` are forgotten, unless they were saved.
        """
        exits = self._unload(model)
        Call(partial(wait, exits)).start().result()  # Ctrl-C in `wait` could leave a shared future locked.
        return bool(exits)

    def chat(
        self,
        model: Model,
        messages: Messages,
        *,
        keep_alive: KeepAlive = None,
        **options: Unpack[ChatKeywords],
    ) -> Reply:
        """Generate the assistant's next message in a conversation, and return it as a `Reply`.

        `messages` is a list in OpenAI's format, or the text of a single user message. A message's content may be a list
        of texts and images, each image as a `Path`, bytes or a Pillow image.

        `options` are the fields of `corral.Options`, such as `temperature`, `max_tokens`, `stop` and `json_schema`, and
        of `corral.ChatOptions`, such as `tools` and `reasoning_effort`.

        This raises `InvalidRequestError` for a wrong message or option, and `ContextOverflowError` if the prompt is
        longer than the context length and `truncate` is off.

            engine.chat(model, "Name a colour.", temperature=0).text
        """
        request = inputs.chat(messages, options)
        return Reply.collect(self.run(model, request, keep_alive=keep_alive))

    def stream_chat(
        self,
        model: Model,
        messages: Messages,
        *,
        keep_alive: KeepAlive = None,
        **options: Unpack[ChatKeywords],
    ) -> Stream:
        """Return a `Stream` of the `Delta`s of the reply that `chat` would give.

        The request starts at the first read, so errors about the model or the prompt's length are raised there. Leaving
        the loop cancels the request. After the last delta, the stream's `reply` is the whole `Reply`.

            for delta in engine.stream_chat(model, "Tell a story."):
                print(delta.text, end="")
        """
        request = inputs.chat(messages, options)
        return Stream(partial(self.events, model, request, keep_alive=keep_alive))

    def extract(
        self,
        model: Model,
        messages: Messages,
        kind: TypeForm[Instance],
        *,
        keep_alive: KeepAlive = None,
        **options: Unpack[ExtractKeywords],
    ) -> Instance:
        """Chat with the reply constrained to the schema of `kind`, and return an instance of it.

        `kind` is any type that pydantic can validate, such as a pydantic class, a dataclass, a `Literal` or a list of
        them. The model is shown the descriptions of its fields.

        `messages` and `options` are those of `chat`, without `json_schema` and `n`. This raises `ExtractionError` if
        the reply runs out of tokens or the class's own validators refuse it.

            engine.extract(model, "Ada is 36. Answer in JSON.", Person).age
        """
        task: tasks.Task[Instance] = tasks.extract(kind, options)
        return task.result(self.run(model, task.request(messages), keep_alive=keep_alive))

    @overload
    def map(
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
    def map(
        self,
        model: Model,
        prompts: Iterable[Messages],
        kind: TypeForm[Instance],
        *,
        progress: bool = True,
        keep_alive: KeepAlive = None,
        **options: Unpack[ExtractKeywords],
    ) -> list[Instance | CorralError]: ...

    def map(
        self,
        model: Model,
        prompts: Iterable[Messages],
        kind: Any = None,
        *,
        progress: bool = True,
        keep_alive: KeepAlive = None,
        **options: Any,
    ) -> list[Any]:
        """Reply to many prompts together, and return a `Reply` for each, in order, or with `kind` an instance of it.

        `prompts` is a list, an array or a Series, whose items are what `chat` takes as `messages`. `kind` is as for
        `extract`, and `options` as for `chat`. `progress` shows a bar in a terminal or a notebook.

        A row that fails has its `CorralError` in place of its result, and one warning says how many did.

            engine.map(model, ["Ada is 36.", "Bob is 7."], Person, temperature=0)
        """
        task = tasks.chat(options) if kind is None else tasks.extract(kind, options)
        rows = bulk.rows_of(prompts, "prompts")
        self.load(model, trusted=self._trust_names)  # A wrong name is one error, not one for each row.
        return bulk.run(self, model, task, rows, keep_alive, progress)

    def classify(
        self,
        model: Model,
        texts: Iterable[str],
        labels: Iterable[str],
        instruction: str | None = None,
        *,
        progress: bool = True,
        keep_alive: KeepAlive = None,
    ) -> list[Classification | CorralError]:
        """Return a `Classification` for each text, in order: its likeliest `label`, and all labels' `probabilities`.

        The model is told `instruction` and the labels, and each label is scored whole as its answer. A text is computed
        once, and nothing is sampled. `texts`, `progress` and rows that fail are as for `map`.

            engine.classify(model, ["I love it", "It broke"], ["positive", "negative"])
        """
        task, rows = tasks.classify(labels, instruction), bulk.rows_of(texts, "texts")
        self.load(model, trusted=self._trust_names)
        return bulk.run(self, model, task, rows, keep_alive, progress)

    def act(
        self,
        model: Model,
        messages: Messages,
        tools: Iterable[Callable[..., Any]],
        *,
        max_rounds: int = 10,
        keep_alive: KeepAlive = None,
        **options: Unpack[ActKeywords],
    ) -> Transcript:
        """Chat, and run the Python functions that the model calls, until it answers. Return a `Transcript`.

        Arguments are validated against each function's annotations. A wrong one, or an exception that a tool raises, is
        shown to the model as the tool's result. After `max_rounds` rounds of calls, the model must answer without more.
        `options` are those of `chat`, and a `tool_choice` holds for the first round only.

            reply, messages = engine.act(model, "What is the weather in Oslo?", [weather])
        """
        loop = ToolLoop(messages, tools, max_rounds, options)
        if any(map(inspect.iscoroutinefunction, loop.functions.values())):
            raise InvalidRequestError("A tool that is a coroutine function needs AsyncEngine.")
        while True:
            reply = Reply.collect(self.run(model, loop.request(), keep_alive=keep_alive))
            if transcript := loop.add(reply):
                return transcript
            loop.messages += [loop.run(call) for call in reply.tool_calls]

    def complete(
        self,
        model: Model,
        prompt: Prompts,
        *,
        suffix: str | None = None,
        keep_alive: KeepAlive = None,
        **options: Unpack[CompleteKeywords],
    ) -> Reply:
        """Continue raw text, with no chat template, and return a `Reply`.

        `prompt` is text, in which control tokens are parsed, or token ids, or a list of either. Each prompt gets `n`
        choices. With a `suffix`, a code model fills in what belongs between the prompt and the suffix.

        `options` are the fields of `corral.Options`. This raises `InvalidRequestError` for a wrong one, and
        `ContextOverflowError` if a prompt is longer than the context length and `truncate` is off.

            engine.complete(model, "Once upon a time", max_tokens=60).text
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
        **options: Unpack[CompleteKeywords],
    ) -> Stream:
        """Return a `Stream` of the `Delta`s of the reply that `complete` would give.

        The stream behaves like that of `stream_chat`. With several choices, a delta's `index` says whose it is.

            for delta in engine.stream_complete(model, "Once upon a time"):
                print(delta.text, end="")
        """
        request = inputs.complete(prompt, inputs.options_of(options), suffix)
        return Stream(partial(self.events, model, request, keep_alive=keep_alive))

    def embed(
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
        """Compute a vector for one text or for each of several, and return them as `Embeddings`.

        `input_type` puts the model's own prompt for a query or a document before each text, or else gives a `warning`.
        `dimensions` keeps only that many leading values of each vector, and `normalize` then scales it to unit length.
        A text longer than the context length raises `ContextOverflowError`, unless `truncate` allows cutting it. By
        default the model file decides that.

            engine.embed("sentence-transformers/all-MiniLM-L6-v2", ["a cat", "a dog"]).vectors
        """
        request = inputs.embed(texts, dimensions, truncate, normalize, input_type=input_type)
        return Embeddings.collect(self.run(model, request, keep_alive=keep_alive))

    def rerank(
        self,
        model: Model,
        query: str,
        documents: Iterable[str],
        *,
        truncate: bool | None = None,
        keep_alive: KeepAlive = None,
    ) -> Ranking:
        """Score each document's relevance to the query with a reranker model, and return a `Ranking`, best first.

        A query and a document that together exceed the context length raise `ContextOverflowError`, unless `truncate`
        allows cutting the document. By default the model file decides that.

            engine.rerank("cross-encoder/ms-marco-MiniLM-L6-v2", "pets", ["Tax law", "A cat"]).results[0].index
        """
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
        """Turn text into speech, and return the bytes of a WAV file. The model must be on an external backend.

        `voice`, `language` and `instructions` are passed on to the backend.

            Path("hello.wav").write_bytes(engine.speak(model, "Hello"))
        """
        request = inputs.speak(text, voice, language, instructions)
        return collect_speech(self.run(model, request, keep_alive=keep_alive))

    def transcribe(
        self,
        model: Model,
        audio: bytes,
        *,
        keep_alive: KeepAlive = None,
        **options: Unpack[TranscribeKeywords],
    ) -> Transcription:
        """Turn speech into text, and return a `Transcription`. The model must be on an external backend.

        `audio` is a whole file, in any format that the backend reads. `options` are `language`, `prompt`, `temperature`
        and `translate`, which are passed on, and `filename`, from whose suffix some backends tell the format.

            engine.transcribe(model, Path("hello.wav").read_bytes()).text
        """
        request = inputs.transcribe(audio, options)
        return collect_transcription(self.run(model, request, keep_alive=keep_alive))

    def tokenize(
        self, model: Model, text: Messages, *, add_special: bool = False, **options: Unpack[TokenizeKeywords]
    ) -> list[int]:
        """Return the token ids of raw text, or of the prompt that `chat` would make of a list of messages.

        `add_special` adds the tokens that the model expects around raw text, such as BOS. `options` are the fields of
        `corral.ChatOptions`, such as `tools`, and apply to messages. The ids of an image's tokens are negative.

            len(engine.tokenize(model, [{"role": "user", "content": "Hello"}]))
        """
        return collect_tokens(self.run(model, inputs.tokenize(text, add_special, options)))

    def detokenize(self, model: Model, tokens: Sequence[int]) -> str:
        """Return the text of token ids, control tokens included. An unknown id raises `InvalidRequestError`."""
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
        """Send a request from `corral.core.requests`, and yield its events up to and including `Done`.

        Every method that sends a request is built on this one. The request starts at the first read, and a failure is
        raised instead of being yielded as `Failed`. Closing the generator cancels the request, and so does cancelling
        the future `closed` from any thread. `request_context` is for servers.
        """
        name, trusted = self._name_of(model), self._trust_names
        resolved = self.resolver.known(name, trusted=trusted) or self.resolver.look_up(name, trusted)
        inbox: SimpleQueue[list[Event]] = SimpleQueue()
        handle = RequestHandle(
            resolved, request, inbox.put, keep_alive=keep_alive_seconds(keep_alive), context=request_context
        )
        with self._submitted(handle, closed):
            while events := inbox.get():
                yield from map(raise_if_failed, events)
                if isinstance(events[-1], Done):
                    return

    def run(self, model: Model, request: Request, *, keep_alive: KeepAlive = None) -> list[Event]:
        """Send a request from `corral.core.requests`, wait for it to finish, and return all of its `events`."""
        return list(self.events(model, request, keep_alive=keep_alive))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
