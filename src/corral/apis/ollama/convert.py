"""A body as the internal request."""

import re
import time
from collections.abc import Sequence
from typing import Any

from corral.apis.common.encoding import Json
from corral.apis.common.protocol import image_part
from corral.apis.common.stream import PreparedRequest, warned
from corral.apis.ollama import protocol
from corral.apis.ollama.protocol import (
    DEFAULTS,
    ChatRequest,
    EmbeddingsRequest,
    EmbedRequest,
    GenerateRequest,
    ReplyRequest,
    Turn,
    messages,
    tool,
)
from corral.apis.ollama.stream import ChatWriter, Facts, GenerateWriter, OllamaWriter, nanoseconds
from corral.client import inputs
from corral.client.inputs import conversation
from corral.client.results import Embeddings
from corral.config.chat import ChatOptions
from corral.core.errors import InvalidRequestError
from corral.core.events import Event
from corral.core.model_info import Kind
from corral.core.requests import Chat, Generate, Infill, MultimodalPrompt, Prompt

_IMAGE_MARK = re.compile(r"\[img-(\d{1,9})\]")


def chat(facts: Facts, model: str, body: ChatRequest) -> PreparedRequest:
    options = ChatOptions.from_keywords(
        body.thinking | ({"tools": [*map(tool, body.tools)]} if body.tools else {})
    )
    return _call(Chat(conversation(messages(body.messages)), options), body, ChatWriter(model, body, facts))


def generate(kind: Kind, facts: Facts, model: str, body: GenerateRequest) -> PreparedRequest:
    prompt, writer = _prompt(kind, body), GenerateWriter(model, body, facts)
    if body.system and not isinstance(prompt, Chat):
        writer.warnings.append("This prompt has no place for system, so that was left out.")
    return _call(prompt, body, writer)


def _call(prompt: Prompt, body: ReplyRequest, writer: OllamaWriter) -> PreparedRequest:
    request = Generate([prompt], body.all_options, fallback=DEFAULTS, return_token_ids=writer.tells_context)
    return writer.call(request, stream=body.stream)


def _prompt(kind: Kind, body: GenerateRequest) -> Prompt:
    if body.suffix:
        return Infill(body.prompt, body.suffix)
    if body.raw or (protocol.is_bare(body.template) if body.template else kind != "chat"):
        return MultimodalPrompt([*body.context, *_with_images(body.prompt, body.images)])
    system = [Turn(role="system", content=body.system)] if body.system else []
    return Chat(
        conversation(messages([*system, Turn(role="user", content=body.prompt, images=body.images)])),
        ChatOptions.from_keywords(body.thinking),
        template=protocol.as_jinja(body.template) if body.template else None,
        earlier=body.context,
    )


def _with_images(text: str, images: Sequence[str]) -> list[Any]:
    """An image goes where `[img-N]` marks its place, or else before the text."""
    pieces: list[Any] = _IMAGE_MARK.split(text) if images else [text]
    marked = [*map(int, pieces[1::2])]
    if marked and max(marked) >= len(images):
        raise InvalidRequestError(
            f"The prompt has [img-{max(marked)}], but the last image is [img-{len(images) - 1}]."
        )
    pieces[1::2] = [image_part(images[number]) for number in marked]
    return [
        *(image_part(one) for number, one in enumerate(images) if number not in marked),
        *filter(None, pieces),
    ]


def embed(model: str, body: EmbedRequest) -> PreparedRequest:
    began = time.monotonic()

    def whole(events: Sequence[Event]) -> Json:
        result = Embeddings.collect(events)
        return {
            "model": model,
            "embeddings": result.vectors,
            "total_duration": nanoseconds(time.monotonic() - began),
            "prompt_eval_count": result.usage.prompt_tokens,
        } | warned(result.warning, body.options.unapplied)

    return PreparedRequest(inputs.embed(body.input, body.dimensions or None, body.truncate), whole)


def embed_unnormalized(_: str, body: EmbeddingsRequest) -> PreparedRequest:
    def whole(events: Sequence[Event]) -> Json:
        result = Embeddings.collect(events)
        return {"embedding": result.vectors[0]} | warned(result.warning, body.options.unapplied)

    return PreparedRequest(inputs.embed(body.prompt, None, truncate=True, normalize=False), whole)
