"""Which checkpoints stay, when there is room for only so many."""

from collections.abc import Callable

from corral.engine.kv_cache.ops import Checkpoint
from corral.engine.kv_cache.slot import Slot


class CheckpointLRU:
    """Those that no lane expects to come back to go first. Among equals, the least recently used goes."""

    def __init__(self, capacity: int, slots: Callable[[], list[Slot]]) -> None:
        self._capacity, self._slots = capacity, slots
        self._by_use: list[Checkpoint] = []

    def add(self, slot: Slot, length: int, checkpoint: Checkpoint) -> None:
        # A tool loop builds on its anchor for any number of turns, without ever restoring it.
        if last_user_boundary := slot.checkpoints.get(slot.last_user_boundary):
            self.use(last_user_boundary)
        if len(self._by_use) == self._capacity:
            self._evict()
        slot.checkpoints[length] = checkpoint
        self._by_use.append(checkpoint)

    def use(self, checkpoint: Checkpoint) -> None:
        self._by_use.remove(checkpoint)
        self._by_use.append(checkpoint)

    def _evict(self) -> None:
        slots = self._slots()
        expected = {
            slot.checkpoints.get(at) for slot in slots for at in (*slot.pinned_checkpoints, slot.resumed)
        }
        victim = next((kept for kept in self._by_use if kept not in expected), self._by_use[0])
        self._by_use.remove(victim)
        for slot in slots:
            slot.checkpoints = {at: kept for at, kept in slot.checkpoints.items() if kept is not victim}

    def drop(self, slot: Slot, after: int) -> None:
        if any(at > after for at in slot.checkpoints):
            slot.checkpoints = {at: kept for at, kept in slot.checkpoints.items() if at <= after}
            held = {kept for other in (slot, *self._slots()) for kept in other.checkpoints.values()}
            self._by_use = [kept for kept in self._by_use if kept in held]

    def check(self) -> None:
        assert {kept for slot in self._slots() for kept in slot.checkpoints.values()} == set(self._by_use)
        assert len(self._by_use) <= self._capacity
