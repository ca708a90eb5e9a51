"""The routes that tell of the server's health and its work."""

import time

from fastapi import APIRouter, Response

from corral.server.serving import Ready, ReadyOrNot
from corral.server.sse import json_response

router = APIRouter()


@router.get("/health")
@router.get("/v1/health")
async def health(_: Ready) -> dict[str, str]:
    """Answer 200 once the models named on the command line are loaded, and 503 until then."""
    return {"status": "ok"}


@router.get("/metrics", response_class=Response)
async def metrics(serving: ReadyOrNot) -> Response:
    """Give the metrics in Prometheus's text format."""
    return Response(await serving.state.monitor.metrics.text(), media_type="text/plain; version=0.0.4")


@router.get("/corral/activity")
async def activity(serving: ReadyOrNot) -> Response:
    """Give the last five minutes of speed, queue and KV cache use, and the caller's last requests."""
    monitor = serving.state.monitor
    return json_response(
        {
            "now": time.time(),
            "samples": monitor.timeline.samples(),
            "uncounted_from": monitor.timeline.uncounted_from,
            "requests": monitor.recent.rows(serving.caller),
        }
    )
