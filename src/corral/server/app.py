"""The application: every dialect's routes on one port."""

import warnings
from collections.abc import Callable
from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from corral.apis.anthropic import stream as anthropic_errors
from corral.apis.common.encoding import Json
from corral.apis.common.errors import HttpError
from corral.apis.kobold import stream as kobold_errors
from corral.apis.llamaserver import stream as llamaserver_errors
from corral.apis.ollama import stream as ollama_errors
from corral.apis.openai import stream as openai_errors
from corral.core.errors import CorralError
from corral.server.errors import as_http_error
from corral.server.middleware.auth import AuthMiddleware
from corral.server.middleware.disconnect import BodyIsJson, CancelOnDisconnect
from corral.server.observability.requests import RequestLogMiddleware
from corral.server.routes import admin, audio
from corral.server.routes import anthropic as anthropic_routes
from corral.server.routes import kobold as kobold_routes
from corral.server.routes import llamaserver as llamaserver_routes
from corral.server.routes import localai as localai_routes
from corral.server.routes import observability as monitoring_routes
from corral.server.routes import ollama as ollama_routes
from corral.server.routes import openai as openai_routes
from corral.server.routes import responses as responses_routes
from corral.server.sse import json_response
from corral.server.state import AppState
from corral.server.webui import files as page_files
from corral.server.webui import routes as page_routes

_ROUTERS = [
    openai_routes.router,
    audio.router,
    responses_routes.router,
    anthropic_routes.router,
    kobold_routes.router,
    llamaserver_routes.router,
    ollama_routes.router,
    localai_routes.router,
    admin.router,
    monitoring_routes.router,
    page_routes.router,
    page_files.router,
]

# By the start of the path, and the first match wins: a route that does not exist has a dialect too.
_ERROR_BODIES: dict[str, Callable[[HttpError], Json]] = {
    "/v1/messages": anthropic_errors.error_body,
    **dict.fromkeys(kobold_errors.ERROR_PATHS, kobold_errors.error_body),
    **dict.fromkeys(llamaserver_errors.ERROR_PATHS, llamaserver_errors.error_body),
    "/api/": ollama_errors.error_body,
    "": openai_errors.error_body,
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
        # Or each request would look for OpenTelemetry's providers. The recorder does that job.
        telemetry={"tracing": False, "metrics": False, "logs": False},
    )
    app.state.corral = state
    app.add_middleware(BodyIsJson)
    app.add_middleware(CancelOnDisconnect)
    app.add_middleware(AuthMiddleware, policy=state.policy, refuse=_refuse)
    app.add_middleware(RequestLogMiddleware, monitor=state.monitor, refuse=_refuse)
    # Not include_router, which builds each route a second time and matches each request twice.
    app.router.routes += [route for router in _ROUTERS for route in router.routes]
    for kind in (CorralError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, _refuse)
    return app


async def _refuse(request: Request, cause: Exception) -> Response:
    error = request.scope["trace"].error = as_http_error(cause)
    # Two dialects may share a path.
    path: str = getattr(request.state, "errors_as", "") or request.scope["path"]
    body = next(body for start, body in _ERROR_BODIES.items() if path.startswith(start))
    return json_response(body(error), error.status, error.headers)
