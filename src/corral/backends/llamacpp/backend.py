"""The llama.cpp backends: one for models that generate text, and one for models that embed or rerank."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from corral.backends import inputs
from corral.backends.base import Backend, Job
from corral.backends.llamacpp.build import build_engine_core
from corral.backends.llamacpp.memory import MemoryPlan
from corral.chat.images.processor import ImageProcessor
from corral.chat.input_processor import InputProcessor
from corral.config.load_spec import LoadSpec
from corral.core.events import Event
from corral.core.model_info import AdapterFacts, Kind, ModelFacts
from corral.core.requests import Embed, Generate, Request, Rerank
from corral.core.types import Floats
from corral.engine.core import CombinedCore, RequestEvent
from corral.engine.pooling import PoolingCore, PoolingInput, PoolingRequest
from corral.engine.request import RequestState, SessionState
from corral.llama.context import Context
from corral.llama.model import Model
from corral.llama.sampling import NativeSampling
from corral.llama.token_types import SegmentEmbeddings


class _LlamaBackend(Backend[Job]):
    """What both backends have: a model, its input processor and its libllama contexts."""

    def __init__(self, model: Model, spec: LoadSpec) -> None:
        self._model = model
        self._input_processor = InputProcessor(model, spec.settings, ImageProcessor(model, spec))
        self._contexts: list[Context] = []

    def _set_facts(self, kind: Kind, plan: MemoryPlan, parallel: int = 1) -> None:
        model, vocab = self._model, self._model.vocab
        self.facts = ModelFacts(
            kind,
            context=plan.context_length,
            kv_tokens=plan.cells,
            threads=model.threads,
            memory=plan.estimate,
            gpu_layers=plan.placement.gpu_layers,
            layers=model.layers + 1,
            cpu_expert_layers=len(plan.placement.cpu_expert_layers),
            gpu_memory=plan.gpu_memory,
            devices=tuple(gpu.name for gpu in plan.placement.gpus),
            adapters=tuple(AdapterFacts(str(adapter.path), adapter.scale) for adapter in model.adapters),
            sees=self._input_processor.supports_images,
            infills=vocab.infill.mid is not None,
            bos=vocab.name(vocab.bos),
            eos=vocab.name(vocab.eos),
            chat_template=self._input_processor.chat_template,
            parallel=parallel,
        )

    def set_threads(self, threads: int) -> None:
        for context in self._contexts:
            context.set_threads(threads)

    def prepare(self, request: Request) -> Job | list[Event]:
        return inputs.answer_without_model(request, self.facts.kind, self._model.vocab, self._input_processor)


class GeneratingBackend(_LlamaBackend[RequestState | PoolingRequest]):
    """Runs a language model on an `EngineCore`. With the `embeddings` setting it embeds too, in a second context."""

    def __init__(self, model: Model, draft: Model | None, spec: LoadSpec, plan: MemoryPlan) -> None:
        super().__init__(model, spec)
        core, self._contexts = build_engine_core(model, draft, spec, plan)
        self._embedder = PoolingBackend(model, spec, plan) if plan.pooling else None
        # An EngineCore alone is never given a PoolingRequest, since `prepare` then makes none.
        self.loop = CombinedCore(core, self._embedder.pooling_core) if self._embedder else core  # type: ignore[assignment]
        self._core, self._session = core, SessionState()
        self._sampling = NativeSampling.if_built(model.threads)
        config = self._config = core.scheduler.config
        kind: Kind = "chat" if self._input_processor.supports_chat else "completion"
        self._set_facts(kind, plan, config.max_running)

    def set_threads(self, threads: int) -> None:
        super().set_threads(threads)
        if self._sampling:
            self._sampling.threads = threads
        if self._embedder:
            self._embedder.set_threads(threads)

    def prepare(self, request: Request) -> RequestState | PoolingRequest | list[Event]:
        if self._embedder and isinstance(request, Embed):
            return self._embedder.prepare(request)
        if not isinstance(request, Generate):
            return super().prepare(request)
        prompts = [
            self._input_processor.tokenize_prompt(
                prompt, request.options, request.tenant, request.cache_salt, self.facts.context
            )
            for prompt in request.prompts
        ]
        scales = inputs.adapter_scales(request.options, [adapter.scale for adapter in self._model.adapters])
        return RequestState(
            request,
            prompts,
            self._model.vocab,
            context_length=self.facts.context,
            checkpointed=self._config.checkpointed,
            session=self._session,
            adapters=scales,
            kernel=self._sampling,
        )

    def send_text_to(self, send: Callable[[list[RequestEvent]], None]) -> None:
        self._core.send_text = send

    def initial_events(self, job: RequestState | PoolingRequest) -> list[Event]:
        return [job.started()] if isinstance(job, RequestState) else []


class PoolingBackend(_LlamaBackend[PoolingRequest]):
    """Runs a model that embeds or reranks on a `PoolingCore`."""

    def __init__(self, model: Model, spec: LoadSpec, plan: MemoryPlan) -> None:
        super().__init__(model, spec)
        assert plan.pooling
        self._contexts = [Context(model, replace(plan.pooling, threads=model.threads))]
        self._segments, size = SegmentEmbeddings.if_needed(model), plan.pooling
        self.loop = self.pooling_core = PoolingCore(self._pool, size.batch_tokens, size.sequences)
        self._prompts = inputs.EmbeddingPrompts(
            spec.settings.query_prompt or model.metadata("corral.query_prompt"),
            spec.settings.document_prompt or model.metadata("corral.document_prompt"),
        )
        self._set_facts("rerank" if model.is_reranker else "embedding", plan)

    def prepare(self, request: Request) -> PoolingRequest | list[Event]:
        model, context = self._model, self.facts.context
        if isinstance(request, Embed) and not model.is_reranker:
            return inputs.prepare_embed(
                request, self._input_processor, context, model.embedding_size, self._prompts
            )
        if isinstance(request, Rerank) and model.is_reranker:
            return inputs.prepare_rerank(request, self._input_processor, context)
        return super().prepare(request)

    def _pool(self, texts: list[PoolingInput]) -> Iterable[Floats]:
        """Run the texts as one batch, and return the pooled output of each."""
        context, embeddings = self._contexts[0], None
        for sequence, text in enumerate(texts):
            context.add(sequence, 0, text.tokens, outputs=len(text.tokens))
        if self._segments:
            embeddings = np.concatenate(
                [self._segments.embed(text.tokens, text.second_segment) for text in texts]
            )
        return context.pool(len(texts), embeddings)
