"""The state that a server keeps between requests."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import TypeVar

from corral.apis.responses.store import ResponseStore
from corral.client.async_engine import AsyncEngine
from corral.config.options import AdapterScale
from corral.config.server import AuthConfig, LogConfig, RequestLimits
from corral.core.model_info import ModelFacts
from corral.server.abort import AbortRegistry
from corral.server.middleware.auth import AccessPolicy
from corral.server.observability.requests import Monitor
from corral.server.pulls import Pulls

T = TypeVar("T")


class AppState:
    """The engine, the access policy and the monitor of one server, and what its APIs remember."""

    def __init__(
        self, engine: AsyncEngine, *, host: str, auth: AuthConfig, limits: RequestLimits, logs: LogConfig
    ) -> None:
        """The engine must not trust names, since they come from clients. `host` is the address to listen on."""
        self.engine = engine
        self.limits = limits
        self.share_cache = auth.share_cache
        self.policy = AccessPolicy(auth, limits, host, engine.catalog.home)
        self.monitor = Monitor(engine.transport, logs, share_cache=auth.share_cache)
        self.started = time.time()
        self.ready = False
        """Whether the models named on the command line are loaded."""
        self.failure: str | None = None
        """Why the server cannot go on, once one of its threads has died."""
        self.why_models_are_fixed: str | None = None
        """Set in a cluster, where no client, not even an admin, may change what is loaded."""
        self.adapters: dict[str, tuple[AdapterScale, ...]] = {}
        """The LoRA scales for a request that gives none, by the model's own name."""
        self.pulls = Pulls(engine)
        self.described: dict[str, tuple[str, ModelFacts]] = {}
        """The facts that /props last gave of each model, with the key of the files and settings that they hold for."""
        self.responses = ResponseStore()
        self.generations: defaultdict[str, AbortRegistry] = defaultdict(AbortRegistry)
        """The generations that can be polled and aborted, by tenant."""
        self.in_flight: Counter[str] = Counter()
        """The number of requests that are running or waiting, by tenant."""
        self._turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def aside(self, tenant: str, work: Callable[[], T]) -> T:
        """Do long work on a thread. Threads share one core, so each tenant gets one at a time."""
        await (turn := self._turns[tenant]).acquire()

        def end_turn(done: asyncio.Future[T]) -> None:
            turn.release()
            if not done.cancelled():
                done.exception()  # If the client has left, nobody else takes it, and asyncio would log it.

        # A thread cannot be stopped, so the turn lasts as long as the work, even if its client leaves.
        result = asyncio.ensure_future(asyncio.to_thread(work))
        result.add_done_callback(end_turn)
        return await asyncio.shield(result)
