"""Adapters that send one kind of request through every entrypoint: a user's message, with Corral's option names."""

import asyncio
import io
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field

import corral
from corral.compat import LlamaCppInferenceEngine
from corral.compat.pipe import Pipe


def user(text):
    return [{"role": "user", "content": text}]


def rendered(text):
    """Return the raw prompt that a tiny model's template makes of a user's message."""
    return f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"


def at(value, path):
    """Return the value at a dotted path such as `choices.0.text`, or None if there is none."""
    for key in path.split("."):
        match value:
            case [*items] if int(key) < len(items):
                value = items[int(key)]
            case dict():
                value = value.get(key)
            case _:
                return None
    return value


class RefusedError(Exception):
    """An entrypoint refused the request. Over HTTP, `response` is its reply."""

    def __init__(self, message, response=None):
        super().__init__(message)
        self.response = response


@dataclass(frozen=True)
class Route:
    """An HTTP entrypoint. A place in its replies is given as a path for `at`."""

    path: str
    prompt: Callable[[str], dict]
    text: str
    """The place of the text in a whole reply."""
    piece: str
    """The place of the text in a chunk."""
    length_finish: tuple[str, str]
    """The place and the value that show that the token limit ended the reply."""
    error: str = "error.message"
    names: dict = field(default_factory=dict)
    """The API's own names for options."""
    envelope: str = ""
    """The field that holds the options, if they are not at the top level."""
    stream_path: str = ""
    schema: Callable[[dict], dict] = lambda schema: {"json_schema": schema}

    def request(self, text, *, model="dense", stream=False, json_schema=None, fields=None, **options):
        options = {self.names.get(name, name): value for name, value in options.items()}
        body = {"model": model, "stream": stream, **self.prompt(text), **(fields or {})}
        body |= {self.envelope: options} if self.envelope else options
        path = self.stream_path if stream and self.stream_path else self.path
        return path, body | (self.schema(json_schema) if json_schema else {})

    def post(self, http, text, **options):
        path, body = self.request(text, **options)
        response = http.post(path, json=body)
        if response.is_error:
            raise RefusedError(at(response.json(), self.error), response)
        return response

    def ask(self, http, text, stream=False, **options):
        response = self.post(http, text, stream=stream, **options)
        if not stream:
            return at(response.json(), self.text) or ""
        # Split at every one of Unicode's line breaks, as the least careful clients do.
        lines = [line.removeprefix("data: ") for line in response.text.splitlines()]
        pieces = [at(json.loads(line), self.piece) for line in lines if line.startswith("{")]
        return "".join(filter(None, pieces))


def _messages(text):
    return {"messages": user(text)}


def _raw(text):
    return {"prompt": rendered(text)}


def _response_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}}


_CHOICE = {"length_finish": ("choices.0.finish_reason", "length"), "schema": _response_format}
_TEXT = {"text": "choices.0.text", "piece": "choices.0.text", **_CHOICE}
_MESSAGE = {"text": "choices.0.message.content", "piece": "choices.0.delta.content", **_CHOICE}
_OLLAMA = {
    "length_finish": ("done_reason", "length"),
    "error": "error",
    "names": {"max_tokens": "num_predict"},
    "envelope": "options",
    "schema": lambda schema: {"format": schema},
}

CHAT_ROUTES = {
    "openai chat": Route(
        "/v1/chat/completions", _messages, names={"max_tokens": "max_completion_tokens"}, **_MESSAGE
    ),
    "responses": Route(
        "/v1/responses",
        lambda text: {"input": text},
        "output.0.content.0.text",
        "delta",
        ("incomplete_details.reason", "max_output_tokens"),
        names={"max_tokens": "max_output_tokens"},
        schema=lambda schema: {"text": {"format": {"type": "json_schema", "name": "a", "schema": schema}}},
    ),
    "anthropic": Route(
        "/v1/messages",
        _messages,
        "content.0.text",
        "delta.text",
        ("stop_reason", "max_tokens"),
        names={"stop": "stop_sequences"},
        schema=lambda schema: {"output_config": {"format": {"type": "json_schema", "schema": schema}}},
    ),
    "ollama chat": Route("/api/chat", _messages, "message.content", "message.content", **_OLLAMA),
    "ollama generate": Route(
        "/api/generate", lambda text: {"prompt": text}, "response", "response", **_OLLAMA
    ),
    "localai chat": Route("/chat/completions", _messages, envelope="x-localai-extensions", **_MESSAGE),
    "localai edits": Route("/v1/edits", lambda text: {"instruction": text}, **_TEXT),
}
ROUTES = CHAT_ROUTES | {
    "openai completions": Route("/v1/completions", _raw, **_TEXT),
    "localai completions": Route("/completions", _raw, **_TEXT),
    "ollama raw": Route(
        "/api/generate", lambda text: _raw(text) | {"raw": True}, "response", "response", **_OLLAMA
    ),
    "kobold": Route(
        "/api/v1/generate",
        _raw,
        "results.0.text",
        "token",
        ("results.0.finish_reason", "length"),
        error="detail.msg",
        names={"max_tokens": "max_length", "stop": "stop_sequence"},
        stream_path="/api/extra/generate/stream",
        schema=lambda schema: {"grammar": schema},
    ),
    "llama-server": Route(
        "/completion",
        _raw,
        "content",
        "content",
        ("stop_type", "limit"),
        names={"max_tokens": "n_predict", "n": "n_cmpl"},
    ),
}


def python(engine, path, text, stream, **options):
    if stream:
        return "".join(delta.text for delta in engine.stream_chat(path, text, **options))
    return engine.chat(path, text, **options).text


def codegate(_, path, text, stream, json_schema=None, **options):
    options |= {"response_format": {"type": "json_object", "schema": json_schema}} if json_schema else {}
    reply = asyncio.run(
        LlamaCppInferenceEngine().chat(path, 2048, messages=user(text), stream=stream, **options)
    )
    if stream:
        return "".join(at(chunk, "choices.0.delta.content") or "" for chunk in reply)
    return at(reply, "choices.0.message.content")


def pipe(engine, path, text, stream, output=None, **options):
    """Send the request through the pipe protocol, which always streams."""
    prompt, output, notes = rendered(text), output or io.BytesIO(), []
    lines = [f".appn${line}".encode() for line in prompt.split("\n")[:-1]]
    Pipe(engine, str(path), corral.Options(**options), output, notes.append).serve([*lines, b".gen$"])
    written = output.getvalue().decode()
    assert written.endswith("\n.done$\n")
    pieces = re.findall(r"^\.app(n?)\$(.*)$", written, re.MULTILINE)
    reply = "".join(piece + "\n" * len(ends_line) for ends_line, piece in pieces)[len(prompt) :]
    if notes and not reply:
        raise RefusedError(*notes)
    return reply


IN_PROCESS = {"python": python, "codegate": codegate, "pipe": pipe}
