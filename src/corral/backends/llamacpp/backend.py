"""A loaded model's side of requests: one backend for models that generate, one for those that embed or rerank."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from corral.backends import inputs
from corral.backends.base import Backend, Job
from corral.backends.llamacpp import memory
from corral.backends.llamacpp.build import build_engine_core
from corral.backends.llamacpp.memory import MemoryPlan
from corral.chat.images.processor import ImageProcessor
from corral.chat.input_processor import InputProcessor
from corral.config.load_spec import LoadSpec
from corral.core.events import Event
from corral.core.model_info import AdapterFacts, Kind, ModelFacts
from corral.core.requests import Embed, Generate, Request, Rerank
from corral.core.stats import EngineStats
from corral.core.types import Floats
from corral.engine.core import CombinedCore
from corral.engine.pooling import PoolingCore, PoolingInput, PoolingRequest
from corral.engine.request import RequestState, SessionState
from corral.llama import lora, params
from corral.llama.context import Context
from corral.llama.model import Model
from corral.llama.token_types import SegmentEmbeddings


class _LlamaBackend(Backend[Job]):
    def __init__(self, model: Model, loading: LoadSpec) -> None:
        self._model = model
        self._input_processor = InputProcessor(model, loading.settings, ImageProcessor(model, loading))
        self._contexts: list[Context] = []

    def _declare(self, kind: Kind, context: int, cells: int, fit: MemoryPlan, parallel: int = 1) -> None:
        model, vocab = self._model, self._model.vocab
        self.facts = ModelFacts(
            kind,
            context,
            cells,
            model.threads,
            memory=fit.estimate,
            gpu_layers=fit.gpu_layers,
            devices=tuple(gpu.name for gpu in model.gpus),
            adapters=tuple(AdapterFacts(str(adapter.path), adapter.scale) for adapter in model.adapters),
            sees=self._input_processor.sees,
            infills=vocab.infill.mid is not None,
            bos=vocab.name(vocab.bos),
            eos=vocab.name(vocab.eos),
            chat_template=self._input_processor.chat_template,
            parallel=parallel,
        )

    def set_threads(self, threads: int) -> None:
        for context in self._contexts:
            params.set_threads(context.handle, self._model.settings, threads)

    def prepare(self, request: Request) -> Job | list[Event]:
        return inputs.answer_at_once(request, self.facts.kind, self._model.vocab, self._input_processor)


class GeneratingBackend(_LlamaBackend[RequestState | PoolingRequest]):
    def __init__(self, model: Model, small: Model | None, loading: LoadSpec, fit: MemoryPlan) -> None:
        super().__init__(model, loading)
        core, self._contexts = build_engine_core(model, small, loading, fit)
        self._embedder = PoolingBackend(model, loading, fit) if fit.pooled else None
        # A scheduler alone is never given a text to pool, since `prepare` makes none.
        self.loop = CombinedCore(core, self._embedder.pooling_core) if self._embedder else core  # type: ignore[assignment]
        self._core, self._history = core, SessionState()
        # Built now, or the first request with a constraint would hold up every stream.
        _ = model.vocab.for_grammars
        config = self._config = core.scheduler.config
        context = memory.choose_context(model, most=config.cells)
        kind: Kind = "chat" if self._input_processor.chats else "completion"
        self._declare(kind, context, config.cells, fit, config.most_running)

    def set_threads(self, threads: int) -> None:
        super().set_threads(threads)
        if self._embedder:
            self._embedder.set_threads(threads)

    def prepare(self, request: Request) -> RequestState | PoolingRequest | list[Event]:
        if self._embedder and isinstance(request, Embed):
            return self._embedder.prepare(request)
        if not isinstance(request, Generate):
            return super().prepare(request)
        prompts = [
            self._input_processor.prompt(prompt, request.options, request.tenant, request.cache_salt)
            for prompt in request.prompts
        ]
        vocab, context = self._model.vocab, self.facts.context
        scales = lora.scales_for(request.options, self._model.adapters)
        return RequestState(
            request, prompts, vocab, context, self._config.checkpointed, self._history, scales
        )

    def stats(self) -> EngineStats:
        return self._core.stats()

    def initial_events(self, job: RequestState | PoolingRequest) -> list[Event]:
        return [job.started()] if isinstance(job, RequestState) else []


class PoolingBackend(_LlamaBackend[PoolingRequest]):
    def __init__(self, model: Model, loading: LoadSpec, fit: MemoryPlan) -> None:
        super().__init__(model, loading)
        assert fit.pooled
        self._contexts = [Context(model, replace(fit.pooled, threads=model.threads))]
        self._segments, shape = SegmentEmbeddings.if_needed(model), self._contexts[0].shape
        self.loop = self.pooling_core = PoolingCore(self._pool, shape.batch_tokens, shape.sequences)
        self._declare("rerank" if model.ranks else "embedding", fit.pooled.cells, fit.pooled.cells, fit)

    def prepare(self, request: Request) -> PoolingRequest | list[Event]:
        model, context = self._model, self.facts.context
        if isinstance(request, Embed) and not model.ranks:
            return inputs.embedding(request, self._input_processor, context, model.embedding_size)
        if isinstance(request, Rerank) and model.ranks:
            return inputs.ranking(request, self._input_processor, context)
        return super().prepare(request)

    def _pool(self, passages: list[PoolingInput]) -> Iterable[Floats]:
        context, embeddings = self._contexts[0], None
        for sequence, passage in enumerate(passages):
            context.add(sequence, 0, passage.tokens, outputs=len(passage.tokens))
        if self._segments:
            embeddings = np.concatenate([self._segments.embed(p.tokens, p.second_segment) for p in passages])
        return context.pool(len(passages), embeddings)
