"""Counts the pool's cells, since libllama does not say how many are free."""

from collections.abc import Iterable

import numpy as np


class CellAllocator:
    """A cell is free when its last owner drops it. The numbers are ours, not libllama's."""

    def __init__(self, capacity: int) -> None:
        self.owners = np.zeros(capacity, np.int16)
        self._free = list(range(capacity))

    @property
    def free(self) -> int:
        return len(self._free)

    def take(self, count: int) -> list[int]:
        cells = [self._free.pop() for _ in range(count)]
        for cell in cells:
            self.owners[cell] = 1
        return cells

    def share(self, cells: list[int]) -> None:
        self.owners[cells] += 1

    def drop(self, cells: list[int]) -> None:
        dropped = np.array(cells, np.intp)
        self.owners[dropped] -= 1
        self._free += dropped[self.owners[dropped] == 0].tolist()

    def private(self, cells: list[int]) -> int:
        return int((self.owners[cells] == 1).sum())

    def distinct(self, groups: Iterable[list[int]]) -> int:
        seen = np.zeros(len(self.owners), np.bool_)
        for cells in groups:
            seen[cells] = True
        return int(seen.sum())
