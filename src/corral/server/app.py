"""The application: every dialect's routes on one port."""

from importlib.metadata import version

from fastapi import FastAPI

from corral.server.connection import BodyIsJson, CancelOnDisconnect
from corral.server.openai import errors, routes
from corral.server.service import Ready, Service


def create_app(service: Service) -> FastAPI:
    # FastAPI's own documentation pages load their scripts from another host.
    app = FastAPI(title="Corral", version=version("corral"), docs_url=None, redoc_url=None)
    app.state.service = service
    app.add_middleware(BodyIsJson)
    app.add_middleware(CancelOnDisconnect)
    app.include_router(routes.router)
    errors.install(app)

    @app.get("/health")
    async def health(_: Ready) -> dict[str, str]:
        """200 once the models named on the command line are loaded, and 503 until then."""
        return {"status": "ok"}

    return app
