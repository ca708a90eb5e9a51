"""Starts or reaches an external backend, and has it load the model."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import psutil

from corral.backends import base
from corral.backends.base import Backend
from corral.backends.external import convert
from corral.backends.external.backend import ExternalBackend
from corral.backends.external.client import Connection
from corral.backends.external.convert import PromptConverter
from corral.config import backends
from corral.config.load_spec import LoadSpec
from corral.core.errors import CorralError, ModelError
from corral.core.model_info import Estimate, Forecast, ModelFacts


class Loader:
    def __init__(self, loading: LoadSpec, ceiling_bytes: int, name: str, target: str) -> None:
        self._loading, self._name, self._target = loading, name, target
        is_address = backends.is_address(target)
        if not (is_address or os.path.exists(target)):  # noqa: PTH110 (never raises)
            raise ModelError(
                f"The backend {name} is declared as {target}, which is no file and no host:port."
            )
        self._prompts = PromptConverter(loading.settings)
        # Until a program has loaded the model, its files are all that is known of its size.
        weights = 0 if is_address else sum(part.stat().st_size for part in loading.parts if part.is_file())
        memory = Estimate(weights=weights, process=psutil.Process().memory_info().rss)
        context = loading.settings.context or 0
        self.least_bytes, self.wanted = memory.total, Forecast(context, context, 0, memory, ceiling_bytes)

    def load(self, threads: int, budget_bytes: int, progress: Callable[[float], None]) -> Backend[Any]:
        loading, wanted = self._loading, self.wanted
        if self.least_bytes > budget_bytes:
            raise ModelError(f"{loading.parts[0]} does not fit in memory. Free some, or raise --memory.")
        base.report_unused_settings(loading.settings, convert.HONOURED_SETTINGS, "an external backend")
        connection = Connection(self._name, self._target, loading.settings)
        try:
            connection.load(convert.model_options(loading, threads), waiting=partial(progress, 0.0))
        except CorralError:
            connection.close()
            raise
        held_bytes = connection.program.held_bytes if connection.program else 0
        memory = Estimate(weights=held_bytes, process=wanted.memory.process)
        # Few backends are safe with two requests at once, so that has to be asked for.
        facts = ModelFacts(
            loading.kind,
            wanted.context,
            wanted.kv_tokens,
            threads,
            memory,
            parallel=loading.settings.parallel or 1,
        )
        progress(1.0)
        return ExternalBackend(connection, loading, self._prompts, facts)
