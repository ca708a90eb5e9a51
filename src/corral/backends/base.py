"""The contract between a worker process and what it runs."""

from abc import ABC, abstractmethod
from typing import Generic, Protocol, TypeVar

from corral.core.events import Event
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
    def brisk(self) -> bool:
        """The next step only continues streams."""

    def start(self, request_id: int, job: Job_contra, /) -> None: ...
    def cancel(self, request_id: int, /) -> None: ...
    def step(self) -> list[tuple[int, Event]]: ...
    def close(self) -> None:
        """Save what should outlive the process."""


class Backend(ABC, Generic[Job]):
    facts: ModelFacts
    loop: StepLoop[Job]

    def opening(self, job: Job) -> list[Event]:
        """What its caller is told as soon as a job is queued."""
        return []

    def pulse(self) -> EngineStats:
        """Called between steps."""
        return EngineStats()

    def set_threads(self, threads: int) -> None:
        """Called between steps, so that busy models share the cores. Never more than it was loaded with."""

    @abstractmethod
    def prepare(self, request: Request) -> Job | list[Event]:
        """Check a request, on a thread beside the loop's. Gives a job for the loop, or the whole answer."""
