"""What the routes of every dialect share."""

import time
from dataclasses import dataclass, field
from typing import Annotated

from fastapi import Depends, HTTPException, Request

from corral.client.async_engine import AsyncEngine
from corral.core.errors import InvalidRequestError


@dataclass
class Service:
    engine: AsyncEngine
    started: float = field(default_factory=time.time)
    ready: bool = False
    """The models named on the command line are loaded."""

    def model(self, name: str | None) -> str:
        """A request that names no model gets the first one served."""
        if name:
            return name
        if not self.engine.loaded:
            raise InvalidRequestError("model is required; GET /v1/models lists the names.")
        return self.engine.loaded[0].name


async def _when_ready(request: Request) -> Service:
    service: Service = request.app.state.service
    if not service.ready:
        raise HTTPException(503, "The models are still loading. Try again shortly.", {"Retry-After": "1"})
    return service


Ready = Annotated[Service, Depends(_when_ready)]
