"""What a server tells about its health and its work."""

import time

from fastapi import APIRouter, Response

from corral.server.middleware import caller
from corral.server.sse import json_response
from corral.server.state import Ready, ReadyOrNot

router = APIRouter()


@router.get("/health")
@router.get("/v1/health")
async def health(_: Ready) -> dict[str, str]:
    """200 once the models named on the command line are loaded, and 503 until then."""
    return {"status": "ok"}


@router.get("/metrics", response_class=Response)
async def metrics(service: ReadyOrNot) -> Response:
    """In Prometheus's text format."""
    return Response(await service.monitor.metrics.text(), media_type="text/plain; version=0.0.4")


@router.get("/corral/activity")
async def activity(service: ReadyOrNot) -> Response:
    """The last five minutes of speed, queue and pool, and the caller's last requests."""
    samples, requests = service.monitor.timeline.samples(), service.monitor.recent.rows(caller())
    return json_response({"now": time.time(), "samples": samples, "requests": requests})
