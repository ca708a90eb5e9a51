"""The engine as a server's callers share it. Whatever a route asks of it is asked in the caller's name."""

from collections import Counter
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from typing import Any

from msgspec.structs import replace

from corral.catalog import Progress
from corral.client.async_engine import AsyncEngine
from corral.client.base import KeepAlive, Model
from corral.client.streams import Closed
from corral.config.server import RequestLimits
from corral.core.events import Event
from corral.core.model_info import ModelFacts
from corral.core.requests import Generate, Request
from corral.runtime.transport import RequestHandle
from corral.server.context import caller, require_admin
from corral.server.errors import OverLimitError
from corral.server.middleware import limits as sizes


class SharedEngine(AsyncEngine):
    def __init__(self, limits: RequestLimits, *, share_cache: bool = False, **settings: Any) -> None:
        super().__init__(trust_names=False, **settings)
        self._limits, self.shares_cache = limits, share_cache
        self._most_unread = limits.max_unread
        self._queued: Counter[str] = Counter()

    async def load(
        self,
        model: Model,
        *,
        keep_alive: KeepAlive = None,
        progress: Progress | None = None,
        trusted: bool = True,
        **settings: Any,
    ) -> ModelFacts:
        if settings:
            require_admin("Loading a model with settings")
        return await super().load(
            model, keep_alive=keep_alive, progress=progress, trusted=trusted, **settings
        )

    async def unload(self, model: Model) -> bool:
        require_admin("Unloading a model")
        return await super().unload(model)

    def events(
        self, model: Model, request: Request, closed: Closed | None = None, *, keep_alive: KeepAlive = None
    ) -> AsyncGenerator[Event]:
        sizes.check_request_size(request, self._limits)
        request = replace(request, tenant=caller().tenant)
        if isinstance(request, Generate):
            request = replace(request, share_cache=self.shares_cache)
        return super().events(model, request, closed, keep_alive=keep_alive)

    @contextmanager
    def _submitted(self, ticket: RequestHandle, closed: Closed | None = None) -> Iterator[None]:
        if ticket.keep_alive == 0:
            require_admin("keep_alive 0, which unloads the model,")
        tenant, most = caller().tenant, self._limits.max_queue
        ticket.tenant, ticket.may_shorten_stay = tenant, caller().admin
        if self._queued[tenant] >= most:
            raise OverLimitError(429, f"You have {most:,} requests running or waiting", "max_queue", most)
        self._queued[tenant] += 1
        try:
            with super()._submitted(ticket, closed):
                yield
        finally:
            self._queued[tenant] -= 1
