"""Builds HTTP responses: whole JSON bodies, and streams of server-sent events or JSON lines."""

from collections.abc import AsyncIterator, Mapping

from fastapi.responses import Response, StreamingResponse

from corral.apis.common.encoding import EVENTS, encode


def json_response(body: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(encode(body), status, headers, "application/json")


def event_stream(events: AsyncIterator[bytes], media_type: str = EVENTS) -> Response:
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(events, headers=headers, media_type=media_type)
