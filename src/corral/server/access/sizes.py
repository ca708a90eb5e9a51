"""Checks a request against the limits once it is translated, so that they hold alike in every dialect."""

import json
from collections.abc import Iterator

from corral.config.server import RequestLimits
from corral.core.options import Options
from corral.core.requests import (
    Chat,
    Embed,
    Generate,
    Prompt,
    Render,
    Request,
    Rerank,
    Tokenize,
    Transcribe,
    images_in,
)
from corral.runtime import ipc
from corral.server.errors import OverLimitError

_Measure = tuple[str, int, str]
"""The name of a limit, a count, and what was counted."""


def check_request_size(request: Request, limits: RequestLimits) -> None:
    for limit, count, what in _measures(request):
        if count > (most := getattr(limits, limit)):
            raise OverLimitError(400, f"The request has {count:,} {what}", limit, most)


def _measures(request: Request) -> Iterator[_Measure]:
    prompts: list[Prompt] = []
    media_bytes = 0
    match request:
        case Generate(prompts, options):
            yield "max_prompts", len(prompts) * options.n, "replies to make (prompts times n)"
            yield from _of_options(options)
        case Embed(texts) | Rerank(_, texts):
            yield "max_prompts", len(texts), "texts"
        case Tokenize() | Render():
            prompts = [request.prompt]
        case Transcribe(audio):
            media_bytes = len(audio)
    images = [image for prompt in prompts for image in images_in(prompt)]
    yield "max_images", len(images), "images"
    media_bytes += sum(len(image) for image in images if isinstance(image, str | bytes))
    yield "max_text", len(ipc.pack_input(request)) - media_bytes, "bytes of text"
    for prompt in prompts:
        if isinstance(prompt, Chat):
            yield "max_messages", len(prompt.messages), "messages"
            yield "max_tools", len(prompt.options.tools), "tools"
            for tool in prompt.options.tools:
                yield "max_schema", len(json.dumps(tool.parameters)), "bytes in one tool's parameters"


def _of_options(options: Options) -> Iterator[_Measure]:
    yield "max_stops", len(options.stop), "stop strings"
    yield "max_stop_length", max(map(len, options.stop), default=0), "characters in one stop string"
    for name in ("json_schema", "regex", "choices", "grammar"):
        if constraint := getattr(options, name):
            yield "max_schema", len(json.dumps(constraint)), f"bytes in its {name}"
