"""The step loop of a model that embeds or reranks: whole texts in, one vector or score each out."""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from corral.core.events import Done, Event, PoolingOutput, Usage
from corral.core.types import Floats

# An encoder's attention spans the whole step, masked, so packing more texts than this costs more than it saves.
_PACKED_TOKENS = 256


@dataclass(frozen=True)
class PoolingInput:
    tokens: list[int]
    second_segment: int = 0
    """In a pair, where the document starts."""


@dataclass
class PoolingRequest:
    """One request to embed or rerank."""

    passages: list[PoolingInput]
    dimensions: int | None = None
    """Keep only this many values."""
    normalize: bool = False
    """Scale them to length 1."""
    warning: str | None = None
    taken: int = 0
    tenant: str = ""

    def result(self, index: int, values: Floats) -> PoolingOutput:
        values = values[: self.dimensions]
        if self.normalize:
            values = values / (np.linalg.norm(values) or 1)
        return PoolingOutput(index, values.astype(np.float32).tobytes())

    def done(self) -> Done:
        return Done(Usage(prompt_tokens=sum(len(passage.tokens) for passage in self.passages)), self.warning)


class PoolingCore:
    decode_only = False

    def __init__(
        self, pool: Callable[[list[PoolingInput]], Iterable[Floats]], token_budget: int, step_texts: int
    ) -> None:
        self._pool = pool
        self._token_budget, self._step_texts = min(_PACKED_TOKENS, token_budget), step_texts
        self._queues: dict[str, deque[tuple[int, PoolingRequest]]] = {}
        """By tenant, in the order of their turns. None is empty."""

    @property
    def busy(self) -> bool:
        return bool(self._queues)

    def start(self, request_id: int, pooling: PoolingRequest) -> None:
        self._queues.setdefault(pooling.tenant, deque()).append((request_id, pooling))

    def cancel(self, request_id: int) -> None:
        self._queues = {
            tenant: rest
            for tenant, queue in self._queues.items()
            if (rest := deque(entry for entry in queue if entry[0] != request_id))
        }

    def close(self) -> None:
        """Nothing is cached."""

    def step(self) -> list[tuple[int, Event]]:
        packed = self._pack()
        pooled = self._pool([pooling.passages[index] for _, pooling, index in packed])
        events: list[tuple[int, Event]] = []
        for (request_id, pooling, index), values in zip(packed, pooled, strict=True):
            events.append((request_id, pooling.result(index, values)))
            if index == len(pooling.passages) - 1:
                events.append((request_id, pooling.done()))
        return events

    def _pack(self) -> list[tuple[int, PoolingRequest, int]]:
        """A text from each tenant and each of its requests in turn, so that bulk jobs hold up no single query."""
        packed: list[tuple[int, PoolingRequest, int]] = []
        room = self._token_budget
        while self._queues and len(packed) < self._step_texts:
            request_id, pooling = next(iter(self._queues.values()))[0]
            room -= len(pooling.passages[pooling.taken].tokens)
            if packed and room < 0:
                break
            packed.append((request_id, pooling, pooling.taken))
            pooling.taken += 1
            queue = self._queues.pop(pooling.tenant)
            queue.popleft()
            if pooling.taken < len(pooling.passages):
                queue.append((request_id, pooling))
            if queue:
                self._queues[pooling.tenant] = queue
        return packed
