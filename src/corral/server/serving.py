"""Runs an HTTP request on the engine, in its caller's name and within its caller's limits.

Every route reaches models through a `Serving`, so none can forget the tenant, a limit or the trace.
"""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import aclosing, contextmanager
from functools import partial
from typing import Annotated, Any, TypeVar

import fastapi
from fastapi import Depends, Response
from msgspec.structs import replace

from corral.apis.common.errors import RETRY_SHORTLY, HttpError
from corral.apis.common.protocol import ApiRequest, GenerationRequest
from corral.apis.common.stream import PreparedRequest
from corral.apis.responses.store import TenantStore
from corral.catalog import ModelFile, Progress
from corral.catalog.hub.workspaces import OnWait
from corral.client.base import BaseEngine
from corral.core.errors import InvalidRequestError
from corral.core.events import Event
from corral.core.model_info import Forecast, ModelFacts
from corral.core.requests import Generate, Request
from corral.runtime.resolver import ResolvedModel
from corral.runtime.transport import RequestContext, RetryableError
from corral.server.abort import AbortRegistry, Interceptor
from corral.server.caller import Caller
from corral.server.errors import OverLimitError
from corral.server.large_bodies import LARGE_BYTES
from corral.server.middleware.limits import check_request_size
from corral.server.observability.trace import Span, Trace
from corral.server.sse import event_stream, json_response
from corral.server.state import AppState

Body = TypeVar("Body", bound=ApiRequest)
T = TypeVar("T")

_MANY_EVENTS = 4096


class Serving:
    """What a route works with: the server's state, bound to the caller and the trace of one HTTP request."""

    def __init__(self, state: AppState, caller: Caller, trace: Trace) -> None:
        self.state, self.caller = state, caller
        self._trace = trace
        self._may_retry = True
        self._is_large = trace.body_bytes >= LARGE_BYTES

    async def answer(
        self,
        body: Body,
        convert: Callable[[str, Body], PreparedRequest],
        interceptor: Interceptor | None = None,
    ) -> Response:
        """Convert a request body, run it, and write the reply whole or as a stream.

        `convert` is given the model's name and the body. An `interceptor` may end a generation early.
        """
        self._is_large |= body.names_stored_input
        try:
            return await self._answer(body, convert, interceptor)
        except RetryableError:
            # No response has begun, so the client has seen nothing. There is no third try, since the request itself
            # may be what brings replicas down.
            self._may_retry = False
            return await self._answer(body, convert, interceptor)

    async def _answer(
        self, body: Body, convert: Callable[[str, Body], PreparedRequest], interceptor: Interceptor | None
    ) -> Response:
        model = self.model_name(body.model)
        prepared = await self._aside_if_large(partial(convert, model, body))
        request, start = prepared.request, partial(self.events, model, keep_alive=body.keep_alive)
        if isinstance(request, Generate):
            request = await self._with_server_options(model, request, body)
        events = (
            interceptor(start, request) if interceptor and isinstance(request, Generate) else start(request)
        )
        if not prepared.writer:
            every = [event async for event in events]
            self._is_large |= len(every) >= _MANY_EVENTS
            return await self._aside_if_large(lambda: json_response(prepared.whole(every)))
        started = await anext(events)  # A bad request raises here, while it can still get its status.
        return event_stream(prepared.writer.frames(started, events), prepared.writer.media_type)

    async def _aside_if_large(self, work: Callable[[], T]) -> T:
        """Do work whose time grows with the body or the reply, and keep it off the event loop if that is large."""
        return await self.state.aside(self.caller.tenant, work) if self._is_large else work()

    async def _with_server_options(self, model: str, request: Generate, body: ApiRequest) -> Generate:
        """Apply `cache_prompt`, which every API takes, and the LoRA scales that an admin has set for the model."""
        if isinstance(body, GenerationRequest) and not body.cache_prompt:
            request = replace(request, use_prefix_cache=False, offloadable=False)
        if self.state.adapters and not request.options.adapters:
            scales = self.state.adapters.get((await self.find(model)).name)
            if scales:
                request = replace(request, options=request.options.model_copy(update={"adapters": scales}))
        return request

    async def events(
        self,
        model: str,
        request: Request,
        abort: Future[None] | None = None,
        *,
        keep_alive: float | None = None,
    ) -> AsyncGenerator[Event]:
        """Run a request, and yield its events. Cancelling `abort` ends it early with a `Done`."""
        self._trace.requests.append(request)
        await self._aside_if_large(partial(check_request_size, request, self.state.limits))
        with self._admitted(await self.find(model), keep_alive, abort) as context:
            events = self.state.engine.events(model, request, keep_alive=keep_alive, request_context=context)
            async with aclosing(events):
                async for event in events:
                    yield event

    async def run(self, model: str, request: Request, *, keep_alive: float | None = None) -> list[Event]:
        """Run a request, and return all its events."""
        return [event async for event in self.events(model, request, keep_alive=keep_alive)]

    async def load(
        self,
        model: str,
        settings: Mapping[str, Any] | None = None,
        *,
        keep_alive: float | None = None,
        progress: Progress | None = None,
        reset: bool = False,
        save: bool = False,
    ) -> ModelFacts:
        """Load a model. Only an admin may give it settings, or reset or save them."""
        if settings or reset or save:
            self.check_model_change("Loading a model with settings")
        engine = self.state.engine
        with self._admitted(await engine.find(model, progress=progress), keep_alive) as context:
            return await engine.load(
                model,
                keep_alive=keep_alive,
                progress=progress,
                reset=reset,
                save=save,
                trusted=False,
                request_context=context,
                **(settings or {}),
            )

    async def estimate(self, model: str, settings: Mapping[str, Any], *, reset: bool) -> Forecast:
        """Work out what a load with these settings would take."""
        return await self.state.engine.estimate(model, reset=reset, trusted=False, **settings)

    async def unload(self, model: str) -> bool:
        """Unload a model, if the caller is an admin. Return whether it was loaded."""
        self.check_model_change("Unloading a model")
        return await self.state.engine.unload(model)

    async def remove(self, own_name: str, on_wait: OnWait = None) -> int:
        """Unload and delete a stored model, and return the bytes freed. `on_wait` is that of `Catalog.removal`."""
        self.check_model_change("Removing a model")
        engine = self.state.engine
        delete = await asyncio.to_thread(engine.catalog.removal, own_name, on_wait)
        await engine.unload(own_name)
        freed_bytes = await asyncio.to_thread(delete)
        engine.resolver.forget(own_name)
        self.state.pulls.forget(own_name)
        await engine.unload(own_name)  # Any request that came meanwhile has loaded it again.
        return freed_bytes

    @property
    def may_change_models(self) -> bool:
        """Whether `check_model_change` lets this caller pass."""
        return self.caller.admin and not self.state.why_models_are_fixed

    def check_model_change(self, action: str) -> None:
        """Refuse `action`, which changes the models for every client, unless this caller may do that."""
        if reason := self.state.why_models_are_fixed:
            raise HttpError(409, reason, "model_is_fixed")
        self.caller.require_admin(action)

    @contextmanager
    def _admitted(
        self, model: ModelFile, keep_alive: float | None, abort: Future[None] | None = None
    ) -> Iterator[RequestContext]:
        """Hold a place in the tenant's queue for one call to a model, and make that call's context."""
        state, tenant = self.state, self.caller.tenant
        self._trace.spans.append(span := Span(model.name))
        if keep_alive == 0:
            self.check_model_change("keep_alive 0, which unloads the model,")
        if state.in_flight[tenant] >= (most := state.limits.max_queue):
            raise OverLimitError(429, f"You have {most:,} requests running or waiting", "max_queue", most)
        state.monitor.timeline.wake()
        state.in_flight[tenant] += 1
        try:
            yield RequestContext(
                tenant=tenant,
                share_cache=state.share_cache,
                admin=self.caller.admin,
                max_unread=state.limits.max_unread,
                may_retry=self._may_retry,
                is_large=self._is_large,
                abort=abort,
                on_events=span.observe,
            )
        finally:
            state.in_flight[tenant] -= 1

    @property
    def engine(self) -> BaseEngine:
        """The engine, for its catalog and its status. This type has no method that runs a request."""
        return self.state.engine

    @property
    def generations(self) -> AbortRegistry:
        """The generations that the caller may poll and abort."""
        return self.state.generations[self.caller.tenant]

    @property
    def stored_responses(self) -> TenantStore:
        """The responses that the caller has stored through the Responses API."""
        return self.state.responses.for_tenant(self.caller.tenant)

    def model_name(self, given: str | None) -> str:
        """Return the name that a request gave, or else that of the default model."""
        if model := given or self.engine.default_model:
            return model
        raise InvalidRequestError("model is required; GET /v1/models lists the names.")

    async def find(self, model: str) -> ModelFile:
        """Resolve a model's name, without loading it."""
        return await self.state.engine.find(model)

    async def resolve(self, model: str) -> ResolvedModel:
        """Like `find`, but with the settings that the model is loaded with, or would be."""
        return await self.state.engine.resolve(model)

    def loaded_facts(self, own_name: str) -> ModelFacts | None:
        """Describe the model that has this name of its own, if it is loaded."""
        newest_first = reversed(self.engine.status())  # An older worker may be finishing its requests.
        workers = (one for one in newest_first if own_name in (one.name, *one.other_names))
        return next((one.facts for one in workers if one.facts), None)

    async def facts(self, model: str) -> ModelFacts:
        """Describe a model, and load it if need be. Clients keep asking, so asking does not keep a model loaded."""
        return self.loaded_facts((await self.find(model)).name) or await self.load(model)


async def _serving(request: fastapi.Request) -> Serving:
    return Serving(request.app.state.corral, request.scope["caller"], request.scope["trace"])


async def _serving_when_ready(request: fastapi.Request) -> Serving:
    serving = await _serving(request)
    if failure := serving.state.failure:
        raise HttpError(503, failure)
    if not serving.state.ready:
        raise HttpError(503, "The models are still loading. Try again shortly.", headers=RETRY_SHORTLY)
    return serving


async def _check_model_change(request: fastapi.Request) -> None:
    (await _serving(request)).check_model_change("Changing models")


Ready = Annotated[Serving, Depends(_serving_when_ready)]
"""The `Serving` of a route that answers 503 while the server starts."""
ReadyOrNot = Annotated[Serving, Depends(_serving)]
"""The `Serving` of a route that answers while the server starts, too."""
Admin = Depends(_check_model_change)
"""The dependency of a route that changes the models for every client."""
