"""Two small middlewares: one ties a request's work to its connection, and one reads each body as JSON."""

import asyncio

from starlette.types import ASGIApp, Message, Receive, Scope, Send


class CancelOnDisconnect:
    """Cancels a route as soon as its client leaves, also while it has nothing to send."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        body: asyncio.Queue[Message] = asyncio.Queue(1)

        async def respond() -> None:
            await self._app(scope, body.get, send)

        async def watch() -> None:
            while (message := await receive())["type"] != "http.disconnect":
                await body.put(message)

        route, watcher = asyncio.create_task(respond()), asyncio.create_task(watch())
        try:
            await asyncio.wait([route, watcher], return_when=asyncio.FIRST_COMPLETED)
            if route.done():
                route.result()
        finally:
            route.cancel()
            watcher.cancel()


class BodyIsJson:
    """Reads a body as JSON whatever its content type. `curl -d` calls every body a form, and no route takes one."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # A browser, which always sends Origin with a POST, lets any page post a form to any server unasked.
        if scope["type"] == "http" and b"origin" not in (headers := dict(scope["headers"])):
            is_upload = headers.get(b"content-type", b"").startswith(b"multipart/")
            scope["headers"] = list(
                (headers | ({} if is_upload else {b"content-type": b"application/json"})).items()
            )
        await self._app(scope, receive, send)
