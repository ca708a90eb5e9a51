"""JSON, whole, in lines or as server-sent events, encoded by msgspec because this is the per-token path."""

import json
from typing import Any

import msgspec

Json = dict[str, Any]
EVENTS, LINES = "text/event-stream", "application/x-ndjson"

# Legal inside JSON strings, but many clients split lines on them.
_LINE_BREAKS = {character.encode(): b"\\u%04x" % ord(character) for character in "\x85\u2028\u2029"}


def encode(body: object) -> bytes:
    try:
        return msgspec.json.encode(body)
    except UnicodeEncodeError:  # A reply echoes a client's text that holds half a surrogate pair.
        return json.dumps(body).encode()


def _on_one_line(body: object) -> bytes:
    data = encode(body)
    if not data.isascii():
        for raw, escaped in _LINE_BREAKS.items():
            data = data.replace(raw, escaped)
    return data


def line(body: object) -> bytes:
    return _on_one_line(body) + b"\n"


def event(body: object) -> bytes:
    return b"data: " + _on_one_line(body) + b"\n\n"


def named_event(body: Json) -> bytes:
    return b"event: %s\n%s" % (body["type"].encode(), event(body))
