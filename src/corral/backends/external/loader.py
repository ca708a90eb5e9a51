"""Starts or connects to an external backend, and has it load the model."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import psutil

from corral.backends.base import Backend, report_unused_settings
from corral.backends.external import convert
from corral.backends.external.backend import ExternalBackend
from corral.backends.external.client import Connection
from corral.backends.external.convert import PromptConverter
from corral.config import backends
from corral.config.load_spec import LoadSpec
from corral.core.errors import CorralError, ModelError, ModelTooLargeError
from corral.core.model_info import Estimate, Forecast, MemoryNeed, ModelFacts


class Loader:
    """The `registry.Loader` of the external backend `name`, whose `target` is a program's path or a `host:port`."""

    def __init__(self, spec: LoadSpec, ceiling_bytes: int, name: str, target: str) -> None:
        self._spec, self._name, self._target = spec, name, target
        is_address = backends.is_address(target)
        if not (is_address or os.path.exists(target)):  # noqa: PTH110 (never raises)
            raise ModelError(
                f"The backend {name} is declared as {target}, which is no file and no host:port."
            )
        self._converter = PromptConverter(spec.settings)
        # Until a program has loaded the model, its files are all that is known of its size.
        weights = 0 if is_address else sum(part.stat().st_size for part in spec.parts if part.is_file())
        memory = Estimate(weights=weights, process=psutil.Process().memory_info().rss)
        context = spec.settings.context or 0
        self.gpu_needs: dict[str, MemoryNeed] = {}
        self.least_bytes = memory.total
        self.wanted = Forecast(
            context=context, kv_tokens=context, gpu_layers=0, memory=memory, available_bytes=ceiling_bytes
        )

    def load(self, threads: int, budget_bytes: int, progress: Callable[[float], None]) -> Backend[Any]:
        spec, wanted = self._spec, self.wanted
        if self.least_bytes > budget_bytes:
            raise ModelTooLargeError(f"{spec.parts[0]} does not fit in memory. Free some, or raise --memory.")
        report_unused_settings(spec.settings, convert.SUPPORTED_SETTINGS, "an external backend")
        connection = Connection(self._name, self._target, spec.settings)
        try:
            connection.load(convert.model_options(spec, threads), on_wait=partial(progress, 0.0))
        except CorralError:
            connection.close()
            raise
        held_bytes = connection.program.held_bytes if connection.program else 0
        memory = Estimate(weights=held_bytes, process=wanted.memory.process)
        # Few backends are safe with two requests at once, so that has to be asked for.
        facts = ModelFacts(
            spec.kind,
            context=wanted.context,
            kv_tokens=wanted.kv_tokens,
            threads=threads,
            memory=memory,
            parallel=spec.settings.parallel or 1,
        )
        progress(1.0)
        return ExternalBackend(connection, spec, self._converter, facts)
