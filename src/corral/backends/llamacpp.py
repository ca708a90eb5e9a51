"""GGUF models on llama.cpp: one backend for models that generate, one for those that embed or rerank."""

from functools import partial
from typing import Any

from corral.backends.backend import Backend, Job
from corral.chat.prompts import Prompter
from corral.core.errors import ContextOverflowError, InvalidRequestError
from corral.core.events import Detokenized, Done, Event, Tokenized
from corral.core.facts import ModelFacts
from corral.core.loading import Loading
from corral.core.options import Options
from corral.core.requests import Detokenize, Embed, Generate, Request, Rerank, Tokenize
from corral.engine import sizing
from corral.engine.assembly import build_scheduler
from corral.engine.generation import Generation
from corral.engine.pooler import Passage, Pooler, Pooling
from corral.llama.context import Context, Shape
from corral.llama.model import Model
from corral.llama.segments import SegmentEmbeddings

# A pooled text is computed in one step, whose memory grows with its length.
_LARGEST_DEFAULT_POOLED_CONTEXT = 8192
_POOLED_SEQUENCES = 32


def load(loading: Loading, threads: int, free_bytes: int) -> Backend[Any]:
    model = Model(
        loading.parts[0], mapped=sizing.should_map(loading.parts, free_bytes), ranks=loading.kind == "rerank"
    )
    if model.pools:
        return _PoolingBackend(model, loading, threads)
    return _GeneratingBackend(model, loading, threads, max(free_bytes - model.weights_bytes, 0))


class _LlamaBackend(Backend[Job]):
    def __init__(self, model: Model, loading: Loading) -> None:
        self._model = model
        self._prompter = Prompter(model, loading)

    def prepare(self, request: Request) -> Job | list[Event]:
        vocab = self._model.vocab
        match request:
            case Tokenize(str(text), add_special):
                return [Tokenized(vocab.encode(text, add_special=add_special, parse_special=True)), Done()]
            case Tokenize(chat):
                return [Tokenized(self._prompter.prompt(chat, Options()).tokens), Done()]
            case Detokenize(tokens):
                return [Detokenized(vocab.decode(tokens)), Done()]
        does = {"embedding": "embeds text", "rerank": "reranks documents"}.get(
            self.facts.kind, "generates text"
        )
        needed = {Embed: "an embedding model", Rerank: "a reranker"}.get(type(request), "a language model")
        raise InvalidRequestError(f"This model only {does}. Choose {needed} for this request.")


class _GeneratingBackend(_LlamaBackend[Generation]):
    def __init__(self, model: Model, loading: Loading, threads: int, free_bytes: int) -> None:
        super().__init__(model, loading)
        self.loop = scheduler = build_scheduler(model, loading, threads, free_bytes)
        # Built now, or the first request with a constraint would hold up every stream.
        _ = model.vocab.for_grammars
        limits = self._limits = scheduler.planner.limits
        context = sizing.choose_context(model, loading.settings, most=limits.cells)
        self.facts = ModelFacts(
            "chat" if self._prompter.chats else "completion", context, limits.cells, threads
        )

    def prepare(self, request: Request) -> Generation | list[Event]:
        if not isinstance(request, Generate):
            return super().prepare(request)
        prompts = [self._prompter.prompt(prompt, request.options) for prompt in request.prompts]
        return Generation(request, prompts, self._model.vocab, self.facts.context, self._limits.checkpointed)

    def opening(self, job: Generation) -> list[Event]:
        return [job.started()]


class _PoolingBackend(_LlamaBackend[Pooling]):
    def __init__(self, model: Model, loading: Loading, threads: int) -> None:
        super().__init__(model, loading)
        settings = loading.settings
        # A window set for the chat models beside it must not stretch an encoder past its positions.
        context = min(model.trained_context or 512, settings.context or _LARGEST_DEFAULT_POOLED_CONTEXT)
        shape = Shape(context, min(_POOLED_SEQUENCES, context), context, context, threads)
        self.loop = Pooler(Context(model, shape), SegmentEmbeddings.if_needed(model))
        self.facts = ModelFacts("rerank" if model.ranks else "embedding", context, context, threads)

    def prepare(self, request: Request) -> Pooling | list[Event]:
        match request:
            case Embed(texts, dimensions, truncate) if not self._model.ranks:
                size = self._model.embedding_size
                if dimensions is not None and not 1 <= dimensions <= size:
                    raise InvalidRequestError(f"dimensions must be from 1 to {size} for this model.")
                pooling = self._fit([partial(self._prompter.passage, text) for text in texts], truncate)
                pooling.unit_dimensions = dimensions or size
                return pooling
            case Rerank(query, documents, truncate) if self._model.ranks:
                return self._fit([partial(self._prompter.pair, query, text) for text in documents], truncate)
        return super().prepare(request)

    def _fit(self, builders: list[partial[Passage]], truncate: bool) -> Pooling:
        context, passages, trimmed = self.facts.context, [], 0
        for index, build in enumerate(builders):
            passage = build()
            length = len(passage.tokens)
            if truncate and length > context:
                passage, trimmed = build(cut=length - context), trimmed + 1
            if len(passage.tokens) > context:
                raise ContextOverflowError(
                    f"This model's maximum context length is {context} tokens. However, input {index} has "
                    f"{length} tokens. {'Shorten the query' if truncate else 'Shorten it, or set truncate'}."
                )
            if not passage.tokens:
                raise InvalidRequestError(f"Input {index} is empty.")
            passages.append(passage)
        warning = f"{trimmed} of {len(passages)} inputs were cut to {context} tokens." if trimmed else None
        return Pooling(passages, warning=warning)
