"""Builds the FastAPI application, which has every API's routes on one port."""

import warnings
from collections.abc import Callable
from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException

from corral.apis.anthropic import stream as anthropic_stream
from corral.apis.common.encoding import Json
from corral.apis.common.errors import HttpError
from corral.apis.kobold import stream as kobold_stream
from corral.apis.llamaserver import stream as llamaserver_stream
from corral.apis.ollama import stream as ollama_stream
from corral.apis.openai import stream as openai_stream
from corral.core.errors import CorralError
from corral.server.errors import as_http_error
from corral.server.large_bodies import parse_large_bodies_aside
from corral.server.middleware.auth import AuthMiddleware
from corral.server.middleware.disconnect import BodyIsJson, CancelOnDisconnect
from corral.server.observability.requests import RequestLogMiddleware
from corral.server.routes import (
    admin,
    anthropic,
    audio,
    kobold,
    llamaserver,
    localai,
    observability,
    ollama,
    openai,
    responses,
    store,
)
from corral.server.sse import json_response
from corral.server.state import AppState
from corral.server.webui import files as webui_files
from corral.server.webui import routes as webui_routes

_ROUTERS = [
    openai.router,
    audio.router,
    responses.router,
    anthropic.router,
    kobold.router,
    llamaserver.router,
    ollama.router,
    localai.router,
    admin.router,
    store.router,
    observability.router,
    webui_routes.router,
    webui_files.router,
]

# Each API's error shape, by the start of the path, so that a route which does not exist has one too.
# The first match wins.
_ERROR_BODIES: dict[str, Callable[[HttpError], Json]] = {
    "/v1/messages": anthropic_stream.error_body,
    **dict.fromkeys(kobold_stream.ERROR_PATHS, kobold_stream.error_body),
    **dict.fromkeys(llamaserver_stream.ERROR_PATHS, llamaserver_stream.error_body),
    "/api/": ollama_stream.error_body,
    "": openai_stream.error_body,
}


def create_app(state: AppState) -> FastAPI:
    # FastAPI hides this only while it adds a route, and our bodies' validators are built at their first use.
    warnings.filterwarnings("ignore", r"The '\w+' attribute with value 'body' was provided")
    app = FastAPI(
        title="Corral",
        version=version("corral"),
        # These pages load their scripts from another host.
        docs_url=None,
        redoc_url=None,
        # Otherwise each request would look for OpenTelemetry's providers. Corral has its own log and metrics.
        telemetry={"tracing": False, "metrics": False, "logs": False},
    )
    app.state.corral = state
    # The middleware that is added last runs first.
    app.add_middleware(BodyIsJson)
    app.add_middleware(CancelOnDisconnect)
    app.add_middleware(AuthMiddleware, policy=state.policy, refuse=_refuse)
    app.add_middleware(RequestLogMiddleware, monitor=state.monitor, refuse=_refuse)
    # FastAPI's include_router would build each route a second time, and match each request twice.
    app.router.routes += [route for router in _ROUTERS for route in router.routes]
    for route in app.router.routes:
        if isinstance(route, APIRoute):
            parse_large_bodies_aside(route)
    for kind in (CorralError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, _refuse)
    return app


async def _refuse(request: Request, cause: Exception) -> Response:
    """Answer with an error in the shape of the request's API, and note it in the trace."""
    error = request.scope["trace"].error = as_http_error(cause)
    # Where two APIs share a path, the route says whose error shape applies.
    path: str = getattr(request.state, "errors_as", "") or request.scope["path"]
    body = next(body for start, body in _ERROR_BODIES.items() if path.startswith(start))
    return json_response(body(error), error.status, error.headers)
