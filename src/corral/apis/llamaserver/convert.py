"""Converts llama-server's requests to Corral's."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from corral.apis.common.encoding import Json
from corral.apis.common.protocol import image_part
from corral.apis.common.stream import PreparedRequest, warned
from corral.apis.llamaserver.protocol import (
    CompletionRequest,
    DetokenizeRequest,
    EmbeddingRequest,
    InfillRequest,
    Multimodal,
    OnePrompt,
    RerankRequest,
    TokenizeRequest,
)
from corral.apis.llamaserver.stream import LlamaServerWriter
from corral.apis.openai import convert as openai
from corral.apis.openai.protocol import ChatCompletionRequest
from corral.client import inputs
from corral.client.results import Embeddings, Ranking, collect_text
from corral.config.options import Options
from corral.core.errors import InvalidRequestError
from corral.core.events import Event, Tokenized
from corral.core.requests import Generate, Infill, MultimodalPrompt, Prompt, Render, Tokenize

MEDIA_MARKER = "<__media__>"
"""Marks the place of an image in a prompt."""

_INT16_SCALE = 32760
"""The largest magnitude in a vector that is scaled to the range of 16-bit integers."""


def generate(model: str, body: CompletionRequest | InfillRequest, *, defaults: Options) -> PreparedRequest:
    """Convert a request to /completion or /infill. `defaults` apply here already, since the reply reports them."""
    options = body.options.over(defaults)
    request = Generate(_prompts(body), options, return_token_ids=True)
    return LlamaServerWriter(model, body, options).prepare(request, stream=body.stream)


def _prompts(body: CompletionRequest | InfillRequest) -> list[Prompt]:
    if isinstance(body, CompletionRequest):
        return [MultimodalPrompt(_parts(prompt)) for prompt in body.prompts]
    files = [(file.filename, file.text) for file in body.input_extra]
    return [Infill(body.input_prefix + body.prompt, body.input_suffix, files)]


def _parts(prompt: OnePrompt) -> list[str | int | dict[str, Any]]:
    """Split a prompt into text, token ids and images."""
    if not isinstance(prompt, Multimodal):
        return [prompt] if isinstance(prompt, str) else [*prompt]
    first, *texts = prompt.prompt_string.split(MEDIA_MARKER)
    if len(texts) != len(prompt.multimodal_data):
        raise InvalidRequestError(
            f"prompt_string has {len(texts)} of {MEDIA_MARKER} for {len(prompt.multimodal_data)} images; "
            "give one for each."
        )
    parts: list[str | int | dict[str, Any]] = [first]
    for image, text in zip(prompt.multimodal_data, texts, strict=True):
        parts += [image_part(image), text]
    return parts


def tokenize(_: str, body: TokenizeRequest) -> PreparedRequest:
    """Convert a request to /tokenize."""
    request = Tokenize(
        body.content,
        add_special=body.add_special,
        parse_special=body.parse_special,
        with_pieces=body.with_pieces,
    )
    return PreparedRequest(request, _tokenize_reply)


def _tokenize_reply(events: Sequence[Event]) -> Json:
    found = next(event for event in events if isinstance(event, Tokenized))
    pairs = zip(found.tokens, found.pieces, strict=False)
    return {
        "tokens": [{"id": token, "piece": _piece_as_json(piece)} for token, piece in pairs] or found.tokens
    }


def _piece_as_json(piece: bytes) -> str | list[int]:
    """Return a token's piece as text, or as a list of bytes if it is not valid UTF-8."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)


def detokenize(_: str, body: DetokenizeRequest) -> PreparedRequest:
    """Convert a request to /detokenize."""
    return PreparedRequest(inputs.detokenize(body.tokens), lambda events: {"content": collect_text(events)})


def apply_template(_: str, body: ChatCompletionRequest) -> PreparedRequest:
    """Convert a request to /apply-template, which renders a chat and generates nothing."""
    return PreparedRequest(Render(body.chat), lambda events: {"prompt": collect_text(events)})


def embed(_: str, body: EmbeddingRequest) -> PreparedRequest:
    """Convert a request to /embedding."""
    request = inputs.embed(
        body.input,
        body.dimensions,
        body.given_truncate,
        normalize=body.embd_normalize == 2,
        input_type=body.input_type,
    )
    return PreparedRequest(request, partial(_embedding_reply, body.embd_normalize))


def _embedding_reply(norm: int, events: Sequence[Event]) -> list[Json]:
    result = Embeddings.collect(events)
    return [
        {"index": index, "embedding": [_normalize(vector, norm)]} | warned(result.warning)
        for index, vector in enumerate(result.vectors)
    ]


def _normalize(vector: list[float], norm: int) -> list[float]:
    """Scale a vector as `embd_normalize` asks. For the 2-norm, the engine has done that already."""
    largest = max(map(abs, vector))
    if norm in (-1, 2) or not largest:
        return vector
    length = sum(abs(value / largest) ** norm for value in vector) ** (1 / norm) if norm else 1 / _INT16_SCALE
    return [value / largest / length for value in vector]


def rerank(model: str, body: RerankRequest) -> PreparedRequest:
    """Convert a request to /rerank. The reply is that of /v1/rerank, or that of Text Embeddings Inference."""
    prepared = openai.translate(model, body)
    return PreparedRequest(prepared.request, partial(_tei_rerank_reply, body)) if body.as_tei else prepared


def _tei_rerank_reply(body: RerankRequest, events: Sequence[Event]) -> list[Json]:
    ranking, texts = Ranking.collect(events), body.texts
    return [
        {"index": ranked.index, "score": ranked.score}
        | ({"text": texts[ranked.index]} if body.return_text else {})
        | warned(ranking.warning)
        for ranked in ranking.results[: body.top_n]
    ]
