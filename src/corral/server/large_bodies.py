"""Parses and validates a large request body on a thread, so that the event loop goes on serving the others.

Its lists are counted first, since validating an item takes far longer than parsing it.
"""

import json
import re
import secrets
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import Any

import msgspec
from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.params import Form
from fastapi.routing import APIRoute, request_response

from corral.apis.common.errors import HttpError
from corral.config.server import RequestLimits
from corral.server.middleware.limits import check_list_lengths
from corral.server.state import AppState

LARGE_BYTES = 2**16
"""A body below this size takes less time on the event loop than anybody would notice."""

_HUGE_BYTES = 2**24
_COLON = re.compile(rb"\s*:")

_Handler = Callable[[Request], Awaitable[Response]]


def parse_large_bodies_aside(route: APIRoute) -> None:
    """Change a route that takes JSON, so that a large body reaches FastAPI already validated."""
    if route.body_field and not isinstance(route.body_field.field_info, Form):
        route.app = request_response(partial(_handle, route, route.get_route_handler()))


class _ParsedRequest(Request):
    """A request whose body is parsed, and whose bytes have been freed."""

    def __init__(self, request: Request, parsed: Any) -> None:
        super().__init__(request.scope, request.receive)
        self._parsed = parsed

    async def body(self) -> bytes:
        return b"parsed"  # FastAPI only asks whether there is one.

    async def json(self) -> Any:
        return self._parsed


async def _handle(route: APIRoute, handler: _Handler, request: Request) -> Response:
    scope = request.scope
    if scope["trace"].body_bytes < LARGE_BYTES or "json" not in request.headers.get("content-type", ""):
        return await handler(request)
    state: AppState = request.app.state.corral
    chunks = [chunk async for chunk in request.stream()]
    parsed = await state.aside(scope["caller"].tenant, partial(_validated, route, chunks, state.limits))
    return await handler(_ParsedRequest(request, parsed))


def _validated(route: APIRoute, chunks: list[bytes], limits: RequestLimits) -> Any:
    assert route.body_field
    body = _parsed(chunks)
    check_list_lengths(body, limits)
    validated, faults = route.body_field.validate(body, loc=("body",))
    if faults:
        raise RequestValidationError(faults)
    return validated


def _parsed(chunks: list[bytes]) -> Any:
    """Parse JSON, and empty `chunks`."""
    data = b"".join(chunks)
    chunks.clear()
    try:
        return _parse_in_pieces(data) if len(data) > _HUGE_BYTES else json.loads(data, object_hook=_unchanged)
    except json.JSONDecodeError as error:
        place = "" if len(data) > _HUGE_BYTES else f" at character {error.pos}"
        raise HttpError(400, f"The body is not valid JSON: {error.msg}{place}.") from None
    except ValueError:  # It is not Unicode, or holds a number of thousands of digits.
        raise HttpError(400, "There was an error parsing the body") from None


def _unchanged(value: object) -> object:
    """Stand in as a hook. The parser is written in C, and lets other threads run only while it calls one."""
    return value


def _parse_in_pieces(data: bytes) -> Any:
    """Parse each long string, such as an image, on its own, and the rest with a random number in its place.

    The parser first decodes all that it is given in one call, and for one emoji takes four bytes for each character.
    """
    strings: dict[str, str] = {}
    rest, start = [], 0
    for opening, end in _long_strings(data) if json.detect_encoding(data).startswith("utf-8") else ():
        strings[number := f"0.{secrets.randbits(128)}"] = _parse_string(memoryview(data)[opening:end])
        rest += [data[start:opening], f" {number} ".encode()]
        start = end
    whole = b"".join([*rest, data[start:]])
    return json.loads(
        whole, object_hook=_unchanged, parse_float=lambda text: strings.get(text) or float(text)
    )


def _parse_string(quoted: memoryview) -> str:
    try:
        return msgspec.json.decode(
            quoted, type=str
        )  # This makes one copy, where Python's parser needs three.
    except msgspec.DecodeError:  # It refuses half a surrogate pair.
        return str(json.loads(bytes(quoted)))


def _long_strings(data: bytes) -> Iterator[tuple[int, int]]:
    """Yield the start and the end of each string in JSON that is longer than `LARGE_BYTES`, unless it is a key."""
    opening, is_escaped = None, False
    for start in range(0, len(data), LARGE_BYTES):
        chunk = data[start : start + LARGE_BYTES]
        if is_escaped or b"\\" in chunk:
            chunk = (b" " + chunk[1:] if is_escaped else chunk).replace(b"\\\\", b"  ").replace(b'\\"', b"  ")
            is_escaped = chunk.endswith(b"\\")
        if b'"' not in chunk:
            continue
        end = start + chunk.index(b'"') + 1
        if opening is not None and end - opening > LARGE_BYTES and not _COLON.match(data, end):
            yield opening, end
        ends_in_string = (opening is not None) ^ (chunk.count(b'"') % 2 == 1)
        opening = start + chunk.rindex(b'"') if ends_in_string else None
