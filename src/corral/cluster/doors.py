"""A single server's doors, in front of the replicas."""

from collections.abc import Callable

from fastapi import Response

from corral.apis.common.stream import PreparedRequest
from corral.cluster import tries
from corral.cluster.config import ClusterConfig
from corral.cluster.ingress import ClusterEngine, fixed
from corral.cluster.replica_client import CUT_OFF
from corral.core.errors import WorkerError
from corral.server.middleware import AccessPolicy
from corral.server.observability import Monitor
from corral.server.state import AppState, Asked
from corral.server.watches import Watch


class ClusterService(AppState):
    engine: ClusterEngine

    def __init__(self, plan: ClusterConfig, host: str) -> None:
        engine = ClusterEngine(plan)
        policy = AccessPolicy(plan.access, plan.limits, host, engine.catalog.home)
        super().__init__(engine, policy, Monitor(engine, plan.logs))

    async def answer(
        self, body: Asked, translate: Callable[[str, Asked], PreparedRequest], watch: Watch | None = None
    ) -> Response:
        """Of a reply that is not streamed, the client has seen nothing, however far the replica got."""
        tries.shared.set(own := tries.RetryBudget())
        try:
            return await super().answer(body, translate, watch)
        except WorkerError as error:
            if not (str(error).startswith(CUT_OFF) and own.take_second()):
                raise
        return await super().answer(body, translate, watch)

    def check_model_change(self) -> None:
        raise fixed()
