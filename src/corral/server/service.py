"""What the routes of every dialect share."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, TypeVar

from fastapi import Depends, HTTPException, Request, Response

from corral.client.async_engine import AsyncEngine
from corral.core.errors import InvalidRequestError
from corral.server import wire
from corral.server.access import Policy
from corral.server.bodies import Body
from corral.server.calls import Call
from corral.server.responses.store import Store

Asked = TypeVar("Asked", bound=Body)


@dataclass
class Service:
    engine: AsyncEngine
    policy: Policy = field(default_factory=Policy)
    started: float = field(default_factory=time.time)
    ready: bool = False
    """The models named on the command line are loaded."""
    responses: Store = field(default_factory=Store)

    def model(self, name: str | None) -> str:
        if model := name or self.engine.default_model:
            return model
        raise InvalidRequestError("model is required; GET /v1/models lists the names.")

    async def answer(self, body: Asked, translate: Callable[[str, Asked], Call]) -> Response:
        """`translate` is given the model's name and the body."""
        model = self.model(body.model)
        call = translate(model, body)
        events = self.engine.events(model, call.request, keep_alive=body.keep_alive)
        if not call.streamer:
            return wire.json_response(call.whole([event async for event in events]))
        started = await anext(events)  # A bad request raises here, while it can still get its status.
        return wire.event_stream(call.streamer.frames(started, events), call.streamer.media_type)


async def _when_ready(request: Request) -> Service:
    service: Service = request.app.state.service
    if not service.ready:
        raise HTTPException(503, "The models are still loading. Try again shortly.", {"Retry-After": "1"})
    return service


Ready = Annotated[Service, Depends(_when_ready)]
