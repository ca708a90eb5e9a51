"""The engine that a cluster's doors see. It has one model, which is always loaded, and runs nothing itself."""

import builtins
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from fastapi import Response
from ray.serve.handle import DeploymentHandle

from corral.apis.common.errors import HttpError
from corral.apis.common.stream import PreparedRequest
from corral.catalog import Catalog, ModelFile, ModelInfo, Progress, names
from corral.client.base import Model
from corral.client.streams import Closed
from corral.cluster import replica_client
from corral.cluster.config import FIXED, ClusterConfig
from corral.cluster.replica_client import CUT_OFF, RayTransport
from corral.core.errors import ModelNotFoundError, WorkerError
from corral.core.model_info import ModelFacts
from corral.runtime.resolver import ResolvedModel
from corral.runtime.transport import RequestHandle
from corral.server.abort import Watch
from corral.server.middleware import AccessPolicy
from corral.server.observability import Monitor, WatchedEngine
from corral.server.state import AppState, Asked


def fixed() -> HttpError:
    return HttpError(409, FIXED, "model_is_fixed")


class ClusterEngine(WatchedEngine):
    def __init__(self, plan: ClusterConfig) -> None:
        super().__init__(plan.limits, share_cache=plan.access.share_cache, **plan.engine_keywords)
        self._model = plan.model
        self._workers = self._replicas = RayTransport()

    def fetch(self) -> None:
        """May download. The doors read the model's defaults, header and template from its files."""
        self._served = self._names.look_up(self._model, trusted=True)
        self._names.serve(self._served)
        self.catalog = self._only = _OneModel(self._served.file, self._model)

    async def connect(self, handle: DeploymentHandle) -> None:
        await self._replicas.connect(self._served.file.name, handle)

    async def load(self, model: Model, **keywords: Any) -> ModelFacts:
        if keywords.keys() - {"keep_alive", "progress", "trusted"}:
            raise fixed()
        return await super().load(model, keep_alive=keywords.get("keep_alive"))

    async def unload(self, model: Model) -> bool:
        raise fixed()

    def close(self) -> None:
        self._replicas.close()
        super().close()

    async def _target(self, name: str, trusted: bool) -> ResolvedModel:
        self._only.find(name)
        return self._served

    @contextmanager
    def _submitted(self, ticket: RequestHandle, closed: Closed | None = None) -> Iterator[None]:
        if ticket.keep_alive == 0:
            raise fixed()
        with super()._submitted(ticket, closed):
            yield


class _OneModel(Catalog):
    """The other models on the ingress's machine are not the cluster's."""

    def __init__(self, file: ModelFile, deployed_as: str) -> None:
        super().__init__()
        self._file = file
        self._spellings = {names.identity(file.name), names.identity(deployed_as)}

    def find(self, name: str, *, download: bool = False, progress: Progress | None = None) -> ModelFile:
        if names.identity(names.on_hub(name)) not in self._spellings:
            raise ModelNotFoundError(f"This cluster serves only {self._file.name}. Ask for that model.")
        return self._file

    def list(self) -> builtins.list[ModelInfo]:
        own = self._file.name, self._file.path
        return [info for info in super().list() if (info.name, info.path) == own]


# MERGED: A single server's doors, in front of the replicas.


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
        replica_client.shared.set(own := replica_client.RetryBudget())
        try:
            return await super().answer(body, translate, watch)
        except WorkerError as error:
            if not (str(error).startswith(CUT_OFF) and own.take_second()):
                raise
        return await super().answer(body, translate, watch)

    def check_model_change(self) -> None:
        raise fixed()
