"""An external backend's side of requests. Nothing says what it can do, so each call is simply tried."""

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

from corral.backends import inputs
from corral.backends.base import Backend
from corral.backends.external import convert
from corral.backends.external.client import Calls, Connection, UnstreamedError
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
)
from corral.core.model_info import ModelFacts
from corral.core.requests import Chat, Embed, Generate, Request, Rerank, Speak, Tokenize, Transcribe
from corral.core.stats import EngineStats
from corral.engine.output.detokenizer import Detokenizer
from corral.engine.output.parser import OutputParser, Part, Reasoning
from corral.engine.pooling import PoolingRequest
from corral.engine.sched.queue import FairShare

# MERGED: One request to generate. The backend's text goes through the same transcript as a local model's.


_UNCOUNTED = "The backend counts no tokens, so usage is 0, and max_tokens may have cut the reply."
_OWN_WINDOW = "The backend keeps to its own context, and not to max_context_length."
_NO_CALL = "tool_choice demands a call, but the backend reported none."


class Prediction:
    def __init__(self, request: Generate, prompts: PromptConverter, repeated: Any) -> None:
        """`repeated` has the fields that every request carries."""
        self._request, options = request, request.options
        self._echoes = options.echo
        self._messages = [
            _merged(repeated, prompt, convert.sampling(options, stream))
            for prompt in map(prompts.fields, request.prompts)
            for stream in range(options.n)
        ]
        if self._echoes and any(message.UseTokenizerTemplate for message in self._messages):
            raise InvalidRequestError("echo needs a chat_template, since this backend renders the prompt.")
        self._prompt_tokens = [0] * len(request.prompts)
        self._tokens = [0] * len(self._messages)
        self._started_at = time.perf_counter()
        self._first_piece_at = 0.0

    def started(self) -> Started:
        """No token of a prompt is known here."""
        texts = tuple(message.Prompt for message in self._messages[:: self._request.options.n])
        return Started(0, tuple([] for _ in texts), texts) if self._request.return_token_ids else Started()

    def __call__(self, calls: Calls) -> Iterator[Event]:
        self._started_at = time.perf_counter()
        for index, message in enumerate(self._messages):
            yield from self._choice(index, message, calls)
        yield self.done()

    def done(self, *, cancelled: bool = False) -> Done:
        """Make the last event, from the counts that the backend has reported so far."""
        first_at = self._first_piece_at or self._started_at
        usage = Usage(prompt_tokens=sum(self._prompt_tokens), completion_tokens=sum(self._tokens))
        timings = Timings(0, first_at - self._started_at, time.perf_counter() - first_at)
        return Done(usage, timings=timings, cancelled=cancelled)

    def _choice(self, index: int, message: Any, calls: Calls) -> Iterator[Event]:
        detokenizer = Detokenizer(
            index, self._request, OutputParser(), message.Prompt if self._echoes else ""
        )
        called = False
        with closing(self._replies(message, calls)) as replies:
            for reply in replies:
                self._count(index, reply)
                if message.Tools and reply.chat_deltas:
                    detokenizer.add_parts(parts := _parts(reply.chat_deltas))
                    called = any(isinstance(part, CallDelta) for part in parts)
                else:
                    detokenizer.add(reply.message)
                if detokenizer.stop:
                    break
                yield from detokenizer.take()
        detokenizer.close()
        reason = self._finish_reason(self._tokens[index], bool(detokenizer.stop), called)
        warnings = self._warnings(index, bool(detokenizer.stop), called)
        yield from detokenizer.take(reason, " ".join(warnings) or None)

    def _replies(self, message: Any, calls: Calls) -> Generator[Any]:
        if self._request.options.max_tokens == 0:  # To a backend, that means no limit.
            return
        # Backends stream calls in different ways, but agree on a whole reply.
        if not message.Tools:
            try:
                yield from calls.stream(message)
                return
            except UnstreamedError:
                pass
        yield calls.unary("Predict", message)

    def _count(self, index: int, reply: Any) -> None:
        """A count is the total so far, and any piece may leave it out."""
        self._first_piece_at = self._first_piece_at or time.perf_counter()
        prompt = index // self._request.options.n
        self._prompt_tokens[prompt] = max(self._prompt_tokens[prompt], reply.prompt_tokens)
        self._tokens[index] = max(self._tokens[index], reply.tokens)

    def _finish_reason(self, tokens: int, stopped: bool, called: bool) -> FinishReason:
        """The protocol has none."""
        limit = self._request.options.max_tokens
        if called:
            return "tool_calls"
        return "stop" if stopped or limit is None or tokens < limit else "length"

    def _warnings(self, index: int, stopped: bool, called: bool) -> Iterator[str]:
        options = self._request.options
        prompt = self._request.prompts[index // options.n]
        if options.max_tokens and not (self._tokens[index] or stopped or called):
            yield _UNCOUNTED
        if options.max_context_length:
            yield _OWN_WINDOW
        if isinstance(prompt, Chat) and prompt.options.must_call and not called:
            yield _NO_CALL


def _merged(*parts: Any) -> Any:
    whole = messages.PredictOptions()
    for part in parts:
        whole.MergeFrom(part)
    return whole


def _parts(deltas: Any) -> list[Part]:
    """The backend's own reading of its reply, with each call's pieces joined."""
    pieces: dict[int, list[Any]] = {}
    for call in (call for delta in deltas for call in delta.tool_calls):
        pieces.setdefault(call.index, []).append(call)
    thought = "".join(delta.reasoning_content for delta in deltas)
    parts: list[Part] = [Reasoning(thought)] if thought else []
    parts.append("".join(delta.content for delta in deltas))
    for index, call in enumerate(pieces.values()):
        arguments = "".join(piece.arguments for piece in call) or "{}"
        parts.append(CallDelta(index, arguments, call[0].id or f"call_{secrets.token_hex(12)}", call[0].name))
    return parts


# MERGED: The step loop of an external backend. Each request waits for it on a thread, and a step passes on what came.


log = logging.getLogger(__name__)

# This is how late a new request or a cancel may be noticed.
_WAIT_SECONDS = 0.02

Work = Callable[[Calls], Iterator[Event]]
"""Its last event is `Done`."""


class Job(NamedTuple):
    tenant: str
    work: Work


class CallLoop:
    decode_only = False

    def __init__(self, connection: Connection, parallel: int) -> None:
        self._connection, self._parallel = connection, parallel
        self._threads = ThreadPoolExecutor(parallel)
        self.waiting: dict[int, Job] = {}
        self._running: dict[int, tuple[Job, Calls]] = {}
        self._order = FairShare()
        self._arrived: SimpleQueue[tuple[int, Event]] = SimpleQueue()

    @property
    def busy(self) -> bool:
        return bool(self._running or self.waiting)

    def start(self, request_id: int, job: Job) -> None:
        self.waiting[request_id] = job

    def cancel(self, request_id: int) -> Done | None:
        self.waiting.pop(request_id, None)
        if request_id not in self._running:
            return None
        job, calls = self._running.pop(request_id)
        calls.cancel()
        return job.work.done(cancelled=True) if isinstance(job.work, Prediction) else None

    def step(self) -> list[tuple[int, Event]]:
        while self.waiting and len(self._running) < self._parallel:
            self._run_next()
        try:
            arrived = [self._arrived.get(timeout=_WAIT_SECONDS)]
        except Empty:
            self._connection.waited(_WAIT_SECONDS)
            return []
        arrived += [self._arrived.get() for _ in range(self._arrived.qsize())]
        wanted = [(request_id, event) for request_id, event in arrived if request_id in self._running]
        for request_id, event in wanted:
            if isinstance(event, Done | Failed):
                del self._running[request_id]
        return wanted

    def _run_next(self) -> None:
        held = Counter(job.tenant for job, _ in self._running.values())
        tenant = self._order.next((job.tenant for job in self.waiting.values()), held)
        request_id = next(one for one, job in self.waiting.items() if job.tenant == tenant)
        job = self.waiting.pop(request_id)
        self._order.end_turn(tenant)
        self._running[request_id] = job, (calls := Calls(self._connection))
        self._threads.submit(self._run, request_id, job.work, calls)

    def _run(self, request_id: int, work: Work, calls: Calls) -> None:
        try:
            for event in work(calls):
                self._arrived.put((request_id, event))
        except CancelledError:
            pass
        except CorralError as error:
            self._arrived.put((request_id, Failed.of(error)))
        except Exception as error:  # A bug or a senseless reply, which only this request need suffer.
            log.exception("A reply could not be read.")
            self._arrived.put((request_id, Failed.of(WorkerError(f"The reply could not be read: {error!r}"))))

    def close(self) -> None:
        self._connection.close()


_PER_TOKEN_LAYOUT = 2
# A backend may open a voice as a file or a URL. A slash alone is allowed, since Bark's voices have one.
_PLACE = re.compile(r"\A\s*[/~]|\.\.|\\|:/|\.(?![0-9])\w+\s*\Z")


class ExternalBackend(Backend[Job]):
    loop: CallLoop

    def __init__(
        self, connection: Connection, loading: LoadSpec, prompts: PromptConverter, facts: ModelFacts
    ) -> None:
        self.facts = facts
        self.loop = CallLoop(connection, facts.parallel)
        self._name, self._settings, self._prompts = connection.name, loading.settings, prompts
        self._shared_folder = connection.shared_folder
        self._reference = convert.reference_of(loading)
        self._repeated = convert.request_options(loading, facts.threads)

    def prepare(self, request: Request) -> Job:
        return Job(request.tenant, self._work(request))

    def initial_events(self, job: Job) -> list[Event]:
        return [job.work.started()] if isinstance(job.work, Prediction) else []

    def stats(self) -> EngineStats:
        return EngineStats(waiting=len(self.loop.waiting))

    def _work(self, request: Request) -> Work:
        match request:
            case Generate():
                return Prediction(request, self._prompts, self._repeated)
            case Embed():
                return partial(self._embed, request)
            case Rerank():
                return partial(self._rerank, request)
            case Speak(voice=voice) if _PLACE.search(voice):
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

    def _tokenize(self, text: str, calls: Calls) -> Iterator[Event]:
        message = messages.PredictOptions(Prompt=text, ModelIdentity=self._reference.name)
        yield Tokenized(list(calls.unary("TokenizeString", message).tokens))
        yield Done()

    def _embed(self, request: Embed, calls: Calls) -> Iterator[Event]:
        pooling, tokens = PoolingRequest([], request.dimensions, request.normalize), 0
        for index, text in enumerate(request.texts):
            message = messages.PredictOptions(Embeddings=text)
            message.MergeFrom(self._repeated)
            result = calls.unary("Embedding", message)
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
        yield Done(Usage(prompt_tokens=tokens))

    def _rerank(self, request: Rerank, calls: Calls) -> Iterator[Event]:
        message = messages.RerankRequest(
            query=request.query, documents=request.documents, ModelIdentity=self._reference.name
        )
        result = calls.unary("Rerank", message)
        scores = {document.index: document.relevance_score for document in result.results}
        if scores.keys() != set(range(len(request.documents))):
            raise WorkerError(f"The backend {self._name} did not score every document.")
        for index, score in sorted(scores.items()):
            yield PoolingRequest([]).result(index, np.array([score], np.float32))
        yield Done(Usage(prompt_tokens=result.usage.total_tokens))

    def _speak(self, request: Speak, calls: Calls) -> Iterator[Event]:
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
            result = calls.unary("TTS", message)
            if not result.success:
                raise WorkerError(
                    f"The backend {self._name} failed in TTS: {' '.join(result.message.split())}"
                )
            if not path.exists():
                raise WorkerError(f"The backend {self._name} wrote no audio. It must share {folder.parent}.")
            yield SpeechOutput(path.read_bytes())
        yield Done()

    def _transcribe(self, request: Transcribe, calls: Calls) -> Iterator[Event]:
        # Some backends know a format by its suffix. Nothing else of a client's name reaches the disk.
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
            result = calls.unary("AudioTranscription", message)
        segments = tuple(Segment(one.start / 1e9, one.end / 1e9, one.text) for one in result.segments)
        text = result.text or "".join(segment.text for segment in segments)
        yield Transcription(text, segments, result.language, result.duration)
        yield Done()
