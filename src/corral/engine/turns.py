"""The step loop of a language model that also embeds: its two loops take turns."""

from corral.core.events import Event
from corral.engine.core import EngineCore
from corral.engine.pooling import PoolingCore, PoolingRequest
from corral.engine.request import RequestState


class CombinedCore:
    def __init__(self, scheduler: EngineCore, pooler: PoolingCore) -> None:
        self._scheduler, self._pooler = scheduler, pooler
        self._pooled_last = False

    @property
    def busy(self) -> bool:
        return self._scheduler.busy or self._pooler.busy

    @property
    def brisk(self) -> bool:
        return self._scheduler.brisk and not self._pooler.busy

    def start(self, request_id: int, job: RequestState | PoolingRequest) -> None:
        if isinstance(job, PoolingRequest):
            self._pooler.start(request_id, job)
        else:
            self._scheduler.start(request_id, job)

    def cancel(self, request_id: int) -> None:
        self._scheduler.cancel(request_id)
        self._pooler.cancel(request_id)

    def step(self) -> list[tuple[int, Event]]:
        self._pooled_last = self._pooler.busy and not (self._pooled_last and self._scheduler.busy)
        return self._pooler.step() if self._pooled_last else self._scheduler.step()

    def close(self) -> None:
        self._scheduler.close()
