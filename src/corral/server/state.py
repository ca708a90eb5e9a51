"""What the routes of every dialect share."""

import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, TypeVar

from fastapi import Depends, Request, Response
from msgspec.structs import replace

from corral.apis.common.errors import RETRY_SHORTLY, HttpError
from corral.apis.common.protocol import ApiRequest, GenerationRequest
from corral.apis.common.stream import PreparedRequest
from corral.apis.responses.store import ResponseStore, TenantStore
from corral.client.async_engine import AsyncEngine
from corral.config.options import AdapterScale
from corral.core.errors import InvalidRequestError
from corral.core.events import Event
from corral.core.model_info import ModelFacts
from corral.core.requests import Generate
from corral.core.requests import Request as Work
from corral.server.abort import AbortRegistry, Watch
from corral.server.context import require_admin
from corral.server.middleware import AccessPolicy, caller
from corral.server.observability import Monitor
from corral.server.sse import event_stream, json_response

Asked = TypeVar("Asked", bound=ApiRequest)


@dataclass
class AppState:
    engine: AsyncEngine
    policy: AccessPolicy
    monitor: Monitor
    started: float = field(default_factory=time.time)
    ready: bool = False
    """The models named on the command line are loaded."""
    adapters: dict[str, tuple[AdapterScale, ...]] = field(default_factory=dict)
    """By a model's own name: the scales for a request that gives none."""
    _responses: ResponseStore = field(default_factory=ResponseStore)
    _runs: defaultdict[str, AbortRegistry] = field(default_factory=lambda: defaultdict(AbortRegistry))

    @property
    def runs(self) -> AbortRegistry:
        """What the caller may poll and abort."""
        return self._runs[caller().tenant]

    @property
    def shelf(self) -> TenantStore:
        """The caller's stored responses."""
        return self._responses.shelf(caller().tenant)

    def model(self, name: str | None) -> str:
        if model := name or self.engine.default_model:
            return model
        raise InvalidRequestError("model is required; GET /v1/models lists the names.")

    def check_model_change(self) -> None:
        require_admin("Changing models")

    def loaded_facts(self, own_name: str) -> ModelFacts | None:
        workers = (one for one in self.engine.status() if own_name in (one.name, *one.other_names))
        return next((one.facts for one in workers if one.facts), None)

    async def facts(self, model: str) -> ModelFacts:
        """Clients keep asking, which must not keep a model loaded. One that is not, is loaded."""
        file = await self.engine.find(model)
        return self.loaded_facts(file.name) or await self.engine.load(model, trusted=False)

    async def answer(
        self, body: Asked, translate: Callable[[str, Asked], PreparedRequest], watch: Watch | None = None
    ) -> Response:
        """`translate` is given the model's name and the body."""
        model = self.model(body.model)
        call = translate(model, body)
        events = await self._events(model, call.request, body, watch)
        if not call.streamer:
            return json_response(call.whole([event async for event in events]))
        started = await anext(events)  # A bad request raises here, while it can still get its status.
        return event_stream(call.streamer.frames(started, events), call.streamer.media_type)

    async def _events(
        self, model: str, work: Work, body: ApiRequest, watch: Watch | None
    ) -> AsyncGenerator[Event]:
        start = partial(self.engine.events, model, keep_alive=body.keep_alive)
        if not isinstance(work, Generate):
            return start(work)
        if isinstance(body, GenerationRequest) and not body.cache_prompt:
            work = replace(work, use_prefix_cache=False, offloadable=False)
        if self.adapters and not work.options.adapters:
            scales = self.adapters.get((await self.engine.find(model)).name)
            if scales:
                work = replace(work, options=work.options.model_copy(update={"adapters": scales}))
        return watch(start, work) if watch else start(work)


async def _at_any_time(request: Request) -> AppState:
    service: AppState = request.app.state.service
    return service


async def _when_ready(request: Request) -> AppState:
    service = await _at_any_time(request)
    if not service.ready:
        raise HttpError(503, "The models are still loading. Try again shortly.", headers=RETRY_SHORTLY)
    return service


Ready = Annotated[AppState, Depends(_when_ready)]
ReadyOrNot = Annotated[AppState, Depends(_at_any_time)]
"""For a route that answers while the server starts, too."""
