"""An external backend's side of requests. Nothing says what it can do, so each call is simply tried."""

import re
from collections.abc import Iterator
from functools import partial

import numpy as np

from corral.backends import inputs
from corral.backends.base import Backend
from corral.backends.external import convert
from corral.backends.external.calls import Calls
from corral.backends.external.client import Connection
from corral.backends.external.loop import CallLoop, Job, Work
from corral.backends.external.prediction import Prediction
from corral.backends.external.prompts import PromptConverter
from corral.backends.external.protocol import messages
from corral.config.load_spec import LoadSpec
from corral.core import tenants
from corral.core.errors import InvalidRequestError, WorkerError
from corral.core.events import Done, Event, Segment, SpeechOutput, Tokenized, Transcription, Usage
from corral.core.model_info import ModelFacts
from corral.core.requests import Embed, Generate, Request, Rerank, Speak, Tokenize, Transcribe
from corral.core.stats import EngineStats
from corral.engine.pooling import PoolingRequest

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
        return Job(tenants.current(), self._work(request))

    def opening(self, job: Job) -> list[Event]:
        return [job.work.started()] if isinstance(job.work, Prediction) else []

    def pulse(self) -> EngineStats:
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
