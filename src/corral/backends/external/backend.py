"""Answers requests through an external backend's RPCs.

The protocol does not say what a backend can do, so each RPC is simply tried.
"""

import logging
import re
import secrets
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import closing
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from corral.backends import inputs
from corral.backends.base import Backend
from corral.backends.external import convert
from corral.backends.external.client import Connection, RequestClient, StreamingUnsupportedError
from corral.backends.external.convert import PromptConverter
from corral.backends.external.protocol import messages
from corral.config.load_spec import LoadSpec
from corral.core.errors import CorralError, InvalidRequestError, WorkerError
from corral.core.events import (
    CallDelta,
    Done,
    Event,
    Failed,
    FinishReason,
    Segment,
    SpeechOutput,
    Started,
    Timings,
    Tokenized,
    Transcription,
    Usage,
    join_warnings,
)
from corral.core.model_info import ModelFacts
from corral.core.requests import Chat, Embed, Generate, Request, Rerank, Speak, Tokenize, Transcribe
from corral.core.stats import EngineStats
from corral.engine.output.detokenizer import Detokenizer
from corral.engine.output.parser import OutputParser, Part, Reasoning
from corral.engine.pooling import PoolingRequest
from corral.engine.sched.queue import FairShare

log = logging.getLogger(__name__)

# A step waits this long for an event, so this is how late a new request or a cancel may be noticed.
_WAIT_SECONDS = 0.02
# With this layout, an EmbeddingResult has a row for each token.
_PER_TOKEN_LAYOUT = 2
# A backend may open a voice as a file or a URL. A slash alone is allowed, since Bark's voices have one.
_PATH_OR_URL = re.compile(r"\A\s*[/~]|\.\.|\\|:/|\.(?![0-9])\w+\s*\Z")

_NO_USAGE_WARNING = "The backend counts no tokens, so usage is 0, and max_tokens may have cut the reply."
_CONTEXT_LENGTH_WARNING = "The backend keeps to its own context, and not to max_context_length."
_NO_TOOL_CALL_WARNING = "tool_choice demands a call, but the backend reported none."

Work = Callable[[RequestClient], Iterator[Event]]
"""A function that makes a request's RPCs and yields its events, of which the last is `Done`."""


class Job(NamedTuple):
    """A request that is ready to run."""

    tenant: str
    work: Work


class ExternalBackend(Backend[Job]):
    """Turns each kind of request into the RPCs that answer it."""

    loop: "RpcLoop"

    def __init__(
        self, connection: Connection, spec: LoadSpec, converter: PromptConverter, facts: ModelFacts
    ) -> None:
        self.facts = facts
        self.loop = RpcLoop(connection, facts.parallel)
        self._name, self._settings, self._converter = connection.name, spec.settings, converter
        self._shared_folder = connection.shared_folder
        self._reference = convert.reference_of(spec)
        self._common_fields = convert.request_options(spec, facts.threads)

    def prepare(self, request: Request) -> Job:
        return Job(request.tenant, self._work(request))

    def initial_events(self, job: Job) -> list[Event]:
        return [job.work.started()] if isinstance(job.work, Prediction) else []

    def _work(self, request: Request) -> Work:
        match request:
            case Generate():
                return Prediction(request, self._converter, self._common_fields)
            case Embed():
                return partial(self._embed, request)
            case Rerank():
                return partial(self._rerank, request)
            case Speak(voice=voice) if _PATH_OR_URL.search(voice):
                raise InvalidRequestError(
                    "voice must be a name. A file or a URL can be given only as `voice` in the model's file."
                )
            case Speak():
                return partial(self._speak, request)
            case Transcribe():
                return partial(self._transcribe, request)
            case Tokenize(str(text), with_pieces=False):
                return partial(self._tokenize, text)
        raise InvalidRequestError(
            "An external backend gives only the token ids of raw text: not a conversation's, and not their text."
        )

    def _tokenize(self, text: str, client: RequestClient) -> Iterator[Event]:
        message = messages.PredictOptions(Prompt=text, ModelIdentity=self._reference.name)
        yield Tokenized(list(client.unary("TokenizeString", message).tokens))
        yield Done()

    def _embed(self, request: Embed, client: RequestClient) -> Iterator[Event]:
        prompts = inputs.EmbeddingPrompts(self._settings.query_prompt, self._settings.document_prompt)
        request, warning = prompts.apply(request)
        pooling, tokens = PoolingRequest([], request.dimensions, request.normalize), 0
        for index, text in enumerate(request.texts):
            message = messages.PredictOptions(Embeddings=text)
            message.MergeFrom(self._common_fields)
            result = client.unary("Embedding", message)
            if not result.embeddings:
                raise WorkerError(
                    f"The backend {self._name} gave no embedding. Set embeddings for the model."
                )
            values = np.array(result.embeddings, np.float32)
            if result.layout == _PER_TOKEN_LAYOUT:
                values = values.reshape(-1, result.dim).mean(0)
            inputs.check_dimensions(request, len(values))
            tokens += result.prompt_tokens
            yield pooling.result(index, values)
        yield Done(Usage(prompt_tokens=tokens), warning)

    def _rerank(self, request: Rerank, client: RequestClient) -> Iterator[Event]:
        message = messages.RerankRequest(
            query=request.query, documents=request.documents, ModelIdentity=self._reference.name
        )
        result = client.unary("Rerank", message)
        scores = {document.index: document.relevance_score for document in result.results}
        if scores.keys() != set(range(len(request.documents))):
            raise WorkerError(f"The backend {self._name} did not score every document.")
        for index, score in sorted(scores.items()):
            yield PoolingRequest([]).result(index, np.array([score], np.float32))
        ignored = "max_tokens_per_doc does nothing on an external backend."
        yield Done(
            Usage(prompt_tokens=result.usage.total_tokens), ignored if request.max_document_tokens else None
        )

    def _speak(self, request: Speak, client: RequestClient) -> Iterator[Event]:
        weights = self._reference.folder / self._reference.name
        with self._shared_folder() as folder:
            path = folder / "speech.wav"
            message = messages.TTSRequest(
                text=request.text,
                model=str(weights) if weights.exists() else self._reference.name,
                dst=str(path),
                voice=request.voice or self._settings.voice,
                language=request.language or None,
                instructions=request.instructions or None,
                ModelIdentity=self._reference.name,
            )
            result = client.unary("TTS", message)
            if not result.success:
                raise WorkerError(
                    f"The backend {self._name} failed in TTS: {' '.join(result.message.split())}"
                )
            if not path.exists():
                raise WorkerError(f"The backend {self._name} wrote no audio. It must share {folder.parent}.")
            yield SpeechOutput(path.read_bytes())
        yield Done()

    def _transcribe(self, request: Transcribe, client: RequestClient) -> Iterator[Event]:
        # Some backends know a format by its suffix. No other part of the client's file name reaches the disk.
        suffix = re.search(r"\.[A-Za-z0-9]{1,8}\Z", request.filename)
        with self._shared_folder() as folder:
            path = folder / f"audio{suffix[0] if suffix else '.wav'}"
            path.write_bytes(request.audio)
            message = messages.TranscriptRequest(
                dst=str(path),
                language=request.language,
                prompt=request.prompt,
                temperature=request.temperature,
                translate=request.translate,
                threads=self.facts.threads,
                ModelIdentity=self._reference.name,
            )
            result = client.unary("AudioTranscription", message)
        segments = tuple(Segment(one.start / 1e9, one.end / 1e9, one.text) for one in result.segments)
        text = result.text or "".join(segment.text for segment in segments)
        yield Transcription(text, segments, result.language, result.duration)
        yield Done()


class RpcLoop:
    """The `StepLoop` of an external backend.

    Up to `parallel` requests run at once, each on a thread that waits for its RPCs. A step starts waiting requests,
    fairly among tenants, and passes on the events that have arrived.
    """

    def __init__(self, connection: Connection, parallel: int) -> None:
        self._connection, self._parallel = connection, parallel
        self._threads = ThreadPoolExecutor(parallel)
        self._waiting: dict[int, Job] = {}
        self._running: dict[int, tuple[Job, RequestClient]] = {}
        self._fair_share = FairShare()
        self._arrived: SimpleQueue[tuple[int, Event]] = SimpleQueue()

    @property
    def busy(self) -> bool:
        return bool(self._running or self._waiting)

    def start(self, request_id: int, job: Job) -> None:
        self._waiting[request_id] = job

    def cancel(self, request_id: int) -> Done | None:
        self._waiting.pop(request_id, None)
        if request_id not in self._running:
            return None
        job, client = self._running.pop(request_id)
        client.cancel()
        return job.work.done(cancelled=True) if isinstance(job.work, Prediction) else None

    def step(self) -> list[tuple[int, Event]]:
        while self._waiting and len(self._running) < self._parallel:
            self._run_next()
        try:
            arrived = [self._arrived.get(timeout=_WAIT_SECONDS)]
        except Empty:
            self._connection.add_wait(_WAIT_SECONDS)
            return []
        arrived += [self._arrived.get() for _ in range(self._arrived.qsize())]
        wanted = [(request_id, event) for request_id, event in arrived if request_id in self._running]
        for request_id, event in wanted:
            if isinstance(event, Done | Failed):
                del self._running[request_id]
        return wanted

    def _run_next(self) -> None:
        """Start the oldest request of the tenant that is next by fair share."""
        running = Counter(job.tenant for job, _ in self._running.values())
        tenant = self._fair_share.choose((job.tenant for job in self._waiting.values()), running)
        request_id = next(one for one, job in self._waiting.items() if job.tenant == tenant)
        job = self._waiting.pop(request_id)
        self._fair_share.record_served(tenant)
        self._running[request_id] = job, (client := RequestClient(self._connection))
        self._threads.submit(self._run, request_id, job.work, client)

    def _run(self, request_id: int, work: Work, client: RequestClient) -> None:
        started_at = time.perf_counter()
        try:
            for event in work(client):
                if isinstance(event, Done) and not isinstance(work, Prediction):
                    event = replace(event, timings=Timings(prompt_seconds=time.perf_counter() - started_at))
                self._arrived.put((request_id, event))
        except CancelledError:
            pass
        except CorralError as error:
            self._arrived.put((request_id, Failed.of(error)))
        except Exception as error:  # A bug or a malformed reply fails only this request.
            log.exception("A reply could not be read.")
            self._arrived.put((request_id, Failed.of(WorkerError(f"The reply could not be read: {error!r}"))))

    def stats(self) -> EngineStats:
        return EngineStats(waiting=len(self._waiting))

    def close(self) -> None:
        self._connection.close()


class Prediction:
    """The `Work` of a request to generate, which runs its choices one after the other.

    The backend's text goes through the same detokenizer as a local model's, for stop strings and post-processing.
    """

    def __init__(self, request: Generate, converter: PromptConverter, common_fields: Any) -> None:
        """`common_fields` is a `PredictOptions` with the fields that every request carries."""
        self._request, options = request, request.options
        self._echoes = options.echo
        converted = [converter.convert(prompt) for prompt in request.prompts]
        self._prompt_warnings = [warning for _, warning in converted]
        self._messages = [
            _merged(common_fields, prompt, convert.sampling_options(options, choice))
            for prompt, _ in converted
            for choice in range(options.n)
        ]
        if self._echoes and any(message.UseTokenizerTemplate for message in self._messages):
            raise InvalidRequestError("echo needs a chat_template, since this backend renders the prompt.")
        self._prompt_tokens = [0] * len(request.prompts)
        self._tokens = [0] * len(self._messages)
        self._started_at = time.perf_counter()
        self._first_piece_at = 0.0

    def started(self) -> Started:
        """Make the first event. It has no prompt tokens, since only the backend knows them."""
        texts = tuple(message.Prompt for message in self._messages[:: self._request.options.n])
        return Started(0, tuple([] for _ in texts), texts) if self._request.return_token_ids else Started()

    def __call__(self, client: RequestClient) -> Iterator[Event]:
        self._started_at = time.perf_counter()
        for index, message in enumerate(self._messages):
            yield from self._choice(index, message, client)
        yield self.done()

    def done(self, *, cancelled: bool = False) -> Done:
        """Make the last event, from the counts that the backend has reported so far."""
        first_at = self._first_piece_at or self._started_at
        usage = Usage(prompt_tokens=sum(self._prompt_tokens), completion_tokens=sum(self._tokens))
        timings = Timings(0, first_at - self._started_at, time.perf_counter() - first_at)
        return Done(usage, timings=timings, cancelled=cancelled)

    def _choice(self, index: int, message: Any, client: RequestClient) -> Iterator[Event]:
        detokenizer = Detokenizer(
            index, self._request, OutputParser(), message.Prompt if self._echoes else ""
        )
        called = False
        with closing(self._replies(message, client)) as replies:
            for reply in replies:
                self._count(index, reply)
                if message.Tools and reply.chat_deltas:
                    detokenizer.add_parts(parts := _parse_chat_deltas(reply.chat_deltas))
                    called = any(isinstance(part, CallDelta) for part in parts)
                else:
                    detokenizer.add(reply.message)
                if detokenizer.stop:
                    break
                yield from detokenizer.take()
        detokenizer.close()
        reason = self._finish_reason(self._tokens[index], bool(detokenizer.stop), called)
        warnings = self._warnings(index, bool(detokenizer.stop), called)
        prompt_warning = self._prompt_warnings[index // self._request.options.n]
        yield from detokenizer.take(reason, join_warnings(prompt_warning, *warnings))

    def _replies(self, message: Any, client: RequestClient) -> Generator[Any]:
        """Yield the backend's replies, streamed if it can stream."""
        if self._request.options.max_tokens == 0:  # A backend would take 0 to mean no limit.
            return
        # Backends differ in how they stream tool calls, so a request with tools asks for the whole reply.
        if not message.Tools:
            try:
                yield from client.stream(message)
                return
            except StreamingUnsupportedError:
                pass
        yield client.unary("Predict", message)

    def _count(self, index: int, reply: Any) -> None:
        """Record a reply's token counts. Each is the total so far, and any reply may leave it out."""
        self._first_piece_at = self._first_piece_at or time.perf_counter()
        prompt = index // self._request.options.n
        self._prompt_tokens[prompt] = max(self._prompt_tokens[prompt], reply.prompt_tokens)
        self._tokens[index] = max(self._tokens[index], reply.tokens)

    def _finish_reason(self, tokens: int, stopped: bool, called: bool) -> FinishReason:
        """Infer the finish reason, since the protocol reports none."""
        limit = self._request.options.max_tokens
        if called:
            return "tool_calls"
        return "stop" if stopped or limit is None or tokens < limit else "length"

    def _warnings(self, index: int, stopped: bool, called: bool) -> Iterator[str]:
        options = self._request.options
        prompt = self._request.prompts[index // options.n]
        if options.max_tokens and not (self._tokens[index] or stopped or called):
            yield _NO_USAGE_WARNING
        if options.max_context_length:
            yield _CONTEXT_LENGTH_WARNING
        if isinstance(prompt, Chat) and prompt.options.must_call and not called:
            yield _NO_TOOL_CALL_WARNING


def _merged(*parts: Any) -> Any:
    whole = messages.PredictOptions()
    for part in parts:
        whole.MergeFrom(part)
    return whole


def _parse_chat_deltas(deltas: Any) -> list[Part]:
    """Convert the backend's own parse of its reply into reasoning, text and whole tool calls."""
    pieces: dict[int, list[Any]] = {}
    for call in (call for delta in deltas for call in delta.tool_calls):
        pieces.setdefault(call.index, []).append(call)
    reasoning = "".join(delta.reasoning_content for delta in deltas)
    parts: list[Part] = [Reasoning(reasoning)] if reasoning else []
    parts.append("".join(delta.content for delta in deltas))
    for index, call in enumerate(pieces.values()):
        arguments = "".join(piece.arguments for piece in call) or "{}"
        parts.append(CallDelta(index, arguments, call[0].id or f"call_{secrets.token_hex(12)}", call[0].name))
    return parts
