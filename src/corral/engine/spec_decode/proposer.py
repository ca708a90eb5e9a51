"""Chooses the draft tokens of each step: those that give the most tokens per second, which is often none."""

import logging
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from corral.core.errors import ModelError
from corral.engine.completion import CompletionState
from corral.engine.config import SchedulerConfig
from corral.engine.sched.cost_model import BatchShape, StepCostModel
from corral.engine.sequence import Sequence
from corral.engine.spec_decode.acceptance import AcceptanceStats, DraftSource
from corral.engine.spec_decode.draft_model import DraftModel
from corral.engine.spec_decode.mtp import MTPDrafter
from corral.engine.spec_decode.ngram import NgramIndex, RecentOutputs
from corral.engine.tokens import Tokens, as_tokens

log = logging.getLogger(__name__)

_MAX_NGRAM_DRAFT_TOKENS, _MAX_MODEL_DRAFT_TOKENS = 127, 8
# A constraint's first check of a draft covers only so many tokens, since its time can grow as a power of their number.
_FIRST_CONSTRAINED_TOKENS = 16
# A draft token that is less likely than this to be accepted pays on no machine.
_MIN_ACCEPTANCE = 0.1
# Costs and acceptance rates are estimates, so drafting must promise this speedup over not drafting.
_MIN_SPEEDUP = 1.05
# This much of its prompt is kept before each recent reply, so that a similar prompt matches the reply's start.
_PROMPT_TAIL_TOKENS = 16
# Looking for drafts may take this share of the steps' time, besides all the time that accepted drafts save.
_SEARCH_SHARE = 0.02
# A completion keeps the savings of at most this many steps, so it soon stops when its drafts no longer pay.
_MAX_CREDIT_STEPS = 4
# New completions share this much credit, with which a fast model finds its first drafts.
_FIRST_CREDIT_SECONDS = 0.002
# Each total of draft tokens whose cost is estimated is at least this many times the one before.
_OFFER_GROWTH = 1.2


_Chances = dict[CompletionState, list[float]]
"""The chance that each token of each completion's candidate is accepted."""
_Offer = tuple[dict[CompletionState, int], float]
"""A length of draft for some completions, and the number of tokens that this is expected to gain."""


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
    scheduled: int = 0
    """How many of its tokens the step computes."""

    def matched_at(self, offset: int) -> int:
        """Return the length of the match that the token at `offset` extends.

        Forced tokens always match, so all up to the last forced one count as a single token.
        """
        if self.source is DraftSource.MODEL:
            return 0
        return min([self.matched + offset, *(offset - at + 1 for at in self.forced_offsets if at < offset)])


class _Account:
    """What the proposer keeps of one completion."""

    def __init__(self, completion: CompletionState, prior: AcceptanceStats) -> None:
        self.stats = AcceptanceStats(prior)
        self.own, self.prediction = NgramIndex(completion.sequence.tokens), NgramIndex(completion.prediction)
        self.credit_seconds = 0.0
        """The host time that it may spend on looking for drafts. While this is negative, it does not look."""
        self.constrained_tokens = _FIRST_CONSTRAINED_TOKENS
        """The longest draft that a constraint checks. It doubles after each such check that the credit covered."""


class Proposer:
    """Proposes draft tokens, weighing their learned acceptance rates against the cost of a larger batch.

    Each step calls `propose`, and afterwards `observe` for each of its completions. Looking for a draft takes host
    time, under some grammars more than a step, so each completion pays for that out of what its drafts save.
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
        self._accounts: WeakKeyDictionary[CompletionState, _Account] = WeakKeyDictionary()
        self._drafts: dict[CompletionState, _Draft] = {}
        """The current step's best candidate for each completion."""
        self._token_seconds = self._draft_token_seconds = 0.0
        """What a plain token and a draft token of one completion cost in the current step."""
        self.clock = time.thread_time  # A wait for the GIL or for a core is no cost of a search.

    def propose(
        self, completions: list[CompletionState], running: list[Sequence], token_budget: int
    ) -> dict[Sequence, Tokens]:
        """Return draft tokens for `completions`, in a step that spends `token_budget` on the `running` sequences."""
        self._drafts = {}
        if not completions:
            return {}
        plain = _plain_shape(running, token_budget, recurrent=self._config.recurrent)
        if (room := self._room(plain)) <= 0:
            return {}
        self._search(completions, self._costs.seconds(plain), len(running))
        lengths = self._choose_lengths(plain, len(running), room)
        if self._model:
            self._run_draft_model(self._model, lengths)
        return {one.sequence: as_tokens(self._drafts[one].tokens[:length]) for one, length in lengths.items()}

    def observe(self, completion: CompletionState) -> None:
        """Learn from the tokens that a step sampled, and remember the reply if it has finished.

        A candidate that was not worth computing still shows, at no cost, whether its first token was right.
        """
        tokens = completion.sequence.tokens
        if draft := self._drafts.pop(completion, None):
            account = self._accounts[completion]
            saved_seconds = -draft.scheduled * self._draft_token_seconds
            for offset, (drafted, sampled) in enumerate(
                zip(draft.tokens, tokens[draft.start :], strict=False)
            ):
                if offset not in draft.forced_offsets:
                    account.stats.record(draft.source, draft.matched_at(offset), accepted=drafted == sampled)
                if drafted != sampled:
                    break
                if offset < draft.scheduled and offset not in draft.forced_offsets:
                    saved_seconds += self._token_seconds
            account.credit_seconds += max(saved_seconds, 0)  # The acceptance rates see to drafts that lose.
        if completion.finish_reason:
            start = max(completion.prompt_length - _PROMPT_TAIL_TOKENS, 0)
            self._recent.add(completion.sequence.cache_salt, tokens[start:])

    def _room(self, plain: BatchShape) -> int:
        """Return the most draft tokens that a step can take. A prefill gives up at most half of its tokens."""
        config = self._config
        prefill_tokens = plain.tokens - plain.outputs
        most_tokens = config.token_budget + prefill_tokens // 2
        return min(most_tokens - plain.tokens, config.max_outputs - plain.outputs)

    def _search(self, completions: list[CompletionState], step_seconds: float, sequences: int) -> None:
        """Find the best candidate of each completion that can afford to look."""
        self._token_seconds = step_seconds / sequences
        income, first = _SEARCH_SHARE * self._token_seconds, _FIRST_CREDIT_SECONDS / sequences
        most = first + _MAX_CREDIT_STEPS * self._token_seconds
        for index, completion in enumerate(completions):
            if not (account := self._accounts.get(completion)):
                prior = self._priors[completion.options.temperature == 0, bool(completion.constraint)]
                account = self._accounts[completion] = _Account(completion, prior)
                account.credit_seconds = first - index * income  # Those that start together look in turn.
            account.credit_seconds += income
            if account.credit_seconds >= 0:
                started = self.clock()
                draft = self._best_candidate(completion, account) if self._can_draft(completion) else None
                account.credit_seconds = min(account.credit_seconds, most) - (self.clock() - started)
                if account.credit_seconds < 0:
                    account.constrained_tokens = _FIRST_CONSTRAINED_TOKENS
                elif completion.constraint and draft and len(draft.tokens) == account.constrained_tokens:
                    account.constrained_tokens *= 2
            elif self._model and not completion.constraint and self._can_draft(completion):
                # This takes no search, and no grammar must check it.
                draft = self._model_candidate(completion)
            else:
                continue
            if draft:
                self._drafts[completion] = draft

    def _can_draft(self, completion: CompletionState) -> bool:
        sequence = completion.sequence
        if sequence.exclusive or completion.remaining_tokens < 2:
            return False
        # After a rejected draft, a recurrent model may have to recompute all that follows its last checkpoint.
        return sequence.num_uncomputed_tokens == 1 if self._config.recurrent else sequence.is_decoding

    def _best_candidate(self, completion: CompletionState, account: _Account) -> _Draft | None:
        """Return the candidate whose first token is likeliest to be accepted."""
        constraint = completion.constraint
        candidates = self._candidates(completion, account)
        draft = max(candidates, key=lambda one: account.stats.rate(one.source, one.matched), default=None)
        if draft and constraint:
            forced = [
                offset for offset, certain in enumerate(constraint.forced_flags(draft.tokens)) if certain
            ]
            if completion.last_forced is not None:
                forced.append(completion.last_forced - draft.start)
            draft.forced_offsets = frozenset(forced)
        return draft

    def _candidates(self, completion: CompletionState, account: _Account) -> Iterator[_Draft]:
        """Yield a candidate from each source that has one."""
        sequence, tokens = completion.sequence, completion.sequence.tokens
        indexes = {
            DraftSource.PREDICTION: account.prediction,
            DraftSource.OWN: account.own,
            DraftSource.RECENT: self._recent.get(sequence.cache_salt),
        }
        max_tokens = min(self._max_ngram_tokens, completion.remaining_tokens - 1)
        if completion.constraint:
            max_tokens = min(max_tokens, account.constrained_tokens)
        for source, index in indexes.items():
            if index and index.corpus:
                matched, following = index.find_continuation(tokens, max_tokens)
                if allowed := _allowed_prefix(completion, following):
                    yield _Draft(source, len(tokens), matched, allowed)
        if draft := self._model_candidate(completion):
            yield draft

    def _model_candidate(self, completion: CompletionState) -> _Draft | None:
        model, sequence = self._model, completion.sequence
        if model and model.can_extend(sequence, self._max_model_tokens):
            return _Draft(DraftSource.MODEL, len(sequence.tokens))
        return None

    def _acceptance_chances(self, completion: CompletionState, draft: _Draft) -> Iterator[float]:
        """Yield the chance that each draft token is accepted, which needs all those before it to be."""
        stats, chance = self._accounts[completion].stats, 1.0
        length = len(draft.tokens)
        if draft.source is DraftSource.MODEL:
            length = min(self._max_model_tokens, completion.remaining_tokens - 1)
        for offset in range(length):
            if offset not in draft.forced_offsets:
                chance *= stats.rate(draft.source, draft.matched_at(offset))
            if chance < _MIN_ACCEPTANCE:
                return
            yield chance

    def _choose_lengths(self, plain: BatchShape, sequences: int, room: int) -> dict[CompletionState, int]:
        """Choose how many draft tokens each completion computes, so that the sequences advance fastest.

        Each sequence's plain part of the step counts as much as one accepted token, whether it decodes or prefills.
        """
        chances = {one: [*self._acceptance_chances(one, draft)] for one, draft in self._drafts.items()}
        if not any(chances.values()):
            return {}
        from_model = [one for one, draft in self._drafts.items() if draft.source is DraftSource.MODEL]
        model_step_seconds = self._model.step_seconds(from_model) if self._model and from_model else 0
        depths = {one: one.sequence.num_computed_tokens for one in chances}
        plain_seconds = self._costs.seconds(plain)
        best, best_rate = {}, _MIN_SPEEDUP * sequences / plain_seconds
        for lengths, gain in (
            self._equal_drafts(chances, room, plain) if self._config.recurrent else _likeliest(chances, room)
        ):
            added = sum(lengths.values())
            cells = plain.cells + sum(length * depths[one] for one, length in lengths.items())
            passes = plain.passes + (1 if self._config.recurrent and len(lengths) < plain.outputs else 0)
            seconds = self._costs.seconds(
                BatchShape(plain.tokens + added, plain.outputs + added, cells, passes)
            )
            seconds += model_step_seconds * max((lengths.get(one, 0) for one in from_model), default=0)
            if (rate := (sequences + gain) / seconds) > best_rate:
                best, best_rate = dict(lengths), rate
                self._draft_token_seconds = max(seconds - plain_seconds, 0) / added
        for completion, length in best.items():
            self._drafts[completion].scheduled = length
        return best

    def _equal_drafts(self, chances: _Chances, room: int, plain: BatchShape) -> Iterator[_Offer]:
        """Offer drafts of one length for all that have so many tokens, which a recurrent model computes in one pass.

        Beside a prefill they are no longer than can be rolled back. A longer one that is rejected is computed
        again, and each such length would cut the prefill into one more pass.
        """
        longest = min(max(map(len, chances.values())), room)
        if plain.passes > 1:
            longest = min(longest, self._config.rollback_tokens)
        for length in range(1, longest + 1):
            able = [one for one in chances if len(chances[one]) >= length][: room // length]
            if length <= self._config.rollback_tokens:
                gain = sum(sum(chances[one][:length]) for one in able)
            else:  # The state goes back to a checkpoint unless the whole draft is accepted.
                gain = sum(length * chances[one][length - 1] for one in able)
            yield dict.fromkeys(able, length), gain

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
            started = self.clock()
            self._drafts[completion].tokens = _allowed_prefix(completion, tokens)
            self._accounts[completion].credit_seconds -= self.clock() - started


def _plain_shape(running: list[Sequence], token_budget: int, *, recurrent: bool) -> BatchShape:
    """Estimate the batch of a step that has no drafts."""
    tokens = outputs = cells = deepest_prefill = prefill_tokens = 0
    for sequence in running:
        computed = sequence.num_computed_tokens
        count = len(sequence.tokens) - computed
        if count == 1 or sequence.is_decoding:
            tokens, outputs, cells = tokens + count, outputs + 1, cells + count * computed
        else:
            prefill_tokens, deepest_prefill = prefill_tokens + count, max(deepest_prefill, computed)
    prefill_tokens = max(min(prefill_tokens, token_budget - tokens), 0)
    passes = 2 if recurrent and prefill_tokens else 1
    return BatchShape(
        max(tokens + prefill_tokens, 1), outputs, cells + prefill_tokens * deepest_prefill, passes
    )


def _likeliest(chances: _Chances, room: int) -> Iterator[_Offer]:
    """Offer ever more draft tokens, likeliest first. Each offer is valid until the next."""
    tokens = [(chance, one) for one, own in chances.items() for chance in own]
    tokens.sort(key=lambda token: -token[0])
    del tokens[room:]
    lengths: dict[CompletionState, int] = {}
    gain, offered = 0.0, 0
    for added, (chance, completion) in enumerate(tokens, 1):
        lengths[completion] = lengths.get(completion, 0) + 1
        gain += chance
        if added >= offered * _OFFER_GROWTH or added == len(tokens):
            offered = added
            yield lengths, gain


def _allowed_prefix(completion: CompletionState, tokens: list[int]) -> list[int]:
    """Cut draft tokens before the first that the completion's constraint forbids."""
    return completion.constraint.allowed_prefix(tokens) if completion.constraint else tokens
