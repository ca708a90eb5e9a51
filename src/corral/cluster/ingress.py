"""The ingress of a cluster: a single server's routes and state, over a transport that leads to the replicas."""

import builtins

from ray.serve.handle import DeploymentHandle

from corral.catalog import Catalog, ModelFile, ModelInfo, Progress, names
from corral.client.async_engine import AsyncEngine
from corral.cluster.config import FIXED_MODEL, ClusterConfig
from corral.cluster.transport import RayTransport
from corral.core.errors import ModelNotFoundError
from corral.server.state import AppState


class Ingress:
    """Sets up the server in front of the replicas. Call `resolve_model` and then `connect` before it serves."""

    def __init__(self, config: ClusterConfig, host: str) -> None:
        self._model = config.model
        self._transport = RayTransport()
        engine = AsyncEngine(trust_names=False, transport=self._transport, **config.engine_keywords)
        self.state = AppState(engine, host=host, auth=config.access, limits=config.limits, logs=config.logs)
        self.state.why_models_are_fixed = FIXED_MODEL

    def resolve_model(self) -> None:
        """Find or download the model. The routes read its defaults, header and chat template from its files."""
        engine = self.state.engine
        model = engine.resolver.look_up(self._model, trusted=True)
        engine.catalog = _SingleModelCatalog(model.file, self._model)
        engine.resolver.pin(model, engine.catalog)

    async def connect(self, replicas: DeploymentHandle) -> None:
        """Wait until the first replica has loaded the model."""
        await self._transport.connect(self.state.engine.loaded[0].name, replicas)


class _SingleModelCatalog(Catalog):
    """A catalog of the cluster's model alone, which hides the other models on the ingress's machine."""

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
