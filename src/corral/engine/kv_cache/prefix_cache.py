"""The prefix cache, which tracks the tokens that each slot holds in the KV cache and matches prompts against them.

Its methods update this bookkeeping at once, and queue the KV operations that the model runner applies before the
next forward pass.

Invariants:
- A slot is busy (a running sequence holds it) or idle. Only idle slots are evicted, least recently used first.
- With full attention a slot can resume at any length. Otherwise it can only at its end or at a checkpoint.
- No sliding-window cell is shared: llama.cpp never reclaims a shared one, so they would fill that small cache.
  A fork always restores a checkpoint instead, and so a slot needs at most one sliding window of those cells.
- No slot resumes inside an image. Only a busy slot may end inside one.
- Slots share cells only from their start, and never past `Slot.exact_length`.
"""

import sys
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from corral.core.events import CacheDivergence
from corral.core.vocab import Vocab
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
from corral.engine.kv_cache.slot import Slot
from corral.engine.tokens import Tokens, is_inside_image, position, shared_length

# An idle slot is overwritten, instead of forked, if that loses no more tokens than this.
_MAX_OVERWRITTEN_TOKENS = 16
# An evicted slot is offloaded only if it holds this many tokens that no other slot shares.
_MIN_OFFLOADED_TOKENS = 32
# The number of tokens that are quoted on each side of a divergence.
_QUOTED_TOKENS = 16


@dataclass(frozen=True)
class PrefixMatch:
    """The best cached prefix of a prompt. It is valid until the prefix cache next changes."""

    slot: Slot | None = None
    """The slot that can supply most of the prompt, if any can."""
    length: int = 0
    """The number of tokens that `slot` supplies."""
    shared: int = 0
    """The length of the longest prefix that any slot has in common, whether or not it can resume there."""
    nearest: Slot | None = None
    """The slot that has `shared` tokens in common."""
    shift: ShiftSpan | None = None
    """For a context shift, the span to remove from `slot`, which is then taken over and not forked."""

    @property
    def cells(self) -> list[int]:
        """The existing cells that the match reuses."""
        cells = self.slot.cells if self.slot else []
        if span := self.shift:
            return (cells[: span.start] + cells[span.end :])[: self.length - len(span.replacement)]
        return cells[: self.length]


class PrefixCache:
    """The slots of one KV cache. A sequence matches a prefix, claims a slot, extends it, and releases it."""

    def __init__(self, config: SchedulerConfig) -> None:
        self._config = config
        self._cells = CellAllocator(config.cells)
        self._free_ids = list(reversed(range(config.slots)))
        self._busy: list[Slot] = []
        self._idle: list[Slot] = []
        """The idle slots, least recently used first."""
        self._checkpoints = CheckpointLRU(config.checkpoints, lambda: self.slots)
        # Every sequence id is emptied first, so that a new prefix cache can take over a KV cache in any state.
        self._kv_ops: list[KVOp] = [TruncateKV(seq_id, 0) for seq_id in range(config.sequence_ids)]

    @property
    def slots(self) -> list[Slot]:
        return self._busy + self._idle

    def take_kv_ops(self) -> list[KVOp]:
        """Return the queued KV operations and clear the queue. The caller must have them applied, in order."""
        kv_ops, self._kv_ops = self._kv_ops, []
        return kv_ops

    # Matching a prefix.

    def match_prefix(self, cache_salt: str, tokens: Tokens, limit: int) -> PrefixMatch:
        """Find the longest prefix of `tokens`, up to `limit`, from which a slot can resume. This changes nothing."""
        best, best_length = None, 0
        nearest, longest = None, 0
        for slot in self.slots:
            if slot.cache_salt != cache_salt:
                continue
            shared = min(shared_length(slot.tokens, tokens), limit, slot.exact_length)
            # Among equals, the nearest is a slot that the tokens only extend, or else the one used last.
            if shared > longest or (shared == longest and not (nearest and nearest.length == shared)):
                nearest, longest = slot, shared
            length = self._resume_point(slot, shared)
            if length > best_length or (best and length == best_length and slot.length < best.length):
                best, best_length = slot, length
        match = PrefixMatch(best, best_length, shared=longest, nearest=nearest)
        if self._config.context_shift:
            return self._match_with_shift(match, cache_salt, tokens[:limit])
        return match

    def _match_with_shift(self, match: PrefixMatch, cache_salt: str, tokens: Tokens) -> PrefixMatch:
        """Return a longer match that uses an idle slot's shifted cells, which are not exact, or else `match`."""
        for slot in self._idle:
            if slot.cache_salt == cache_salt:
                span, length = find_shift_span(slot.tokens, tokens)
                if length > match.length and not _sharing_shifted_cells(slot, span, self._busy):
                    match = PrefixMatch(slot, length, shared=length, shift=span)
        return match

    def _resume_point(self, slot: Slot, limit: int) -> int:
        return resume_point(slot.checkpoints, slot.length, limit) if self._config.checkpointed else limit

    # The life of a busy slot.

    def claim(
        self,
        match: PrefixMatch,
        *,
        cache_salt: str,
        prompt_length: int,
        reply_start: int,
        last_user_boundary: int,
        offloadable: bool,
    ) -> Slot:
        """Return a busy slot that holds the matched prefix, and record the given facts of its sequence in it.

        The matched slot is forked, unless it is idle and either little of it would be lost or there is no room
        for a fork. The caller must have checked that the busy slots leave room for the match.
        """
        source = match.slot
        # A repeated prompt takes its slot back. Attention sums in the order of the cells, so its logits are identical.
        take_over = source in self._idle and (
            match.shift
            or source.length - match.length <= _MAX_OVERWRITTEN_TOKENS
            or source.prompt_length == prompt_length == match.length + 1
        )
        window_cells = self._window_cells(match.length)
        if not take_over and self._evict_for(ids=1, window_cells=window_cells, keep=source):
            slot = Slot(self._free_ids.pop(), cache_salt)
            if source:
                self._fork(source, slot, match.length)
        else:
            assert source
            slot = source
            self._idle.remove(slot)
            if match.shift and match.shift.end > match.shift.start:
                self._shift(slot, match.shift, match.length)
            self.rewind(slot, match.length)
        slot.prompt_length, slot.resumed_at = prompt_length, match.length
        slot.reply_start, slot.last_user_boundary = reply_start, last_user_boundary
        slot.offloadable |= offloadable
        self._busy.append(slot)
        return slot

    def _fork(self, source: Slot, slot: Slot, length: int) -> None:
        """Make an empty slot share the first `length` cells of `source`."""
        if length == source.length:
            self.checkpoint(source)
        slot.tokens, slot.cells = source.tokens[:length], source.cells[:length]
        slot.checkpoints = {at: kept for at, kept in source.checkpoints.items() if at <= length}
        self._cells.share(slot.cells)
        end = position(source.tokens, length)
        if self._config.checkpointed:
            # Some of llama.cpp's hybrid memories abort on the copy of a range, so this copies all and then rewinds.
            self._kv_ops.append(CopyKV(source.id, slot.id, end=-1))
            self._restore_checkpoint(slot, length)
            self._kv_ops.append(TruncateKV(slot.id, end))
        else:
            self._kv_ops.append(CopyKV(source.id, slot.id, end))

    def _shift(self, slot: Slot, span: ShiftSpan, length: int) -> None:
        """Remove a span from a slot and shift the later cells down, leaving `length` tokens.

        Every eviction is queued before the shift, so that no slot is offloaded with cells that have moved.
        """
        for other in _sharing_shifted_cells(slot, span, self._idle):
            self._evict(other)
        self.rewind(slot, span.end + length - span.start - len(span.replacement))
        removed = slice(span.start, span.end)
        self._cells.release(slot.cells[removed])
        self._evict_for(cells=len(span.replacement))
        slot.tokens[removed] = span.replacement
        slot.cells[removed] = self._cells.allocate(len(span.replacement))
        slot.exact_length = min(slot.exact_length, span.start)
        self._kv_ops.append(ShiftKV(slot.id, span.start, span.end, span.replacement))

    def load(self, slot: Slot, block: KVBlock, wanted: Tokens) -> None:
        """Extend a slot with an offloaded block, if that takes it further into `wanted` and there is room."""
        # A checkpointed model's block cannot be cut, so it replaces all that the slot holds.
        replaces = self._config.checkpointed
        end = block.start + shared_length(block.tokens, wanted[block.start :])
        if replaces:
            end = resume_point(block.checkpoints, len(block.tokens), end)
        if not block.start <= slot.length < end:
            return
        cells = len(block.tokens) - (self._cells.count_unshared(slot.cells) if replaces else 0)
        window_cells = self._window_cells(len(block.tokens)) - self._window_cells(slot.length)
        if not self._evict_for(cells=cells, window_cells=window_cells):
            return
        if replaces:
            self.rewind(slot, 0)
        self._kv_ops.append(LoadKV(slot.id, block, position(wanted, slot.length), position(wanted, end)))
        self.extend(slot, block.tokens if replaces else wanted[slot.length : end])
        for at, state in block.checkpoints.items():
            if at <= end:
                self._checkpoints.add(slot, at, Checkpoint(state))
        self.rewind(slot, end)

    def extend(self, slot: Slot, tokens: Tokens) -> None:
        """Record `tokens` as computed at the end of a slot. `make_room` must have freed their cells."""
        slot.rolled_back = False
        slot.tokens += tokens
        slot.cells += self._cells.allocate(len(tokens))

    def rewind(self, slot: Slot, length: int, *, truncatable: bool = False) -> None:
        """Cut a slot to `length`, or to the nearest point before that from which it can resume.

        `truncatable` says that no checkpoint is needed: the last step computed all that is dropped, so the sliding
        window before it is still whole, and any recurrent state can be rolled back that far.
        """
        truncatable = truncatable or not self._config.checkpointed
        length = length if truncatable else self._resume_point(slot, length)
        if length == slot.length:
            return
        if length and not truncatable:
            self._restore_checkpoint(slot, length)  # First, since a recurrent state refuses to be truncated.
        self._kv_ops.append(TruncateKV(slot.id, position(slot.tokens, length)))
        slot.rolled_back = truncatable and self._config.recurrent
        self._cells.release(slot.cells[length:])
        del slot.tokens[length:], slot.cells[length:]
        self.drop_checkpoints(slot, after=length)
        if length <= slot.exact_length:
            slot.exact_length = sys.maxsize

    def release(self, slot: Slot) -> None:
        """Make a busy slot idle. Its tokens stay cached until it is evicted."""
        self._busy.remove(slot)
        self._idle.append(slot)
        if not slot.length:
            self._evict(slot)

    # Checkpoints.

    def checkpoint(self, slot: Slot) -> None:
        """Take a checkpoint at a slot's current length, if the model needs them. That may evict another."""
        if not self._config.checkpointed or not slot.length or slot.length in slot.checkpoints:
            return
        self._checkpoints.add(slot, slot.length, checkpoint := Checkpoint())
        self._kv_ops.append(SaveCheckpoint(slot.id, checkpoint))

    def drop_checkpoints(self, slot: Slot, after: int) -> None:
        """Remove a slot's checkpoints beyond the length `after`."""
        self._checkpoints.drop(slot, after)

    def _restore_checkpoint(self, slot: Slot, length: int) -> None:
        checkpoint = slot.checkpoints[length]
        self._checkpoints.touch(checkpoint)
        self._kv_ops.append(RestoreCheckpoint(slot.id, checkpoint))

    # Capacity and eviction.

    @property
    def used_cells(self) -> int:
        return self._config.cells - self._cells.num_free

    @property
    def available_cells(self) -> int:
        """The number of tokens that one step can add without an eviction."""
        return min(self._cells.num_free, self._free_window_cells)

    def count_pinned_cells(self, match: PrefixMatch | None = None) -> int:
        """Count the cells that no eviction could free: those of the busy slots, and of a match to be claimed."""
        return self._cells.count_distinct(
            [match.cells if match else [], *(slot.cells for slot in self._busy)]
        )

    def make_room(self, tokens: int) -> bool:
        """Evict idle slots until a step of `tokens` fits, and return whether it does. If not, all were evicted."""
        return self._evict_for(cells=tokens, window_cells=tokens)

    def evict_all(self) -> None:
        """Evict every idle slot."""
        self._evict_for(ids=self._config.slots)

    def _window_cells(self, length: int) -> int:
        """Return the number of sliding-window cells that a slot of this length needs."""
        return min(length, self._config.sliding_window)

    @property
    def _free_window_cells(self) -> int:
        if not self._config.sliding_window:
            return self._config.cells
        return self._config.sliding_window_cells - sum(self._window_cells(slot.length) for slot in self.slots)

    def _evict_for(
        self, *, ids: int = 0, cells: int = 0, window_cells: int = 0, keep: Slot | None = None
    ) -> bool:
        """Evict idle slots other than `keep` until these amounts are free, and return whether they are."""
        while (
            len(self._free_ids) < ids
            or self._cells.num_free < cells
            or self._free_window_cells < window_cells
        ):
            oldest = next((slot for slot in self._idle if slot is not keep), None)
            if oldest is None:
                return False
            self._evict(oldest)
        return True

    def _evict(self, slot: Slot) -> None:
        self._idle.remove(slot)
        if slot.offloadable:
            self._offload(slot)
        self.rewind(slot, 0)
        self._free_ids.append(slot.id)

    def _offload(self, slot: Slot) -> None:
        """Cut an evicted slot to the part that may be offloaded, and queue the offload if enough is left."""
        self.rewind(slot, min(slot.length, slot.exact_length))
        if not self._config.cache_replies:
            self.rewind(slot, min(slot.length, slot.reply_start))
        if self._cells.count_unshared(slot.cells) >= _MIN_OFFLOADED_TOKENS:
            checkpoints = {at: slot.checkpoints[at] for at in sorted(slot.preferred_checkpoints)}
            self._kv_ops.append(OffloadKV(slot.id, slot.cache_salt, slot.tokens[:], checkpoints))

    def check(self) -> None:
        """Assert that the bookkeeping is consistent. This is too slow for anything but tests."""
        slots = self.slots
        assert sorted([slot.id for slot in slots] + self._free_ids) == list(range(self._config.slots))
        assert all(len(slot.cells) == slot.length >= max(slot.checkpoints, default=0) for slot in slots)
        owners = Counter(cell for slot in slots for cell in slot.cells)
        assert owners == {cell: count for cell, count in enumerate(self._cells.ref_counts.tolist()) if count}
        assert len(owners) + self._cells.num_free == self._config.cells
        assert self._free_window_cells >= 0
        assert all(owners[cell] == 1 for slot in slots for cell in slot.cells[slot.exact_length :])
        self._checkpoints.check()


def _sharing_shifted_cells(slot: Slot, span: ShiftSpan, others: list[Slot]) -> list[Slot]:
    """Return those of `others` that share a cell of `slot` after the span.

    A cell has only one position, so the shift would move it for them too.
    """
    first = slot.cells[span.end : span.end + 1] if span.end > span.start else None
    return [other for other in others if other.cells[span.end : span.end + 1] == first]


class CellAllocator:
    """Reference-counts the KV cache's cells, since llama.cpp does not say how many are free.

    The cell numbers exist only here. They are not llama.cpp's.
    """

    def __init__(self, capacity: int) -> None:
        self.ref_counts = np.zeros(capacity, np.int16)
        self._free = list(range(capacity))

    @property
    def num_free(self) -> int:
        return len(self._free)

    def allocate(self, count: int) -> list[int]:
        cells = [self._free.pop() for _ in range(count)]
        for cell in cells:
            self.ref_counts[cell] = 1
        return cells

    def share(self, cells: list[int]) -> None:
        """Add a reference to each cell."""
        self.ref_counts[cells] += 1

    def release(self, cells: list[int]) -> None:
        """Drop a reference to each cell, and free those that have none left."""
        released = np.array(cells, np.intp)
        self.ref_counts[released] -= 1
        self._free += released[self.ref_counts[released] == 0].tolist()

    def count_unshared(self, cells: list[int]) -> int:
        return int(np.count_nonzero(self.ref_counts[cells] == 1))

    def count_distinct(self, groups: Iterable[list[int]]) -> int:
        seen = np.zeros(len(self.ref_counts), np.bool_)
        for cells in groups:
            seen[cells] = True
        return int(np.count_nonzero(seen))


@dataclass(frozen=True)
class PrefixDivergence:
    """The point at which a prompt differs from the nearest cached prefix. It explains a cache miss to the user."""

    shared: int
    """The number of tokens that the two have in common."""
    cached: Tokens
    """The tokens with which the cached prefix goes on."""

    @classmethod
    def of(cls, prefix: Tokens, prompt: Tokens, shared: int) -> "PrefixDivergence | None":
        """Return the divergence after `shared` tokens, or None if reuse ends there for another reason.

        The other reasons are that the prefix or the prompt ends, or that logits are wanted from there on.
        """
        cached, sent = prefix[shared : shared + _QUOTED_TOKENS], prompt[shared : shared + _QUOTED_TOKENS]
        return cls(shared, cached) if cached and sent and not shared_length(cached, sent) else None

    def describe(self, prompt: Tokens, vocab: Vocab) -> CacheDivergence:
        """Quote the text before the divergence, and how the cached prefix and the prompt each go on."""
        at = self.shared
        before, sent = prompt[max(at - _QUOTED_TOKENS, 0) : at], prompt[at : at + _QUOTED_TOKENS]
        return CacheDivergence(at, _quote(before, vocab), _quote(self.cached, vocab), _quote(sent, vocab))


def _quote(tokens: Tokens, vocab: Vocab) -> str:
    """Decode tokens, with one placeholder for each image or part of an image."""
    pieces = []
    for index, token in enumerate(tokens):
        if token >= 0:
            pieces.append(vocab.piece(token))
        elif index == 0 or not is_inside_image(tokens, index):
            pieces.append(b"[image]")
    return b"".join(pieces).decode(errors="replace")
