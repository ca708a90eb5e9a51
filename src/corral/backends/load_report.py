"""Gathers a load's warnings for its caller, who may never see the log: what does nothing, and what was lowered."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from logging.handlers import BufferingHandler
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from corral.backends.base import Backend
from corral.config.model import Settings
from corral.core.model_info import Forecast, ModelFacts

if TYPE_CHECKING:
    from corral.backends.registry import Loader

# The settings that a model may get less of than was asked, and the reason.
_LIMITS = {
    "context": "the model has no more positions",
    "parallel": "that is all the slots that it can have",
}


class ReportingLoader:
    """A `Loader` around any backend's, which fills in the `warnings` of its forecast and of the model's facts."""

    def __init__(self, make: Callable[[], "Loader"], settings: Settings) -> None:
        self._settings = settings
        self._log = BufferingHandler(sys.maxsize)
        self._log.setLevel(logging.WARNING)
        with self._listening():
            self._loader = make()
        self.least_bytes, self.gpu_needs = self._loader.least_bytes, self._loader.gpu_needs
        self.wanted = replace(self._loader.wanted, warnings=self._warnings(self._loader.wanted))

    def load(self, threads: int, budget_bytes: int, progress: Callable[[float], None]) -> Backend[Any]:
        with self._listening():
            backend = self._loader.load(threads, budget_bytes, progress)
        backend.facts = replace(backend.facts, warnings=self._warnings(backend.facts))
        return backend

    @contextmanager
    def _listening(self) -> Iterator[None]:
        logging.getLogger("corral").addHandler(self._log)
        try:
            yield
        finally:
            logging.getLogger("corral").removeHandler(self._log)

    def _warnings(self, outcome: Forecast | ModelFacts) -> tuple[str, ...]:
        lines = [record.getMessage().encode(errors="replace").decode() for record in self._log.buffer]
        for name, reason in _LIMITS.items():
            asked, given = getattr(self._settings, name), getattr(outcome, name, None)
            if asked and given and given < asked:
                lines.append(f"{name} is lowered from {asked} to {given}: {reason}.")
        return tuple(dict.fromkeys(lines))
