"""Decides what each step computes. It calls no library, so it is tested in milliseconds against a fake.

Invariants:
- Sequences start in order of arrival, except that one may wait for a prefix that another is computing.
- The oldest running sequence is never paused, so every sequence that fits alone finishes.
"""

from collections import deque

from corral.engine.cache import Match, PrefixCache
from corral.engine.limits import Limits
from corral.engine.plan import Plan, Run
from corral.engine.sequence import Sequence, shared_length

# Sharing fewer tokens than this is not worth a step's wait, or a checkpoint.
_WORTH_SHARING_TOKENS = 16
# Room to grow that each running sequence keeps when another is let in. Without it, pausing would thrash.
_HEADROOM_TOKENS = 16


class Planner:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.cache = PrefixCache(limits)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.pauses = 0

    def add(self, sequence: Sequence) -> None:
        """The sequence, and all that it will grow to, must fit in the pool."""
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Finished or cancelled. What it computed stays as an idle prefix."""
        if sequence.lane:
            self.running.remove(sequence)
            self.cache.release(sequence.lane)
            sequence.lane = None
        else:
            self.waiting.remove(sequence)

    def plan(self) -> tuple[Plan, list[Sequence]]:
        """The next step, and the sequence of each of its runs. The books count the step as done."""
        self._checkpoint()
        self._admit()
        shares = self._fit()
        runs = [self._run(sequence, count) for sequence, count in shares.items()]
        return Plan(self.cache.take_moves(), runs), list(shares)

    def _checkpoint(self) -> None:
        if not self.limits.checkpointed:
            return
        for sequence in self.running:
            lane = sequence.lane
            assert lane
            overdue = lane.length - max(lane.checkpoints, default=0) >= self.limits.checkpoint_interval
            if overdue or lane.length in sequence.stops:
                self.cache.checkpoint(lane)

    def _admit(self) -> None:
        deferred: list[Sequence] = []
        while self.waiting and len(self.running) + len(deferred) < self.limits.lanes:
            sequence = self.waiting[0]
            if self.running and (sequence.alone or self.running[0].alone):
                break
            if sequence.alone:
                self.cache.evict_all()
            match = self.cache.find(sequence.scope, sequence.tokens, sequence.first_output)
            if self._follows_another(sequence, match):
                deferred.append(self.waiting.popleft())
            elif self._has_room_for(sequence, match):
                self._start(self.waiting.popleft(), match)
            else:
                break
        self.waiting.extendleft(reversed(deferred))

    def _follows_another(self, sequence: Sequence, match: Match) -> bool:
        """Whether to wait for a running sequence that is about to compute more of this one's prefix."""
        # The whole prompt, or the rest of a prefix that it has begun to wait for, is worth any wait.
        wanted = (len(sequence.tokens) - 1, sequence.awaited)
        for other in self.running:
            if other.scope != sequence.scope or other.gap == 1:
                continue
            shared = min(shared_length(other.tokens, sequence.tokens), sequence.first_output)
            gain = shared - match.resume
            if other.computed < shared and gain >= (1 if shared in wanted else _WORTH_SHARING_TOKENS):
                sequence.awaited = shared
                self._mark_fork(other, shared)
                return True
        return False

    def _mark_fork(self, sequence: Sequence, length: int) -> None:
        if self.limits.checkpointed:
            sequence.stops.add(length)

    def _has_room_for(self, sequence: Sequence, match: Match) -> bool:
        if not self.running:
            return True
        everyone = [*self.running, sequence]
        headroom = _HEADROOM_TOKENS * len(everyone)
        gaps = sum(other.gap for other in everyone) - match.resume
        if self.cache.pinned_cells(match) + gaps + headroom > self.limits.cells:
            return False
        windows = sum(min(len(other.tokens), self.limits.window) for other in everyone)
        return not windows or windows + len(everyone) <= self.limits.window_cells

    def _start(self, sequence: Sequence, match: Match) -> None:
        sequence.lane = self.cache.claim(sequence.scope, match)
        if sequence.reused is None:
            sequence.reused = match.resume
        if sequence.gap > self.limits.alike_tokens:
            # A repeat of this request will compute its last token alone. Do so now, and both round alike.
            sequence.stops.add(len(sequence.tokens) - 1)
        if match.shared - match.resume >= _WORTH_SHARING_TOKENS:
            self._mark_fork(sequence, match.shared)
        self.running.append(sequence)

    def _fit(self) -> dict[Sequence, int]:
        """Share out the step, making room first by evicting, then by a shorter step, and last by pausing."""
        while True:
            shares = self._share(self.limits.step_tokens)
            if self.cache.make_room(sum(shares.values())):
                return shares
            if self.cache.room >= len(self.running):
                return self._share(self.cache.room)
            youngest = self.running[-1]
            self.remove(youngest)
            self.waiting.appendleft(youngest)
            self.pauses += 1

    def _share(self, budget: int) -> dict[Sequence, int]:
        """The smallest gaps first, so streams come before prompts and a short prompt overtakes a long one."""
        streams = sum(sequence.gap == 1 for sequence in self.running)
        # The oldest prompt keeps half of what the streams leave, so that overtaking cannot starve it.
        oldest = next((sequence for sequence in self.running if sequence.gap > 1), None)
        kept = min(oldest.gap, max(budget - streams, 0) // 2) if oldest else 0
        outputs = self.limits.step_outputs
        shares = {}
        for sequence in sorted(self.running, key=lambda sequence: sequence.gap):
            if sequence is oldest:
                kept = 0
            start, silent = sequence.computed, max(sequence.first_output - sequence.computed, 0)
            to_next_stop = min(
                (stop - start for stop in sequence.stops if stop > start), default=sequence.gap
            )
            count = min(sequence.gap, to_next_stop, budget - kept, silent + outputs)
            if count > 0:
                shares[sequence] = count
                budget -= count
                outputs -= max(count - silent, 0)
        return shares

    def _run(self, sequence: Sequence, count: int) -> Run:
        lane = sequence.lane
        assert lane
        start, end = lane.length, lane.length + count
        tokens = sequence.tokens[start:end]
        self.cache.extend(lane, tokens)
        return Run(lane.id, start, tokens, max(end - max(start, sequence.first_output), 0))
