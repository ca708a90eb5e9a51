"""A loaded model's side of requests: one backend for models that generate, one for those that embed or rerank."""

from dataclasses import replace
from functools import partial

from corral.backends.backend import Backend, Job
from corral.chat.prompts import Prompter
from corral.core.errors import ContextOverflowError, InvalidRequestError
from corral.core.events import Detokenized, Done, Event, Tokenized
from corral.core.facts import AdapterFacts, Kind, ModelFacts
from corral.core.loading import Loading
from corral.core.options import Options
from corral.core.requests import Detokenize, Embed, Generate, Request, Rerank, Tokenize
from corral.engine import sizing
from corral.engine.assembly import build_scheduler
from corral.engine.fitting import Fit
from corral.engine.generation import Generation
from corral.engine.history import History
from corral.engine.pooler import Passage, Pooler, Pooling
from corral.engine.turns import Turns
from corral.llama import adapters, params
from corral.llama.context import Context
from corral.llama.model import Model
from corral.llama.segments import SegmentEmbeddings


class _LlamaBackend(Backend[Job]):
    def __init__(self, model: Model, loading: Loading) -> None:
        self._model = model
        self._prompter = Prompter(model, loading)
        self._contexts: list[Context] = []

    def _declare(self, kind: Kind, context: int, cells: int, fit: Fit) -> None:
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
            sees=self._prompter.sees,
            infills=vocab.infill.mid is not None,
            bos=vocab.name(vocab.bos),
            eos=vocab.name(vocab.eos),
        )

    def set_threads(self, threads: int) -> None:
        for context in self._contexts:
            params.set_threads(context.handle, self._model.settings, threads)

    def prepare(self, request: Request) -> Job | list[Event]:
        match request:
            case Tokenize():
                return [self._tokenized(request), Done()]
            case Detokenize(tokens):
                return [Detokenized(self._model.vocab.decode(tokens)), Done()]
        does = {"embedding": "embeds text", "rerank": "reranks documents"}.get(
            self.facts.kind, "generates text"
        )
        needed = {Embed: "an embedding model", Rerank: "a reranker"}.get(type(request), "a language model")
        raise InvalidRequestError(f"This model only {does}. Choose {needed} for this request.")

    def _tokenized(self, request: Tokenize) -> Tokenized:
        vocab, prompt = self._model.vocab, request.prompt
        if isinstance(prompt, str):
            tokens = vocab.encode(
                prompt, add_special=request.add_special, parse_special=request.parse_special
            )
        else:
            tokens = self._prompter.prompt(prompt, Options()).tokens
        if not request.with_pieces:
            return Tokenized(tokens)
        # The cells of an image have negative ids, and no text.
        return Tokenized(tokens, tuple(vocab.piece(token) if token >= 0 else b"" for token in tokens))


class GeneratingBackend(_LlamaBackend[Generation | Pooling]):
    def __init__(self, model: Model, small: Model | None, loading: Loading, fit: Fit) -> None:
        super().__init__(model, loading)
        scheduler, self._contexts = build_scheduler(model, small, loading, fit)
        self._embedder = PoolingBackend(model, loading, fit) if fit.pooled else None
        # A scheduler alone is never given a text to pool, since `prepare` makes none.
        self.loop = Turns(scheduler, self._embedder.pooler) if self._embedder else scheduler  # type: ignore[assignment]
        self._history = History()
        # Built now, or the first request with a constraint would hold up every stream.
        _ = model.vocab.for_grammars
        limits = self._limits = scheduler.planner.limits
        context = sizing.choose_context(model, most=limits.cells)
        self._declare("chat" if self._prompter.chats else "completion", context, limits.cells, fit)

    def set_threads(self, threads: int) -> None:
        super().set_threads(threads)
        if self._embedder:
            self._embedder.set_threads(threads)

    def prepare(self, request: Request) -> Generation | Pooling | list[Event]:
        if self._embedder and isinstance(request, Embed):
            return self._embedder.prepare(request)
        if not isinstance(request, Generate):
            return super().prepare(request)
        prompts = [
            self._prompter.prompt(prompt, request.options, request.tenant) for prompt in request.prompts
        ]
        vocab, context = self._model.vocab, self.facts.context
        scales = adapters.scales_for(request.options, self._model.adapters)
        return Generation(request, prompts, vocab, context, self._limits.checkpointed, self._history, scales)

    def opening(self, job: Generation | Pooling) -> list[Event]:
        return [job.started()] if isinstance(job, Generation) else []


class PoolingBackend(_LlamaBackend[Pooling]):
    def __init__(self, model: Model, loading: Loading, fit: Fit) -> None:
        super().__init__(model, loading)
        assert fit.pooled
        self._contexts = [Context(model, replace(fit.pooled, threads=model.threads))]
        self.loop = self.pooler = Pooler(self._contexts[0], SegmentEmbeddings.if_needed(model))
        self._declare("rerank" if model.ranks else "embedding", fit.pooled.cells, fit.pooled.cells, fit)

    def prepare(self, request: Request) -> Pooling | list[Event]:
        match request:
            case Embed(texts, dimensions, truncate, normalize) if not self._model.ranks:
                size = self._model.embedding_size
                if dimensions is not None and not 1 <= dimensions <= size:
                    raise InvalidRequestError(f"dimensions must be from 1 to {size} for this model.")
                pooling = self._fit([partial(self._prompter.passage, text) for text in texts], truncate)
                pooling.dimensions, pooling.normalize = dimensions, normalize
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
