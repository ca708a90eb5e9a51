"""Where checkpoints are kept, and which are evicted, since only a limited number fit in memory.

A checkpoint stays on the device if a sequence id beyond the slots can hold it. That id shares the slot's recurrent
state or the cells of its sliding window, which copies nothing, and neither does sharing them back. The oldest
checkpoint moves to RAM when its id or its cells are needed.

libllama reuses a sliding-window cell that has left its owner's window only if it has no other owner. So a slot's
`borrowed` cells count as taken even after they have left its window, until `trim_window` lets go of them.
"""

from collections.abc import Callable, Iterable

from corral.engine.config import SchedulerConfig
from corral.engine.kv_cache.ops import (
    Checkpoint,
    CopyKV,
    DropRunningState,
    KVOp,
    RestoreCheckpoint,
    SaveCheckpoint,
    TruncateKV,
)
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
        self._held_window_cells: dict[Checkpoint, int] = {}
        """The sliding-window cells of each of those."""
        self._free_holders = list(range(config.slots, config.spare_id))
        self._unsaved: set[Checkpoint] = set()
        """The checkpoints that are only on the device."""

    def take(self, slot: Slot) -> None:
        """Checkpoint a slot at its current length."""
        self.add(slot, slot.length, checkpoint := Checkpoint())
        window_cells = self.window_cells(slot.length)
        while not slot.rolled_back:
            if self._free_holders and window_cells <= self.free_window_cells:
                holder = self._holders[checkpoint] = self._free_holders.pop()
                self._held_window_cells[checkpoint] = window_cells
                self._unsaved.add(checkpoint)
                self._queue(CopyKV(slot.id, holder, end=-1, start=self._window_start(slot.length)))
                return
            if not self.move_oldest_to_ram():
                break
        self._queue(SaveCheckpoint(slot.id, checkpoint))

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
        holder = self._holders.get(checkpoint)
        # A holder has all the cells of a recurrent model, but only the window's of another.
        start = length if holder is None else self._window_start(length)
        if source and start:
            # Some of llama.cpp's hybrid memories abort on the copy of a range, so this copies all.
            self._queue(CopyKV(source.id, slot.id, end=-1))
        if self._config.sliding_window and start:
            self.drop_running_state(slot)
        if holder is None:
            self._queue(RestoreCheckpoint(slot.id, checkpoint))
        else:
            self._queue(TruncateKV(slot.id, start))
            self._queue(CopyKV(holder, slot.id, end=-1, start=start))
        slot.borrowed = range(start, length) if self._config.sliding_window else range(0)
        slot.has_running_state = True

    def drop_running_state(self, slot: Slot) -> None:
        """Leave a slot only its cells of full attention, which can be cut and extended anywhere."""
        if slot.has_running_state and slot.length:
            self._queue(DropRunningState(slot.id))
        slot.has_running_state, slot.rolled_back, slot.borrowed = False, False, range(0)

    def save_for_offload(self, slot: Slot, start: int, end: int) -> dict[int, Checkpoint]:
        """Copy to RAM, and return, the checkpoints to offload with a slot's tokens from `start` to `end`.

        These are its preferred ones there, and its running state if that is at `end`. It loses its other checkpoints.
        """
        self.drop(slot, slot.checkpoints.keys() - slot.preferred_checkpoints)
        saved = {at: kept for at, kept in slot.checkpoints.items() if start <= at <= end}
        for checkpoint in saved.values():
            self._copy_to_ram(checkpoint)
        has_end_state = self._config.checkpointed and slot.has_running_state and end == slot.length
        if has_end_state and end - max(saved, default=0) >= self._config.device.min_checkpoint_gap:
            saved[end] = Checkpoint()
            self._queue(SaveCheckpoint(slot.id, saved[end]))
        return saved

    def move_oldest_to_ram(self) -> bool:
        """Move the least recently used checkpoint on the device to RAM, and return whether there was one."""
        if oldest := next((kept for kept in self._lru if kept in self._holders), None):
            self._copy_to_ram(oldest)
            self._free_holder(oldest)
        return oldest is not None

    def _copy_to_ram(self, checkpoint: Checkpoint) -> None:
        """Have a checkpoint's `state` filled in, if it is only on the device."""
        if checkpoint in self._unsaved:
            self._unsaved.remove(checkpoint)
            self._queue(SaveCheckpoint(self._holders[checkpoint], checkpoint))

    def drop(self, slot: Slot, lengths: Iterable[int]) -> None:
        """Remove a slot's checkpoints at these lengths, and free those that no other slot holds."""
        for at in lengths:
            dropped = slot.checkpoints.pop(at)
            if not any(other.checkpoints.get(at) is dropped for other in self._slots()):
                self._free(dropped)

    # The cells of a sliding window.

    def window_cells(self, length: int) -> int:
        """Return the number of sliding-window cells that a slot of this length needs."""
        return min(length, self._config.sliding_window)

    @property
    def free_window_cells(self) -> int:
        """The sliding-window cells that libllama is sure to find. A shared cell counts as taken by each owner."""
        if not self._config.sliding_window:
            return self._config.cells
        taken = sum(self.window_cells(slot.length) + self._count_stale(slot) for slot in self._slots())
        return self._config.sliding_window_cells - taken - sum(self._held_window_cells.values())

    def trim_window(self) -> bool:
        """Have the slot with the most borrowed cells outside its window let go of those. Return whether one did."""
        slot = max(self._slots(), key=self._count_stale, default=None)
        if not (slot and self._count_stale(slot)):
            return False
        # libllama can drop only all of a window, so the spare id holds the part to keep meanwhile.
        spare, start = self._config.spare_id, self._window_start(slot.length)
        self._queue(CopyKV(slot.id, spare, end=-1, start=start))
        self._queue(DropRunningState(slot.id))
        self._queue(TruncateKV(slot.id, start))
        self._queue(CopyKV(spare, slot.id, end=-1, start=start))
        self._queue(TruncateKV(spare, 0))
        slot.borrowed = range(start, slot.borrowed.stop)
        return True

    def _window_start(self, length: int) -> int:
        """Return where the sliding window of a slot of this length starts, or 0 if the model has none."""
        return length - self.window_cells(length) if self._config.sliding_window else 0

    def _count_stale(self, slot: Slot) -> int:
        """Count the cells that a slot has borrowed and that have left its window."""
        borrowed = slot.borrowed
        return max(min(borrowed.stop, self._window_start(slot.length)) - borrowed.start, 0) if borrowed else 0

    # Eviction.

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
        del self._held_window_cells[checkpoint]
        self._queue(TruncateKV(holder, 0))

    def check(self) -> None:
        """Assert that the slots hold exactly the tracked checkpoints, and no more than the capacity."""
        held = {kept for slot in self._slots() for kept in slot.checkpoints.values()}
        assert self._unsaved <= self._holders.keys() <= held == set(self._lru)
        assert self.free_window_cells >= 0
        assert len(self._lru) <= self._config.checkpoints
        assert len(self._holders) + len(self._free_holders) == self._config.device_checkpoints
