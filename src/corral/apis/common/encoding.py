"""Encodes replies as JSON, JSON lines or server-sent events. This is the per-token path, so it uses msgspec."""

import json
from typing import Any

import msgspec

Json = dict[str, Any]

# The media types of a stream of server-sent events, and of a stream of JSON lines.
EVENTS = "text/event-stream"
LINES = "application/x-ndjson"

# These characters are legal inside JSON strings, but many clients split lines on them, so streams escape them.
_LINE_BREAKS = {character.encode(): b"\\u%04x" % ord(character) for character in "\x85\u2028\u2029"}


def encode(body: object) -> bytes:
    """Encode a whole reply as JSON."""
    try:
        return msgspec.json.encode(body)
    except UnicodeEncodeError:  # A reply echoes a client's text that holds half a surrogate pair.
        return json.dumps(body).encode()


def line(body: object) -> bytes:
    """Encode one line of newline-delimited JSON."""
    return _on_one_line(body) + b"\n"


def event(body: object) -> bytes:
    """Encode a server-sent event that has only data."""
    return b"data: " + _on_one_line(body) + b"\n\n"


def named_event(body: Json) -> bytes:
    """Encode a server-sent event that is named after the body's `type`."""
    return b"event: %s\n%s" % (body["type"].encode(), event(body))


def _on_one_line(body: object) -> bytes:
    data = encode(body)
    if not data.isascii():
        for raw, escaped in _LINE_BREAKS.items():
            data = data.replace(raw, escaped)
    return data
