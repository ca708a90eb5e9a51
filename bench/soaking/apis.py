"""The APIs that the soak test uses: how each takes a prompt, and where its reply holds the text."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]


@dataclass(frozen=True)
class Api:
    """One generation route, with the shapes of its request and its reply."""

    path: str
    body: Callable[[str], Json]
    """Makes the request's body from a prompt."""
    reply_text: Callable[[Json], str]
    frame_text: Callable[[Json], str | None]
    last_frame: str
    """Text that only a complete stream holds."""
    stream_path: str | None = None
    nests_options: bool = False
    """Whether sampling options go under `options`, as Ollama's do."""

    def route(self, *, stream: bool) -> str:
        return self.stream_path if stream and self.stream_path else self.path

    def text(self, reply: str, *, streamed: bool) -> str | None:
        """Return the generated text in a response's body, or None if the stream is incomplete."""
        if not streamed:
            return self.reply_text(json.loads(reply))
        lines = (line.removeprefix("data: ") for line in reply.splitlines())
        frames = (json.loads(line) for line in lines if line.startswith("{"))
        return "".join(self.frame_text(frame) or "" for frame in frames) if self.last_frame in reply else None


def _chat(prompt: str) -> Json:
    return {"messages": [{"role": "user", "content": prompt}]}


APIS = [
    Api(
        "/v1/chat/completions",
        _chat,
        lambda reply: reply["choices"][0]["message"]["content"],
        lambda frame: frame["choices"][0]["delta"].get("content"),
        "[DONE]",
    ),
    Api(
        "/v1/completions",
        lambda prompt: {"prompt": prompt, "max_tokens": 200},
        lambda reply: reply["choices"][0]["text"],
        lambda frame: frame["choices"][0]["text"],
        "[DONE]",
    ),
    Api(
        "/v1/responses",
        lambda prompt: {"input": prompt, "store": False},
        lambda reply: reply["output"][0]["content"][0]["text"],
        lambda frame: frame.get("delta"),
        "response.completed",
    ),
    Api(
        "/v1/messages",
        lambda prompt: _chat(prompt) | {"max_tokens": 200},
        lambda reply: reply["content"][0]["text"],
        lambda frame: frame.get("delta", {}).get("text"),
        "message_stop",
    ),
    Api(
        "/api/chat",
        _chat,
        lambda reply: reply["message"]["content"],
        lambda frame: frame["message"]["content"],
        '"done":true',
        nests_options=True,
    ),
    Api(
        "/completion",
        lambda prompt: {"prompt": prompt},
        lambda reply: reply["content"],
        lambda frame: frame["content"],
        '"stop":true',
    ),
    Api(
        "/api/v1/generate",
        lambda prompt: {"prompt": prompt, "max_length": 200},
        lambda reply: reply["results"][0]["text"],
        lambda frame: frame["token"],
        '"finish_reason":"stop"',
        "/api/extra/generate/stream",
    ),
]
