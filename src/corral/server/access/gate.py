"""The middleware that every request passes. It wraps nothing around a reply, unless a browser needs CORS."""

from collections import Counter
from collections.abc import Awaitable, Callable

from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from corral.apis.common.errors import HttpError
from corral.server import context
from corral.server.middleware.auth import AccessPolicy
from corral.server.middleware.limits import BodyLimiter

Refuse = Callable[[Request, Exception], Awaitable[Response]]
"""Words an error in the dialect of the request's path."""


class AuthMiddleware:
    def __init__(self, app: ASGIApp, policy: AccessPolicy, refuse: Refuse) -> None:
        self._app, self._policy, self._refuse = app, policy, refuse
        self._held_bytes: Counter[str] = Counter()
        # The policy has judged the origin by then. A browser's preflight carries no key, and ends here.
        self._with_cors = CORSMiddleware(
            self._admit,
            allow_origin_regex=".*",
            allow_methods=["*"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=["*"],
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        headers = dict(scope["headers"])
        try:
            self._policy.check_site(scope["method"], scope["path"], headers)
        except HttpError as error:
            await self._turn_away(error, scope, receive, send)
        else:
            await (self._with_cors if b"origin" in headers else self._admit)(scope, receive, send)

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"])
        try:
            caller = scope["caller"] = self._policy.identify(scope["method"], scope["path"], headers)
        except HttpError as error:
            await self._turn_away(error, scope, receive, send)
            return
        intake = BodyLimiter(receive, self._policy.limits, self._held_bytes, caller.tenant)
        token = context.current.set(caller)
        try:
            await intake.read(int(headers.get(b"content-length", 0)))
        except HttpError as error:
            await self._turn_away(error, scope, receive, send)
        except ClientDisconnect:
            pass
        else:
            await self._app(scope, intake.replay, send)
        finally:
            context.current.reset(token)
            intake.release()

    async def _turn_away(self, error: HttpError, scope: Scope, receive: Receive, send: Send) -> None:
        response = await self._refuse(Request(scope), error)
        await response(scope, receive, send)
