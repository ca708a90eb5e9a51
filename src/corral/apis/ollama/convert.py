"""Converts Ollama's requests to Corral's."""

import re
import time
from collections.abc import Sequence
from typing import Any

from corral.apis.common.encoding import Json
from corral.apis.common.protocol import image_part
from corral.apis.common.stream import PreparedRequest, warned
from corral.apis.ollama.protocol import (
    ChatRequest,
    EmbeddingsRequest,
    EmbedRequest,
    GenerateRequest,
    ReplyRequest,
    Turn,
    is_bare,
)
from corral.apis.ollama.stream import ChatWriter, GenerateWriter, GetFacts, OllamaWriter, nanoseconds
from corral.catalog.templates import ollama
from corral.catalog.templates.go import GoTemplate
from corral.client import inputs
from corral.client.results import Embeddings
from corral.config.chat import ChatOptions
from corral.config.options import Options
from corral.core.errors import InvalidRequestError, ModelError
from corral.core.events import Event
from corral.core.model_info import Kind
from corral.core.requests import Chat, Generate, Infill, MultimodalPrompt, Prompt

_DEFAULTS = Options(top_p=0.9, min_p=0, n_keep=4, truncate=True)
"""Ollama's defaults, where they differ from Corral's."""

_IMAGE_MARKER = re.compile(r"\[img-(\d{1,9})\]")


def chat(get_facts: GetFacts, model: str, body: ChatRequest) -> PreparedRequest:
    """Convert a request to /api/chat."""
    keywords = body.reasoning_options
    if body.tools:
        keywords["tools"] = [_repair_tool(tool) for tool in body.tools]
    options = ChatOptions.from_keywords(keywords)
    prompt = Chat(inputs.conversation(_chat_messages(body.messages)), options)
    return _prepare(prompt, body, ChatWriter(model, body, get_facts))


def generate(kind: Kind, get_facts: GetFacts, model: str, body: GenerateRequest) -> PreparedRequest:
    """Convert a request to /api/generate, for a model of this `kind`."""
    prompt, writer = _prompt(kind, body), GenerateWriter(model, body, get_facts)
    if body.system and not isinstance(prompt, Chat):
        writer.warnings.append("This prompt has no place for system, so that was left out.")
    return _prepare(prompt, body, writer)


def embed(model: str, body: EmbedRequest) -> PreparedRequest:
    """Convert a request to /api/embed."""
    start_time = time.monotonic()

    def whole(events: Sequence[Event]) -> Json:
        result = Embeddings.collect(events)
        return {
            "model": model,
            "embeddings": result.vectors,
            "total_duration": nanoseconds(time.monotonic() - start_time),
            "prompt_eval_count": result.usage.prompt_tokens,
        } | warned(result.warning, body.options.warning)

    request = inputs.embed(
        body.input,
        body.dimensions or None,
        body.given_truncate,
        truncate_fallback=True,
        input_type=body.input_type,
    )
    return PreparedRequest(request, whole)


def embed_unnormalized(_: str, body: EmbeddingsRequest) -> PreparedRequest:
    """Convert a request to the older /api/embeddings."""

    def whole(events: Sequence[Event]) -> Json:
        result = Embeddings.collect(events)
        return {"embedding": result.vectors[0]} | warned(result.warning, body.options.warning)

    request = inputs.embed(body.prompt, None, None, normalize=False, truncate_fallback=True)
    return PreparedRequest(request, whole)


def _prepare(prompt: Prompt, body: ReplyRequest, writer: OllamaWriter) -> PreparedRequest:
    request = Generate(
        [prompt], body.all_options, fallback=_DEFAULTS, return_token_ids=writer.returns_context
    )
    return writer.prepare(request, stream=body.stream)


def _prompt(kind: Kind, body: GenerateRequest) -> Prompt:
    """Build the prompt of /api/generate: an infill, raw text, or one chat turn in a template."""
    if body.suffix:
        return Infill(body.prompt, body.suffix)
    if body.raw or (is_bare(body.template) if body.template else kind != "chat"):
        return MultimodalPrompt([*body.context, *_with_images(body.prompt, body.images)])
    system = [Turn(role="system", content=body.system)] if body.system else []
    user = Turn(role="user", content=body.prompt, images=body.images)
    return Chat(
        inputs.conversation(_chat_messages([*system, user])),
        ChatOptions.from_keywords(body.reasoning_options),
        template=go_template_to_jinja(body.template) if body.template else None,
        earlier=body.context,
    )


def go_template_to_jinja(template: str) -> str:
    """Convert a client's Go template to Jinja. The caller must have checked that the client is an admin."""
    try:
        return ollama.chat(GoTemplate(template, "template"))
    except ModelError as error:
        raise InvalidRequestError(str(error)) from None


def _with_images(text: str, images: Sequence[str]) -> list[Any]:
    """Split a raw prompt into parts. An image goes where `[img-N]` marks its place, or else before the text."""
    pieces: list[Any] = _IMAGE_MARKER.split(text) if images else [text]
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


def _chat_messages(turns: Sequence[Turn]) -> list[Json]:
    """Convert Ollama's messages to Corral's.

    A tool result without a call id answers the first open call of the tool that it names.
    """
    ids = {turn.tool_call_id for turn in turns if turn.tool_call_id}
    return [
        {
            "role": turn.role.lower(),
            "content": [*map(image_part, turn.images), turn.content],
            "reasoning_content": turn.thinking,
            "tool_calls": [
                {"id": call.id if call.id in ids else call.function.name, "function": dict(call.function)}
                for call in turn.tool_calls
            ],
            "tool_call_id": turn.tool_call_id or turn.tool_name or None,
        }
        for turn in turns
    ]


def _repair_tool(given: Json) -> Json:
    """Repair a tool's schema. Ollama's Python client writes a union as `"integer, string"`, which is invalid."""
    match given:
        case {"function": {"parameters": {"properties": dict(properties)} as parameters} as function}:
            repaired = {name: _split_union_type(schema) for name, schema in properties.items()}
            return given | {"function": {**function, "parameters": {**parameters, "properties": repaired}}}
    return given


def _split_union_type(schema: object) -> object:
    if isinstance(schema, dict) and isinstance(types := schema.get("type"), str) and "," in types:
        return schema | {"type": sorted(name.strip() for name in types.split(","))}
    return schema
