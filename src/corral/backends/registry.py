"""Chooses the backend for a model. Only that backend is imported, since each loads heavy libraries."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Protocol

from corral.backends.base import Backend
from corral.backends.load_report import ReportingLoader
from corral.config import backends
from corral.config.load_spec import LoadSpec
from corral.core.errors import ModelError
from corral.core.extras import require
from corral.core.model_info import Forecast, MemoryNeed


class Loader(Protocol):
    """Loads a model in two phases, so that room can be made for it between the estimate and the load.

    Making a loader gives the estimate. That takes little memory and starts nothing.
    """

    least_bytes: int
    """The least RAM with which the whole worker process can run the model."""
    wanted: Forecast
    """What the load would choose if no other model were loaded."""
    gpu_needs: dict[str, MemoryNeed]
    """What the model needs of each GPU, by its id. Only llama.cpp's models say."""

    def load(self, threads: int, budget_bytes: int, progress: Callable[[float], None]) -> Backend[Any]:
        """Load the model within `budget_bytes` of RAM. `progress` is given the fraction that is done."""


def loader_for(spec: LoadSpec, ceiling_bytes: int, held_gpu_bytes: Mapping[str, int] = {}) -> Loader:
    """Return the loader of the backend that the settings name, or else of the one that the file needs.

    `ceiling_bytes` is the RAM that the model could have if no other were loaded. `held_gpu_bytes` is what
    the other models hold of each GPU.
    """
    return ReportingLoader(partial(_own_loader, spec, ceiling_bytes, held_gpu_bytes), spec.settings)


def _own_loader(spec: LoadSpec, ceiling_bytes: int, held_gpu_bytes: Mapping[str, int]) -> Loader:
    settings, path = spec.settings, spec.parts[0]
    name = (settings.backend or "").strip()
    if target := backends.parse_external(settings.external_grpc_backends).get(name):
        require(f"The external backend {name}", "grpc")
        from corral.backends import external

        return external.Loader(spec, ceiling_bytes, name, target)
    by_file = backends.of_file(path)
    if name and not backends.is_built_in(name):
        raise ModelError(f"There is no backend {name!r} for {path}. {backends.how_to_declare(name)}.")
    if name and backends.builtin_for(name) not in (None, by_file):
        remedy = (
            "a GGUF file"
            if by_file == backends.TRANSFORMERS
            else f"its source as NAME:{backends.SAFETENSORS}"
        )
        raise ModelError(f"The backend {name} cannot load {path}. Leave out backend, or name {remedy}.")
    if by_file == backends.TRANSFORMERS:
        require("A checkpoint that is not converted to GGUF", "transformers")
        from corral.backends import transformers

        return transformers.Loader(spec, ceiling_bytes)
    from corral.backends import llamacpp

    return llamacpp.Loader(spec, ceiling_bytes, held_gpu_bytes)
