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

if TYPE_CHECKING:
    from corral.backends.registry import Loader


class ReportingLoader:
    """A `Loader` around any backend's, which fills in the `warnings` of its forecast and of the model's facts."""

    def __init__(self, make: Callable[[], "Loader"], settings: Settings) -> None:
        self._settings = settings
        self._log = BufferingHandler(sys.maxsize)
        self._log.setLevel(logging.WARNING)
        with self._listening():
            self._loader = make()
        self.least_bytes, self.gpu_needs = self._loader.least_bytes, self._loader.gpu_needs
        wanted = self._loader.wanted
        self.wanted = replace(wanted, warnings=self._warnings(wanted.context, wanted.parallel))

    def load(self, threads: int, budget_bytes: int, progress: Callable[[float], None]) -> Backend[Any]:
        with self._listening():
            backend = self._loader.load(threads, budget_bytes, progress)
        facts = backend.facts
        parallel = facts.parallel if facts.kind in ("chat", "completion") else 0
        backend.facts = replace(facts, warnings=self._warnings(facts.context, parallel))
        return backend

    @contextmanager
    def _listening(self) -> Iterator[None]:
        logging.getLogger("corral").addHandler(self._log)
        try:
            yield
        finally:
            logging.getLogger("corral").removeHandler(self._log)

    def _warnings(self, context: int, parallel: int) -> tuple[str, ...]:
        """List what the loader foresaw or logged, and the settings that it lowered. A size of 0 does not apply."""
        logged = (record.getMessage() for record in self._log.buffer)
        lines = [line.encode(errors="replace").decode() for line in (*self._loader.wanted.warnings, *logged)]
        for name, given, reason in (
            ("context", context, "the model has no more positions"),
            ("parallel", parallel, "that is all the slots that it can have"),
        ):
            if 0 < given < ((asked := getattr(self._settings, name)) or 0):
                lines.append(f"{name} is lowered from {asked} to {given}: {reason}.")
        return tuple(dict.fromkeys(lines))
