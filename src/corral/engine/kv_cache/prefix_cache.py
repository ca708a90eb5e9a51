"""The prefix cache: the books of the model's memory, kept ahead of the moves that make them true.

Invariants:
- A lane is busy or idle. Only idle lanes are evicted, least recently used first.
- With plain attention a lane can resume at any length. Otherwise only at its tip or at a checkpoint.
- No window cell is shared: libllama never reclaims a shared one, so they would fill the small pool.
  A fork always restores its running state, and so a lane needs at most one window of cells.
- No lane resumes inside an image. Only a busy lane may end inside one.
- Lanes share cells only from their start, and never past `Slot.exact`.
"""

import sys
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from corral.engine.config import SchedulerConfig
from corral.engine.kv_cache.checkpoints import CheckpointLRU
from corral.engine.kv_cache.context_shift import ShiftSpan, find_shift_span
from corral.engine.kv_cache.ops import (
    Checkpoint,
    CopyKV,
    KVBlock,
    KVOp,
    LoadKV,
    OffloadKV,
    RestoreCheckpoint,
    SaveCheckpoint,
    ShiftKV,
    TruncateKV,
    resume_point,
)
from corral.engine.kv_cache.slot import PrefixDivergence, Slot
from corral.engine.sequence import Sequence
from corral.engine.tokens import Tokens, position, shared_length

# MERGED: Counts the pool's cells, since libllama does not say how many are free.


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


# An idle lane is overwritten, instead of forked, where that loses no more tokens than this.
_CHEAP_TAIL_TOKENS = 16
# An evicted lane is stored if it alone holds this many tokens.
_WORTH_STORING_TOKENS = 32


@dataclass(frozen=True)
class PrefixMatch:
    slot: Slot | None = None
    resume: int = 0
    """The tokens that `lane` can hand over."""
    shared: int = 0
    """The longest prefix that any lane has in common, whether or not it can resume there."""
    cut: ShiftSpan | None = None
    """With context shifting: `lane` is to be taken over, and to be cut so."""
    nearest: Slot | None = None
    """The lane that has `shared` in common."""

    @property
    def cells(self) -> list[int]:
        cells = self.slot.cells if self.slot else []
        if cut := self.cut:
            return (cells[: cut.start] + cells[cut.end :])[: self.resume - len(cut.seam)]
        return cells[: self.resume]


class PrefixCache:
    def __init__(self, config: SchedulerConfig) -> None:
        """Starts by emptying every lane, so a new cache can take over a memory in any state."""
        self._config = config
        self._cells = CellAllocator(config.cells)
        self._free_ids = list(reversed(range(config.slots)))
        self._busy: list[Slot] = []
        self._idle: list[Slot] = []
        self._checkpoints = CheckpointLRU(config.checkpoints, lambda: self.slots)
        self._moves: list[KVOp] = [TruncateKV(slot, 0) for slot in range(config.sequence_ids)]

    @property
    def slots(self) -> list[Slot]:
        return self._busy + self._idle

    @property
    def used_cells(self) -> int:
        return self._config.cells - self._cells.free

    def take_moves(self) -> list[KVOp]:
        moves, self._moves = self._moves, []
        return moves

    def find(self, cache_salt: str, tokens: Tokens, limit: int) -> PrefixMatch:
        """The furthest that `tokens` can resume, up to `limit`. Changes nothing."""
        best, nearest, resume, longest = None, None, 0, 0
        for slot in self.slots:
            if slot.cache_salt == cache_salt:
                shared = min(shared_length(slot.tokens, tokens), limit, slot.exact)
                # Of equals, one that the tokens only add to, and else the one that was used last.
                if shared > longest or (shared == longest and not (nearest and nearest.length == shared)):
                    nearest, longest = slot, shared
                point = self._resume_point(slot, shared)
                if point > resume or (best and point == resume and slot.length < best.length):
                    best, resume = slot, point
        match = PrefixMatch(best, resume, longest, nearest=nearest)
        return self._shifted(match, cache_salt, tokens[:limit]) if self._config.context_shift else match

    def _shifted(self, match: PrefixMatch, cache_salt: str, tokens: Tokens) -> PrefixMatch:
        """`match`, or one that gets further with cells that are not exact."""
        for slot in self._idle:
            if slot.cache_salt == cache_salt:
                cut, resume = find_shift_span(slot.tokens, tokens)
                if resume > match.resume and not _moved_too(slot, cut, self._busy):
                    match = PrefixMatch(slot, resume, resume, cut)
        return match

    def _resume_point(self, slot: Slot, limit: int) -> int:
        return resume_point(slot.checkpoints, slot.length, limit) if self._config.checkpointed else limit

    def pinned_cells(self, match: PrefixMatch) -> int:
        """The cells that no eviction could free, once `match` is claimed."""
        return self._cells.distinct([match.cells, *(slot.cells for slot in self._busy)])

    def claim(self, sequence: Sequence, match: PrefixMatch) -> Slot:
        """A busy lane that holds the match. The caller has checked that the busy lanes leave room for it."""
        source, prompt_length = match.slot, len(sequence.tokens)
        if sequence.num_cached_tokens is None and match.nearest:
            sequence.divergence = PrefixDivergence.of(match.nearest.tokens, sequence.tokens, match.shared)
        # A repeat takes its lane back. Attention sums in the order of the cells, so the same cells round the same.
        spent = source in self._idle and (
            match.cut
            or source.length - match.resume <= _CHEAP_TAIL_TOKENS
            or source.prompt_length == prompt_length == match.resume + 1
        )
        roomy = not spent and self._evict_for(
            ids=1, sliding_window_cells=self._window_of(match.resume), spare=source
        )
        if roomy:
            slot = Slot(self._free_ids.pop(), sequence.cache_salt)
            if source:
                self._fork(source, slot, match.resume)
        else:
            assert source
            slot = source
            self._idle.remove(slot)
            if match.cut and match.cut.end > match.cut.start:
                self._shift(slot, match.cut, match.resume)
            self.rewind(slot, match.resume)
        slot.prompt_length, slot.resumed = prompt_length, match.resume
        slot.reply_start, slot.last_user_boundary = sequence.reply_start, sequence.last_user_boundary
        slot.offloadable |= sequence.offloadable
        self._busy.append(slot)
        return slot

    def _shift(self, slot: Slot, cut: ShiftSpan, length: int) -> None:
        """Every eviction comes before the move, so that no lane is stored with cells that have moved."""
        for other in _moved_too(slot, cut, self._idle):
            self._evict(other)
        self.rewind(slot, cut.end + length - cut.start - len(cut.seam))
        span = slice(cut.start, cut.end)
        self._cells.drop(slot.cells[span])
        self._evict_for(cells=len(cut.seam))
        slot.tokens[span], slot.cells[span] = cut.seam, self._cells.take(len(cut.seam))
        slot.exact = min(slot.exact, cut.start)
        self._moves.append(ShiftKV(slot.id, cut.start, cut.end, cut.seam))

    def _fork(self, source: Slot, slot: Slot, length: int) -> None:
        if length == source.length:
            self.checkpoint(source)
        slot.tokens, slot.cells = source.tokens[:length], source.cells[:length]
        slot.checkpoints = {at: kept for at, kept in source.checkpoints.items() if at <= length}
        self._cells.share(slot.cells)
        self._moves.append(CopyKV(source.id, slot.id, position(source.tokens, length)))
        if self._config.checkpointed:
            self._restore(slot, length)

    def release(self, slot: Slot) -> None:
        self._busy.remove(slot)
        self._idle.append(slot)
        if not slot.length:
            self._evict(slot)

    def extend(self, slot: Slot, tokens: Tokens) -> None:
        """Book `tokens` as computed. `make_room` came first."""
        slot.tokens += tokens
        slot.cells += self._cells.take(len(tokens))

    def load(self, slot: Slot, piece: KVBlock, wanted: Tokens) -> None:
        """Take the lane further into `wanted` with a stored piece, if it does that and there is room for it."""
        whole = self._config.checkpointed
        end = piece.start + shared_length(piece.tokens, wanted[piece.start :])
        if whole:
            end = resume_point(piece.checkpoints, len(piece.tokens), end)
        if not piece.start <= slot.length < end:
            return
        # A whole piece replaces the lane, whose own cells then count as room.
        cells = len(piece.tokens) - whole * self._cells.private(slot.cells)
        sliding_window_cells = self._window_of(len(piece.tokens)) - self._window_of(slot.length)
        if not self._evict_for(cells=cells, sliding_window_cells=sliding_window_cells):
            return
        if whole:
            self.rewind(slot, 0)
        self._moves.append(LoadKV(slot.id, piece, position(wanted, slot.length), position(wanted, end)))
        self.extend(slot, piece.tokens if whole else wanted[slot.length : end])
        for at, state in piece.checkpoints.items():
            if at <= end:
                self._checkpoints.add(slot, at, Checkpoint(state))
        self.rewind(slot, end)

    def rewind(self, slot: Slot, length: int, *, within_step: bool = False) -> None:
        """Go back to `length`, or to the nearest resume point before it. The rest is a gap to compute again.

        `within_step`: the last step computed all that is dropped, so the window before it is still whole.
        """
        trimmable = not (self._config.recurrent if within_step else self._config.checkpointed)
        length = length if trimmable else self._resume_point(slot, length)
        if length == slot.length:
            return
        if length and not trimmable:
            # First, since a recurrent state refuses to be trimmed.
            self._restore(slot, length)
        self._moves.append(TruncateKV(slot.id, position(slot.tokens, length)))
        self._cells.drop(slot.cells[length:])
        del slot.tokens[length:], slot.cells[length:]
        self.drop_checkpoints(slot, after=length)
        if length <= slot.exact:
            slot.exact = sys.maxsize

    def drop_checkpoints(self, slot: Slot, after: int) -> None:
        self._checkpoints.drop(slot, after)

    def checkpoint(self, slot: Slot) -> None:
        """Make the lane's present length a lasting resume point, if need be at the cost of another."""
        if not self._config.checkpointed or not slot.length or slot.length in slot.checkpoints:
            return
        self._checkpoints.add(slot, slot.length, checkpoint := Checkpoint())
        self._moves.append(SaveCheckpoint(slot.id, checkpoint))

    def _restore(self, slot: Slot, length: int) -> None:
        checkpoint = slot.checkpoints[length]
        self._checkpoints.use(checkpoint)
        self._moves.append(RestoreCheckpoint(slot.id, checkpoint))

    @property
    def room(self) -> int:
        """The tokens that one step can add without evicting."""
        return min(self._cells.free, self._free_window_cells)

    def make_room(self, tokens: int) -> bool:
        """Evict until a step of `tokens` fits. If that fails, no idle lane is left."""
        return self._evict_for(cells=tokens, sliding_window_cells=tokens)

    def evict_all(self) -> None:
        self._evict_for(ids=self._config.slots)

    def _window_of(self, length: int) -> int:
        return min(length, self._config.sliding_window)

    @property
    def _free_window_cells(self) -> int:
        if not self._config.sliding_window:
            return self._config.cells
        return self._config.sliding_window_cells - sum(self._window_of(slot.length) for slot in self.slots)

    def _evict_for(
        self, ids: int = 0, cells: int = 0, sliding_window_cells: int = 0, spare: Slot | None = None
    ) -> bool:
        while (
            len(self._free_ids) < ids
            or self._cells.free < cells
            or self._free_window_cells < sliding_window_cells
        ):
            oldest = next((slot for slot in self._idle if slot is not spare), None)
            if oldest is None:
                return False
            self._evict(oldest)
        return True

    def _evict(self, slot: Slot) -> None:
        self._idle.remove(slot)
        if slot.offloadable:
            self._spill(slot)
        self.rewind(slot, 0)
        self._free_ids.append(slot.id)

    def _spill(self, slot: Slot) -> None:
        self.rewind(slot, min(slot.length, slot.exact))
        if not self._config.cache_replies:
            self.rewind(slot, min(slot.length, slot.reply_start))
        if self._cells.private(slot.cells) >= _WORTH_STORING_TOKENS:
            pinned_checkpoints = {at: slot.checkpoints[at] for at in sorted(slot.pinned_checkpoints)}
            self._moves.append(OffloadKV(slot.id, slot.cache_salt, slot.tokens[:], pinned_checkpoints))

    def check(self) -> None:
        """Raise if the books do not add up. Too slow for anything but tests."""
        slots = self.slots
        assert sorted([slot.id for slot in slots] + self._free_ids) == list(range(self._config.slots))
        assert all(len(slot.cells) == slot.length >= max(slot.checkpoints, default=0) for slot in slots)
        owners = Counter(cell for slot in slots for cell in slot.cells)
        assert owners == {cell: count for cell, count in enumerate(self._cells.owners.tolist()) if count}
        assert len(owners) + self._cells.free == self._config.cells
        assert self._free_window_cells >= 0
        assert all(owners[cell] == 1 for slot in slots for cell in slot.cells[slot.exact :])
        self._checkpoints.check()


def _moved_too(slot: Slot, cut: ShiftSpan, others: list[Slot]) -> list[Slot]:
    """Those that share a cell after the cut. A cell has one position, so it would move for them too."""
    first = slot.cells[cut.end : cut.end + 1] if cut.end > cut.start else None
    return [other for other in others if other.cells[cut.end : cut.end + 1] == first]
