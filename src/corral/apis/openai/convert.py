"""Converts OpenAI's requests to Corral's, for both the HTTP routes and batch files."""

import base64
import struct
from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from corral.apis.common.encoding import Json
from corral.apis.common.protocol import ApiRequest
from corral.apis.common.stream import PreparedRequest, warned
from corral.apis.openai.protocol import (
    ChatCompletionRequest,
    CompletionRequest,
    EmbeddingRequest,
    RerankRequest,
)
from corral.apis.openai.stream import ChatWriter, CompletionWriter
from corral.client import inputs
from corral.client.results import Embeddings, Ranking, collect_tokens
from corral.core.events import Event, Usage
from corral.core.requests import Generate, Tokenize


def translate(model: str, body: ApiRequest) -> PreparedRequest:
    """Convert a chat, completion, embedding or rerank request."""
    match body:
        case EmbeddingRequest():
            embed = inputs.embed(
                body.input,
                body.dimensions,
                body.given_truncate,
                truncate_fallback=body.truncate,
                input_type=body.input_type,
            )
            return PreparedRequest(embed, partial(_embeddings_reply, model, body))
        case RerankRequest():
            rerank = inputs.rerank(body.query, body.texts, body.given_truncate, body.max_tokens_per_doc)
            return PreparedRequest(rerank, partial(_rerank_reply, model, body))
        case ChatCompletionRequest():
            chat = Generate([body.chat], body.options(), fallback=body.fallback)
            return ChatWriter(model, body).prepare(chat, stream=body.stream)
        case CompletionRequest():
            complete = replace(
                inputs.complete(body.prompt, body.options(), body.suffix), fallback=body.fallback
            )
            return CompletionWriter(model, body).prepare(complete, stream=body.stream)
    raise TypeError(body)


def count(_: str, body: ChatCompletionRequest) -> PreparedRequest:
    """Convert a request to count the tokens of a chat's prompt."""
    return PreparedRequest(Tokenize(body.chat), input_tokens_reply)


def input_tokens_reply(events: Sequence[Event]) -> Json:
    return {"object": "response.input_tokens", "input_tokens": len(collect_tokens(events))}


def _embeddings_reply(model: str, body: EmbeddingRequest, events: Sequence[Event]) -> Json:
    result = Embeddings.collect(events)
    encode = _base64 if body.encoding_format == "base64" else list
    data = [
        {"object": "embedding", "index": index, "embedding": encode(vector)}
        for index, vector in enumerate(result.vectors)
    ]
    return _pooling_fields(model, result.usage, result.warning) | {"data": data}


def _rerank_reply(model: str, body: RerankRequest, events: Sequence[Event]) -> Json:
    ranking, texts = Ranking.collect(events), body.texts
    results = [
        {"index": ranked.index, "relevance_score": ranked.score}
        | ({"document": {"text": texts[ranked.index]}} if body.return_documents else {})
        for ranked in ranking.results[: body.top_n]
    ]
    return _pooling_fields(model, ranking.usage, ranking.warning) | {"results": results}


def _base64(vector: list[float]) -> str:
    """Encode a vector as little-endian float32 in base64."""
    return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()


def _pooling_fields(model: str, usage: Usage, warning: str | None) -> Json:
    """Return the fields that embedding and rerank replies share."""
    counts = {"prompt_tokens": usage.prompt_tokens, "total_tokens": usage.total_tokens}
    return {"object": "list", "model": model, "usage": counts} | warned(warning)
