"""The contract between a worker process and what it runs."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Generic, Protocol, TypeVar

from corral.config.model import Settings
from corral.config.model_compat import ExternalSettings
from corral.core.events import Done, Event
from corral.core.model_info import ModelFacts
from corral.core.requests import Request
from corral.core.stats import EngineStats

Job = TypeVar("Job")
Job_contra = TypeVar("Job_contra", contravariant=True)


class StepLoop(Protocol[Job_contra]):
    """Called from one thread. A step is short, since nothing is started or cancelled during it."""

    @property
    def busy(self) -> bool: ...
    @property
    def decode_only(self) -> bool:
        """The next step only continues streams."""

    def start(self, request_id: int, job: Job_contra, /) -> None: ...
    def cancel(self, request_id: int, /) -> Done | None:
        """Drop a request. For a generation that is in the loop, return its usage so far."""

    def step(self) -> list[tuple[int, Event]]: ...
    def close(self) -> None:
        """Save what should outlive the process."""


class Backend(ABC, Generic[Job]):
    facts: ModelFacts
    loop: StepLoop[Job]

    def initial_events(self, job: Job) -> list[Event]:
        """What its caller is told as soon as a job is queued."""
        return []

    def stats(self) -> EngineStats:
        """Called between steps."""
        return EngineStats()

    def set_threads(self, threads: int) -> None:
        """Called between steps, so that busy models share the cores. Never more than it was loaded with."""

    @abstractmethod
    def prepare(self, request: Request) -> Job | list[Event]:
        """Check a request, on a thread beside the loop's. Gives a job for the loop, or the whole answer."""


# MERGED: Reports the settings that a backend other than llama.cpp does nothing with.


log = logging.getLogger(__name__)

_FOR_EVERY_BACKEND = ("backend", "keep_alive", "debug", *ExternalSettings.model_fields)


def report_unused_settings(settings: Settings, honoured: Collection[str], backend: str) -> None:
    given = settings.model_dump(exclude_defaults=True)
    if names := sorted(given.keys() - {*honoured, *_FOR_EVERY_BACKEND}):
        log.warning("%s %s nothing on %s.", ", ".join(names), "does" if len(names) == 1 else "do", backend)
