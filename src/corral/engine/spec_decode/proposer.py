"""Chooses the draft tokens of each step: those that give the most tokens per second, which is often none."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import IntEnum, auto
from weakref import WeakKeyDictionary

from corral.core.errors import ModelError
from corral.engine.completion import CompletionState
from corral.engine.config import SchedulerConfig
from corral.engine.sched.cost_model import BatchShape, StepCostModel
from corral.engine.sequence import Sequence
from corral.engine.spec_decode.draft_model import DraftModel
from corral.engine.spec_decode.mtp import MTPDrafter
from corral.engine.spec_decode.ngram import MAX_MATCH_TOKENS, RecentOutputs, find_continuation
from corral.engine.tokens import Tokens, as_tokens

log = logging.getLogger(__name__)

_MAX_NGRAM_DRAFT_TOKENS, _MAX_MODEL_DRAFT_TOKENS = 62, 8
# A draft token that is less likely than this to be accepted pays on no machine.
_MIN_ACCEPTANCE = 0.1
# Costs and acceptance rates are estimates, so drafting must promise this speedup over not drafting.
_MIN_SPEEDUP = 1.05
# This much of its prompt is kept before each recent reply, so that a similar prompt matches the reply's start.
_PROMPT_TAIL_TOKENS = 16
# The bucket of each match length. Matches of about equal length share an acceptance rate.
_BUCKETS = [
    max(start for start in (0, 1, 2, 3, 4, 6, 8, 12, 16, 32, 64) if start <= length)
    for length in range(MAX_MATCH_TOKENS + 1)
]
# The number of observations that a prior acceptance rate counts for.
_PRIOR_WEIGHT = 6
# The factor by which each observation discounts the earlier ones.
_DECAY = 0.99


class DraftSource(IntEnum):
    """Where draft tokens come from."""

    OWN = auto()
    """An n-gram match in the request's prompt and its reply so far."""
    RECENT = auto()
    """An n-gram match in recent replies with the same cache salt."""
    PREDICTION = auto()
    """An n-gram match in the predicted output that the request supplied."""
    MODEL = auto()
    """The draft model, or the model's own head for multi-token prediction."""


@dataclass
class _Draft:
    """A candidate continuation of one completion. A step may compute all of it, a prefix, or none."""

    source: DraftSource
    start: int
    """The index in the sequence of its first token."""
    matched: int = 0
    """The length of the n-gram match that it continues."""
    tokens: list[int] = field(default_factory=list)
    """The draft tokens. The draft model fills these in only once the draft has been found worth its cost."""
    forced_offsets: frozenset[int] = frozenset()
    """The offsets of the tokens that the constraint forces. A negative offset lies before the draft."""

    def matched_at(self, offset: int) -> int:
        """Return the length of the match that the token at `offset` extends.

        Forced tokens always match, so all up to the last forced one count as a single token.
        """
        if self.source is DraftSource.MODEL:
            return 0
        return min([self.matched + offset, *(offset - at + 1 for at in self.forced_offsets if at < offset)])


class Proposer:
    """Proposes draft tokens, weighing their learned acceptance rates against the cost of a larger batch.

    Each step that only decodes calls `propose`. After any step, `observe` is called for each of its completions.
    """

    def __init__(
        self,
        config: SchedulerConfig,
        costs: StepCostModel,
        model: DraftModel | MTPDrafter | None = None,
        max_draft_tokens: int | None = None,
    ) -> None:
        """`max_draft_tokens` replaces the default limits on the length of a draft."""
        self._config, self._costs, self._model = config, costs, model
        self._max_ngram_tokens = max_draft_tokens or _MAX_NGRAM_DRAFT_TOKENS
        self._max_model_tokens = max_draft_tokens or _MAX_MODEL_DRAFT_TOKENS
        self._recent = RecentOutputs()
        self._priors: defaultdict[tuple[bool, bool], AcceptanceStats] = defaultdict(AcceptanceStats)
        """The engine's rates, by whether a reply is greedy and is constrained. Those repeat very differently."""
        self._stats: WeakKeyDictionary[CompletionState, AcceptanceStats] = WeakKeyDictionary()
        self._drafts: dict[CompletionState, _Draft] = {}
        """The current step's best candidate for each completion."""

    def propose(self, completions: list[CompletionState]) -> dict[Sequence, Tokens]:
        """Return the draft tokens for a step that decodes these completions and has no prefill."""
        self._drafts = {one: draft for one in completions if (draft := self._best_candidate(one))}
        lengths = self._choose_lengths(completions)
        if self._model:
            self._run_draft_model(self._model, lengths)
        return {one.sequence: as_tokens(self._drafts[one].tokens[:length]) for one, length in lengths.items()}

    def observe(self, completion: CompletionState) -> None:
        """Learn from the tokens that a step sampled, and remember the reply if it has finished.

        A candidate that was not worth computing still shows, at no cost, whether its first token was right.
        """
        tokens = completion.sequence.tokens
        if draft := self._drafts.pop(completion, None):
            stats = self._stats[completion]
            for offset, (drafted, sampled) in enumerate(
                zip(draft.tokens, tokens[draft.start :], strict=False)
            ):
                if offset not in draft.forced_offsets:
                    stats.record(draft.source, draft.matched_at(offset), accepted=drafted == sampled)
                if drafted != sampled:
                    break
        if completion.finish_reason:
            start = max(completion.prompt_length - _PROMPT_TAIL_TOKENS, 0)
            self._recent.add(completion.sequence.cache_salt, tokens[start:])

    def _best_candidate(self, completion: CompletionState) -> _Draft | None:
        """Return the candidate whose first token is likeliest to be accepted, if the completion can take a draft."""
        sequence, constraint = completion.sequence, completion.constraint
        if sequence.exclusive or completion.remaining_tokens < 2:
            return None
        # After a rejected draft, a recurrent model must recompute all that follows its last checkpoint.
        if self._config.recurrent and sequence.num_uncomputed_tokens > 1:
            return None
        if completion not in self._stats:
            prior = self._priors[completion.options.temperature == 0, bool(constraint)]
            self._stats[completion] = AcceptanceStats(prior)
        stats = self._stats[completion]
        candidates = self._candidates(completion)
        draft = max(candidates, key=lambda one: stats.rate(one.source, one.matched), default=None)
        if draft and constraint:
            forced = [
                offset for offset, certain in enumerate(constraint.forced_flags(draft.tokens)) if certain
            ]
            if completion.last_forced is not None:
                forced.append(completion.last_forced - draft.start)
            draft.forced_offsets = frozenset(forced)
        return draft

    def _candidates(self, completion: CompletionState) -> Iterator[_Draft]:
        """Yield a candidate from each source that has one."""
        sequence, tokens = completion.sequence, completion.sequence.tokens
        corpora = {
            DraftSource.PREDICTION: completion.prediction,
            DraftSource.OWN: tokens,
            DraftSource.RECENT: self._recent.get(sequence.cache_salt),
        }
        max_tokens = min(self._max_ngram_tokens, completion.remaining_tokens - 1)
        for source, corpus in corpora.items():
            if corpus:
                matched, following = find_continuation(corpus, tokens, max_tokens)
                if allowed := _allowed_prefix(completion, following):
                    yield _Draft(source, len(tokens), matched, allowed)
        # The draft model has no image encoder.
        if self._model and not sequence.images and self._model.can_extend(tokens, self._max_model_tokens):
            yield _Draft(DraftSource.MODEL, len(tokens))

    def _acceptance_chances(self, completion: CompletionState, draft: _Draft) -> Iterator[float]:
        """Yield the chance that each draft token is accepted, which needs all those before it to be."""
        stats, chance = self._stats[completion], 1.0
        length = len(draft.tokens)
        if draft.source is DraftSource.MODEL:
            length = min(self._max_model_tokens, completion.remaining_tokens - 1)
        for offset in range(length):
            if offset not in draft.forced_offsets:
                chance *= stats.rate(draft.source, draft.matched_at(offset))
            if chance < _MIN_ACCEPTANCE:
                return
            yield chance

    def _choose_lengths(self, completions: list[CompletionState]) -> dict[CompletionState, int]:
        """Choose how many draft tokens each completion computes.

        Tokens are added likeliest first, up to the point where the step's expected tokens per second are highest.
        """
        offers = [
            (chance, completion)
            for completion, draft in self._drafts.items()
            for chance in self._acceptance_chances(completion, draft)
        ]
        if not offers:
            return {}
        offers.sort(key=lambda offer: -offer[0])
        sequences = [completion.sequence for completion in completions]
        tokens, outputs = sum(sequence.num_uncomputed_tokens for sequence in sequences), len(sequences)
        cells = sum(sequence.num_uncomputed_tokens * sequence.num_computed_tokens for sequence in sequences)
        # A batch that stays this small gives the same logits as it would without drafts.
        room = min(self._config.max_invariant_batch - tokens, self._config.max_outputs - outputs)
        model_step_seconds = self._model.step_seconds(completions) if self._model else 0
        best, best_rate = {}, _MIN_SPEEDUP * tokens / self._costs.seconds(BatchShape(tokens, outputs, cells))
        lengths: dict[CompletionState, int] = {}
        expected_gains: dict[CompletionState, float] = {}
        model_steps = 0
        for added, (chance, completion) in enumerate(offers[: max(room, 0)], 1):
            length = lengths[completion] = lengths.get(completion, 0) + 1
            if self._config.recurrent:  # Such a model gains from a draft only if all of it is accepted.
                expected_gains[completion] = length * chance
            else:
                expected_gains[completion] = expected_gains.get(completion, 0) + chance
            cells += completion.sequence.num_computed_tokens
            if self._drafts[completion].source is DraftSource.MODEL:
                model_steps = max(model_steps, length)
            seconds = self._costs.seconds(BatchShape(tokens + added, outputs + added, cells))
            rate = (tokens + sum(expected_gains.values())) / (seconds + model_steps * model_step_seconds)
            if rate > best_rate:
                best, best_rate = dict(lengths), rate
        return best

    def _run_draft_model(self, model: DraftModel | MTPDrafter, lengths: dict[CompletionState, int]) -> None:
        """Fill in the tokens of the chosen drafts that come from the draft model. A model that fails is dropped."""
        wanted = {
            one: length for one, length in lengths.items() if self._drafts[one].source is DraftSource.MODEL
        }
        if not wanted:
            for prior in self._priors.values():
                prior.decay(DraftSource.MODEL)
            return
        try:
            drafts = model.draft(wanted)
        except ModelError as error:
            log.warning("The draft model is set aside. %s", error)
            self._model = None
            return
        for completion, tokens in drafts.items():
            self._drafts[completion].tokens = _allowed_prefix(completion, tokens)


def _allowed_prefix(completion: CompletionState, tokens: list[int]) -> list[int]:
    """Cut draft tokens before the first that the completion's constraint forbids."""
    return completion.constraint.allowed_prefix(tokens) if completion.constraint else tokens


class AcceptanceStats:
    """The acceptance rate of draft tokens, by their source and the length of the match that they extend.

    A completion's stats start from the engine's, which are their `prior` and learn from them too.
    """

    def __init__(self, prior: "AcceptanceStats | None" = None) -> None:
        self._prior = prior
        self._accepted: defaultdict[tuple[DraftSource, int], float] = defaultdict(float)
        self._drafted: defaultdict[tuple[DraftSource, int], float] = defaultdict(float)

    def rate(self, source: DraftSource, matched: int) -> float:
        """Estimate the chance that a draft token is accepted, given that those before it were."""
        key = source, _BUCKETS[min(matched, MAX_MATCH_TOKENS)]
        prior = self._prior.rate(source, matched) if self._prior else _initial_rate(*key)
        return (self._accepted[key] + _PRIOR_WEIGHT * prior) / (self._drafted[key] + _PRIOR_WEIGHT)

    def record(self, source: DraftSource, matched: int, *, accepted: bool) -> None:
        key = source, _BUCKETS[min(matched, MAX_MATCH_TOKENS)]
        self._accepted[key] = self._accepted[key] * _DECAY + (1 if accepted else 0)
        self._drafted[key] = self._drafted[key] * _DECAY + 1
        if self._prior:
            self._prior.record(source, matched, accepted=accepted)

    def decay(self, source: DraftSource) -> None:
        """Discount the evidence about a source that is not being used, so that it is eventually tried again."""
        self._accepted[source, 0] *= _DECAY
        self._drafted[source, 0] *= _DECAY


def _initial_rate(source: DraftSource, matched: int) -> float:
    """Return the acceptance rate that is assumed before any draft has been observed."""
    if source is DraftSource.MODEL:
        return 0.8
    return matched / (matched + (0.5 if source is DraftSource.PREDICTION else 1.5 + 1 / max(matched, 1)))
