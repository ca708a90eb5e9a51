"""Which checkpoints stay, when there is room for only so many."""

from collections.abc import Callable

from corral.engine.kv_cache.ops import Checkpoint
from corral.engine.kv_cache.slot import Slot


class CheckpointLRU:
    """Those that no lane expects to come back to go first. Among equals, the least recently used goes."""

    def __init__(self, capacity: int, lanes: Callable[[], list[Slot]]) -> None:
        self._capacity, self._lanes = capacity, lanes
        self._by_use: list[Checkpoint] = []

    def add(self, lane: Slot, length: int, checkpoint: Checkpoint) -> None:
        # A tool loop builds on its anchor for any number of turns, without ever restoring it.
        if anchor := lane.checkpoints.get(lane.anchor):
            self.use(anchor)
        if len(self._by_use) == self._capacity:
            self._evict()
        lane.checkpoints[length] = checkpoint
        self._by_use.append(checkpoint)

    def use(self, checkpoint: Checkpoint) -> None:
        self._by_use.remove(checkpoint)
        self._by_use.append(checkpoint)

    def _evict(self) -> None:
        lanes = self._lanes()
        expected = {lane.checkpoints.get(at) for lane in lanes for at in (*lane.landmarks, lane.resumed)}
        victim = next((kept for kept in self._by_use if kept not in expected), self._by_use[0])
        self._by_use.remove(victim)
        for lane in lanes:
            lane.checkpoints = {at: kept for at, kept in lane.checkpoints.items() if kept is not victim}

    def drop(self, lane: Slot, after: int) -> None:
        if any(at > after for at in lane.checkpoints):
            lane.checkpoints = {at: kept for at, kept in lane.checkpoints.items() if at <= after}
            held = {kept for other in (lane, *self._lanes()) for kept in other.checkpoints.values()}
            self._by_use = [kept for kept in self._by_use if kept in held]

    def check(self) -> None:
        assert {kept for lane in self._lanes() for kept in lane.checkpoints.values()} == set(self._by_use)
        assert len(self._by_use) <= self._capacity
