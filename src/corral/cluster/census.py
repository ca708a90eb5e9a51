"""The replicas' figures, added up as those of one model."""

from typing import Any

from msgspec.structs import astuple, replace

from corral.cluster.replica import Report
from corral.core.stats import EngineStats
from corral.runtime.status import ModelStatus
from corral.runtime.vitals import ModelCounters

_COUNTERS = ("loads", "load_seconds", "crashes", "restarts", "prompt_tokens", "reply_tokens")


class ClusterStats:
    def __init__(self, name: str, first: Report) -> None:
        self.name = name
        self.facts = next(status.facts for status in first.statuses if status.facts)
        """One replica's."""
        self._living = first.statuses
        self._vitals: dict[str, list[ModelCounters]] = {}
        """By replica. Those of the dead stay, so that no counter falls."""

    def take(self, reports: list[Report]) -> None:
        self._living = [status for report in reports for status in report.statuses if status.facts]
        self._vitals |= {report.replica: report.vitals for report in reports}

    @property
    def vitals(self) -> ModelCounters:
        every = [one for vitals in self._vitals.values() for one in vitals]
        sums: dict[str, Any] = {name: sum(getattr(one, name) for one in every) for name in _COUNTERS}
        return ModelCounters(**sums)

    def status(self, running: int) -> ModelStatus:
        living = self._living
        pool = sum(one.facts.kv_tokens for one in living if one.facts)
        return ModelStatus(
            self.name,
            ("busy" if running else "idle") if living else "loading",
            running=running,
            progress=1,
            memory_bytes=sum(one.memory_bytes for one in living),
            threads=sum(one.threads or 0 for one in living),
            facts=replace(self.facts, kv_tokens=pool),
            pulse=EngineStats(*map(sum, zip(*(astuple(one.pulse) for one in living), strict=True))),
        )
