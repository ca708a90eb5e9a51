"""Chooses the backend that loads a model, and imports no other."""

from collections.abc import Callable
from typing import Any, Protocol

from corral.backends.base import Backend
from corral.config import backends
from corral.config.load_spec import LoadSpec
from corral.core.errors import ModelError
from corral.core.extras import require
from corral.core.model_info import Forecast


class Loader(Protocol):
    """Making one takes little memory and starts nothing."""

    least_bytes: int
    wanted: Forecast

    def load(self, threads: int, budget_bytes: int, progress: Callable[[float], None]) -> Backend[Any]: ...


def loader_for(loading: LoadSpec, ceiling_bytes: int) -> Loader:
    settings, path = loading.settings, loading.parts[0]
    name = (settings.backend or "").strip()
    if target := backends.declared(settings.external_grpc_backends).get(name):
        require(f"The external backend {name}", "grpc")
        from corral.backends import external

        return external.Loader(loading, ceiling_bytes, name, target)
    own = backends.of_file(path)
    if name and not backends.is_built_in(name):
        raise ModelError(f"There is no backend {name!r} for {path}. {backends.how_to_declare(name)}.")
    if name and backends.demanded(name) not in (None, own):
        remedy = (
            "a GGUF file" if own == backends.TRANSFORMERS else f"its source as NAME:{backends.SAFETENSORS}"
        )
        raise ModelError(f"The backend {name} cannot load {path}. Leave out backend, or name {remedy}.")
    if own == backends.TRANSFORMERS:
        require("A checkpoint that is not converted to GGUF", "transformers")
        from corral.backends import transformers

        return transformers.Loader(loading, ceiling_bytes)
    from corral.backends import llamacpp

    return llamacpp.Loader(loading, ceiling_bytes)
