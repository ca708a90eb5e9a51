"""The preparation of requests that the backends share: tokenizing, embedding, reranking and LoRA scales."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from corral.chat.input_processor import InputProcessor
from corral.config.options import Options
from corral.core.errors import ContextOverflowError, InvalidRequestError
from corral.core.events import Detokenized, Done, Event, Tokenized, join_warnings
from corral.core.model_info import Kind
from corral.core.requests import Detokenize, Embed, Render, Request, Rerank, Speak, Tokenize, Transcribe
from corral.core.vocab import Vocab
from corral.engine.pooling import PoolingInput, PoolingRequest

# The spellings of Voyage, Cohere and NVIDIA.
_QUERY_TYPES, _DOCUMENT_TYPES = ("query", "search_query"), ("document", "search_document", "passage")
_WHAT_A_MODEL_DOES = {"embedding": "embeds text", "rerank": "reranks documents"}
_MODEL_NEEDED = {
    Embed: "an embedding model",
    Rerank: "a reranker",
    Speak: "a speech model on an external backend",
    Transcribe: "a transcription model on an external backend",
}


@dataclass(frozen=True)
class EmbeddingPrompts:
    """What a model was trained to find before a query and before a document. Many models have only the first."""

    query: str | None
    document: str | None

    def apply(self, request: Embed) -> tuple[Embed, str | None]:
        """Put the prompt for a request's `input_type` before its texts. Return a warning too, if there is none."""
        if not request.input_type:
            return request, None
        if request.input_type not in (*_QUERY_TYPES, *_DOCUMENT_TYPES):
            return request, "input_type had no effect, since it is neither query nor document."
        if not (self.query or self.document):
            return request, (
                "input_type had no effect, since this model's files name no prompts. "
                "If it needs them, load it with query_prompt and document_prompt."
            )
        prompt = (self.query if request.input_type in _QUERY_TYPES else self.document) or ""
        return replace(request, texts=[prompt + text for text in request.texts]), None


def answer_without_model(
    request: Request, kind: Kind, vocab: Vocab, input_processor: InputProcessor
) -> list[Event]:
    """Answer a request that needs only the tokenizer, and refuse any other as wrong for this kind of model."""
    match request:
        case Tokenize():
            return [_tokenize(request, vocab, input_processor), Done()]
        case Detokenize(tokens):
            return [Detokenized(vocab.decode(tokens)), Done()]
        case Render(chat):
            return [Detokenized(input_processor.render_text(chat)), Done()]
    does = _WHAT_A_MODEL_DOES.get(kind, "generates text")
    needed = _MODEL_NEEDED.get(type(request), "a language model")
    raise InvalidRequestError(f"This model only {does}. Choose {needed} for this request.")


def prepare_embed(
    request: Embed, input_processor: InputProcessor, context_length: int, size: int, prompts: EmbeddingPrompts
) -> PoolingRequest:
    """Tokenize the texts to embed. `size` is the length of the model's embeddings."""
    check_dimensions(request, size)
    request, warning = prompts.apply(request)
    texts = input_processor.bound(request.texts, context_length, truncate=bool(request.truncate))
    builders = [partial(input_processor.tokenize_passage, text) for text in texts]
    pooling = _pooling_request(builders, context_length, bool(request.truncate), request.tenant, warning)
    pooling.dimensions, pooling.normalize = request.dimensions, request.normalize
    return pooling


def prepare_rerank(request: Rerank, input_processor: InputProcessor, context_length: int) -> PoolingRequest:
    """Tokenize the query together with each document."""
    (query,) = input_processor.bound([request.query], context_length, truncate=False)
    documents, warning = request.documents, None
    if (limit := request.max_document_tokens) and limit < context_length:
        kept = [input_processor.first_tokens(text, limit) for text in documents]
        if cut := sum(map(operator.ne, kept, documents)):
            documents, warning = kept, f"{cut} of {len(kept)} documents were cut to max_tokens_per_doc."
    documents = input_processor.bound(documents, context_length, truncate=bool(request.truncate))
    pairs = [partial(input_processor.tokenize_pair, query, text) for text in documents]
    return _pooling_request(pairs, context_length, bool(request.truncate), request.tenant, warning)


def check_dimensions(request: Embed, size: int) -> None:
    """Refuse a request for more dimensions than the `size` of the model's embeddings."""
    if request.dimensions is not None and not 1 <= request.dimensions <= size:
        raise InvalidRequestError(f"dimensions must be from 1 to {size} for this model.")


def adapter_scales(options: Options, defaults: Sequence[float]) -> tuple[float, ...]:
    """Return a request's scale for each LoRA adapter, or nothing if it uses the scales given at load.

    Once a request names any adapter, those that it leaves out get the scale 0.
    """
    asked = {adapter.id: adapter.scale for adapter in options.adapters}
    if asked and max(asked) >= len(defaults):
        raise InvalidRequestError(
            f"There is no adapter {max(asked)}: the model was loaded with {len(defaults)}, counted from 0. See --lora."
        )
    scales = tuple(float(asked.get(index, 0)) for index in range(len(defaults)))
    return scales if asked and scales != tuple(defaults) else ()


def _tokenize(request: Tokenize, vocab: Vocab, input_processor: InputProcessor) -> Tokenized:
    prompt = request.prompt
    if isinstance(prompt, str):
        tokens = vocab.encode(prompt, add_special=request.add_special, parse_special=request.parse_special)
    else:
        tokens = input_processor.tokenize_prompt(prompt, Options(), request.tenant, request.tenant).tokens
    if not request.with_pieces:
        return Tokenized(tokens)
    # The cells of an image have negative ids, and no text.
    return Tokenized(tokens, tuple(vocab.piece(token) if token >= 0 else b"" for token in tokens))


def _pooling_request(
    builders: list[partial[PoolingInput]],
    context_length: int,
    truncate: bool,
    tenant: str,
    warning: str | None,
) -> PoolingRequest:
    """Build each input. One that exceeds the context length is built again without its last tokens, or refused."""
    inputs, truncated = [], 0
    for index, build in enumerate(builders):
        item = build()
        length = len(item.tokens)
        if truncate and length > context_length:
            item, truncated = build(drop_tokens=length - context_length), truncated + 1
        if len(item.tokens) > context_length:
            raise ContextOverflowError(
                f"This model's maximum context length is {context_length} tokens. However, input {index} has "
                f"{length} tokens. {'Shorten the query' if truncate else 'Shorten it, or set truncate'}.",
                length,
                context_length,
            )
        if not item.tokens:
            raise InvalidRequestError(f"Input {index} is empty.")
        inputs.append(item)
    if truncated:
        cut = f"{truncated} of {len(inputs)} inputs were cut to {context_length} tokens."
        warning = join_warnings(warning, cut)
    return PoolingRequest(inputs, warning=warning, tenant=tenant)
