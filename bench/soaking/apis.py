"""How each dialect asks for a reply that a pattern dictates, and where the reply's text is."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]


@dataclass(frozen=True)
class Dialect:
    path: str
    body: Callable[[str], Json]
    """Given the prompt."""
    whole: Callable[[Json], str]
    piece: Callable[[Json], str | None]
    last_frame: str
    """What only a complete stream holds."""
    stream_path: str | None = None
    nests_options: bool = False

    def route(self, *, stream: bool) -> str:
        return (stream and self.stream_path) or self.path

    def text(self, reply: str, *, streamed: bool) -> str | None:
        """None if the reply is incomplete."""
        if not streamed:
            return self.whole(json.loads(reply))
        lines = (line.removeprefix("data: ") for line in reply.splitlines())
        frames = (json.loads(line) for line in lines if line.startswith("{"))
        return "".join(self.piece(frame) or "" for frame in frames) if self.last_frame in reply else None


def _chat(prompt: str) -> Json:
    return {"messages": [{"role": "user", "content": prompt}]}


DIALECTS = [
    Dialect(
        "/v1/chat/completions",
        _chat,
        lambda reply: reply["choices"][0]["message"]["content"],
        lambda frame: frame["choices"][0]["delta"].get("content"),
        "[DONE]",
    ),
    Dialect(
        "/v1/completions",
        lambda prompt: {"prompt": prompt, "max_tokens": 200},
        lambda reply: reply["choices"][0]["text"],
        lambda frame: frame["choices"][0]["text"],
        "[DONE]",
    ),
    Dialect(
        "/v1/responses",
        lambda prompt: {"input": prompt, "store": False},
        lambda reply: reply["output"][0]["content"][0]["text"],
        lambda frame: frame.get("delta"),
        "response.completed",
    ),
    Dialect(
        "/v1/messages",
        lambda prompt: _chat(prompt) | {"max_tokens": 200},
        lambda reply: reply["content"][0]["text"],
        lambda frame: frame.get("delta", {}).get("text"),
        "message_stop",
    ),
    Dialect(
        "/api/chat",
        _chat,
        lambda reply: reply["message"]["content"],
        lambda frame: frame["message"]["content"],
        '"done":true',
        nests_options=True,
    ),
    Dialect(
        "/completion",
        lambda prompt: {"prompt": prompt},
        lambda reply: reply["content"],
        lambda frame: frame["content"],
        '"stop":true',
    ),
    Dialect(
        "/api/v1/generate",
        lambda prompt: {"prompt": prompt, "max_length": 200},
        lambda reply: reply["results"][0]["text"],
        lambda frame: frame["token"],
        '"finish_reason":"stop"',
        "/api/extra/generate/stream",
    ),
]
