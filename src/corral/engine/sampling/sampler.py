"""Puts the samplers that are on in their order, and runs them."""

import math
import sys
from collections.abc import Collection

import numpy as np

from corral.config.options import FORBIDDING_BIAS, Options, Stage
from corral.core.types import Floats
from corral.engine.sampling import filters
from corral.engine.sampling.filters import Candidates, Filter
from corral.engine.sampling.logits_processors import Breakers, Dry, LogitsProcessor, Penalties, TopNSigma
from corral.engine.sampling.mirostat import AdaptiveP, Mirostat, StatefulSampler
from corral.engine.tokens import Tokens

_KOBOLDCPP_CANDIDATES = 3000
_MANY_CANDIDATES = 1000


class Sampler:
    def __init__(
        self,
        options: Options,
        seed: int,
        stream: int,
        banned: Collection[int],
        breakers: Breakers | None = None,
    ) -> None:
        """Samplers with one `seed` draw independently if their `stream` differs."""
        self._options = options
        self._key = f"{seed} {stream} ".encode()
        bias = {token: _bounded(value) for token, value in options.logit_bias.items()}
        bias |= dict.fromkeys((*banned, *options.custom_token_bans), -math.inf)
        self._biased = np.array(list(bias), np.intp)
        self._bias = np.array(list(bias.values()), np.float32)
        self._stages = _stages(options, breakers)
        self._feedback = _feedback(options)
        self._edits: list[LogitsProcessor] = []
        """The stages that come before any filter, and so see the whole row."""
        while self._stages and isinstance(first := self._stages[0], LogitsProcessor):
            self._edits.append(first)
            del self._stages[0]
        self._count = _KOBOLDCPP_CANDIDATES if options.formulas == "koboldcpp" else sys.maxsize
        if _is_greedy(options):
            self._count = 1
        elif self._stages[:1] == [filters.top_k]:
            self._count = min(options.top_k, self._count)
            del self._stages[0]
        self._top_p_first = self._count == sys.maxsize and self._stages[:1] == [filters.top_p]
        if self._top_p_first:
            del self._stages[0]

    def pick(self, logits: Floats, tokens: Tokens, prompt_length: int) -> int:
        """The token after `tokens`. Overwrites `logits`. A later pick may go back to any earlier position."""
        if len(self._biased):
            logits[self._biased] += self._bias
        for edit in self._edits:
            edit.apply(logits, tokens, prompt_length)
        position = len(tokens) - prompt_length
        candidates = Candidates(logits, self._worth_sorting(logits), self._key + position.to_bytes(8))
        for stage in self._stages:
            if len(candidates.ids) == 1:
                break
            if isinstance(stage, LogitsProcessor):
                row = np.full(len(logits), -math.inf)
                row[candidates.ids] = candidates.scores
                stage.apply(row, tokens, prompt_length)
                candidates.rescore(row[candidates.ids])
            else:
                stage(candidates, self._options)
        if self._feedback:
            index = self._feedback.draw(candidates, position, len(logits))
        else:
            index = candidates.draw(candidates.scores)
        return int(candidates.ids[index])

    def _worth_sorting(self, logits: Floats) -> int:
        """Top-p or min-p without top-k leaves few tokens. Counting them is far quicker than sorting all."""
        if self._top_p_first:
            return filters.top_p_count(logits, self._options)
        if self._count < _MANY_CANDIDATES or self._stages[:1] != [filters.min_p]:
            return self._count
        floor = logits.max() + np.float32(math.log(self._options.min_p) - 0.01)
        return min(max(int(np.count_nonzero(logits >= floor)), 1), self._count)


def _bounded(bias: float) -> float:
    """So that a large one cannot overflow float32."""
    return -math.inf if bias <= FORBIDDING_BIAS else min(bias, -FORBIDDING_BIAS)


def _is_greedy(options: Options) -> bool:
    return options.temperature == 0 and not options.dynatemp_range


def _stages(options: Options, breakers: Breakers | None) -> list[LogitsProcessor | Filter]:
    active: dict[Stage, LogitsProcessor | Filter] = {}
    if penalties := Penalties(options):
        active["penalties"] = penalties
    looks_back = options.dry_penalty_last_n or options.formulas != "llama.cpp"
    if options.dry_multiplier and options.dry_base >= 1 and looks_back:
        active["dry"] = Dry(options, breakers)
    if not _is_greedy(options):
        active |= filters.active(options)
        if options.top_n_sigma > 0:
            active["top_n_sigma"] = TopNSigma(options.top_n_sigma)
    order: tuple[Stage, ...] = ("penalties", "dry", "temperature") if options.mirostat else options.samplers
    return [active[stage] for stage in order if stage in active]


def _feedback(options: Options) -> StatefulSampler | None:
    if _is_greedy(options):
        return None
    if options.mirostat:
        return Mirostat(options)
    return AdaptiveP(options) if options.adaptive_target > 0 else None
