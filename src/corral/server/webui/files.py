"""Serves the web page's static files. They hold no data, so they need no key."""

from pathlib import Path

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from fastapi.staticfiles import StaticFiles

router = APIRouter(include_in_schema=False)

_FILES = StaticFiles(directory=Path(__file__).with_name("static"))

_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "connect-src 'self'",
    "img-src 'self' data:",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # With no policy to make trusted types, no string can become markup.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",  # A link in a reply must not be looked up until it is clicked.
    "Cache-Control": "no-cache",  # Modules of two releases must not mix.
}


@router.api_route("/", methods=["GET", "HEAD"])
async def front(request: Request) -> Response:
    """Give a browser the page. Ollama's clients ask here whether the server is up, and get Ollama's answer."""
    is_browser = "text/html" in request.headers.get("accept", "")
    response = await file("index.html", request) if is_browser else PlainTextResponse("Ollama is running")
    response.headers["Vary"] = "Accept"
    return response


@router.get("/page/{path:path}")
async def file(path: str, request: Request) -> Response:
    response = await _FILES.get_response(path, request.scope)
    response.headers.update(_HEADERS)
    if path.endswith((".js", ".mjs")):  # Python asks the system, and Windows may call them plain text.
        response.headers["Content-Type"] = "text/javascript; charset=utf-8"
    return response
