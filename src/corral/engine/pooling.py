"""The step loop of a model that embeds or reranks. It takes whole texts, and returns a vector or score for each."""

import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np

from corral.core.events import Done, Event, PoolingOutput, Usage
from corral.core.stats import EngineStats
from corral.core.types import Floats
from corral.engine.timer import RequestTimer

# An encoder's attention spans the whole batch, masked, so packing more tokens than this costs more than it saves.
_MAX_PACKED_TOKENS = 256


@dataclass(frozen=True)
class PoolingInput:
    """The tokens of one text to embed, or of one query and document to score."""

    tokens: list[int]
    second_segment: int = 0
    """The index at which the document starts, in a pair."""


@dataclass
class PoolingRequest:
    """One request to embed or rerank."""

    inputs: list[PoolingInput]
    dimensions: int | None = None
    """The number of leading values to keep of each embedding, or None for all."""
    normalize: bool = False
    """Whether to scale each embedding to length 1, after it is cut to `dimensions`."""
    warning: str | None = None
    num_scheduled: int = 0
    """The number of its inputs that have been put in a batch."""
    tenant: str = ""
    timer: RequestTimer = field(default_factory=RequestTimer)

    def result(self, index: int, values: Floats) -> PoolingOutput:
        """Make the event for one input from the model's pooled output."""
        values = values[: self.dimensions]
        if self.normalize:
            values = values / (np.linalg.norm(values) or 1)
        return PoolingOutput(index, values.astype(np.float32).tobytes())

    def done(self, *, cancelled: bool = False) -> Done:
        """Make the request's last event, which counts the inputs that were computed."""
        tokens = sum(len(passage.tokens) for passage in self.inputs[: self.num_scheduled])
        return Done(Usage(prompt_tokens=tokens), self.warning, self.timer.timings(), cancelled=cancelled)


class PoolingCore:
    """Packs the inputs of all requests into batches, and has `pool` compute each batch.

    A batch holds at most `max_inputs` inputs. An input is never split, so one that is longer than the token
    budget gets a batch to itself.
    """

    def __init__(
        self, pool: Callable[[list[PoolingInput]], Iterable[Floats]], token_budget: int, max_inputs: int
    ) -> None:
        self._pool = pool
        self._token_budget, self._max_inputs = min(_MAX_PACKED_TOKENS, token_budget), max_inputs
        self._queues: dict[str, deque[tuple[int, PoolingRequest]]] = {}
        """Each tenant's requests, with the tenants in round-robin order. No queue is empty."""
        self._computed_tokens = 0

    @property
    def busy(self) -> bool:
        return bool(self._queues)

    def start(self, request_id: int, request: PoolingRequest) -> None:
        self._queues.setdefault(request.tenant, deque()).append((request_id, request))

    def cancel(self, request_id: int) -> Done | None:
        """Drop a request and return its usage so far, or None if it has already ended."""
        for tenant, queue in self._queues.items():
            for index, (queued_id, request) in enumerate(queue):
                if queued_id == request_id:
                    del queue[index]
                    if not queue:
                        del self._queues[tenant]
                    return request.done(cancelled=True)
        return None

    def step(self) -> list[tuple[int, Event]]:
        """Compute one batch, and return its events with the ids of their requests."""
        started_at, batch = time.perf_counter(), self._schedule()
        pooled = self._pool([request.inputs[index] for _, request, index in batch])
        events: list[tuple[int, Event]] = []
        for (request_id, request, index), values in zip(batch, pooled, strict=True):
            request.timer.after_step(started_at, replying=False)
            self._computed_tokens += len(request.inputs[index].tokens)
            events.append((request_id, request.result(index, values)))
            if index == len(request.inputs) - 1:
                events.append((request_id, request.done()))
        return events

    def _schedule(self) -> list[tuple[int, PoolingRequest, int]]:
        """Choose the next batch, as the request id, the request and the index of each input.

        Inputs are taken round-robin over the tenants, and over each tenant's requests, so that a bulk job does
        not delay a single query.
        """
        batch: list[tuple[int, PoolingRequest, int]] = []
        budget = self._token_budget
        while self._queues and len(batch) < self._max_inputs:
            request_id, request = next(iter(self._queues.values()))[0]
            budget -= len(request.inputs[request.num_scheduled].tokens)
            if batch and budget < 0:
                break
            batch.append((request_id, request, request.num_scheduled))
            request.num_scheduled += 1
            queue = self._queues.pop(request.tenant)
            queue.popleft()
            if request.num_scheduled < len(request.inputs):
                queue.append((request_id, request))
            if queue:
                self._queues[request.tenant] = queue
        return batch

    def stats(self) -> EngineStats:
        """Count the tokens computed so far."""
        return EngineStats(prompt_tokens=self._computed_tokens)

    def close(self) -> None:
        """Do nothing, since pooling has no cache to save."""
