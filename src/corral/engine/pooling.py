"""The step loop of a model that embeds or reranks. It takes whole texts, and returns a vector or score for each."""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from corral.core.events import Done, Event, PoolingOutput, Usage
from corral.core.types import Floats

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

    def result(self, index: int, values: Floats) -> PoolingOutput:
        """Make the event for one input from the model's pooled output."""
        values = values[: self.dimensions]
        if self.normalize:
            values = values / (np.linalg.norm(values) or 1)
        return PoolingOutput(index, values.astype(np.float32).tobytes())

    def done(self) -> Done:
        """Make the request's last event."""
        return Done(Usage(prompt_tokens=sum(len(passage.tokens) for passage in self.inputs)), self.warning)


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

    @property
    def busy(self) -> bool:
        return bool(self._queues)

    def start(self, request_id: int, request: PoolingRequest) -> None:
        self._queues.setdefault(request.tenant, deque()).append((request_id, request))

    def cancel(self, request_id: int) -> None:
        self._queues = {
            tenant: rest
            for tenant, queue in self._queues.items()
            if (rest := deque(entry for entry in queue if entry[0] != request_id))
        }

    def step(self) -> list[tuple[int, Event]]:
        """Compute one batch, and return its events with the ids of their requests."""
        batch = self._schedule()
        pooled = self._pool([request.inputs[index] for _, request, index in batch])
        events: list[tuple[int, Event]] = []
        for (request_id, request, index), values in zip(batch, pooled, strict=True):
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

    def close(self) -> None:
        """Do nothing, since pooling has no cache to save."""
