"""What a server tells about its work. Both routes answer while it starts, too."""

import time

from fastapi import APIRouter, Request, Response

from corral.server import wire
from corral.server.access import caller
from corral.server.service import Service

router = APIRouter()


@router.get("/metrics", response_class=Response)
async def metrics(request: Request) -> Response:
    """In Prometheus's text format."""
    service: Service = request.app.state.service
    return Response(await service.monitor.metrics.text(), media_type="text/plain; version=0.0.4")


@router.get("/corral/activity")
async def activity(request: Request) -> Response:
    """The last five minutes of speed, queue and pool, and the caller's last requests."""
    service: Service = request.app.state.service
    samples, requests = service.monitor.timeline.samples(), service.monitor.recent.rows(caller())
    return wire.json_response({"now": time.time(), "samples": samples, "requests": requests})
