"""Counts the KV cache's cells, since llama.cpp does not say how many are free.

Slots share cells only from their start. So one number for each pair of slots says all there is to know, and no
operation here takes longer for a longer prefix.
"""

import numpy as np
from numpy.typing import NDArray


class CellCounter:
    """The cells that each slot holds and shares. Slots are named by their ids."""

    def __init__(self, capacity: int, slots: int) -> None:
        self.num_free = self._capacity = capacity
        self.num_pinned = 0
        """The cells that the busy slots hold."""
        self._lengths = [0] * slots
        self._busy = np.zeros(slots, np.bool_)
        self._shared = np.zeros((slots, slots), np.int32)
        """How many cells each slot shares with each other slot."""

    def shared_with_each(self, slot: int) -> list[int]:
        """Return how many cells a slot shares with each slot, by id."""
        return list(self._shared[slot].tolist())

    def count_shared(self, slot: int) -> int:
        """Count the cells of a slot that another holds too."""
        row = self._shared[slot]
        return int(row.item(row.argmax()))

    def count_pinned(self, slot: int) -> int:
        """Count the cells of a slot that it or another busy slot pins."""
        return self._lengths[slot] if self._busy[slot] else self._shared_with_busy(slot)

    def _shared_with_busy(self, slot: int) -> int:
        return int((self._shared[slot] * self._busy).max())

    def set_busy(self, slot: int, *, busy: bool) -> None:
        own = self._lengths[slot] - self._shared_with_busy(slot)
        self.num_pinned += own if busy else -own
        self._busy[slot] = busy

    def fork(self, source: int, target: int, length: int) -> None:
        """Give the first `length` cells of `source` to `target`, which is empty and not yet busy."""
        row = np.minimum(self._shared[source], length)
        row[source] = self._lengths[target] = length
        self._shared[target] = self._shared[:, target] = row

    def extend(self, slot: int, count: int, *, busy: bool = True) -> None:
        """Give a slot `count` new cells."""
        self._lengths[slot] += count
        self.num_free -= count
        if busy:
            self.num_pinned += count

    def truncate(self, slot: int, length: int) -> None:
        """Drop a slot's cells from `length` on, and free those that no other slot holds."""
        before, shared = self._lengths[slot], self.count_shared(slot)
        self._lengths[slot] = length
        self.num_free += before - max(length, shared)
        if self._busy[slot]:
            self.num_pinned -= before - (
                max(length, self._shared_with_busy(slot)) if length < shared else length
            )
        if length < shared:
            self._shared[slot] = self._shared[:, slot] = np.minimum(self._shared[slot], length)

    def check(self, lengths: dict[int, int]) -> None:
        """Assert that the running counts are right for slots of these lengths."""
        assert self._lengths == [lengths.get(slot, 0) for slot in range(len(self._lengths))]

        def count_distinct(among: NDArray[np.bool_]) -> int:
            shared_with_earlier = np.tril(self._shared * among).max(axis=1)
            return int((self._lengths - shared_with_earlier)[among].sum())

        assert self.num_pinned == count_distinct(self._busy)
        assert self._capacity - self.num_free == count_distinct(np.ones_like(self._busy))
