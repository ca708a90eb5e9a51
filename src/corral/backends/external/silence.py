"""Tells a backend that hangs from one that is slow. Either says nothing, but a slow program of ours computes."""

from corral.backends.external.process import BackendProcess

_LOOK_SECONDS = 1
_WORKING_CORES = 0.05


class HangDetector:
    """Only time that was spent waiting counts, and it adds up over calls whose clients gave up."""

    def __init__(self, program: BackendProcess | None) -> None:
        self._program = program
        self._seconds = self._unseen_seconds = self._cpu_seconds = 0.0

    def end(self) -> None:
        self._seconds = self._unseen_seconds = 0

    def add(self, seconds: float) -> float:
        """Gives how long it has lasted."""
        self._unseen_seconds += seconds
        if self._unseen_seconds >= _LOOK_SECONDS:
            self._seconds = 0 if self._has_computed() else self._seconds + self._unseen_seconds
            self._unseen_seconds = 0
        return self._seconds

    def _has_computed(self) -> bool:
        before, self._cpu_seconds = self._cpu_seconds, self._program.cpu_seconds if self._program else 0
        return self._cpu_seconds - before > _WORKING_CORES * _LOOK_SECONDS
