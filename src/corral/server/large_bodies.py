"""Parses and validates a large request body on a thread, so that the event loop goes on serving the others.

Its lists are counted first, since validating an item takes far longer than parsing it.
"""

import json
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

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
        # The parser is written in C, and lets other threads run only while it calls a hook.
        return json.loads(data, object_hook=lambda value: value)
    except json.JSONDecodeError as error:
        raise HttpError(400, f"The body is not valid JSON: {error.msg} at character {error.pos}.") from None
    except ValueError:  # It is not Unicode, or holds a number of thousands of digits.
        raise HttpError(400, "There was an error parsing the body") from None
