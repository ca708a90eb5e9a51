"""A smaller model as a source of draft tokens."""

from dataclasses import replace
from weakref import WeakSet

import numpy as np

from corral.core.types import Floats
from corral.engine.completion import CompletionState
from corral.engine.model_runner import ModelRunner
from corral.engine.sched.cost_model import BatchShape
from corral.engine.sched.scheduler import Scheduler
from corral.engine.sequence import Sequence
from corral.engine.tokens import Tokens, shared_length


class DraftModel:
    """Generates draft tokens for completions of the target model.

    It has a scheduler of its own, in which a *shadow* sequence follows each completion's. A shadow keeps its slot
    between drafts, with no token left to compute, so a draft takes no more host time for a longer prompt.
    """

    def __init__(self, runner: ModelRunner, context: int, own_vocab_size: int, vocab_size: int) -> None:
        """`vocab_size` is the target model's. It may differ from `own_vocab_size` by padding."""
        self._context_length, self._own_vocab_size = context, own_vocab_size
        self._logits = np.empty(vocab_size, np.float32)
        self._runner = runner
        # Each draft resumes at a checkpoint that lies only a few tokens after the one before.
        device = replace(runner.config.device, min_checkpoint_gap=1)
        self._scheduler = Scheduler(replace(runner.config, device=device))
        self._shadows: dict[CompletionState, Sequence] = {}
        self._beyond_vocab: WeakSet[Sequence] = WeakSet()
        """The target's sequences that were found to hold a token that this model lacks."""

    def can_extend(self, sequence: Sequence, count: int) -> bool:
        """Whether a sequence has no image or token that is known to be beyond this model, and room for `count` more."""
        is_known = not sequence.images and sequence not in self._beyond_vocab
        return is_known and len(sequence.tokens) + count < self._context_length

    def step_seconds(self, completions: list[CompletionState]) -> float:
        """Predict the time to draft one token for each of the completions."""
        cells = sum(completion.sequence.num_computed_tokens for completion in completions)
        return self._runner.costs.seconds(BatchShape(len(completions), len(completions), cells))

    def draft(self, counts: dict[CompletionState, int]) -> dict[CompletionState, list[int]]:
        """Draft up to the given number of tokens for each completion.

        A completion gets none while this model is still prefilling its prompt.
        """
        self._remove_shadows([one for one in self._shadows if not one.sequence.slot])
        unfinished = {shadow: one for one in counts if (shadow := self._follow(one))}
        drafts: dict[CompletionState, list[int]] = {completion: [] for completion in counts}
        for _ in range(max(counts.values()) + 1):
            if not unfinished:
                break
            self._admit(unfinished)
            batch, shadows = self._scheduler.schedule(self._runner.config.token_budget)
            for shadow, rows in zip(shadows, self._runner.execute(batch), strict=True):
                completion = unfinished[shadow]
                for logits in rows:
                    drafts[completion].append(token := self._sample(completion, shadow.tokens, logits))
                    if len(drafts[completion]) < counts[completion]:
                        shadow.tokens.append(token)
                    else:
                        del unfinished[shadow]
            self._runner.finish_step()
        self._remove_shadows([one for one, shadow in self._shadows.items() if shadow.num_uncomputed_tokens])
        return drafts

    def _follow(self, completion: CompletionState) -> Sequence | None:
        """Give a completion's shadow its tokens and return it, unless this model lacks one of them."""
        target, shadow = completion.sequence, self._shadows.get(completion)
        # The last token is computed in any case, for its logits.
        known = min(completion.prompt_length, len(target.tokens) - 1)
        kept = (
            min(shared_length(shadow.tokens, target.tokens, known), len(target.tokens) - 1) if shadow else 0
        )
        if np.max(added := target.tokens[kept:]) >= self._own_vocab_size:
            self._beyond_vocab.add(target)
            return None
        if shadow:
            shadow.tokens[kept:] = added
            self._scheduler.rewind(shadow, kept + 1)
        else:
            shadow = self._shadows[completion] = Sequence(
                added, cache_salt=target.cache_salt, offloadable=False
            )
            self._scheduler.add(shadow)
        # The next draft resumes here, unless all of this one is accepted.
        shadow.chunk_boundaries = {len(shadow.tokens)}
        return shadow

    def _admit(self, drafting: dict[Sequence, CompletionState]) -> None:
        """Start the waiting shadows that are drafting. The others go if they were preempted, or are in the way."""
        resting = {one: shadow for one, shadow in self._shadows.items() if shadow not in drafting}
        self._remove_shadows([one for one, shadow in resting.items() if not shadow.slot])
        self._scheduler.admit()
        if self._scheduler.waiting:
            self._remove_shadows([one for one, shadow in resting.items() if shadow.slot])

    def _remove_shadows(self, completions: list[CompletionState]) -> None:
        """Take shadows out of the scheduler. What they computed stays in its prefix cache."""
        for completion in completions:
            self._scheduler.remove(self._shadows.pop(completion))

    def _sample(self, completion: CompletionState, tokens: Tokens, logits: Floats) -> int:
        """Sample with the request's own sampler, because under the same noise similar models pick the same token."""
        common = min(len(logits), len(self._logits))
        self._logits[:common], self._logits[common:] = logits[:common], -np.inf
        return completion.sampler.sample_draft(self._logits, tokens, completion.prompt_length)
