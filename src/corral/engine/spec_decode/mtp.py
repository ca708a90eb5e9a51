"""A model's own head for multi-token prediction (MTP) as a source of draft tokens.

To be ready to draft, a head must compute every token that its model does, prompts included. So a head that is not
being used stops following the model, and one whose drafts are rejected is not offered for ever longer rests.
"""

import time
from collections.abc import Callable, Iterable, Mapping
from typing import Protocol
from weakref import WeakKeyDictionary

from corral.core.errors import ModelError
from corral.core.types import Floats
from corral.engine.completion import CompletionState
from corral.engine.sched.cost_model import BatchShape, StepCostModel
from corral.engine.sequence import Sequence

# A head that has not drafted for this many steps stops following the model, until it is asked to draft again.
_IDLE_STEPS = 512
# A head rests if the first tokens of this many drafts in a row were rejected, or if it could not make them.
_MAX_MISSES = 16
# The steps of the first rest and of the longest. Each is twice as long as the last, unless the head did well between.
_FIRST_REST_STEPS, _MAX_REST_STEPS = 1024, 32768


class Head(Protocol):
    """An executor that has an MTP head. `corral.llama.mtp_context.MTPContext` implements it, and says more."""

    steps: int
    is_following: bool

    def follow(self, on: bool, /) -> None: ...

    def catch_up(self, seq_ids: Iterable[int], /) -> None: ...

    def draft(
        self, last_tokens: Mapping[int, int], sample: Callable[[int, Floats], int | None], /
    ) -> None: ...


class MTPDrafter:
    """Generates draft tokens with a head. To the `Proposer` it is a draft model."""

    def __init__(self, head: Head, costs: StepCostModel, apply_kv_ops: Callable[[], None]) -> None:
        """`costs` is to learn the time that the head takes to draft one token for each of some sequences.

        The head drafts from what the executor's slots hold, so it first calls `EngineCore.apply_kv_ops`.
        """
        self.clock = time.perf_counter
        self._head, self._costs, self._apply_kv_ops = head, costs, apply_kv_ops
        self._drafted_at = self._resting_until = head.steps
        self._rest_steps, self._hits, self._misses = 0, 0, 0
        self._guesses: WeakKeyDictionary[CompletionState, tuple[int, list[int]]] = WeakKeyDictionary()
        """The index at which each completion's last draft starts, and its first token if it has one."""

    def can_extend(self, sequence: Sequence, count: int) -> bool:
        """Whether the head offers to draft. Each step that may draft asks this, so an idle head is noticed here."""
        head = self._head
        if head.is_following and head.steps > self._drafted_at + _IDLE_STEPS:
            head.follow(False)
        return head.steps >= self._resting_until

    def step_seconds(self, completions: list[CompletionState]) -> float:
        """Predict the time to draft one token for each of the completions."""
        return self._costs.seconds(_shape(completions))

    def draft(self, counts: dict[CompletionState, int]) -> dict[CompletionState, list[int]]:
        """Draft up to the given number of tokens for each completion.

        A completion gets none unless the head has the model's hidden state just before its last token.
        """
        head, drafts = self._head, {completion: list[int]() for completion in counts}
        self._judge_guesses()
        if self._misses >= _MAX_MISSES:
            self._rest()
            return drafts
        self._apply_kv_ops()
        ready = {
            one.sequence.slot.id: one
            for one in counts
            if one.sequence.slot and one.sequence.num_uncomputed_tokens == 1
        }
        if not head.is_following:
            head.follow(True)
            ready = {}
        elif head.steps > self._drafted_at + 1:
            head.catch_up(ready)  # The backlog of several steps is no part of what a draft usually costs.
        self._drafted_at = head.steps

        def sample(seq_id: int, logits: Floats) -> int | None:
            """Sample with the request's own sampler, under whose noise the head and the model agree most often."""
            completion = ready[seq_id]
            tokens, draft = completion.sequence.tokens, drafts[completion]
            tokens.extend(draft)  # Only for this call, since a copy would take longer as the prompt grows.
            try:
                token = completion.sampler.sample_draft(logits, tokens, completion.prompt_length)
            finally:
                del tokens[len(tokens) - len(draft) :]
            draft.append(token)
            return token if len(draft) < counts[completion] else None

        started = self.clock()
        try:
            head.draft({seq_id: one.sequence.tokens[-1] for seq_id, one in ready.items()}, sample)
        except ModelError:  # Its logits are not numbers, so the proposer sets it aside for good.
            head.follow(False)
            raise
        if passes := max(map(len, drafts.values())):
            self._costs.observe(_shape([*ready.values()]), (self.clock() - started) / passes)
        self._guesses.update({one: (len(one.sequence.tokens), drafts[one][:1]) for one in ready.values()})
        return drafts

    def _judge_guesses(self) -> None:
        """Count the last drafts that were wrong from their first token. One that was right starts the count again."""
        for completion, (start, guess) in self._guesses.items():
            if guess and guess == completion.sequence.tokens[start : start + 1].tolist():
                self._hits, self._misses = self._hits + 1, 0
            else:
                self._misses += 1
        self._guesses.clear()

    def _rest(self) -> None:
        self._head.follow(False)
        doubled = 0 if self._hits > _MAX_MISSES else 2 * self._rest_steps
        self._rest_steps = min(max(doubled, _FIRST_REST_STEPS), _MAX_REST_STEPS)
        self._resting_until, self._hits, self._misses = self._head.steps + self._rest_steps, 0, 0


def _shape(completions: list[CompletionState]) -> BatchShape:
    cells = sum(completion.sequence.num_computed_tokens for completion in completions)
    return BatchShape(len(completions), len(completions), cells)
