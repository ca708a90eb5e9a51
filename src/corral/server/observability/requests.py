"""The outermost middleware. It gives each request an id, and has it recorded when it ends, however it ends."""

import logging
from collections.abc import Awaitable

from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from corral.apis.common.errors import HttpError
from corral.server.access.gate import Refuse
from corral.server.monitoring.monitor import Monitor
from corral.server.observability import traces

log = logging.getLogger(__name__)

# OpenAI's clients read the first, and Anthropic's the second.
_ID_HEADERS = (b"x-request-id", b"request-id")


class RequestLogMiddleware:
    def __init__(self, app: ASGIApp, monitor: Monitor, refuse: Refuse) -> None:
        self._app, self._monitor, self._refuse = app, monitor, refuse

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        trace = traces.Trace()

        def send_with_id(message: Message) -> Awaitable[None]:
            if trace.status is None:
                trace.status = message["status"]
                ids = [(name, trace.id.encode()) for name in _ID_HEADERS]
                message["headers"] = [*message.get("headers", ()), *ids]
            return send(message)

        token = traces.current.set(trace)
        try:
            await self._app(scope, receive, send_with_id)
        except Exception:
            log.exception("Request %s met a bug in Corral.", trace.id)
            trace.error = HttpError(
                500, f"This is a bug in Corral. Its log has the details, under {trace.id}."
            )
            if trace.status is None:
                response = await self._refuse(Request(scope), trace.error)
                await response(scope, receive, send_with_id)
        finally:
            traces.current.reset(token)
            self._monitor.record(trace, scope)
