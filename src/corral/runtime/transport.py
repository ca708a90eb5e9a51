"""The interface between an engine and whatever runs its models: local worker processes, or replicas on Ray."""

import asyncio
import itertools
import logging
import math
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from msgspec.structs import replace

from corral.catalog import Progress, Step
from corral.config.base import ConfigModel
from corral.config.chat import ChatOptions
from corral.config.options import Options
from corral.core import errors
from corral.core.errors import CorralError, WorkerError
from corral.core.events import Event, Failed
from corral.core.model_info import Forecast, ModelFacts
from corral.core.requests import RAW_PROMPTS, Chat, Embed, Generate, Prompt, Render, Request, Rerank, Tokenize
from corral.core.stats import ModelCounters, ModelStatus
from corral.runtime import ipc
from corral.runtime.model_scheduler import PendingRequest
from corral.runtime.resolver import Identity, ResolvedModel

log = logging.getLogger(__name__)

Deliver = Callable[[list[Event]], object]
"""Receives a request's events in batches, on any thread, and must not block. The last event is `Done` or `Failed`."""

_ids = itertools.count()


@dataclass(frozen=True)
class RequestContext:
    """Who a request is made for, and how its caller follows it. A server makes one for each request."""

    tenant: str = ""
    """The tenant whose share of the model, and whose part of the prefix cache, the request uses."""
    share_cache: bool = False
    """Whether tenants use one prefix cache, instead of a part each."""
    admin: bool = True
    """Whether the request's `keep_alive` may shorten the time for which its model stays loaded."""
    max_unread: float = math.inf
    """How many events may lie unread in an `AsyncEngine` before the request is stopped with an error."""
    may_retry: bool = True
    """Whether a transport with several replicas may send the request again after one of them has died."""
    is_large: bool = False
    """Whether an `AsyncEngine` should pack the request on a thread, since that would hold up its event loop."""
    abort: Future[None] | None = None
    """Cancelling this future ends the request early, with a `Done` event that has its usage so far."""
    on_events: Deliver | None = None
    """Sees each batch of events when it arrives, which may be long before the caller reads it.

    A worker's last batch comes here even after the caller has left.
    """


DEFAULT_CONTEXT = RequestContext()
"""The context of a Python program that has its engine to itself."""


class RequestHandle(PendingRequest):
    """One request in a transport, from the moment that its model is resolved until it is over."""

    def __init__(
        self,
        resolved: ResolvedModel,
        request: Request | None,
        deliver: Deliver,
        *,
        keep_alive: float | None = None,
        progress: Progress | None = None,
        context: RequestContext = DEFAULT_CONTEXT,
    ) -> None:
        """Without a request, the handle only loads the model. `progress` follows the load, and must not block."""
        super().__init__(
            resolved.model, keep_alive, may_shorten_keep_alive=context.admin, is_trial=bool(resolved.trial)
        )
        self.id = next(_ids)
        self.resolved = resolved
        self.context = context
        self.tenant = context.tenant or (request.tenant if request else "")
        self.packed = b""
        """The request as a worker receives it. It is empty for a load."""
        if request:
            self.packed = ipc.pack_input(
                _with_defaults(_in_context(request, context), resolved.file.defaults)
            )
        self.progress = progress
        self.over = False
        self.interrupted_loads = 0
        """How many of the loads that this request waited for had to be started again."""
        self.facts: ModelFacts | None = None
        """What the worker says about the model. A transport sets this when a load is done."""
        self._deliver = deliver

    def deliver(self, events: list[Event]) -> None:
        """Pass events to the caller."""
        self.observe(events)
        self._deliver(events)

    def observe(self, events: list[Event]) -> None:
        """Show events to the context's `on_events`."""
        if self.context.on_events:
            try:
                self.context.on_events(events)
            except Exception:  # It runs on a thread that other requests need.
                log.exception("A request's on_events failed.")

    def redirect(self, resolved: ResolvedModel) -> None:
        """Send a request that is not yet queued to the same model under other settings."""
        self.resolved, self.model = resolved, resolved.model

    def report(self, action: Literal["queued", "loading"], fraction: float = 0.0) -> None:
        """Tell the caller how far the model's load has come."""
        if self.progress:
            total = self.resolved.size_bytes if action == "loading" else 0
            self.progress(Step(self.resolved.file.name, action, int(total * fraction), total))


class Transport(Protocol):
    """Carries requests to a model and their events back. `Supervisor` and `RayTransport` implement it."""

    def submit(self, handle: RequestHandle) -> None:
        """Start a request. Its events go to `handle.deliver`."""

    def cancel(self, handle: RequestHandle) -> None:
        """Drop a request whose caller has left. It is safe from any thread, and harmless once the request is over."""

    def abort(self, handle: RequestHandle) -> None:
        """Cancel a request whose caller still listens, and deliver a `Done` with the usage that its worker counted."""

    def is_loaded(self, resolved: ResolvedModel) -> bool:
        """Tell whether the model is loaded, or loading."""

    def estimate(self, resolved: ResolvedModel) -> AbstractContextManager[Future[Forecast]]:
        """Work out what loading the model would take. Leaving the context gives up."""

    def unload(self, name: str, identity: Identity | None) -> list[Future[None]]:
        """Unload a model after the requests that have arrived. Each future is done when a worker has ended."""

    def statuses(self) -> list[ModelStatus]:
        """Describe each model that is loaded or on its way, without blocking."""

    def counters(self) -> dict[str, ModelCounters]:
        """Give each model's counters, by its name."""

    def request_stats(self) -> list[Future[None]]:
        """Ask the workers for their stats. `statuses` and `counters` include them once the futures are done."""

    def close(self) -> None:
        """Fail the requests that are running, and release all that the transport holds."""


async def refresh_stats(transport: Transport, seconds: float) -> None:
    """Bring a transport's stats up to date, but wait no longer than `seconds` for its workers."""
    if answers := [asyncio.wrap_future(answer) for answer in transport.request_stats()]:
        await asyncio.wait(answers, timeout=seconds)


class RetryableError(WorkerError):
    """A replica died in the middle of a reply. A caller that has passed on none of it may send the request again."""


def error_of(failure: Failed) -> CorralError:
    """Turn a `Failed` event back into the exception that it stands for."""
    kind = RetryableError if failure.error == RetryableError.__name__ else errors.by_name(failure.error)
    return kind(failure.message, *([failure.text] if failure.text else failure.sizes))


def _in_context(request: Request, context: RequestContext) -> Request:
    if not context.tenant:
        return request
    if isinstance(request, Generate):
        return replace(request, tenant=context.tenant, share_cache=context.share_cache)
    return replace(request, tenant=context.tenant)


def _with_defaults(request: Request, defaults: Mapping[str, Any]) -> Request:
    """Fill in what the request leaves out: first from its model's defaults, then from its API's."""
    match request:
        case Generate(prompts, options, fallback=fallback):
            given = _fields_of(Options, defaults)
            if not all(isinstance(prompt, RAW_PROMPTS) for prompt in prompts):
                given.pop("memory", None)  # A file that is meant for stories must still be able to chat.
            under = Options.from_keywords(given)
            return replace(
                request,
                prompts=[_with_chat_defaults(prompt, defaults) for prompt in prompts],
                options=options.over(under.over(fallback) if fallback else under),
                fallback=None,
            )
        case Tokenize(prompt) | Render(prompt):
            return replace(request, prompt=_with_chat_defaults(prompt, defaults))
        case Embed(truncate=None):
            return replace(request, truncate=defaults.get("truncate", request.truncate_fallback))
        case Rerank(truncate=None):
            return replace(request, truncate=defaults.get("truncate"))
    return request


def _with_chat_defaults(prompt: Prompt, defaults: Mapping[str, Any]) -> Prompt:
    if not (isinstance(prompt, Chat) and (defaults or prompt.fallback)):
        return prompt
    under = ChatOptions.from_keywords(_fields_of(ChatOptions, defaults))
    options = prompt.options.with_defaults(under.with_defaults(prompt.fallback) if prompt.fallback else under)
    return replace(prompt, options=options, fallback=None)


def _fields_of(kind: type[ConfigModel], defaults: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in defaults.items() if name in kind.model_fields}
