"""A single server's doors, in front of the replicas."""

from collections.abc import Callable

from fastapi import FastAPI, Response

from corral.cluster.engine import ClusterEngine, fixed
from corral.cluster.plan import Plan
from corral.cluster.replicas import CUT_OFF
from corral.core.errors import WorkerError
from corral.server.access import Admin, Policy
from corral.server.app import create_app
from corral.server.calls import Call
from corral.server.monitoring import Monitor
from corral.server.service import Asked, Service
from corral.server.watches import Watch


class ClusterService(Service):
    engine: ClusterEngine

    def __init__(self, plan: Plan, host: str) -> None:
        engine = ClusterEngine(plan)
        policy = Policy(plan.access, plan.limits, host, engine.catalog.home)
        super().__init__(engine, policy, Monitor(engine, plan.logs))

    async def answer(
        self, body: Asked, translate: Callable[[str, Asked], Call], watch: Watch | None = None
    ) -> Response:
        """Of a reply that is not streamed, the client has seen nothing, however far the replica got."""
        try:
            return await super().answer(body, translate, watch)
        except WorkerError as error:
            if not str(error).startswith(CUT_OFF):
                raise
        return await super().answer(body, translate, watch)

    def app(self) -> FastAPI:
        app = create_app(self)
        assert Admin.dependency
        app.dependency_overrides[Admin.dependency] = _refuse_changes
        return app


async def _refuse_changes() -> None:
    raise fixed()
