"""What a backend with a tokenizer of its own makes of the requests that generate nothing."""

from functools import partial

from corral.chat.input_processor import InputProcessor
from corral.config.options import Options
from corral.core.errors import ContextOverflowError, InvalidRequestError
from corral.core.events import Detokenized, Done, Event, Tokenized
from corral.core.model_info import Kind
from corral.core.requests import Detokenize, Embed, Render, Request, Rerank, Speak, Tokenize, Transcribe
from corral.core.vocab import Vocab
from corral.engine.pooling import PoolingInput, PoolingRequest

_DOES = {"embedding": "embeds text", "rerank": "reranks documents"}
_NEEDS = {
    Embed: "an embedding model",
    Rerank: "a reranker",
    Speak: "a speech model on an external backend",
    Transcribe: "a transcription model on an external backend",
}


def answer_at_once(
    request: Request, kind: Kind, vocab: Vocab, input_processor: InputProcessor
) -> list[Event]:
    """For a request that the model's loop does not take."""
    match request:
        case Tokenize():
            return [_tokenized(request, vocab, input_processor), Done()]
        case Detokenize(tokens):
            return [Detokenized(vocab.decode(tokens)), Done()]
        case Render(chat):
            return [Detokenized(input_processor.text(chat)), Done()]
    does, needed = _DOES.get(kind, "generates text"), _NEEDS.get(type(request), "a language model")
    raise InvalidRequestError(f"This model only {does}. Choose {needed} for this request.")


def _tokenized(request: Tokenize, vocab: Vocab, input_processor: InputProcessor) -> Tokenized:
    prompt = request.prompt
    if isinstance(prompt, str):
        tokens = vocab.encode(prompt, add_special=request.add_special, parse_special=request.parse_special)
    else:
        tokens = input_processor.prompt(prompt, Options()).tokens
    if not request.with_pieces:
        return Tokenized(tokens)
    # The cells of an image have negative ids, and no text.
    return Tokenized(tokens, tuple(vocab.piece(token) if token >= 0 else b"" for token in tokens))


def embedding(request: Embed, input_processor: InputProcessor, context: int, size: int) -> PoolingRequest:
    check_dimensions(request, size)
    pooling = _fit(
        [partial(input_processor.passage, text) for text in request.texts],
        context,
        request.truncate,
        request.tenant,
    )
    pooling.dimensions, pooling.normalize = request.dimensions, request.normalize
    return pooling


def check_dimensions(request: Embed, size: int) -> None:
    if request.dimensions is not None and not 1 <= request.dimensions <= size:
        raise InvalidRequestError(f"dimensions must be from 1 to {size} for this model.")


def ranking(request: Rerank, input_processor: InputProcessor, context: int) -> PoolingRequest:
    pairs = [partial(input_processor.pair, request.query, text) for text in request.documents]
    return _fit(pairs, context, request.truncate, request.tenant)


def _fit(builders: list[partial[PoolingInput]], context: int, truncate: bool, tenant: str) -> PoolingRequest:
    passages, trimmed = [], 0
    for index, build in enumerate(builders):
        passage = build()
        length = len(passage.tokens)
        if truncate and length > context:
            passage, trimmed = build(cut=length - context), trimmed + 1
        if len(passage.tokens) > context:
            raise ContextOverflowError(
                f"This model's maximum context length is {context} tokens. However, input {index} has "
                f"{length} tokens. {'Shorten the query' if truncate else 'Shorten it, or set truncate'}.",
                length,
                context,
            )
        if not passage.tokens:
            raise InvalidRequestError(f"Input {index} is empty.")
        passages.append(passage)
    warning = f"{trimmed} of {len(passages)} inputs were cut to {context} tokens." if trimmed else None
    return PoolingRequest(passages, warning=warning, tenant=tenant)
