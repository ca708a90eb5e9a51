"""Decides what to draft: the guesses that give the most tokens a second, which is often none."""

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
from corral.engine.spec_decode.draft_model import DraftModel
from corral.engine.spec_decode.ngram import LONGEST_MATCH, RecentOutputs, continuation
from corral.engine.tokens import as_tokens

# MERGED: How often a guessed token turns out right.


# Matches of about equal length are counted together.
_BUCKETS = [
    max(start for start in (0, 1, 2, 3, 4, 6, 8, 12, 16, 32, 64) if start <= n)
    for n in range(LONGEST_MATCH + 1)
]
# How many guesses' worth of evidence a prior is, and how fast old evidence fades.
_PRIOR_WEIGHT, _FADING = 6, 0.99


class DraftSource(IntEnum):
    OWN = auto()
    """The request's prompt and its reply so far."""
    RECENT = auto()
    PREDICTION = auto()
    MODEL = auto()


class AcceptanceStats:
    """By source and by the length of the match that the token extends. A request's odds start from the engine's."""

    def __init__(self, prior: "AcceptanceStats | None" = None) -> None:
        self._prior = prior
        self._hits: defaultdict[tuple[DraftSource, int], float] = defaultdict(float)
        self._tries: defaultdict[tuple[DraftSource, int], float] = defaultdict(float)

    def chance(self, source: DraftSource, matched: int) -> float:
        key = source, _BUCKETS[min(matched, LONGEST_MATCH)]
        prior = self._prior.chance(source, matched) if self._prior else _first_guess(*key)
        return (self._hits[key] + _PRIOR_WEIGHT * prior) / (self._tries[key] + _PRIOR_WEIGHT)

    def record(self, source: DraftSource, matched: int, hit: bool) -> None:
        key = source, _BUCKETS[min(matched, LONGEST_MATCH)]
        self._hits[key] = self._hits[key] * _FADING + hit
        self._tries[key] = self._tries[key] * _FADING + 1
        if self._prior:
            self._prior.record(source, matched, hit)

    def fade(self, source: DraftSource) -> None:
        """For a source that is not being tried, so that one day it is again."""
        self._hits[source, 0] *= _FADING
        self._tries[source, 0] *= _FADING


def _first_guess(source: DraftSource, matched: int) -> float:
    if source is DraftSource.MODEL:
        return 0.8
    return matched / (matched + (0.5 if source is DraftSource.PREDICTION else 1.5 + 1 / max(matched, 1)))


log = logging.getLogger(__name__)

_LONGEST_DRAFT, _LONGEST_MODEL_DRAFT = 62, 8
# A token less likely than this to be kept pays on no machine.
_HOPELESS = 0.1
# Kept before each recent output, so that a like prompt finds its start.
_PROMPT_END_TOKENS = 16
# Costs and odds are estimates, so a draft must promise this much over none.
_MARGIN = 1.05


@dataclass
class _Draft:
    source: DraftSource
    start: int
    """The index of its first token."""
    matched: int = 0
    tokens: list[int] = field(default_factory=list)
    forced_tokens: frozenset[int] = frozenset()
    """The offsets at which the constraint leaves no choice. A negative one lies before the guess."""

    def matched_at(self, offset: int) -> int:
        """The length of the match that this token extends. Dictated text always matches, so it counts as one."""
        if self.source is DraftSource.MODEL:
            return 0
        return min([self.matched + offset, *(offset - at + 1 for at in self.forced_tokens if at < offset)])


class Proposer:
    def __init__(
        self,
        config: SchedulerConfig,
        costs: StepCostModel,
        model: DraftModel | None = None,
        longest: int | None = None,
    ) -> None:
        self._config, self._costs, self._model = config, costs, model
        self._longest, self._longest_of_model = longest or _LONGEST_DRAFT, longest or _LONGEST_MODEL_DRAFT
        self._recent = RecentOutputs()
        self._priors: defaultdict[tuple[bool, bool], AcceptanceStats] = defaultdict(AcceptanceStats)
        """By whether a reply is greedy, and whether it is constrained: these repeat very differently."""
        self._odds: WeakKeyDictionary[CompletionState, AcceptanceStats] = WeakKeyDictionary()
        self._guesses: dict[CompletionState, _Draft] = {}

    def propose(self, choices: list[CompletionState]) -> None:
        """Set the drafts of a step that holds these streams and no prompt."""
        self._guesses = {choice: guess for choice in choices if (guess := self._guess(choice))}
        counts = self._best_counts(choices)
        if self._model:
            self._ask(self._model, counts)
        for choice, count in counts.items():
            choice.sequence.draft = as_tokens(self._guesses[choice].tokens[:count])

    def learn(self, choice: CompletionState) -> None:
        """After a step. A guess that was not worth computing still shows, for free, whether it began right."""
        tokens = choice.sequence.tokens
        if guess := self._guesses.pop(choice, None):
            for offset, (guessed, picked) in enumerate(
                zip(guess.tokens, tokens[guess.start :], strict=False)
            ):
                if offset not in guess.forced_tokens:
                    self._odds[choice].record(guess.source, guess.matched_at(offset), guessed == picked)
                if guessed != picked:
                    break
        if choice.finish_reason:
            self._recent.add(
                choice.sequence.cache_salt, tokens[max(choice.prompt_length - _PROMPT_END_TOKENS, 0) :]
            )

    def _guess(self, choice: CompletionState) -> _Draft | None:
        sequence = choice.sequence
        # After a wrong draft, a recurrent model computes again all that it has not checkpointed.
        if (
            sequence.exclusive
            or choice.room < 2
            or (self._config.recurrent and sequence.num_uncomputed_tokens > 1)
        ):
            return None
        if choice not in self._odds:
            self._odds[choice] = AcceptanceStats(
                self._priors[choice.options.temperature == 0, bool(choice.constraint)]
            )
        odds = self._odds[choice]
        guess = max(self._candidates(choice), key=lambda g: odds.chance(g.source, g.matched), default=None)
        if guess and choice.constraint:
            certainties = choice.constraint.certainties(guess.tokens)
            earlier = [] if choice.last_forced is None else [choice.last_forced - guess.start]
            guess.forced_tokens = frozenset(
                [*earlier, *(offset for offset, certain in enumerate(certainties) if certain)]
            )
        return guess

    def _candidates(self, choice: CompletionState) -> Iterator[_Draft]:
        tokens = choice.sequence.tokens
        corpora = {
            DraftSource.PREDICTION: choice.prediction,
            DraftSource.OWN: tokens,
            DraftSource.RECENT: self._recent.of(choice.sequence.cache_salt),
        }
        for source, corpus in corpora.items():
            if corpus:
                matched, following = continuation(corpus, tokens, min(self._longest, choice.room - 1))
                if following := choice.constraint.allowed(following) if choice.constraint else following:
                    yield _Draft(source, len(tokens), matched, following)
        # The draft model cannot see.
        if (
            self._model
            and not choice.sequence.images
            and self._model.can_extend(tokens, self._longest_of_model)
        ):
            yield _Draft(DraftSource.MODEL, len(tokens))

    def _chances(self, choice: CompletionState, guess: _Draft) -> Iterator[float]:
        """Of each of the guess's tokens being kept, which needs all before it to be."""
        odds, chance = self._odds[choice], 1.0
        length = (
            min(self._longest_of_model, choice.room - 1)
            if guess.source is DraftSource.MODEL
            else len(guess.tokens)
        )
        for offset in range(length):
            if offset not in guess.forced_tokens:
                chance *= odds.chance(guess.source, guess.matched_at(offset))
            if chance < _HOPELESS:
                return
            yield chance

    def _best_counts(self, choices: list[CompletionState]) -> dict[CompletionState, int]:
        """Take tokens likeliest first, and stop where the step's expected tokens a second are highest."""
        offers = [
            (p, choice) for choice, guess in self._guesses.items() for p in self._chances(choice, guess)
        ]
        if not offers:
            return {}
        offers.sort(key=lambda offer: -offer[0])
        tokens, outputs = sum(choice.sequence.num_uncomputed_tokens for choice in choices), len(choices)
        cells = sum(
            choice.sequence.num_uncomputed_tokens * choice.sequence.num_computed_tokens for choice in choices
        )
        # A step that stays this small rounds as if it had no drafts.
        room = min(self._config.max_invariant_batch - tokens, self._config.max_outputs - outputs)
        model_step = self._model.step_seconds(choices) if self._model else 0
        best, best_rate = {}, _MARGIN * tokens / self._costs.seconds(BatchShape(tokens, outputs, cells))
        counts: dict[CompletionState, int] = {}
        worth: dict[CompletionState, float] = {}
        model_steps = 0
        for taken, (chance, choice) in enumerate(offers[: max(room, 0)], 1):
            count = counts[choice] = counts.get(choice, 0) + 1
            # A recurrent model gains from a draft only if all of it is right.
            worth[choice] = count * chance if self._config.recurrent else worth.get(choice, 0) + chance
            cells += choice.sequence.num_computed_tokens
            if self._guesses[choice].source is DraftSource.MODEL:
                model_steps = max(model_steps, count)
            seconds = (
                self._costs.seconds(BatchShape(tokens + taken, outputs + taken, cells))
                + model_steps * model_step
            )
            if (rate := (tokens + sum(worth.values())) / seconds) > best_rate:
                best, best_rate = dict(counts), rate
        return best

    def _ask(self, model: DraftModel, counts: dict[CompletionState, int]) -> None:
        asked = {
            choice: count
            for choice, count in counts.items()
            if self._guesses[choice].source is DraftSource.MODEL
        }
        if asked:
            try:
                drafts = model.draft(asked)
            except ModelError as error:
                log.warning("The draft model is set aside. %s", error)
                drafts, self._model = {}, None
            for choice, tokens in drafts.items():
                self._guesses[choice].tokens = (
                    choice.constraint.allowed(tokens) if choice.constraint else tokens
                )
        else:
            for prior in self._priors.values():
                prior.fade(DraftSource.MODEL)
