"""The eviction of checkpoints, of which only a limited number fit in memory."""

from collections.abc import Callable

from corral.engine.kv_cache.ops import Checkpoint
from corral.engine.kv_cache.slot import Slot


class CheckpointLRU:
    """Keeps the checkpoints of all slots within a capacity. Slots that share a prefix share its checkpoints.

    Checkpoints that no slot has pinned or resumed from are evicted first, and among equals the least recently used.
    """

    def __init__(self, capacity: int, slots: Callable[[], list[Slot]]) -> None:
        self._capacity, self._slots = capacity, slots
        self._lru: list[Checkpoint] = []
        """All the checkpoints, least recently used first."""

    def add(self, slot: Slot, length: int, checkpoint: Checkpoint) -> None:
        """Give a slot a checkpoint at `length`, evicting another if the capacity is reached."""
        # A tool loop builds on the last user message for any number of turns, without ever restoring its checkpoint.
        if after_user_message := slot.checkpoints.get(slot.last_user_boundary):
            self.touch(after_user_message)
        if len(self._lru) == self._capacity:
            self._evict()
        slot.checkpoints[length] = checkpoint
        self._lru.append(checkpoint)

    def touch(self, checkpoint: Checkpoint) -> None:
        """Mark a checkpoint as the most recently used."""
        self._lru.remove(checkpoint)
        self._lru.append(checkpoint)

    def drop(self, slot: Slot, after: int) -> None:
        """Remove a slot's checkpoints beyond the length `after`, and free those that no other slot holds."""
        if any(at > after for at in slot.checkpoints):
            slot.checkpoints = {at: kept for at, kept in slot.checkpoints.items() if at <= after}
            held = {kept for other in (slot, *self._slots()) for kept in other.checkpoints.values()}
            self._lru = [kept for kept in self._lru if kept in held]

    def _evict(self) -> None:
        slots = self._slots()
        pinned = {
            slot.checkpoints.get(at)
            for slot in slots
            for at in (*slot.preferred_checkpoints, slot.resumed_at)
        }
        victim = next((kept for kept in self._lru if kept not in pinned), self._lru[0])
        self._lru.remove(victim)
        for slot in slots:
            slot.checkpoints = {at: kept for at, kept in slot.checkpoints.items() if kept is not victim}

    def check(self) -> None:
        """Assert that the slots hold exactly the tracked checkpoints, and no more than the capacity."""
        assert {kept for slot in self._slots() for kept in slot.checkpoints.values()} == set(self._lru)
        assert len(self._lru) <= self._capacity
