"""The prefix cache, which tracks the tokens that each slot holds in the KV cache and matches prompts against them.

Its methods update this bookkeeping at once, and queue the KV operations that the model runner applies before the
next forward pass.

Invariants:
- A slot is busy (a running sequence holds it) or idle. Only idle slots are evicted, least recently used first.
- With full attention a slot can resume at any length. Otherwise it can only at its end or at a checkpoint.
- A slot shares sliding-window cells only through a checkpoint, so a fork always restores one.
- No slot resumes inside an image. Only a busy slot may end inside one.
- Slots share cells only from their start, and never past `Slot.exact_length`.
- A long slot is evicted from its end, a step's token budget at a time, which bounds what one step copies to RAM.
- A slot that lacks its running state is idle, or is being loaded. It resumes only at a checkpoint.
"""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace

from corral.engine.config import SchedulerConfig
from corral.engine.kv_cache.cells import CellCounter
from corral.engine.kv_cache.checkpoints import CheckpointStore
from corral.engine.kv_cache.context_shift import ShiftSpan, find_shift_span
from corral.engine.kv_cache.ops import (
    Checkpoint,
    CopyKV,
    KVBlock,
    KVOp,
    LoadKV,
    OffloadKV,
    ShiftKV,
    TruncateKV,
)
from corral.engine.kv_cache.slot import Slot
from corral.engine.tokens import Tokens, count_stacked, cut_before, shared_length

# An idle slot is overwritten, instead of forked, if that loses no more tokens than this.
_MAX_OVERWRITTEN_TOKENS = 16
# An evicted slot is offloaded only if it holds this many tokens that no other slot shares.
_MIN_OFFLOADED_TOKENS = 32


@dataclass(frozen=True)
class PrefixMatch:
    """The best cached prefix of a prompt. It is valid until the prefix cache next changes."""

    prompt_length: int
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
    cells_only: bool = False
    """Whether `slot` supplies no running state, because an offloaded checkpoint at `length` or beyond will."""

    def up_to_offloaded(self, checkpoint: int) -> "PrefixMatch":
        """Return the match that has all the cached cells before an offloaded checkpoint at this length."""
        length = min(self.shared, checkpoint)
        return replace(self, slot=self.nearest if length else None, length=length, cells_only=True)


class PrefixCache:
    """The slots of one KV cache. A sequence matches a prefix, claims a slot, extends it, and releases it."""

    def __init__(self, config: SchedulerConfig) -> None:
        self._config = config
        self._cells = CellCounter(config.cells, config.slots)
        self._free_ids = list(reversed(range(config.slots)))
        self._busy: list[Slot] = []
        self._idle: list[Slot] = []
        """The idle slots, least recently used first."""
        self._checkpoints = CheckpointStore(config, lambda: self.slots, lambda op: self._kv_ops.append(op))
        gap = config.device.min_checkpoint_gap if config.checkpointed else 0
        self._min_offloaded_tokens = max(_MIN_OFFLOADED_TOKENS, 2 * gap)
        self.num_offloading_tokens = 0
        """The tokens that the queued KV operations offload."""
        # Every sequence id is emptied first, so that a new prefix cache can take over a KV cache in any state.
        self._kv_ops: list[KVOp] = [TruncateKV(seq_id, 0) for seq_id in range(config.sequence_ids)]

    @property
    def slots(self) -> list[Slot]:
        return self._busy + self._idle

    def take_kv_ops(self) -> list[KVOp]:
        """Return the queued KV operations and clear the queue. The caller must have them applied, in order."""
        kv_ops, self._kv_ops, self.num_offloading_tokens = self._kv_ops, [], 0
        return kv_ops

    # Matching a prefix.

    def match_prefix(self, cache_salt: str, tokens: Tokens, limit: int) -> PrefixMatch:
        """Find the longest prefix of `tokens`, up to `limit`, from which a slot can resume. This changes nothing."""
        best, best_length = None, 0
        nearest, longest = None, 0
        for slot, common in self._compare(cache_salt, tokens):
            shared = min(common, limit, slot.exact_length)
            # Among equals, the nearest is a slot that the tokens only extend, or else the one used last.
            if shared > longest or (shared == longest and not (nearest and nearest.length == shared)):
                nearest, longest = slot, shared
            length = self._resume_point(slot, shared)
            if length > best_length or (best and length == best_length and slot.length < best.length):
                best, best_length = slot, length
        match = PrefixMatch(len(tokens), best, best_length, shared=longest, nearest=nearest)
        if self._config.context_shift:
            return self._match_with_shift(match, cache_salt, tokens[:limit])
        return match

    def _compare(self, cache_salt: str, tokens: Tokens) -> Iterator[tuple[Slot, int]]:
        """Yield each slot with the length that it has in common with `tokens`. Shared cells are compared once."""
        longest, shared_with_longest = 0, [0] * self._config.slots
        for slot in self.slots:
            if slot.cache_salt == cache_salt:
                common = shared_length(slot.tokens, tokens, known=min(longest, shared_with_longest[slot.id]))
                if common > longest:
                    longest, shared_with_longest = common, self._cells.shared_with_each(slot.id)
                yield slot, common

    def _sharing_shifted_cells(self, slot: Slot, span: ShiftSpan, others: list[Slot]) -> list[Slot]:
        """Return those of `others` that share a cell of `slot` after the span.

        A cell has only one position, so the shift would move it for them too.
        """
        shared = self._cells.shared_with_each(slot.id)
        return [other for other in others if shared[other.id] > span.end > span.start]

    def _match_with_shift(self, match: PrefixMatch, cache_salt: str, tokens: Tokens) -> PrefixMatch:
        """Return a longer match that uses an idle slot's shifted cells, which are not exact, or else `match`."""
        for slot in self._idle:
            if slot.cache_salt == cache_salt:
                span, length = find_shift_span(slot.tokens, tokens)
                if length > match.length and not self._sharing_shifted_cells(slot, span, self._busy):
                    match = PrefixMatch(match.prompt_length, slot, length, shared=length, shift=span)
        return match

    def _resume_point(self, slot: Slot, limit: int) -> int:
        """Return how far, up to `limit`, a slot can resume."""
        if not self._config.checkpointed or (slot.has_running_state and slot.length <= limit):
            return min(limit, slot.length)
        return max((at for at in slot.checkpoints if at <= limit), default=0)

    # The life of a busy slot.

    def prepare_claim(self, match: PrefixMatch) -> bool:
        """Return whether a claim would offload little. If not, offload a part of the slot that it would evict."""
        if self._free_ids or self._takes_over(match):
            return True
        victim = self._victim_for_id(keep=match.slot)
        return not (victim and self._is_long(victim) and self._evict_end(victim))

    def _takes_over(self, match: PrefixMatch) -> bool:
        """Whether the matched slot is idle, and little of it would be lost."""
        source = match.slot
        if source not in self._idle:
            return False
        # A repeated prompt takes its slot back. Attention sums in the order of the cells, so its logits are identical.
        is_repeat = source.prompt_length == match.prompt_length == match.length + 1
        return bool(match.shift) or is_repeat or source.length - match.length <= _MAX_OVERWRITTEN_TOKENS

    def claim(
        self,
        match: PrefixMatch,
        *,
        cache_salt: str,
        reply_start: int,
        last_user_boundary: int,
        offloadable: bool,
    ) -> Slot:
        """Return a busy slot that holds the matched prefix, and record the given facts of its sequence in it.

        The matched slot is forked, unless it is idle and either little of it would be lost or there is no room
        for a fork. The caller must have checked that the busy slots leave room for the match.
        """
        source = match.slot
        if source in self._busy and match.length == source.length and not match.cells_only:
            self.checkpoint(source)  # Before room is made for the fork, since this takes some.
        window_cells = self._checkpoints.window_cells(match.length)
        if not self._takes_over(match) and self._evict_for(ids=1, window_cells=window_cells, keep=source):
            slot = Slot(self._free_ids.pop(), cache_salt)
            if source:
                self._fork(source, slot, match)
        else:
            assert source
            slot = source
            self._idle.remove(slot)
            if match.shift and match.shift.end > match.shift.start:
                self._shift(slot, match.shift, match.length)
            if match.cells_only:
                self._cut_cells(slot, match.length)
            else:
                self.rewind(slot, match.length)
        slot.prompt_length, slot.resumed_at = match.prompt_length, match.length
        slot.reply_start, slot.last_user_boundary = reply_start, last_user_boundary
        slot.offloadable |= offloadable
        self._busy.append(slot)
        self._cells.set_busy(slot.id, busy=True)
        return slot

    def _fork(self, source: Slot, slot: Slot, match: PrefixMatch) -> None:
        """Make an empty slot share the matched cells of `source`."""
        length, config = match.length, self._config
        end = source.position(length)
        slot.tokens, slot.stacked = source.tokens[:length], length - end
        slot.checkpoints = {at: kept for at, kept in source.checkpoints.items() if at <= length}
        self._cells.fork(source.id, slot.id, length)
        is_at_end = length == source.length and source.has_running_state
        if not config.checkpointed or match.cells_only:
            self._kv_ops.append(CopyKV(source.id, slot.id, end))
            self._drop_running_state(slot)
        elif is_at_end and not (config.sliding_window or source.rolled_back):
            self._kv_ops.append(CopyKV(source.id, slot.id, end=-1))  # This shares the recurrent state too.
        else:
            self._checkpoints.restore(slot, length, source)
            self._kv_ops.append(TruncateKV(slot.id, end))

    def _shift(self, slot: Slot, span: ShiftSpan, length: int) -> None:
        """Remove a span from a slot and shift the later cells down, leaving `length` tokens.

        Every eviction is queued before the shift, so that no slot is offloaded with cells that have moved.
        """
        for other in self._sharing_shifted_cells(slot, span, self._idle):
            self._evict(other)
        self.rewind(slot, span.end + length - span.start - len(span.replacement))
        self._cells.truncate(slot.id, span.start)
        self._cells.extend(slot.id, slot.length - span.end, busy=False)
        self._evict_for(cells=len(span.replacement))
        self._cells.extend(slot.id, len(span.replacement), busy=False)
        slot.tokens[span.start : span.end] = span.replacement
        slot.stacked = count_stacked(slot.tokens)
        slot.exact_length = min(slot.exact_length, span.start)
        self._kv_ops.append(ShiftKV(slot.id, span.start, span.end, span.replacement))

    def load(self, slot: Slot, block: KVBlock, wanted: Tokens) -> None:
        """Extend a slot with an offloaded block, if that takes it further into `wanted` and there is room.

        After its last block, a checkpointed model's slot must be rewound to a point from which it can resume.
        """
        if block.is_checkpoint:
            if block.start <= slot.length and block.start not in slot.checkpoints:
                self._checkpoints.add(slot, block.start, Checkpoint(block.state, was_offloaded=True))
                slot.resumed_at = block.start
            return
        ahead = wanted[block.start : block.start + len(block.tokens) + 1]
        end = block.start + shared_length(block.tokens, ahead)
        if not block.start <= slot.length < end:
            return
        window_cells = self._checkpoints.window_cells(end) - self._checkpoints.window_cells(slot.length)
        if self._evict_for(cells=len(block.tokens), window_cells=window_cells):
            self._drop_running_state(slot)
            start = slot.position(slot.length)
            self.extend(slot, wanted[slot.length : end])
            self._kv_ops.append(LoadKV(slot.id, block, start, slot.position(end)))

    def extend(self, slot: Slot, tokens: Tokens) -> None:
        """Record `tokens` as computed at the end of a slot. `make_room` must have freed their cells."""
        slot.rolled_back = False
        slot.tokens += tokens
        if min(tokens) < 0:
            slot.stacked += count_stacked(tokens)
        self._cells.extend(slot.id, len(tokens))

    def rewind(self, slot: Slot, length: int, *, truncatable: bool = False) -> None:
        """Cut a slot to `length`, or to the nearest point before that from which it can resume.

        `truncatable` says that no checkpoint is needed: the last step computed all that is dropped, so the sliding
        window before it is still whole, and any recurrent state can be rolled back that far.
        """
        truncatable = truncatable or not self._config.checkpointed
        length = length if truncatable else self._resume_point(slot, length)
        if length == slot.length and slot.has_running_state:
            return
        if length and not truncatable:
            self._checkpoints.restore(slot, length)  # First, since a recurrent state refuses to be truncated.
        slot.rolled_back = truncatable and self._config.recurrent
        self._truncate(slot, length)

    def _cut_cells(self, slot: Slot, length: int) -> None:
        """Cut a slot to exactly `length`, at the price of its running state."""
        self._drop_running_state(slot)
        if length < slot.length:
            self._truncate(slot, length)

    def _drop_running_state(self, slot: Slot) -> None:
        if self._config.checkpointed:
            self._checkpoints.drop_running_state(slot)

    def _truncate(self, slot: Slot, length: int) -> None:
        self._kv_ops.append(TruncateKV(slot.id, end := slot.position(length)))
        if not length:
            slot.has_running_state, slot.borrowed = True, range(0)
        self._cells.truncate(slot.id, length)
        del slot.tokens[length:]
        slot.stacked = length - end
        self.drop_checkpoints(slot, after=length)
        if length <= slot.exact_length:
            slot.exact_length = sys.maxsize

    def release(self, slot: Slot) -> None:
        """Make a busy slot idle. Its tokens stay cached until it is evicted."""
        self._busy.remove(slot)
        self._cells.set_busy(slot.id, busy=False)
        self._idle.append(slot)
        if not slot.length:
            self._evict(slot)

    # Checkpoints.

    def checkpoint(self, slot: Slot) -> None:
        """Take a checkpoint at a slot's current length, if the model needs them. That may evict another."""
        is_new = slot.length and slot.length not in slot.checkpoints
        if self._config.checkpointed and slot.has_running_state and is_new:
            self._checkpoints.take(slot)

    def drop_checkpoints(self, slot: Slot, after: int) -> None:
        """Remove a slot's checkpoints beyond the length `after`."""
        self._checkpoints.drop(slot, [at for at in slot.checkpoints if at > after])

    # Capacity and eviction.

    @property
    def used_cells(self) -> int:
        return self._config.cells - self._cells.num_free

    @property
    def available_cells(self) -> int:
        """The number of tokens that one step can add without an eviction."""
        return min(self._cells.num_free, self._checkpoints.free_window_cells)

    def count_pinned_cells(self, match: PrefixMatch | None = None) -> int:
        """Count the cells that no eviction could free: those of the busy slots, and of a match to be claimed."""
        if not (match and match.slot):
            return self._cells.num_pinned
        reused, pinned = match.length, self._cells.count_pinned(match.slot.id)
        if (span := match.shift) and span.end > span.start:
            reused, pinned = reused - len(span.replacement), min(pinned, span.start)
        return self._cells.num_pinned + max(reused - pinned, 0)

    def make_room(self, tokens: int) -> bool:
        """Evict idle slots until a step of `tokens` fits, and return whether it does. If not, all were evicted."""
        return self._evict_for(cells=tokens, window_cells=tokens)

    def evict_all(self) -> None:
        """Evict every idle slot."""
        while self._idle:
            self._evict(self._idle[0])

    def _evict_for(
        self, *, ids: int = 0, cells: int = 0, window_cells: int = 0, keep: Slot | None = None
    ) -> bool:
        """Evict idle slots other than `keep` until these amounts are free, and return whether they are."""
        while len(self._free_ids) < ids:
            if not (victim := self._victim_for_id(keep)):
                return False
            self._evict(victim)
        while self._cells.num_free < cells:
            if not (oldest := next((slot for slot in self._idle if slot is not keep), None)):
                return False
            if not self._evict_end(oldest):
                self._evict(oldest)
        while self._checkpoints.free_window_cells < window_cells:
            if self._checkpoints.trim_window() or self._checkpoints.move_oldest_to_ram():
                continue
            if not (victim := self._victim_for_id(keep)):
                return False
            self._evict(victim)
        return True

    def _victim_for_id(self, keep: Slot | None) -> Slot | None:
        """Choose the idle slot that gives up its id and its window: the oldest that is not long, or else the oldest."""
        idle = [slot for slot in self._idle if slot is not keep]
        return next((slot for slot in idle if not self._is_long(slot)), idle[0] if idle else None)

    def _is_long(self, slot: Slot) -> bool:
        """Whether a slot has more than twice its even share of the cells to itself, which most slots cannot."""
        return self._count_unshared(slot) * self._config.slots > 2 * self._config.cells

    def _count_unshared(self, slot: Slot) -> int:
        return slot.length - self._cells.count_shared(slot.id)

    def _evict_end(self, slot: Slot) -> bool:
        """Evict only the end of an idle slot, if it has much of its own. Return whether it was."""
        length = cut_before(slot.tokens, max(slot.length - self._config.token_budget, 0))
        if length - self._cells.count_shared(slot.id) < self._min_offloaded_tokens:
            return False
        if slot.offloadable:
            self._offload(slot, start=length)
        elif self._config.checkpointed:  # It is copied nowhere, and its backend may be unable to cut it.
            return False
        self._cut_cells(slot, length)
        return True

    def _evict(self, slot: Slot) -> None:
        self._idle.remove(slot)
        # What it shares is offloaded with the last slot that holds it.
        shared = self._cells.count_shared(slot.id)
        if slot.offloadable and self._offloadable_length(slot) - shared >= self._min_offloaded_tokens:
            self._offload(slot, start=shared)
        self.rewind(slot, 0)
        self._free_ids.append(slot.id)

    def _offloadable_length(self, slot: Slot) -> int:
        return min(
            slot.length, slot.exact_length, slot.length if self._config.cache_replies else slot.reply_start
        )

    def _offload(self, slot: Slot, start: int) -> None:
        """Offload what may be of a slot from `start` on, with its checkpoints there."""
        end = self._offloadable_length(slot)
        if end <= start:
            return
        checkpoints = self._checkpoints.save_for_offload(slot, start, end)
        self._cut_cells(slot, end)
        self._kv_ops.append(OffloadKV(slot.id, slot.cache_salt, slot.tokens[:], checkpoints, start))
        self.num_offloading_tokens += end - start

    def check(self) -> None:
        """Assert that the bookkeeping is consistent. This is too slow for anything but tests."""
        slots = self.slots
        assert sorted([slot.id for slot in slots] + self._free_ids) == list(range(self._config.slots))
        for slot in slots:
            assert slot.length >= max(slot.checkpoints, default=0)
            assert slot.stacked == count_stacked(slot.tokens)
            assert self._cells.count_shared(slot.id) <= slot.exact_length
        self._cells.check({slot.id: slot.length for slot in slots})
        self._checkpoints.check()
