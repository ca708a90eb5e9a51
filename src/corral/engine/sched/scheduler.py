"""The scheduler, which decides what each step computes. It never calls a backend, so it is tested against a fake.

Invariants:
- A tenant's sequences start in order of arrival, except that one may wait for a prefix that another sequence is
  computing or that is being read from disk.
- The next sequence to start belongs to the tenant that runs fewest. A tenant that runs far more is preempted to
  make room for it.
- A running sequence is left out of a step if it has no uncomputed token or its image is being encoded. So a step
  may have no chunks.
- All running sequences have the same LoRA scales, since llama.cpp applies one set to a whole batch.
- The oldest running sequence is never preempted, so every sequence that fits in the KV cache alone finishes.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import Future
from itertools import chain
from weakref import WeakKeyDictionary

from corral.engine.config import SchedulerConfig
from corral.engine.kv_cache.offload import OffloadCache
from corral.engine.kv_cache.ops import KVBlock
from corral.engine.kv_cache.prefix_cache import PrefixCache, PrefixDivergence, PrefixMatch
from corral.engine.multimodal import ImageEncodings
from corral.engine.sched.output import ScheduledChunk, SchedulerOutput
from corral.engine.sched.queue import SequenceQueue
from corral.engine.sequence import Sequence
from corral.engine.tokens import Tokens, as_tokens, cut_before, is_inside_image, position, shared_length

# Sharing fewer tokens than this is not worth waiting a step, or taking a checkpoint.
_MIN_SHARED_TOKENS = 16
# The room to grow that each running sequence keeps when another is admitted. Without it, preemption would thrash.
_HEADROOM_TOKENS = 16
# How many more sequences a tenant may run than one that waits. So it always keeps the two that CFG needs.
_MAX_TENANT_LEAD = 2


class Scheduler:
    """Admits sequences to the KV cache, and splits each step's token budget among them.

    Each step calls `admit`, then `schedule`, and after sampling `verify_draft` for each scheduled sequence.
    """

    def __init__(self, config: SchedulerConfig, offload_cache: OffloadCache | None = None) -> None:
        self.config = config
        self.cache = PrefixCache(config)
        self.waiting = SequenceQueue()
        self.running: list[Sequence] = []
        """The sequences that hold a slot, oldest first."""
        self.num_preemptions = 0
        self._offload_cache = offload_cache
        self._images = ImageEncodings()
        self._fetches: dict[Sequence, Future[list[KVBlock]]] = {}
        """The offloaded blocks that are being fetched for each waiting sequence."""
        self._awaited_lengths: WeakKeyDictionary[Sequence, int] = WeakKeyDictionary()
        """The length of the prefix that each sequence last waited for another to compute."""
        self._drafts_are_truncatable = True
        """Whether the last step's drafts can be taken back without a checkpoint."""
        self._draft_checkpoints: dict[Sequence, int] = {}
        """The length at which a sequence was checkpointed only so that its draft can be rolled back."""

    def add(self, sequence: Sequence) -> None:
        """Queue a sequence, new or removed earlier. At its greatest length it must fit in the KV cache."""
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Remove a running or waiting sequence. What it computed stays cached, in an idle slot."""
        if sequence.slot:
            self.verify_draft(sequence)
            self.running.remove(sequence)
            if sequence.images:
                self.cache.rewind(sequence.slot, cut_before(sequence.tokens, sequence.num_computed_tokens))
                self._images.discard(sequence)
            self.cache.release(sequence.slot)
            sequence.slot = None
        else:
            self.waiting.remove(sequence)
            self._fetches.pop(sequence, None)

    def admit(self) -> None:
        """Start the waiting sequences that there is room for."""
        self._take_checkpoints()  # First, so that new sequences can resume from them.
        deferred: list[Sequence] = []
        while self.waiting:
            sequence = self.waiting.peek(chain(self.running, deferred))
            if self.running and not _can_share_batch(sequence, self.running[0]):
                break
            if not (self._try_admit(sequence, deferred) or self._preempt_for_fairness(sequence, deferred)):
                break
        self.waiting.prepend(deferred)

    def schedule(
        self, token_budget: int, drafts: Mapping[Sequence, Tokens] | None = None
    ) -> tuple[SchedulerOutput, list[Sequence]]:
        """Build the next step, and return it with the sequence of each of its chunks.

        The scheduled tokens count as computed from here on, so the step must be executed. `drafts` come on top
        of the budget, and are cut only if they do not fit. Raises `ImageEncodeError`, before anything is scheduled.
        """
        pending_images = [
            encoding for one in self.running if one.images and (encoding := self._images.poll(one))
        ]
        drafts = drafts or {}
        for sequence, draft in drafts.items():
            sequence.draft = draft
        counts = self._allocate(token_budget, sum(map(len, drafts.values())))
        for sequence in drafts:
            del sequence.draft[max(counts.get(sequence, 0) - sequence.num_uncomputed_tokens, 0) :]
        if self.config.recurrent:
            counts = dict(sorted(counts.items(), key=_pass_order))
            self._drafts_are_truncatable = self._can_roll_back(counts)
        chunks = [self._schedule_chunk(sequence, count) for sequence, count in counts.items()]
        adapters = self.running[0].adapters if self.running else ()
        return SchedulerOutput(self.cache.take_kv_ops(), chunks, pending_images, adapters), list(counts)

    def verify_draft(self, sequence: Sequence) -> None:
        """Compare a sequence's draft with the tokens that were sampled, and roll back the KV of the rejected ones."""
        slot, draft = sequence.slot, sequence.draft
        if not (slot and draft):
            return
        start = slot.length - len(draft)
        accepted = shared_length(draft, sequence.tokens[start:])
        sequence.drafted += len(draft)
        sequence.accepted += accepted
        sequence.draft = as_tokens()
        self.cache.rewind(slot, start + accepted, truncatable=self._drafts_are_truncatable)
        if sequence in self._draft_checkpoints:
            self.cache.drop_checkpoints(slot, after=self._draft_checkpoints.pop(sequence) - 1)

    def rewind(self, sequence: Sequence, length: int) -> None:
        """Roll back the KV of a sequence that was cut to `length`, so that its last token gets logits again.

        Its draft must have been verified.
        """
        sequence.chunk_boundaries = {end for end in sequence.chunk_boundaries if end < length}
        self._request_checkpoint(sequence, length - 1)
        if sequence.slot:
            self.cache.rewind(sequence.slot, min(sequence.num_computed_tokens, length - 1))

    def reset(self) -> None:
        """Empty the KV cache, and put every running sequence back in the queue."""
        self.waiting.prepend(self.running)
        for sequence in self.running:
            self._images.discard(sequence)
            sequence.slot, sequence.draft = None, as_tokens()
            if not sequence.prefill_done:
                sequence.num_cached_tokens = None
        self.running, self.cache = [], PrefixCache(self.config)
        self._draft_checkpoints.clear()

    # Admission.

    def _try_admit(self, sequence: Sequence, deferred: list[Sequence]) -> bool:
        """Take a sequence out of the queue if there is room for it, and return whether there was.

        It starts at once, unless more of its prefix is on the way. Then it joins `deferred`, which keeps its place.
        """
        if len(self.running) + len(deferred) >= self.config.max_running:
            return False
        if sequence.exclusive:
            self.cache.evict_all()
        match = self.cache.match_prefix(sequence.cache_salt, sequence.tokens, sequence.logits_start)
        follows_another = self._await_shared_prefix(sequence, match)
        if not (follows_another or self._has_room_for(sequence, match)):
            return False
        self.waiting.remove(sequence)
        if follows_another or self._await_offloaded_prefix(sequence, match):
            deferred.append(sequence)
        else:
            self._start(sequence, match)
        return True

    def _await_shared_prefix(self, sequence: Sequence, match: PrefixMatch) -> bool:
        """Wait for a running sequence that is about to compute more of this prefix. Return whether there is one."""
        # The whole prompt, or the rest of a prefix that the sequence has begun to wait for, is worth any wait.
        always_worth = (sequence.logits_start, self._awaited_lengths.get(sequence, 0))
        for other in self.running:
            if not other.slot or other.cache_salt != sequence.cache_salt or other.num_uncomputed_tokens <= 1:
                continue
            limit = min(sequence.logits_start, other.slot.exact_length)
            shared = min(shared_length(other.tokens, sequence.tokens), limit)
            min_gain = 1 if shared in always_worth else _MIN_SHARED_TOKENS
            if other.num_computed_tokens < shared and shared - match.length >= min_gain:
                self._awaited_lengths[sequence] = shared
                self._request_checkpoint(other, shared)
                return True
        return False

    def _await_offloaded_prefix(self, sequence: Sequence, match: PrefixMatch) -> bool:
        """Start to fetch the offloaded blocks that extend the match. Return whether they are still being read."""
        fetch = self._fetches.get(sequence)
        if not fetch and self._offload_cache and not sequence.exclusive:
            fetch = self._offload_cache.fetch(
                sequence.cache_salt, sequence.tokens, start=match.length, limit=sequence.logits_start
            )
        if not fetch:
            return False
        self._fetches[sequence] = fetch
        return not fetch.done()

    def _has_room_for(self, sequence: Sequence, match: PrefixMatch) -> bool:
        """Whether the KV cache can hold all known tokens of this sequence and the running ones, with headroom."""
        if not self.running:
            return True
        everyone = [*self.running, sequence]
        headroom = _HEADROOM_TOKENS * len(everyone)
        uncomputed = sum(one.num_uncomputed_tokens for one in everyone) - match.length
        if self.cache.count_pinned_cells(match) + uncomputed + headroom > self.config.cells:
            return False
        window_cells = sum(min(len(one.tokens), self.config.sliding_window) for one in everyone)
        return not window_cells or window_cells + len(everyone) <= self.config.sliding_window_cells

    def _start(self, sequence: Sequence, match: PrefixMatch) -> None:
        """Give a sequence a slot that holds its matched prefix and its fetched blocks, and make it run."""
        is_first_start = sequence.num_cached_tokens is None
        if is_first_start and match.nearest:  # Before the claim, which may overwrite that slot.
            sequence.divergence = PrefixDivergence.of(match.nearest.tokens, sequence.tokens, match.shared)
        slot = sequence.slot = self.cache.claim(
            match,
            cache_salt=sequence.cache_salt,
            prompt_length=len(sequence.tokens),
            reply_start=sequence.reply_start,
            last_user_boundary=sequence.last_user_boundary,
            offloadable=sequence.offloadable,
        )
        if fetch := self._fetches.pop(sequence, None):
            reusable = sequence.tokens[: sequence.logits_start]
            for block in fetch.result():
                self.cache.load(slot, block, reusable)
        if is_first_start:
            sequence.num_cached_tokens = slot.length - (len(match.shift.replacement) if match.shift else 0)
        if not self.running and 0 < self.config.device.lone_last_token_from <= sequence.num_uncomputed_tokens:
            # A repeat of this request will compute only its last token. If idle, do so now for the same logits.
            sequence.chunk_boundaries.add(len(sequence.tokens) - 1)
        if match.shared - slot.length >= _MIN_SHARED_TOKENS:  # Prompts fork here, and no checkpoint served.
            self._request_checkpoint(sequence, match.shared)
        if sequence.images:  # Another question about the same image will resume after it.
            last = max(sequence.images)
            self._request_checkpoint(sequence, last + sequence.images[last].grid.cells)
        self.running.append(sequence)
        self.waiting.record_served(sequence.tenant)

    # The token budget.

    def _allocate(self, token_budget: int, draft_tokens: int) -> dict[Sequence, int]:
        """Decide how many tokens each sequence computes, and free the KV cells for them.

        Room is made first by evicting idle slots, then by a shorter step, and last by preemption.
        """
        limit = min(token_budget + draft_tokens, self.config.token_budget)
        budget = max(limit - draft_tokens, min(token_budget, len(self.running)))
        while True:
            counts = self._split_budget(budget, limit)
            if self.cache.make_room(sum(counts.values())):
                return counts
            if (available := self.cache.available_cells) >= len(self.running):
                counts = self._split_budget(min(budget, available), available)
                if sum(counts.values()) <= self.cache.available_cells:
                    return counts
            victim, _ = self._choose_victim()
            self._preempt(victim)

    def _split_budget(self, budget: int, limit: int) -> dict[Sequence, int]:
        """Split a token budget among the running sequences, those with fewest uncomputed tokens first.

        So decodes come before prefills, and a short prefill overtakes a long one. Drafts fill up to `limit`.
        """
        decode_tokens = sum(one.num_uncomputed_tokens for one in self.running if one.is_decoding)
        # Half of what the decodes leave is reserved for the oldest prefill, so that overtaking cannot starve it.
        oldest = next((one for one in self.running if not one.is_decoding and self._max_chunk(one)), None)
        reserved = min(oldest.num_uncomputed_tokens, max(budget - decode_tokens, 0) // 2) if oldest else 0
        outputs = self.config.max_outputs
        counts = {}
        for sequence in sorted(self.running, key=lambda one: one.num_uncomputed_tokens):
            if sequence is oldest:
                reserved = 0
            max_chunk = self._max_chunk(sequence)
            without_logits = max(sequence.logits_start - sequence.num_computed_tokens, 0)
            count = min(max_chunk, budget - reserved, without_logits + outputs)
            if count > 0:
                # A non-causal image cannot be chunked, so it may exceed the token budget. It is decoded in a
                # separate call, so the excess takes no batch space from the other sequences.
                indivisible = sequence.images and (image := sequence.current_image) and not image.grid.causal
                counts[sequence] = max_chunk if indivisible else count
                budget -= count
                outputs -= max(count - without_logits, 0)
        if self.config.recurrent:
            self._merge_passes(counts)
        room = limit - sum(counts.values())
        for sequence, count in counts.items():
            if sequence.draft and count == sequence.num_uncomputed_tokens:
                drafted = max(min(len(sequence.draft), room, outputs), 0)
                counts[sequence] += drafted
                room -= drafted
                outputs -= drafted
        return counts

    def _merge_passes(self, counts: dict[Sequence, int]) -> None:
        """Shorten the chunks that would each take a pass over a recurrent model's weights for only a few tokens.

        libllama computes as many tokens of every chunk as the shortest has, and passes again for what is left.
        """
        text = [one for one in counts if not (one.images and one.current_image)]
        lengths = sorted(counts[one] for one in text)
        if not lengths or lengths[0] == lengths[-1]:
            return
        kept, extra_tokens = lengths[:1], {}
        for index, length in enumerate(lengths):
            if length not in extra_tokens:
                extra_tokens[length] = (length - kept[-1]) * (len(lengths) - index)
                if extra_tokens[length] >= self.config.device.min_pass_tokens:
                    kept.append(length)
        if kept == [1]:  # A short prefill does not creep along with the decodes.
            kept.append(max(extra_tokens, key=extra_tokens.__getitem__))
        for sequence in text:
            counts[sequence] = kept[bisect_right(kept, counts[sequence]) - 1]

    def _can_roll_back(self, counts: dict[Sequence, int]) -> bool:
        """Whether a recurrent model can take back this step's drafts: they are short, and all in its last pass."""
        longest = max(counts.values(), default=0)
        is_short = longest <= self.config.rollback_tokens + 1
        return is_short and all(count == longest for one, count in counts.items() if one.draft)

    def _max_chunk(self, sequence: Sequence) -> int:
        """Return the most tokens that a sequence can compute in one step.

        A chunk ends at the next chunk boundary, and holds either text or cells of one image.
        """
        start, length, ends = sequence.num_computed_tokens, len(sequence.tokens), sequence.chunk_boundaries
        if images := sequence.images:
            if self._images.is_pending(sequence):
                return 0
            ends = ends.union(images, (at + image.grid.cells for at, image in images.items()))
        return min((end for end in ends if start < end <= length), default=length) - start

    def _schedule_chunk(self, sequence: Sequence, count: int) -> ScheduledChunk:
        """Record a sequence's next `count` tokens, draft included, as computed, and return their chunk."""
        slot = sequence.slot
        assert slot
        start, end = slot.length, slot.length + count
        tokens = sequence.tokens[start:end] + sequence.draft
        if sequence.draft and not self._drafts_are_truncatable and start not in slot.checkpoints:
            self.cache.checkpoint(slot)
            self._draft_checkpoints[sequence] = start
        first_position, image = start, None
        if sequence.images:
            first_position, image = position(sequence.tokens, start), self._images.take_cells(sequence, count)
        self.cache.extend(slot, tokens)
        outputs = max(end - max(start, sequence.logits_start), 0)
        return ScheduledChunk(slot.id, first_position, tokens, outputs, image)

    # Preemption.

    def _preempt_for_fairness(self, sequence: Sequence, deferred: list[Sequence]) -> bool:
        """Preempt a sequence of a tenant that runs far more than the waiting one. Return whether there was one."""
        own_count = sum(1 for other in chain(self.running, deferred) if other.tenant == sequence.tenant)
        if own_count == len(self.running) + len(deferred) or not self.running:
            return False
        victim, victim_count = self._choose_victim()
        if victim_count <= own_count + _MAX_TENANT_LEAD:
            return False
        self._preempt(victim)
        return True

    def _choose_victim(self) -> tuple[Sequence, int]:
        """Return the newest sequence of the tenant that runs most, and how many that tenant runs."""
        counts = Counter(sequence.tenant for sequence in self.running)
        newest = max(reversed(self.running), key=lambda sequence: counts[sequence.tenant])
        return newest, counts[newest.tenant]

    def _preempt(self, sequence: Sequence) -> None:
        """Move a running sequence to the front of its tenant's queue. Its KV stays cached until it is evicted."""
        sequence.draft = as_tokens()  # It has not been computed, so there is nothing to verify.
        self.remove(sequence)
        self.waiting.prepend([sequence])
        self.num_preemptions += 1

    # Checkpoints, for recurrent and sliding-window models.

    def _request_checkpoint(self, sequence: Sequence, length: int) -> None:
        """Have a checkpoint taken when the sequence reaches `length`, if the model needs checkpoints."""
        if self.config.checkpointed:
            sequence.chunk_boundaries.add(length)

    def _take_checkpoints(self) -> None:
        """Checkpoint each running sequence that is at a chunk boundary, or far past its last checkpoint."""
        if not self.config.checkpointed:
            return
        for sequence in self.running:
            slot = sequence.slot
            assert slot
            overdue = slot.length - max(slot.checkpoints, default=0) >= self.config.checkpoint_interval
            overdue = overdue and not is_inside_image(sequence.tokens, slot.length)
            if overdue or slot.length in sequence.chunk_boundaries:
                self.cache.checkpoint(slot)


def _pass_order(scheduled: tuple[Sequence, int]) -> tuple[int, int]:
    """Sort a recurrent model's chunks by length. One without attention joins only consecutive slots in a pass."""
    sequence, count = scheduled
    assert sequence.slot
    return count, sequence.slot.id


def _can_share_batch(sequence: Sequence, other: Sequence) -> bool:
    return not (sequence.exclusive or other.exclusive) and sequence.adapters == other.adapters
