"""A smaller model as a source of drafts. It has a planner of its own, whose prefix cache keeps it in step."""

import numpy as np

from corral.core.types import Floats
from corral.engine.completion import CompletionState
from corral.engine.model_runner import ModelRunner
from corral.engine.sched.cost_model import BatchShape
from corral.engine.sched.scheduler import Scheduler
from corral.engine.sequence import Sequence
from corral.engine.tokens import Tokens


class DraftModel:
    def __init__(self, runner: ModelRunner, context: int, own_vocab_size: int, vocab_size: int) -> None:
        """The two vocabularies may differ in their padding."""
        self._context, self._own_vocab_size = context, own_vocab_size
        self._logits = np.empty(vocab_size, np.float32)
        self._runner = runner
        self._scheduler = Scheduler(runner.config)

    def can_extend(self, tokens: Tokens, count: int) -> bool:
        return len(tokens) + count < self._context and int(np.max(tokens)) < self._own_vocab_size

    def step_seconds(self, choices: list[CompletionState]) -> float:
        cells = sum(choice.sequence.num_computed_tokens for choice in choices)
        return self._runner.costs.seconds(BatchShape(len(choices), len(choices), cells))

    def draft(self, counts: dict[CompletionState, int]) -> dict[CompletionState, list[int]]:
        """Up to that many tokens for each choice; none while this model is still catching up on its prompt."""
        shadows = {self._shadow(choice): choice for choice in counts}
        drafts: dict[CompletionState, list[int]] = {choice: [] for choice in counts}
        for _ in range(max(counts.values()) + 1):
            self._scheduler.admit()
            plan, sequences = self._scheduler.plan(self._runner.config.token_budget)
            for shadow, rows in zip(sequences, self._runner.run(plan), strict=True):
                choice = shadows[shadow]
                for logits in rows:
                    shadow.tokens.append(self._pick(choice, shadow.tokens, logits))
                    drafts[choice].append(shadow.tokens[-1])
                if len(drafts[choice]) == counts[choice]:
                    del shadows[shadow]
                    self._scheduler.remove(shadow)
            if not shadows:
                break
        for shadow in shadows:
            self._scheduler.remove(shadow)
        return drafts

    def _pick(self, choice: CompletionState, tokens: Tokens, logits: Floats) -> int:
        """With the request's own sampler: under the same noise, two alike models pick alike."""
        common = min(len(logits), len(self._logits))
        self._logits[:common], self._logits[common:] = logits[:common], -np.inf
        return choice.sampler.pick(self._logits, tokens, choice.prompt_length)

    def _shadow(self, choice: CompletionState) -> Sequence:
        tokens = choice.sequence.tokens
        shadow = Sequence(tokens[:], choice.sequence.cache_salt, offloadable=False)
        if self._runner.config.checkpointed:
            shadow.chunk_boundaries.add(len(tokens) - 1)
        self._scheduler.add(shadow)
        return shadow
