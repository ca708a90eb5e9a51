"""A checked body as the internal request, with the way to write its reply."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from corral.apis.common.encoding import Json
from corral.apis.common.protocol import image_part
from corral.apis.common.stream import PreparedRequest, warned
from corral.apis.llamaserver.protocol import (
    DEFAULTS,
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

_LARGEST_INT16 = 32760


def generate(model: str, body: CompletionRequest | InfillRequest, *, defaults: Options) -> PreparedRequest:
    """`defaults` are the model's, which the reply reports."""
    options = body.options
    request = Generate(_prompts(body), options, fallback=DEFAULTS, return_token_ids=True)
    return LlamaServerWriter(model, body, options.over(defaults)).call(request, stream=body.stream)


def _prompts(body: CompletionRequest | InfillRequest) -> list[Prompt]:
    if isinstance(body, CompletionRequest):
        return [MultimodalPrompt(_parts(prompt)) for prompt in body.prompts]
    files = [(file.filename, file.text) for file in body.input_extra]
    return [Infill(body.input_prefix + body.prompt, body.input_suffix, files)]


def _parts(prompt: OnePrompt) -> list[str | int | dict[str, Any]]:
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
    return PreparedRequest(
        Tokenize(body.content, body.add_special, body.parse_special, body.with_pieces), _tokens
    )


def _tokens(events: Sequence[Event]) -> Json:
    found = next(event for event in events if isinstance(event, Tokenized))
    pairs = zip(found.tokens, found.pieces, strict=False)
    return {"tokens": [{"id": token, "piece": _readable(piece)} for token, piece in pairs] or found.tokens}


def _readable(piece: bytes) -> str | list[int]:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)


def detokenize(_: str, body: DetokenizeRequest) -> PreparedRequest:
    return PreparedRequest(inputs.detokenize(body.tokens), lambda events: {"content": collect_text(events)})


def apply_template(_: str, body: ChatCompletionRequest) -> PreparedRequest:
    return PreparedRequest(Render(body.chat), lambda events: {"prompt": collect_text(events)})


def embed(_: str, body: EmbeddingRequest) -> PreparedRequest:
    request = inputs.embed(body.input, body.dimensions, body.truncate, normalize=body.embd_normalize == 2)
    return PreparedRequest(request, partial(_embeddings, body.embd_normalize))


def _embeddings(norm: int, events: Sequence[Event]) -> list[Json]:
    result = Embeddings.collect(events)
    return [
        {"index": index, "embedding": [_scaled(vector, norm)]} | warned(result.warning)
        for index, vector in enumerate(result.vectors)
    ]


def _scaled(vector: list[float], norm: int) -> list[float]:
    largest = max(map(abs, vector))
    if norm in (-1, 2) or not largest:
        return vector
    length = (
        sum(abs(value / largest) ** norm for value in vector) ** (1 / norm) if norm else 1 / _LARGEST_INT16
    )
    return [value / largest / length for value in vector]


def rerank(model: str, body: RerankRequest) -> PreparedRequest:
    call = openai.translate(model, body)
    return PreparedRequest(call.request, partial(_scores, body)) if body.as_tei else call


def _scores(body: RerankRequest, events: Sequence[Event]) -> list[Json]:
    ranking, texts = Ranking.collect(events), body.texts
    return [
        {"index": ranked.index, "score": ranked.score}
        | ({"text": texts[ranked.index]} if body.return_text else {})
        | warned(ranking.warning)
        for ranked in ranking.results[: body.top_n]
    ]
