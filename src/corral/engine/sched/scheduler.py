"""The scheduler, which decides what each step computes. It never calls a backend, so it is tested against a fake.

Invariants:
- A tenant's sequences start in order of arrival, except that one may be set aside, or wait for a prefix that
  another sequence is computing or that is being read from disk.
- The next sequence to start belongs to the tenant that runs fewest. A tenant that runs far more is preempted to
  make room for it.
- A running sequence is left out of a step if it has no uncomputed token, its image is being encoded, or its
  offloaded prefix is being loaded. So a step may have no chunks.
- All running sequences can share a batch: they have the same LoRA scales, since llama.cpp applies one set to a whole
  batch, and an exclusive one runs alone. A sequence that cannot join them is set aside, and later ones pass it. Its
  turn comes when those that it waited for have ended, and it then preempts the later ones.
- Nothing else preempts the oldest running sequence, so every sequence that fits in the KV cache alone finishes.
- A step's work here grows with neither the queue nor the length of the running sequences.
"""

from collections import Counter
from collections.abc import Mapping
from itertools import chain

from corral.engine.config import SchedulerConfig
from corral.engine.kv_cache.divergence import PrefixDivergence
from corral.engine.kv_cache.offload import OffloadCache
from corral.engine.kv_cache.prefix_cache import PrefixCache, PrefixMatch
from corral.engine.multimodal import ImageEncodings
from corral.engine.sched.output import ScheduledChunk, SchedulerOutput
from corral.engine.sched.passes import Counts, can_roll_back, in_pass_order, longer_than_drafts
from corral.engine.sched.prefix_loader import PrefixLoader
from corral.engine.sched.queue import SequenceQueue
from corral.engine.sched.token_budget import add_drafts, split_budget
from corral.engine.sequence import Sequence
from corral.engine.tokens import Tokens, as_tokens, cut_before, is_inside_image, shared_length

# Sharing fewer tokens than this is not worth waiting a step, or taking a checkpoint.
_MIN_SHARED_TOKENS = 16
# The room to grow that each running sequence keeps when another is admitted. Without it, preemption would thrash.
_HEADROOM_TOKENS = 16
# How many more sequences a tenant may run than one that waits. So it always keeps the two that CFG needs.
_MAX_TENANT_LEAD = 2
# One step's admission looks at prompts of about this many tokens in all, and counts each as at least the second.
_MAX_ADMITTED_TOKENS, _MIN_COUNTED_TOKENS = 2**18, 2**10
# While others run, a step loads or offloads about this many token budgets of KV for the sequences that it admits.
_COPIED_BUDGETS = 4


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
        self._max_copied_tokens = _COPIED_BUDGETS * config.token_budget
        gap = config.device.min_checkpoint_gap if config.checkpointed else 0
        self._min_shared_tokens = max(_MIN_SHARED_TOKENS, gap)
        self._offloads = offload_cache is not None
        self._loader = PrefixLoader(offload_cache)
        self._images = ImageEncodings()
        self._awaited: dict[Sequence, tuple[Sequence, int]] = {}
        """The sequence that each waiting one last waited for, and the length of their common prefix."""
        self._blocked: Sequence | None = None
        """The next sequence to start, if it did not fit and nothing has been freed since."""
        self._set_aside = SequenceQueue()
        """The sequences that could not share a batch with those that ran when they were next."""
        self._next_turn: tuple[Sequence, set[Sequence]] | None = None
        """The next of those to run, and the sequences that it waits for."""
        self._drafts_are_truncatable = True
        """Whether the last step's drafts can be taken back without a checkpoint."""
        self._draft_checkpoints: dict[Sequence, int] = {}
        """The length at which a sequence was checkpointed only so that its draft can be rolled back."""

    def add(self, sequence: Sequence) -> None:
        """Queue a sequence, new or removed earlier. At its greatest length it must fit in the KV cache."""
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Remove a running or waiting sequence. What it computed stays cached, in an idle slot."""
        self._blocked = None
        self._loader.discard(sequence)
        self._awaited.pop(sequence, None)
        if sequence.slot:
            self.verify_draft(sequence)
            self.running.remove(sequence)
            if sequence.images:
                self.cache.rewind(sequence.slot, cut_before(sequence.tokens, sequence.num_computed_tokens))
                self._images.discard(sequence)
            self.cache.release(sequence.slot)
            sequence.slot = None
        else:
            (self._set_aside if sequence in self._set_aside else self.waiting).remove(sequence)
        if self._next_turn:
            self._next_turn[1].discard(sequence)
            if self._next_turn[0] is sequence:
                self._next_turn = None

    def admit(self) -> None:
        """Start the waiting sequences that there is room for."""
        self._take_checkpoints()  # First, so that new sequences can resume from them.
        deferred: list[Sequence] = []
        self._take_turn(deferred)
        allowance = _MAX_ADMITTED_TOKENS
        while self.waiting and allowance > 0 and not self._runs_alone:
            sequence = self.waiting.peek(chain(self.running, deferred))
            if self._is_still_deferred(sequence):
                self.waiting.remove(sequence)
                deferred.append(sequence)
                continue
            allowance -= max(len(sequence.tokens), _MIN_COUNTED_TOKENS)
            if not self._can_join(sequence) or (sequence.exclusive and self._set_aside):
                self.waiting.remove(sequence)
                self._set_aside.append(sequence)
            elif not (self._try_admit(sequence, deferred) or self._preempt_for_fairness(sequence, deferred)):
                break
        # After an exclusive sequence, the queue goes before the next one.
        if self._set_aside and not (self._next_turn or self._runs_alone):
            self._next_turn = self._set_aside.peek(self.running), set(self.running)
            self._take_turn(deferred)
        self.waiting.prepend(deferred)
        # All is loaded at once, unless that would hold up other sequences.
        others_run = len(self.running) > len(self._loader.loading)
        self._loader.load(self.cache, self._max_copied_tokens if others_run else self.config.cells)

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
        counts = self._allocate(token_budget, list(drafts))
        for sequence in drafts:
            del sequence.draft[max(counts.get(sequence, 0) - sequence.num_uncomputed_tokens, 0) :]
        early: Counts = {}
        if self.config.recurrent:
            counts = in_pass_order(counts)
            self._drafts_are_truncatable = can_roll_back(counts, self.config.rollback_tokens)
            if self._drafts_are_truncatable:
                early = longer_than_drafts(counts)
                counts = early | counts
        chunks = [self._schedule_chunk(sequence, count) for sequence, count in counts.items()]
        adapters = self.running[0].adapters if self.running else ()
        output = SchedulerOutput(self.cache.take_kv_ops(), chunks, pending_images, adapters, len(early))
        return output, list(counts)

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
            self._loader.discard(sequence)
            sequence.slot, sequence.draft = None, as_tokens()
            if not sequence.prefill_done:
                sequence.num_cached_tokens = None
        self.running, self.cache = [], PrefixCache(self.config)
        self._draft_checkpoints.clear()
        self._blocked = self._next_turn = None

    # Admission.

    @property
    def _runs_alone(self) -> bool:
        return bool(self.running) and self.running[0].exclusive

    def _can_join(self, sequence: Sequence) -> bool:
        """Whether a sequence can share a batch with the running ones."""
        if not self.running:
            return True
        return not (sequence.exclusive or self._runs_alone) and sequence.adapters == self.running[0].adapters

    def _take_turn(self, deferred: list[Sequence]) -> None:
        """Admit the next sequence that was set aside, if those that it waited for have ended."""
        if not self._next_turn or self._next_turn[1]:
            return
        (sequence, _), self._next_turn = self._next_turn, None
        while not self._can_join(sequence):
            self._preempt(self.running[-1])
        alike = (one for one in self._set_aside if one.adapters == sequence.adapters and not one.exclusive)
        group = [sequence] if sequence.exclusive else list(alike)
        for one in group:
            self._set_aside.remove(one)
        self._set_aside.record_served(sequence.tenant)
        self.waiting.prepend(group)
        self._try_admit(sequence, deferred)

    def _is_still_deferred(self, sequence: Sequence) -> bool:
        """Whether the prefix that a sequence began to wait for in an earlier step is still on its way."""
        leader, length = self._awaited.get(sequence, (None, 0))
        if leader and leader.slot and leader.num_computed_tokens < length <= len(leader.tokens):
            return True
        return self._loader.is_fetching(sequence)

    def _lacks_room(self, sequence: Sequence, deferred: list[Sequence]) -> bool:
        """Whether a sequence is known to be unable to start until another leaves."""
        return len(self.running) + len(deferred) >= self.config.max_running or sequence is self._blocked

    def _try_admit(self, sequence: Sequence, deferred: list[Sequence]) -> bool:
        """Take a sequence out of the queue if there is room for it, and return whether there was.

        It starts at once, unless more of its prefix is on the way. Then it joins `deferred`, which keeps its place.
        """
        if self._lacks_room(sequence, deferred):
            return False
        if sequence.exclusive:
            self.cache.evict_all()
        match = self.cache.match_prefix(sequence.cache_salt, sequence.tokens, sequence.logits_start)
        follows_another = self._await_shared_prefix(sequence, match)
        if not follows_another and self.running:
            if not self._has_room_for(sequence, match):
                self._blocked = sequence
                return False
            has_offloaded_enough = self.cache.num_offloading_tokens >= self._max_copied_tokens
            if has_offloaded_enough or not self.cache.prepare_claim(match):
                return False
        self.waiting.remove(sequence)
        if not follows_another:
            self._loader.fetch(sequence, match)
        if follows_another or self._loader.is_fetching(sequence):
            deferred.append(sequence)
        else:
            self._start(sequence, match)
        return True

    def _await_shared_prefix(self, sequence: Sequence, match: PrefixMatch) -> bool:
        """Wait for a running sequence that is about to compute more of this prefix. Return whether there is one."""
        # The whole prompt, or the rest of a prefix that the sequence has begun to wait for, is worth any wait.
        always_worth = (sequence.logits_start, self._awaited.get(sequence, (None, 0))[1])
        for other in self.running:
            if not other.slot or other.cache_salt != sequence.cache_salt or other.num_uncomputed_tokens <= 1:
                continue
            limit, reached = (
                min(sequence.logits_start, other.slot.exact_length),
                max(other.slot.length, match.length),
            )
            if reached >= min(limit, len(other.tokens)) or other.tokens[reached] != sequence.tokens[reached]:
                continue
            shared = min(shared_length(other.tokens, sequence.tokens), limit)
            min_gain = 1 if shared in always_worth else self._min_shared_tokens
            if other.num_computed_tokens < shared and shared - match.length >= min_gain:
                self._awaited[sequence] = other, shared
                self._request_checkpoint(other, shared)
                return True
        return False

    def _has_room_for(self, sequence: Sequence, match: PrefixMatch) -> bool:
        """Whether the KV cache can hold all known tokens of this sequence and the running ones, with headroom."""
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
        match = self._loader.begin_load(sequence, match)
        slot = sequence.slot = self.cache.claim(
            match,
            cache_salt=sequence.cache_salt,
            reply_start=sequence.reply_start,
            last_user_boundary=sequence.last_user_boundary,
            offloadable=sequence.offloadable and self._offloads,
        )
        self._awaited.pop(sequence, None)
        if is_first_start:
            sequence.num_cached_tokens = slot.length - (len(match.shift.replacement) if match.shift else 0)
            if self.config.checkpointed:
                sequence.chunk_boundaries = self._worthwhile_checkpoints(
                    sequence.chunk_boundaries, slot.length
                )
        if not self.running and 0 < self.config.device.lone_last_token_from <= sequence.num_uncomputed_tokens:
            # A repeat of this request will compute only its last token. If idle, do so now for the same logits.
            sequence.chunk_boundaries.add(len(sequence.tokens) - 1)
        if match.shared - slot.length >= self._min_shared_tokens:
            # Prompts fork here, and no checkpoint served.
            self._request_checkpoint(sequence, match.shared)
        if sequence.images:  # Another question about the same image will resume after it.
            last = max(sequence.images)
            self._request_checkpoint(sequence, last + sequence.images[last].grid.cells)
        self.running.append(sequence)
        self.waiting.record_served(sequence.tenant)

    # The token budget.

    def _allocate(self, token_budget: int, drafting: list[Sequence]) -> Counts:
        """Decide how many tokens each sequence computes, and free the KV cells for them.

        Room is made first by evicting idle slots, then by a shorter step, and last by preemption.
        """
        draft_tokens = sum(len(sequence.draft) for sequence in drafting)
        limit = min(token_budget + draft_tokens, self.config.token_budget)
        budget = max(limit - draft_tokens, min(token_budget, len(self.running)))

        def split(most_tokens: int) -> Counts:
            counts = split_budget(self.running, self._max_chunk, min(budget, most_tokens), self.config)
            add_drafts(counts, drafting, most_tokens, self.config.max_outputs)
            return counts

        while True:
            if self.cache.make_room(sum((counts := split(limit)).values())):
                return counts
            available = self.cache.available_cells
            if available >= len(self.running) and sum((counts := split(available)).values()) <= available:
                return counts
            victim, _ = self._choose_victim()
            self._preempt(victim)

    def _max_chunk(self, sequence: Sequence) -> int:
        """Return the most tokens that a sequence can compute in one step.

        A chunk ends at the next chunk boundary, and holds either text or cells of one image.
        """
        if sequence in self._loader.loading:
            return 0
        start, length, ends = sequence.num_computed_tokens, len(sequence.tokens), sequence.chunk_boundaries
        if images := sequence.images:
            if self._images.is_pending(sequence):
                return 0
            ends = ends.union(images, (at + image.grid.cells for at, image in images.items()))
        if length - start <= 1:
            return length - start
        return min((end for end in ends if start < end <= length), default=length) - start

    def _schedule_chunk(self, sequence: Sequence, count: int) -> ScheduledChunk:
        """Record a sequence's next `count` tokens, draft included, as computed, and return their chunk."""
        slot = sequence.slot
        assert slot
        end = (start := slot.length) + count
        tokens = sequence.tokens[start:end] + sequence.draft
        if sequence.draft and not self._drafts_are_truncatable and start not in slot.checkpoints:
            self.cache.checkpoint(slot)
            self._draft_checkpoints[sequence] = start
        first_position, image = start, None
        if sequence.images:
            first_position, image = slot.position(start), self._images.take_cells(sequence, count)
        self.cache.extend(slot, tokens)
        outputs = max(end - max(start, sequence.logits_start), 0)
        return ScheduledChunk(slot.id, first_position, tokens, outputs, image)

    # Preemption.

    def _preempt_for_fairness(self, sequence: Sequence, deferred: list[Sequence]) -> bool:
        """Preempt a sequence of a tenant that runs far more than the waiting one. Return whether there was one."""
        if not self._lacks_room(sequence, deferred):  # It waits only for an idle slot to be offloaded.
            return False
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

    def _worthwhile_checkpoints(self, lengths: set[int], start: int) -> set[int]:
        """Keep those of a prompt's places for checkpoints that lie far enough after the one before to save time."""
        kept = [start]
        for length in sorted(lengths):
            if length - kept[-1] >= self.config.device.min_checkpoint_gap:
                kept.append(length)
        return set(kept[1:]) | (lengths & {start})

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
