"""The interface between a worker process and the backend that runs its model."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from typing import Generic, Protocol, TypeVar

from corral.config.model import Settings
from corral.config.model_compat import ExternalSettings
from corral.core.events import Done, Event
from corral.core.model_info import ModelFacts
from corral.core.requests import Request
from corral.core.stats import EngineStats

log = logging.getLogger(__name__)

Job = TypeVar("Job")
"""A request as one backend has prepared it for its step loop."""
Job_contra = TypeVar("Job_contra", contravariant=True)

_USED_BY_EVERY_BACKEND = ("backend", "keep_alive", "debug", *ExternalSettings.model_fields)


class Backend(ABC, Generic[Job]):
    """A loaded model. The worker calls `prepare` for each request, and steps `loop` while that has work."""

    facts: ModelFacts
    loop: "StepLoop[Job]"

    def initial_events(self, job: Job) -> list[Event]:
        """Return the events that the client gets as soon as the job is queued. This runs where `prepare` did."""
        return []

    def send_text_to(self, send: Callable[[list[tuple[int, Event]]], None]) -> None:
        """Let the loop pass deltas to `send` in the middle of a step, while the device computes."""

    def set_threads(self, threads: int) -> None:
        """Change the number of CPU threads, so that busy models share the cores.

        The worker calls this between steps, and never with more threads than the model was loaded with.
        """

    @abstractmethod
    def prepare(self, request: Request) -> Job | list[Event]:
        """Validate and tokenize a request, and return a job for the loop or else the whole answer.

        This runs on another thread than the loop, so it does not hold up steps.
        """


class StepLoop(Protocol[Job_contra]):
    """Runs a backend's jobs a step at a time, such as `EngineCore`.

    It is called from one thread. A step must be short, since nothing is started or cancelled during it.
    """

    @property
    def busy(self) -> bool:
        """Whether any job is waiting or running."""

    def start(self, request_id: int, job: Job_contra, /) -> None:
        """Queue a job."""

    def cancel(self, request_id: int, /) -> Done | None:
        """Drop a request. If it was being computed, return its usage so far."""

    def step(self) -> list[tuple[int, Event]]:
        """Do one step of work, and return the new events, each with its request's id."""

    def stats(self) -> EngineStats:
        """Count the tokens computed so far, the queued requests, and the KV cache cells in use."""

    def close(self) -> None:
        """Save what should outlive the process."""


def report_unused_settings(settings: Settings, supported: Collection[str], backend: str) -> None:
    """Warn of the settings that are set and that a backend other than llama.cpp does not support."""
    given = settings.model_dump(exclude_defaults=True)
    if names := sorted(given.keys() - {*supported, *_USED_BY_EVERY_BACKEND}):
        log.warning("%s %s nothing on %s.", ", ".join(names), "does" if len(names) == 1 else "do", backend)
