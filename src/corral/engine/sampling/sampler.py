"""Builds a reply's sampler chain from its options, and runs the chain to pick each token.

The chain has two kinds of stage. A `LogitsProcessor` edits logits by token id, and may read the earlier tokens. A
`Filter` drops or rescores the sorted candidates by their probabilities alone. The draw comes after the last stage.

To add a sampler, declare its options and its `Stage` in `config/options.py`, write it in `logits_processors.py` or
`filters.py`, and give it a line in `build_chain`.
"""

import math
import sys
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from corral.config.options import Options, Stage
from corral.core.types import Floats
from corral.engine.output.parser import OutputParser
from corral.engine.sampling import filters
from corral.engine.sampling.banned_strings import BannedStrings
from corral.engine.sampling.filters import Candidates, Filter
from corral.engine.sampling.logits_processors import (
    Dry,
    LogitBias,
    LogitsProcessor,
    MinTokens,
    ParserMask,
    Penalties,
    SequenceBreakers,
    TopNSigma,
)
from corral.engine.sampling.mirostat import AdaptiveP, Mirostat, StatefulSampler
from corral.engine.tokens import Tokens

ChainStage = LogitsProcessor | Filter

# Mirostat truncates the candidates itself, so it replaces `samplers`.
_MIROSTAT_ORDER: tuple[Stage, ...] = ("penalties", "dry", "temperature")
# From this many candidates on, it pays to count the tokens that min-p keeps before sorting them.
_MANY_CANDIDATES = 1000


@dataclass(frozen=True)
class ReplyMasks:
    """The parts of one reply that forbid tokens according to what the reply holds so far."""

    parser: OutputParser
    end_tokens: Collection[int]
    banned_strings: BannedStrings | None


def build_chain(
    options: Options, banned: Collection[int], breakers: SequenceBreakers | None, masks: ReplyMasks | None
) -> list[ChainStage]:
    """Return every stage that is on for one reply, in the order in which the stages apply."""
    chain: list[ChainStage] = []
    if masks:
        chain.append(ParserMask(masks.parser))
        if options.min_tokens:
            chain.append(MinTokens(options, masks.end_tokens, masks.parser))
        if masks.banned_strings:
            chain.append(masks.banned_strings)
    if options.logit_bias or options.custom_token_bans or banned:
        chain.append(LogitBias(options, banned))

    # The request chooses the order of the rest. Each entry says whether the stage is on, and gives its code.
    stages: dict[Stage, tuple[bool, ChainStage]] = {
        "penalties": ((penalties := Penalties(options)).enabled, penalties),
        "dry": ((dry := Dry(options, breakers)).enabled, dry),
    }
    if not _is_greedy(options):
        stages |= {
            "top_n_sigma": (options.top_n_sigma > 0, TopNSigma(options.top_n_sigma)),
            "top_k": (options.top_k > 0, filters.top_k),
            "top_a": (options.top_a > 0, filters.top_a),
            "tfs": (options.tfs < 1, filters.tail_free),
            "typical_p": (options.typical_p < 1, filters.typical_p),
            "top_p": (options.top_p < 1, filters.top_p),
            "min_p": (options.min_p > 0, filters.min_p),
            "xtc": (options.xtc_probability > 0 and options.xtc_threshold <= 0.5, filters.xtc),
            "temperature": (True, filters.temperature),
        }
    enabled = {stage: step for stage, (on, step) in stages.items() if on}
    order = _MIROSTAT_ORDER if options.mirostat else options.samplers
    return chain + [enabled[stage] for stage in order if stage in enabled]


class Sampler:
    """Picks the tokens of one reply.

    The random numbers depend only on the seed, the choice's index and the position in the reply. So choices that
    share a seed draw independently, and a call may go back to any earlier position.
    """

    def __init__(
        self,
        options: Options,
        seed: int,
        choice_index: int,
        banned: Collection[int],
        *,
        breakers: SequenceBreakers | None = None,
        masks: ReplyMasks | None = None,
    ) -> None:
        self._options = options
        self._key = f"{seed} {choice_index} ".encode()
        self._stateful = _stateful_sampler(options)
        chain = build_chain(options, banned, breakers, masks)
        self._processors: list[LogitsProcessor] = []
        """The steps before the first filter. They run on the whole row, before anything is sorted."""
        while chain and isinstance(first := chain[0], LogitsProcessor):
            self._processors.append(first)
            del chain[0]
        self._draft_processors = [processor for processor in self._processors if processor.applies_to_drafts]
        # A leading top-k or top-p is applied by sorting only that many candidates.
        self._max_candidates = options.formula_rules.max_candidates or sys.maxsize
        if _is_greedy(options):
            self._max_candidates = 1
        elif chain[:1] == [filters.top_k]:
            self._max_candidates = min(options.top_k, self._max_candidates)
            del chain[0]
        self._top_p_first = self._max_candidates == sys.maxsize and chain[:1] == [filters.top_p]
        if self._top_p_first:
            del chain[0]
        self._candidate_steps = chain

    def sample(self, logits: Floats, tokens: Tokens, prompt_length: int) -> int:
        """Return the token that follows `tokens`. This overwrites `logits`."""
        for processor in self._processors:
            processor.apply(logits, tokens, prompt_length)
        return self._filter_and_draw(logits, tokens, prompt_length)

    def sample_draft(self, logits: Floats, tokens: Tokens, prompt_length: int) -> int:
        """Sample a draft token. The reply's masks are left out, because they do not follow a draft."""
        for processor in self._draft_processors:
            processor.apply(logits, tokens, prompt_length)
        return self._filter_and_draw(logits, tokens, prompt_length)

    def _filter_and_draw(self, logits: Floats, tokens: Tokens, prompt_length: int) -> int:
        position = len(tokens) - prompt_length
        candidates = Candidates(logits, self._count_to_sort(logits), self._key + position.to_bytes(8))
        for step in self._candidate_steps:
            if len(candidates.ids) == 1:
                break
            if isinstance(step, LogitsProcessor):
                row = np.full(len(logits), -math.inf)
                row[candidates.ids] = candidates.scores
                step.apply(row, tokens, prompt_length)
                candidates.rescore(row[candidates.ids])
            else:
                step(candidates, self._options)
        if self._stateful:
            index = self._stateful.draw(candidates, position, len(logits))
        else:
            index = candidates.draw(candidates.scores)
        return int(candidates.ids[index])

    def _count_to_sort(self, logits: Floats) -> int:
        """Return how many of the likeliest tokens become candidates.

        Top-p or min-p without top-k leaves few tokens, and counting those is far quicker than sorting the row.
        """
        if self._top_p_first:
            return filters.top_p_count(logits, self._options)
        if self._max_candidates < _MANY_CANDIDATES or self._candidate_steps[:1] != [filters.min_p]:
            return self._max_candidates
        # The floor is a little low, so that the filter itself decides the tokens at the edge.
        floor = logits.max() + np.float32(math.log(self._options.min_p) - 0.01)
        return min(max(int(np.count_nonzero(logits >= floor)), 1), self._max_candidates)


def _is_greedy(options: Options) -> bool:
    return options.temperature == 0 and not options.dynatemp_range


def _stateful_sampler(options: Options) -> StatefulSampler | None:
    if _is_greedy(options):
        return None
    if options.mirostat:
        return Mirostat(options)
    return AdaptiveP(options) if options.adaptive_target > 0 else None
