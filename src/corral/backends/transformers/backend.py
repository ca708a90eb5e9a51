"""Runs a transformers model on Corral's own engine. Only the forward pass differs from the llama.cpp backend."""

import inspect
import time
from dataclasses import dataclass
from typing import Any

import torch

from corral.backends import inputs
from corral.backends.base import Backend
from corral.backends.transformers.executor import TransformersExecutor
from corral.backends.transformers.vocab import TransformersVocab
from corral.chat.images.processor import ImageProcessor
from corral.chat.input_processor import InputProcessor
from corral.config.load_spec import LoadSpec
from corral.config.model import DEFAULT_TOKEN_BUDGET
from corral.core.events import Event
from corral.core.model_info import Forecast, Kind, ModelFacts
from corral.core.requests import Embed, Generate, Request, Rerank
from corral.core.types import Floats
from corral.core.vocab import Vocab
from corral.engine.config import SchedulerConfig
from corral.engine.core import CombinedCore, EngineCore
from corral.engine.model_runner import ModelRunner
from corral.engine.pooling import PoolingCore, PoolingInput, PoolingRequest
from corral.engine.request import RequestState, SessionState
from corral.engine.sched.cost_model import StepCostModel

CHECKPOINTS_PER_SLOT = 2
_MAX_OUTPUTS = 64


@dataclass(frozen=True)
class _ChatModel:
    """What `InputProcessor` needs to know of a transformers model."""

    vocab: Vocab
    is_recurrent: bool
    templates: dict[str, str] | str | None
    sliding_window: int = 0

    def template(self, name: str | None = None) -> str | None:
        if isinstance(self.templates, dict):
            return self.templates.get(name or "default")
        return None if name else self.templates


class TransformersBackend(Backend[RequestState | PoolingRequest]):
    """A loaded transformers model that generates, embeds or reranks."""

    def __init__(self, model: Any, tokenizer: Any, spec: LoadSpec, plan: Forecast) -> None:
        self._model, self._settings, self._kind = model, spec.settings, spec.kind
        size = model.get_input_embeddings().weight.shape[0]
        vocab = self._vocab = TransformersVocab(tokenizer, size, getattr(model, "generation_config", None))
        self._session, self._checkpointed = SessionState(), False
        self._generates = self._kind in ("chat", "completion")
        self._embeds = self._kind == "embedding" or (self._generates and self._settings.embeddings)
        pooling_core = PoolingCore(self._pool, plan.context, max_inputs=1)
        core = self._build_engine_core(plan) if self._generates else None
        # A PoolingCore alone is never given a generation, since `prepare` then makes none.
        self.loop = CombinedCore(core, pooling_core) if core else pooling_core  # type: ignore[assignment]
        chat_model = _ChatModel(vocab, self._checkpointed, tokenizer.chat_template)
        self._input_processor = InputProcessor(chat_model, self._settings, ImageProcessor(None, spec))
        kind: Kind = self._kind
        if self._generates:
            kind = "chat" if self._input_processor.supports_chat else "completion"
        self.facts = ModelFacts(
            kind,
            context=plan.context,
            kv_tokens=plan.kv_tokens,
            threads=torch.get_num_threads(),
            memory=plan.memory,
            devices=() if model.device.type == "cpu" else (str(model.device),),
            chat_template=self._input_processor.chat_template,
            parallel=core.scheduler.config.max_running if core else 1,
            infills=vocab.infill.mid is not None,
            bos=vocab.name(vocab.bos),
            eos=vocab.name(vocab.eos),
        )

    def _build_engine_core(self, plan: Forecast) -> EngineCore:
        # The executor runs one token as it is made, which gives a first estimate of a step's cost.
        started = time.perf_counter()
        executor = TransformersExecutor(self._model)
        seconds = time.perf_counter() - started
        self._checkpointed = not executor.can_truncate
        slots, token_budget = (
            plan.kv_tokens // plan.context,
            self._settings.batch_tokens or DEFAULT_TOKEN_BUDGET,
        )
        config = SchedulerConfig(
            cells=plan.kv_tokens,
            slots=min(slots, token_budget - 1),
            token_budget=token_budget,
            max_outputs=min(_MAX_OUTPUTS, token_budget),
            recurrent=self._checkpointed,
            checkpoints=CHECKPOINTS_PER_SLOT * slots,
            parallel=self._settings.parallel,
        )
        return EngineCore(ModelRunner(executor, config, StepCostModel(seconds, config.device)))

    def set_threads(self, threads: int) -> None:
        torch.set_num_threads(threads)

    def prepare(self, request: Request) -> RequestState | PoolingRequest | list[Event]:
        input_processor, context = self._input_processor, self.facts.context
        match request:
            case Generate() if self._generates:
                inputs.adapter_scales(request.options, [])  # This refuses any adapter, since there are none.
                prompts = [
                    input_processor.tokenize_prompt(
                        one, request.options, request.tenant, request.cache_salt, context
                    )
                    for one in request.prompts
                ]
                return RequestState(
                    request,
                    prompts,
                    self._vocab,
                    context_length=context,
                    checkpointed=self._checkpointed,
                    session=self._session,
                )
            case Embed() if self._embeds:
                size = self._model.config.get_text_config().hidden_size
                prompts_by_type = inputs.EmbeddingPrompts(
                    self._settings.query_prompt, self._settings.document_prompt
                )
                return inputs.prepare_embed(request, input_processor, context, size, prompts_by_type)
            case Rerank() if self._kind == "rerank":
                return inputs.prepare_rerank(request, input_processor, context)
        return inputs.answer_without_model(request, self._kind, self._vocab, input_processor)

    def initial_events(self, job: RequestState | PoolingRequest) -> list[Event]:
        return [job.started()] if isinstance(job, RequestState) else []

    def _pool(self, texts: list[PoolingInput]) -> list[Floats]:
        with torch.no_grad():
            return [self._pool_one(text).float().cpu().numpy() for text in texts]

    def _pool_one(self, text: PoolingInput) -> Any:
        """Return the text's embedding, or a reranker's scores for it, as a tensor."""
        model = self._model
        tokens = torch.tensor([text.tokens], device=model.device)
        if self._kind != "rerank":
            states = model.base_model(tokens).last_hidden_state[0].float()
            return {"cls": states[0], "last": states[-1]}.get(self._settings.pooling or "", states.mean(0))
        arguments = {}
        has_segments = getattr(model.config, "type_vocab_size", 0) > 1
        if has_segments and "token_type_ids" in inspect.signature(model.forward).parameters:
            arguments["token_type_ids"] = torch.zeros_like(tokens)
            arguments["token_type_ids"][0, text.second_segment :] = 1
        return model(tokens, **arguments).logits[0]
