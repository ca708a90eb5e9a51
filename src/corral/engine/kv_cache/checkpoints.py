"""Where checkpoints are kept, and which are evicted, since only a limited number fit in memory.

A checkpoint of a recurrent state stays on the device if a spare sequence id can hold it. Sharing a slot with that
id copies nothing to RAM, and neither does sharing it back. The oldest moves to RAM when its id is needed.
"""

from collections.abc import Callable

from corral.engine.config import SchedulerConfig
from corral.engine.kv_cache.ops import Checkpoint, CopyKV, KVOp, RestoreCheckpoint, SaveCheckpoint, TruncateKV
from corral.engine.kv_cache.slot import Slot


class CheckpointStore:
    """Keeps the checkpoints of all slots within a capacity. Slots that share a prefix share its checkpoints.

    Checkpoints that no slot has pinned or resumed from are evicted first, and among equals the least recently used.
    """

    def __init__(
        self, config: SchedulerConfig, slots: Callable[[], list[Slot]], queue: Callable[[KVOp], None]
    ) -> None:
        """`slots` returns all the slots, and `queue` takes the KV operations."""
        self._config, self._slots, self._queue = config, slots, queue
        self._lru: list[Checkpoint] = []
        """All the checkpoints, least recently used first."""
        self._holders: dict[Checkpoint, int] = {}
        """The sequence id that holds each checkpoint that is on the device."""
        self._free_holders = list(range(config.slots, config.slots + config.device_checkpoints))
        self._unsaved: set[Checkpoint] = set()
        """The checkpoints that are only on the device."""

    def take(self, slot: Slot) -> None:
        """Checkpoint a slot at its current length."""
        self.add(slot, slot.length, checkpoint := Checkpoint())
        if slot.rolled_back or not self._config.device_checkpoints:
            self._queue(SaveCheckpoint(slot.id, checkpoint))
            return
        if not self._free_holders:
            oldest = next(kept for kept in self._lru if kept in self._holders)
            self.copy_to_ram(oldest)
            self._free_holder(oldest)
        holder = self._holders[checkpoint] = self._free_holders.pop()
        self._unsaved.add(checkpoint)
        self._queue(CopyKV(slot.id, holder, end=-1))

    def add(self, slot: Slot, length: int, checkpoint: Checkpoint) -> None:
        """Give a slot a checkpoint at `length`, evicting another if the capacity is reached."""
        # A tool loop builds on the last user message for any number of turns, without ever restoring its checkpoint.
        if after_user_message := slot.checkpoints.get(slot.last_user_boundary):
            self._touch(after_user_message)
        if len(self._lru) == self._config.checkpoints:
            self._evict()
        slot.checkpoints[length] = checkpoint
        self._lru.append(checkpoint)

    def restore(self, slot: Slot, length: int, source: Slot | None = None) -> None:
        """Put a slot's running state back to its checkpoint at `length`. The caller then truncates it there.

        A slot that is still empty first gets the cells of `source`.
        """
        checkpoint = slot.checkpoints[length]
        self._touch(checkpoint)
        if checkpoint in self._holders:
            self._queue(TruncateKV(slot.id, 0))
            self._queue(CopyKV(self._holders[checkpoint], slot.id, end=-1))
            return
        if source:  # Some of llama.cpp's hybrid memories abort on the copy of a range, so this copies all.
            self._queue(CopyKV(source.id, slot.id, end=-1))
        self._queue(RestoreCheckpoint(slot.id, checkpoint))

    def copy_to_ram(self, checkpoint: Checkpoint) -> None:
        """Have a checkpoint's `state` filled in, if it is only on the device."""
        if checkpoint in self._unsaved:
            self._unsaved.remove(checkpoint)
            self._queue(SaveCheckpoint(self._holders[checkpoint], checkpoint))

    def drop(self, slot: Slot, after: int) -> None:
        """Remove a slot's checkpoints beyond the length `after`, and free those that no other slot holds."""
        for at in [at for at in slot.checkpoints if at > after]:
            dropped = slot.checkpoints.pop(at)
            if not any(other.checkpoints.get(at) is dropped for other in self._slots()):
                self._free(dropped)

    def _touch(self, checkpoint: Checkpoint) -> None:
        self._lru.remove(checkpoint)
        self._lru.append(checkpoint)

    def _evict(self) -> None:
        slots = self._slots()
        pinned = {
            slot.checkpoints.get(at)
            for slot in slots
            for at in (*slot.preferred_checkpoints, slot.resumed_at)
        }
        victim = next((kept for kept in self._lru if kept not in pinned), self._lru[0])
        self._free(victim)
        for slot in slots:
            slot.checkpoints = {at: kept for at, kept in slot.checkpoints.items() if kept is not victim}

    def _free(self, checkpoint: Checkpoint) -> None:
        self._lru.remove(checkpoint)
        self._unsaved.discard(checkpoint)
        if checkpoint in self._holders:
            self._free_holder(checkpoint)

    def _free_holder(self, checkpoint: Checkpoint) -> None:
        self._free_holders.append(holder := self._holders.pop(checkpoint))
        self._queue(TruncateKV(holder, 0))

    def check(self) -> None:
        """Assert that the slots hold exactly the tracked checkpoints, and no more than the capacity."""
        held = {kept for slot in self._slots() for kept in slot.checkpoints.values()}
        assert self._unsaved <= self._holders.keys() <= held == set(self._lru)
        assert len(self._lru) <= self._config.checkpoints
        assert len(self._holders) + len(self._free_holders) == self._config.device_checkpoints
