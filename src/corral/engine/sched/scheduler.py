"""Decides what each step computes. It calls no library, so it is tested in milliseconds against a fake.

Invariants:
- A tenant's sequences start in order of arrival, except that one may wait for a prefix that another is computing
  or that is being read from disk.
- The next to start is of the tenant that runs fewest, and a tenant that runs far more is paused to make room for it.
- A running sequence with no gap, or whose image is being encoded, sits steps out. So a plan may have no runs.
- All running sequences have one set of adapters, since libllama applies a set to a whole step.
- The oldest running sequence is never paused, so every sequence that fits alone finishes.
"""

from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from itertools import chain

from corral.engine import multimodal
from corral.engine.config import SchedulerConfig
from corral.engine.kv_cache.ops import KVBlock
from corral.engine.kv_cache.prefix_cache import PrefixCache, PrefixMatch
from corral.engine.sched.output import ScheduledChunk, SchedulerOutput
from corral.engine.sched.queue import RequestQueue
from corral.engine.sequence import Sequence
from corral.engine.tokens import Tokens, as_tokens, cut_before, is_inside_image, position, shared_length

# Sharing fewer tokens than this is not worth a step's wait, or a checkpoint.
_WORTH_SHARING_TOKENS = 16
# Room to grow that each running sequence keeps when another is let in. Without it, pausing would thrash.
_HEADROOM_TOKENS = 16
# A tenant may run this many more than one that waits. So it always keeps two, which a negative prompt needs.
_FAIR_LEAD = 2

Recall = Callable[[str, Tokens, int, int], Future[list[KVBlock]] | None]
"""`Store.recall`."""


class Scheduler:
    """Each step calls `admit`, then `plan`, and then `settle` for each sequence that read its logits."""

    def __init__(self, config: SchedulerConfig, recall: Recall | None = None) -> None:
        self._recall = recall
        self._draft_checkpoints: dict[Sequence, int] = {}
        self.config = config
        self.cache = PrefixCache(config)
        self.waiting = RequestQueue()
        self.running: list[Sequence] = []
        self.pauses = 0

    def add(self, sequence: Sequence) -> None:
        """The sequence, and all that it will grow to, must fit in the pool. It may have been removed before."""
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Finished or cancelled. What it computed stays as an idle prefix."""
        if sequence.slot:
            self.settle(sequence)
            self.running.remove(sequence)
            if sequence.images:
                self.cache.rewind(sequence.slot, cut_before(sequence.tokens, sequence.num_computed_tokens))
                multimodal.abandon(sequence)
            self.cache.release(sequence.slot)
            sequence.slot = None
        else:
            self.waiting.remove(sequence)

    def reset(self) -> None:
        """Empty the pool, and make every sequence wait again."""
        self.waiting.put_back(self.running)
        for sequence in self.running:
            multimodal.abandon(sequence)
            sequence.slot, sequence.draft = None, as_tokens()
            sequence.num_cached_tokens = sequence.num_cached_tokens if sequence.prefill_done else None
        self.running, self.cache = [], PrefixCache(self.config)
        self._draft_checkpoints.clear()

    def plan(self, token_budget: int) -> tuple[SchedulerOutput, list[Sequence]]:
        """The next step, and the sequence of each of its runs. The books count the step as done."""
        awaited = [encoding for one in self.running if one.images and (encoding := multimodal.encode(one))]
        shares = self._fit(token_budget)
        for sequence in self.running:
            del sequence.draft[max(shares.get(sequence, 0) - sequence.num_uncomputed_tokens, 0) :]
        runs = [self._run(sequence, count) for sequence, count in shares.items()]
        adapters = self.running[0].adapters if self.running else ()
        return SchedulerOutput(self.cache.take_moves(), runs, awaited, adapters), list(shares)

    def settle(self, sequence: Sequence) -> None:
        """Take back what the sequence did not pick of its draft."""
        slot, draft = sequence.slot, sequence.draft
        if not (slot and draft):
            return
        start = slot.length - len(draft)
        accepted = shared_length(draft, sequence.tokens[start:])
        sequence.drafted, sequence.accepted = sequence.drafted + len(draft), sequence.accepted + accepted
        sequence.draft = as_tokens()
        self.cache.rewind(slot, start + accepted, within_step=True)
        if sequence in self._draft_checkpoints:
            self.cache.drop_checkpoints(slot, after=self._draft_checkpoints.pop(sequence) - 1)

    def rewind(self, sequence: Sequence, length: int) -> None:
        """The sequence has been settled, and cut to `length`. Its last token will give logits again."""
        sequence.chunk_boundaries = {stop for stop in sequence.chunk_boundaries if stop < length}
        self._mark_fork(sequence, length - 1)
        if sequence.slot:
            self.cache.rewind(sequence.slot, min(sequence.num_computed_tokens, length - 1))

    def _checkpoint(self) -> None:
        if not self.config.checkpointed:
            return
        for sequence in self.running:
            slot = sequence.slot
            assert slot
            overdue = slot.length - max(slot.checkpoints, default=0) >= self.config.checkpoint_interval
            overdue = overdue and not is_inside_image(sequence.tokens, slot.length)
            if overdue or slot.length in sequence.chunk_boundaries:
                self.cache.checkpoint(slot)

    def admit(self) -> None:
        """Start the waiting sequences that there is room for."""
        self._checkpoint()
        deferred: list[Sequence] = []
        while self.waiting:
            sequence = self.waiting.first(chain(self.running, deferred))
            if self.running and not _can_run_beside(sequence, self.running[0]):
                break
            if not (self._place(sequence, deferred) or self._make_way_for(sequence, deferred)):
                break
        self.waiting.put_back(deferred)

    def _place(self, sequence: Sequence, deferred: list[Sequence]) -> bool:
        """Start it, or keep a place for it in `deferred`, if there is room."""
        if len(self.running) + len(deferred) >= self.config.most_running:
            return False
        if sequence.exclusive:
            self.cache.evict_all()
        match = self.cache.find(sequence.cache_salt, sequence.tokens, sequence.first_output)
        follows = self._follows_another(sequence, match)
        if not (follows or self._has_room_for(sequence, match)):
            return False
        self.waiting.remove(sequence)
        if follows or self._is_recalling(sequence, match):
            deferred.append(sequence)
        else:
            self._start(sequence, match)
        return True

    def _make_way_for(self, sequence: Sequence, deferred: list[Sequence]) -> bool:
        """Pause one sequence of a tenant that is too far ahead, if there is one."""
        own = sum(other.tenant == sequence.tenant for other in chain(self.running, deferred))
        if own == len(self.running) + len(deferred) or not self.running:
            return False
        youngest, count = self._most_dispensable()
        if is_unfair := count > own + _FAIR_LEAD:
            self._pause(youngest)
        return is_unfair

    def _most_dispensable(self) -> tuple[Sequence, int]:
        """The youngest of the tenant that runs most, and how many that is."""
        counts = Counter(sequence.tenant for sequence in self.running)
        youngest = max(reversed(self.running), key=lambda sequence: counts[sequence.tenant])
        return youngest, counts[youngest.tenant]

    def _pause(self, sequence: Sequence) -> None:
        sequence.draft = as_tokens()
        self.remove(sequence)
        self.waiting.put_back([sequence])
        self.pauses += 1

    def _follows_another(self, sequence: Sequence, match: PrefixMatch) -> bool:
        """Whether to wait for a running sequence that is about to compute more of this one's prefix."""
        # The whole prompt, or the rest of a prefix that it has begun to wait for, is worth any wait.
        wanted = (len(sequence.tokens) - 1, sequence.awaited)
        for other in self.running:
            if not other.slot or other.cache_salt != sequence.cache_salt or other.num_uncomputed_tokens <= 1:
                continue
            limit = min(sequence.first_output, other.slot.exact)
            shared = min(shared_length(other.tokens, sequence.tokens), limit)
            gain = shared - match.resume
            if other.num_computed_tokens < shared and gain >= (
                1 if shared in wanted else _WORTH_SHARING_TOKENS
            ):
                sequence.awaited = shared
                self._mark_fork(other, shared)
                return True
        return False

    def _is_recalling(self, sequence: Sequence, match: PrefixMatch) -> bool:
        if self._recall and not sequence.recalled and not sequence.exclusive:
            sequence.recalled = self._recall(
                sequence.cache_salt, sequence.tokens, match.resume, sequence.first_output
            )
        return bool(sequence.recalled and not sequence.recalled.done())

    def _mark_fork(self, sequence: Sequence, length: int) -> None:
        if self.config.checkpointed:
            sequence.chunk_boundaries.add(length)

    def _has_room_for(self, sequence: Sequence, match: PrefixMatch) -> bool:
        if not self.running:
            return True
        everyone = [*self.running, sequence]
        headroom = _HEADROOM_TOKENS * len(everyone)
        gaps = sum(other.num_uncomputed_tokens for other in everyone) - match.resume
        if self.cache.pinned_cells(match) + gaps + headroom > self.config.cells:
            return False
        windows = sum(min(len(other.tokens), self.config.sliding_window) for other in everyone)
        return not windows or windows + len(everyone) <= self.config.sliding_window_cells

    def _start(self, sequence: Sequence, match: PrefixMatch) -> None:
        slot = sequence.slot = self.cache.claim(sequence, match)
        if sequence.recalled:
            wanted = sequence.tokens[: sequence.first_output]
            for piece in sequence.recalled.result():
                self.cache.load(slot, piece, wanted)
            sequence.recalled = None
        if sequence.num_cached_tokens is None:
            sequence.num_cached_tokens = slot.length - (len(match.cut.seam) if match.cut else 0)
        if sequence.num_uncomputed_tokens > self.config.max_invariant_batch:
            # A repeat of this request will compute its last token alone. Do so now, and both round alike.
            sequence.chunk_boundaries.add(len(sequence.tokens) - 1)
        if match.shared - slot.length >= _WORTH_SHARING_TOKENS:
            self._mark_fork(sequence, match.shared)
        if sequence.images:  # For another question about the same picture.
            last = max(sequence.images)
            self._mark_fork(sequence, last + sequence.images[last].grid.cells)
        self.running.append(sequence)
        self.waiting.end_turn(sequence.tenant)

    def _fit(self, token_budget: int) -> dict[Sequence, int]:
        """Share out the step, making room first by evicting, then by a shorter step, and last by pausing."""
        while True:
            shares = self._share(token_budget)
            if self.cache.make_room(sum(shares.values())):
                return shares
            if self.cache.room >= len(self.running):
                shares = self._share(self.cache.room)
                if sum(shares.values()) <= self.cache.room:
                    return shares
            self._pause(self._most_dispensable()[0])

    def _share(self, budget: int) -> dict[Sequence, int]:
        """The smallest gaps first, so streams come before prompts and a short prompt overtakes a long one."""
        streams = sum(sequence.num_uncomputed_tokens for sequence in self.running if sequence.is_decoding)
        # The oldest prompt keeps half of what the streams leave, so that overtaking cannot starve it.
        oldest = next((one for one in self.running if not one.is_decoding and one.next_run), None)
        kept = min(oldest.num_uncomputed_tokens, max(budget - streams, 0) // 2) if oldest else 0
        outputs = self.config.max_outputs
        shares = {}
        for sequence in sorted(self.running, key=lambda sequence: sequence.num_uncomputed_tokens):
            if sequence is oldest:
                kept = 0
            silent = max(sequence.first_output - sequence.num_computed_tokens, 0)
            count = min(sequence.next_run, budget - kept, silent + outputs)
            if count > 0:
                # Such an image overdraws its share. It has a decode call of its own, so nobody else goes short.
                whole = sequence.images and (image := sequence.image) and not image.grid.causal
                shares[sequence] = sequence.next_run if whole else count
                budget -= count
                outputs -= max(count - silent, 0)
        for sequence, count in shares.items():
            drafted = (
                min(len(sequence.draft), budget, outputs) if count == sequence.num_uncomputed_tokens else 0
            )
            shares[sequence] += drafted
            budget, outputs = budget - drafted, outputs - drafted
        return shares

    def _run(self, sequence: Sequence, count: int) -> ScheduledChunk:
        slot = sequence.slot
        assert slot
        start, end = slot.length, slot.length + count
        tokens = sequence.tokens[start:end] + sequence.draft
        if sequence.draft and self.config.recurrent and start not in slot.checkpoints:
            self.cache.checkpoint(slot)
            self._draft_checkpoints[sequence] = start
        place, image = start, None
        if sequence.images:
            place, image = position(sequence.tokens, start), multimodal.take_cells(sequence, count)
        self.cache.extend(slot, tokens)
        return ScheduledChunk(slot.id, place, tokens, max(end - max(start, sequence.first_output), 0), image)


def _can_run_beside(sequence: Sequence, other: Sequence) -> bool:
    return not (sequence.exclusive or other.exclusive) and sequence.adapters == other.adapters
