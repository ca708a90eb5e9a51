"""Tells a process that hangs from one that is only slow.

Neither answers, but a slow process uses the CPU or the disk. The parent watches its workers in this way, and a
worker watches its external backend.
"""

from collections.abc import Callable
from typing import NamedTuple


class ResourceUsage(NamedTuple):
    """What a process has used since it started."""

    cpu_seconds: float = 0.0
    disk_bytes: int = 0


class HangDetector:
    """Measures how long a process has been stalled, which means silent and not working.

    The process works if it reads or writes the disk, or if within `span_seconds` it uses more CPU time than
    `working_cores` would in that span. `measure` is called once for each `sample_seconds` of waiting.

    Only the time that the caller reports to `add_wait` counts. There is no clock, so neither an idle process
    nor a suspended machine seems to hang.
    """

    def __init__(
        self,
        measure: Callable[[], ResourceUsage],
        *,
        working_cores: float,
        span_seconds: float,
        sample_seconds: float,
    ) -> None:
        self._measure = measure
        self._working_cpu_seconds = working_cores * span_seconds
        self._span_seconds, self._sample_seconds = span_seconds, sample_seconds
        self._stalled_seconds = self._unsampled_seconds = 0.0
        self._start_span(ResourceUsage())

    def add_wait(self, seconds: float) -> float:
        """Count time spent waiting for an answer, and return how long the process has now been stalled."""
        self._unsampled_seconds += seconds
        if self._unsampled_seconds >= self._sample_seconds:
            self._sample()
        return self._stalled_seconds

    def answered(self) -> None:
        """End the stall, because the process answered. This is cheap enough to call for each token."""
        self._stalled_seconds = self._unsampled_seconds = 0.0

    def restart(self) -> None:
        """End the stall and take a sample, so that the work done until now does not excuse the next one."""
        self.answered()
        self._start_span(self._measure())

    def _sample(self) -> None:
        usage, baseline = self._measure(), self._baseline
        waited, self._unsampled_seconds = self._unsampled_seconds, 0.0
        self._baseline_age_seconds += waited
        has_computed = usage.cpu_seconds - baseline.cpu_seconds > self._working_cpu_seconds
        has_worked = has_computed or usage.disk_bytes != baseline.disk_bytes
        self._stalled_seconds = 0.0 if has_worked else self._stalled_seconds + waited
        if has_worked or self._baseline_age_seconds >= self._span_seconds:
            self._start_span(usage)

    def _start_span(self, usage: ResourceUsage) -> None:
        self._baseline, self._baseline_age_seconds = usage, 0.0
