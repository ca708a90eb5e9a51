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
    lane: Slot | None = None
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
        cells = self.lane.cells if self.lane else []
        if cut := self.cut:
            return (cells[: cut.start] + cells[cut.end :])[: self.resume - len(cut.seam)]
        return cells[: self.resume]


class PrefixCache:
    def __init__(self, limits: SchedulerConfig) -> None:
        """Starts by emptying every lane, so a new cache can take over a memory in any state."""
        self._limits = limits
        self._cells = CellAllocator(limits.cells)
        self._free_ids = list(reversed(range(limits.lanes)))
        self._busy: list[Slot] = []
        self._idle: list[Slot] = []
        self._checkpoints = CheckpointLRU(limits.checkpoints, lambda: self.lanes)
        self._moves: list[KVOp] = [TruncateKV(lane, 0) for lane in range(limits.sequence_ids)]

    @property
    def lanes(self) -> list[Slot]:
        return self._busy + self._idle

    @property
    def used_cells(self) -> int:
        return self._limits.cells - self._cells.free

    def take_moves(self) -> list[KVOp]:
        moves, self._moves = self._moves, []
        return moves

    def find(self, scope: str, tokens: Tokens, limit: int) -> PrefixMatch:
        """The furthest that `tokens` can resume, up to `limit`. Changes nothing."""
        best, nearest, resume, longest = None, None, 0, 0
        for lane in self.lanes:
            if lane.scope == scope:
                shared = min(shared_length(lane.tokens, tokens), limit, lane.exact)
                # Of equals, one that the tokens only add to, and else the one that was used last.
                if shared > longest or (shared == longest and not (nearest and nearest.length == shared)):
                    nearest, longest = lane, shared
                point = self._resume_point(lane, shared)
                if point > resume or (best and point == resume and lane.length < best.length):
                    best, resume = lane, point
        match = PrefixMatch(best, resume, longest, nearest=nearest)
        return self._shifted(match, scope, tokens[:limit]) if self._limits.context_shift else match

    def _shifted(self, match: PrefixMatch, scope: str, tokens: Tokens) -> PrefixMatch:
        """`match`, or one that gets further with cells that are not exact."""
        for lane in self._idle:
            if lane.scope == scope:
                cut, resume = find_shift_span(lane.tokens, tokens)
                if resume > match.resume and not _moved_too(lane, cut, self._busy):
                    match = PrefixMatch(lane, resume, resume, cut)
        return match

    def _resume_point(self, lane: Slot, limit: int) -> int:
        return resume_point(lane.checkpoints, lane.length, limit) if self._limits.checkpointed else limit

    def pinned_cells(self, match: PrefixMatch) -> int:
        """The cells that no eviction could free, once `match` is claimed."""
        return self._cells.distinct([match.cells, *(lane.cells for lane in self._busy)])

    def claim(self, sequence: Sequence, match: PrefixMatch) -> Slot:
        """A busy lane that holds the match. The caller has checked that the busy lanes leave room for it."""
        source, prompt_length = match.lane, len(sequence.tokens)
        if sequence.reused is None and match.nearest:
            sequence.fork = PrefixDivergence.of(match.nearest.tokens, sequence.tokens, match.shared)
        # A repeat takes its lane back. Attention sums in the order of the cells, so the same cells round the same.
        spent = source in self._idle and (
            match.cut
            or source.length - match.resume <= _CHEAP_TAIL_TOKENS
            or source.prompt_length == prompt_length == match.resume + 1
        )
        roomy = not spent and self._evict_for(ids=1, window_cells=self._window_of(match.resume), spare=source)
        if roomy:
            lane = Slot(self._free_ids.pop(), sequence.scope)
            if source:
                self._fork(source, lane, match.resume)
        else:
            assert source
            lane = source
            self._idle.remove(lane)
            if match.cut and match.cut.end > match.cut.start:
                self._shift(lane, match.cut, match.resume)
            self.rewind(lane, match.resume)
        lane.prompt_length, lane.resumed = prompt_length, match.resume
        lane.reply_start, lane.anchor = sequence.reply_start, sequence.anchor
        lane.lasting |= sequence.lasting
        self._busy.append(lane)
        return lane

    def _shift(self, lane: Slot, cut: ShiftSpan, length: int) -> None:
        """Every eviction comes before the move, so that no lane is stored with cells that have moved."""
        for other in _moved_too(lane, cut, self._idle):
            self._evict(other)
        self.rewind(lane, cut.end + length - cut.start - len(cut.seam))
        span = slice(cut.start, cut.end)
        self._cells.drop(lane.cells[span])
        self._evict_for(cells=len(cut.seam))
        lane.tokens[span], lane.cells[span] = cut.seam, self._cells.take(len(cut.seam))
        lane.exact = min(lane.exact, cut.start)
        self._moves.append(ShiftKV(lane.id, cut.start, cut.end, cut.seam))

    def _fork(self, source: Slot, lane: Slot, length: int) -> None:
        if length == source.length:
            self.checkpoint(source)
        lane.tokens, lane.cells = source.tokens[:length], source.cells[:length]
        lane.checkpoints = {at: kept for at, kept in source.checkpoints.items() if at <= length}
        self._cells.share(lane.cells)
        self._moves.append(CopyKV(source.id, lane.id, position(source.tokens, length)))
        if self._limits.checkpointed:
            self._restore(lane, length)

    def release(self, lane: Slot) -> None:
        self._busy.remove(lane)
        self._idle.append(lane)
        if not lane.length:
            self._evict(lane)

    def extend(self, lane: Slot, tokens: Tokens) -> None:
        """Book `tokens` as computed. `make_room` came first."""
        lane.tokens += tokens
        lane.cells += self._cells.take(len(tokens))

    def load(self, lane: Slot, piece: KVBlock, wanted: Tokens) -> None:
        """Take the lane further into `wanted` with a stored piece, if it does that and there is room for it."""
        whole = self._limits.checkpointed
        end = piece.start + shared_length(piece.tokens, wanted[piece.start :])
        if whole:
            end = resume_point(piece.checkpoints, len(piece.tokens), end)
        if not piece.start <= lane.length < end:
            return
        # A whole piece replaces the lane, whose own cells then count as room.
        cells = len(piece.tokens) - whole * self._cells.private(lane.cells)
        window_cells = self._window_of(len(piece.tokens)) - self._window_of(lane.length)
        if not self._evict_for(cells=cells, window_cells=window_cells):
            return
        if whole:
            self.rewind(lane, 0)
        self._moves.append(LoadKV(lane.id, piece, position(wanted, lane.length), position(wanted, end)))
        self.extend(lane, piece.tokens if whole else wanted[lane.length : end])
        for at, state in piece.checkpoints.items():
            if at <= end:
                self._checkpoints.add(lane, at, Checkpoint(state))
        self.rewind(lane, end)

    def rewind(self, lane: Slot, length: int, *, within_step: bool = False) -> None:
        """Go back to `length`, or to the nearest resume point before it. The rest is a gap to compute again.

        `within_step`: the last step computed all that is dropped, so the window before it is still whole.
        """
        trimmable = not (self._limits.recurrent if within_step else self._limits.checkpointed)
        length = length if trimmable else self._resume_point(lane, length)
        if length == lane.length:
            return
        if length and not trimmable:
            # First, since a recurrent state refuses to be trimmed.
            self._restore(lane, length)
        self._moves.append(TruncateKV(lane.id, position(lane.tokens, length)))
        self._cells.drop(lane.cells[length:])
        del lane.tokens[length:], lane.cells[length:]
        self.drop_checkpoints(lane, after=length)
        if length <= lane.exact:
            lane.exact = sys.maxsize

    def drop_checkpoints(self, lane: Slot, after: int) -> None:
        self._checkpoints.drop(lane, after)

    def checkpoint(self, lane: Slot) -> None:
        """Make the lane's present length a lasting resume point, if need be at the cost of another."""
        if not self._limits.checkpointed or not lane.length or lane.length in lane.checkpoints:
            return
        self._checkpoints.add(lane, lane.length, checkpoint := Checkpoint())
        self._moves.append(SaveCheckpoint(lane.id, checkpoint))

    def _restore(self, lane: Slot, length: int) -> None:
        checkpoint = lane.checkpoints[length]
        self._checkpoints.use(checkpoint)
        self._moves.append(RestoreCheckpoint(lane.id, checkpoint))

    @property
    def room(self) -> int:
        """The tokens that one step can add without evicting."""
        return min(self._cells.free, self._free_window_cells)

    def make_room(self, tokens: int) -> bool:
        """Evict until a step of `tokens` fits. If that fails, no idle lane is left."""
        return self._evict_for(cells=tokens, window_cells=tokens)

    def evict_all(self) -> None:
        self._evict_for(ids=self._limits.lanes)

    def _window_of(self, length: int) -> int:
        return min(length, self._limits.window)

    @property
    def _free_window_cells(self) -> int:
        if not self._limits.window:
            return self._limits.cells
        return self._limits.window_cells - sum(self._window_of(lane.length) for lane in self.lanes)

    def _evict_for(
        self, ids: int = 0, cells: int = 0, window_cells: int = 0, spare: Slot | None = None
    ) -> bool:
        while len(self._free_ids) < ids or self._cells.free < cells or self._free_window_cells < window_cells:
            oldest = next((lane for lane in self._idle if lane is not spare), None)
            if oldest is None:
                return False
            self._evict(oldest)
        return True

    def _evict(self, lane: Slot) -> None:
        self._idle.remove(lane)
        if lane.lasting:
            self._spill(lane)
        self.rewind(lane, 0)
        self._free_ids.append(lane.id)

    def _spill(self, lane: Slot) -> None:
        self.rewind(lane, min(lane.length, lane.exact))
        if not self._limits.cache_replies:
            self.rewind(lane, min(lane.length, lane.reply_start))
        if self._cells.private(lane.cells) >= _WORTH_STORING_TOKENS:
            landmarks = {at: lane.checkpoints[at] for at in sorted(lane.landmarks)}
            self._moves.append(OffloadKV(lane.id, lane.scope, lane.tokens[:], landmarks))

    def check(self) -> None:
        """Raise if the books do not add up. Too slow for anything but tests."""
        lanes = self.lanes
        assert sorted([lane.id for lane in lanes] + self._free_ids) == list(range(self._limits.lanes))
        assert all(len(lane.cells) == lane.length >= max(lane.checkpoints, default=0) for lane in lanes)
        owners = Counter(cell for lane in lanes for cell in lane.cells)
        assert owners == {cell: count for cell, count in enumerate(self._cells.owners.tolist()) if count}
        assert len(owners) + self._cells.free == self._limits.cells
        assert self._free_window_cells >= 0
        assert all(owners[cell] == 1 for lane in lanes for cell in lane.cells[lane.exact :])
        self._checkpoints.check()


def _moved_too(lane: Slot, cut: ShiftSpan, others: list[Slot]) -> list[Slot]:
    """Those that share a cell after the cut. A cell has one position, so it would move for them too."""
    first = lane.cells[cut.end : cut.end + 1] if cut.end > cut.start else None
    return [other for other in others if other.cells[cut.end : cut.end + 1] == first]
