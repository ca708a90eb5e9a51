"""A smaller model as a source of draft tokens."""

from dataclasses import replace

import numpy as np

from corral.core.types import Floats
from corral.engine.completion import CompletionState
from corral.engine.model_runner import ModelRunner
from corral.engine.sched.cost_model import BatchShape
from corral.engine.sched.scheduler import Scheduler
from corral.engine.sequence import Sequence
from corral.engine.tokens import Tokens


class DraftModel:
    """Generates draft tokens for completions of the target model.

    It has a scheduler of its own. Each draft runs there as a new sequence, and the prefix cache supplies what
    earlier drafts computed, so nothing else is needed to keep the two models in step.
    """

    def __init__(self, runner: ModelRunner, context: int, own_vocab_size: int, vocab_size: int) -> None:
        """`vocab_size` is the target model's. It may differ from `own_vocab_size` by padding."""
        self._context_length, self._own_vocab_size = context, own_vocab_size
        self._logits = np.empty(vocab_size, np.float32)
        self._runner = runner
        # Each draft resumes at a checkpoint that lies only a few tokens after the one before.
        device = replace(runner.config.device, min_checkpoint_gap=1)
        self._scheduler = Scheduler(replace(runner.config, device=device))

    def can_extend(self, sequence: Sequence, count: int) -> bool:
        """Whether this model knows all of a sequence's tokens, so no image, and has room for `count` more."""
        tokens = sequence.tokens
        knows_all = self._own_vocab_size >= len(self._logits) or int(np.max(tokens)) < self._own_vocab_size
        return knows_all and not sequence.images and len(tokens) + count < self._context_length

    def step_seconds(self, completions: list[CompletionState]) -> float:
        """Predict the time to draft one token for each of the completions."""
        cells = sum(completion.sequence.num_computed_tokens for completion in completions)
        return self._runner.costs.seconds(BatchShape(len(completions), len(completions), cells))

    def draft(self, counts: dict[CompletionState, int]) -> dict[CompletionState, list[int]]:
        """Draft up to the given number of tokens for each completion.

        A completion gets none while this model is still prefilling its prompt.
        """
        unfinished = {self._add_sequence(completion): completion for completion in counts}
        drafts: dict[CompletionState, list[int]] = {completion: [] for completion in counts}
        for _ in range(max(counts.values()) + 1):
            self._scheduler.admit()
            batch, sequences = self._scheduler.schedule(self._runner.config.token_budget)
            for sequence, rows in zip(sequences, self._runner.execute(batch), strict=True):
                completion = unfinished[sequence]
                for logits in rows:
                    token = self._sample(completion, sequence.tokens, logits)
                    sequence.tokens.append(token)
                    drafts[completion].append(token)
                if len(drafts[completion]) == counts[completion]:
                    del unfinished[sequence]
                    self._scheduler.remove(sequence)
            self._runner.finish_step()
            if not unfinished:
                break
        for sequence in unfinished:
            self._scheduler.remove(sequence)
        return drafts

    def _add_sequence(self, completion: CompletionState) -> Sequence:
        """Queue a copy of the completion's sequence in this model's scheduler."""
        target = completion.sequence
        boundaries = {len(target.tokens) - 1} if self._runner.config.checkpointed else set()
        sequence = Sequence(
            target.tokens[:], cache_salt=target.cache_salt, offloadable=False, chunk_boundaries=boundaries
        )
        self._scheduler.add(sequence)
        return sequence

    def _sample(self, completion: CompletionState, tokens: Tokens, logits: Floats) -> int:
        """Sample with the request's own sampler, because under the same noise similar models pick the same token."""
        common = min(len(logits), len(self._logits))
        self._logits[:common], self._logits[common:] = logits[:common], -np.inf
        return completion.sampler.sample_draft(self._logits, tokens, completion.prompt_length)
