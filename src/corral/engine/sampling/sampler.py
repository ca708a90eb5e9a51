"""Builds a reply's sampler chain from its options, and runs the chain to pick each token.

The chain has two kinds of stage. A `LogitsProcessor` edits logits by token id, and may read the earlier tokens. A
`Filter` drops or rescores the candidates by their probabilities alone. The draw comes after the last stage.

The usual chains, which are edits followed by top-k, top-p, min-p and temperature, run in the native kernel, for all
of a step's rows in one call. NumPy runs any other chain, and every chain if there is no kernel.

To add a sampler, declare its options and its `Stage` in `config/options.py`, write it in `logits_processors.py` or
`filters.py`, and give it a line in `build_chain`.
"""

import math
import sys
from collections.abc import Collection
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from corral.config.options import Options, Stage
from corral.core.errors import InvalidRequestError, ModelError
from corral.core.sampling import ALL_FORBIDDEN, NOT_NUMBERS, Cuts, Pick, RowParams, SamplingKernel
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
    SparseProcessor,
    TopNSigma,
    apply_edits,
    apply_mask,
)
from corral.engine.sampling.mirostat import AdaptiveP, Mirostat, StatefulSampler
from corral.engine.tokens import Tokens

ChainStage = LogitsProcessor | Filter
Processor = TypeVar("Processor", bound=LogitsProcessor)

# Mirostat truncates the candidates itself, so it replaces `samplers`.
_MIROSTAT_ORDER: tuple[Stage, ...] = ("penalties", "dry", "temperature")
_KERNEL_FILTERS: tuple[ChainStage, ...] = (filters.top_p, filters.min_p, filters.temperature)
_ALL_TOKENS = sys.maxsize


@dataclass(frozen=True)
class ReplyMasks:
    """The parts of one reply that forbid tokens according to what the reply holds so far."""

    parser: OutputParser
    end_tokens: Collection[int]
    banned_strings: BannedStrings | None


def build_chain(
    options: Options, banned: Collection[int], breakers: SequenceBreakers | None, masks: ReplyMasks | None
) -> list[ChainStage]:
    """Return every stage that is on for one reply, in the order in which they apply, after a constraint's mask."""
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
        kernel: SamplingKernel | None = None,
    ) -> None:
        self._options, self._masks = options, masks
        self._key = f"{seed} {choice_index} ".encode()
        self._stateful = _stateful_sampler(options)
        chain = build_chain(options, banned, breakers, masks)
        # The chain falls into three parts: edits that need no logits, other steps on the whole row, and the rest.
        self._sparse = _take_leading(chain, SparseProcessor)
        self._row_steps = _take_leading(chain, LogitsProcessor)
        self._max_candidates = options.formula_rules.max_candidates or _ALL_TOKENS
        if _is_greedy(options):
            self._max_candidates = 1
        elif chain[:1] == [filters.top_k]:
            self._max_candidates = min(options.top_k, self._max_candidates)
            del chain[0]
        self._candidate_steps = chain
        self.kernel = kernel if self._suits_kernel() else None
        """The native kernel, if there is one and it can run this chain."""
        self._cuts = Cuts(
            top_k=self._max_candidates,
            top_p=options.top_p if filters.top_p in chain else 1,
            min_p=options.min_p if filters.min_p in chain else 0,
            temperature=max(options.temperature, filters.MIN_TEMPERATURE)
            if filters.temperature in chain
            else 1,
        )

    def _suits_kernel(self) -> bool:
        options, steps = self._options, self._candidate_steps
        if self._row_steps or self._stateful or options.dynatemp_range or options.smoothing_factor:
            return False
        return steps == [step for step in _KERNEL_FILTERS if step in steps]

    def prepare(self, tokens: Tokens, prompt_length: int, *, is_draft: bool = False) -> RowParams:
        """Do all the work for the token after `tokens` that needs no logits, such as a constraint's mask.

        A draft token gets no logprobs, and none of the reply's masks, because they do not follow a draft.
        """
        constraint = self._masks.parser.constraint if self._masks and not is_draft else None
        processors = [one for one in self._sparse if one.applies_to_drafts] if is_draft else self._sparse
        return RowParams(
            self._cuts,
            filters.noise_of(self._key_at(len(tokens) - prompt_length)),
            allowed=constraint.allowed_bits() if constraint else None,
            edits=[edits for one in processors for edits in one.edits(tokens, prompt_length)],
            alternatives=None if is_draft else self._options.logprobs,
        )

    def pick(self, params: RowParams, logits: Floats, tokens: Tokens, prompt_length: int) -> Pick:
        """Finish what `prepare` began. This overwrites `logits`, unless logprobs are wanted.

        Only the kernel's pick has scores.
        """
        if self.kernel:
            return self.kernel([params], [logits])[0]
        if params.alternatives is not None:
            logits = logits.copy()
        if params.allowed:
            apply_mask(logits, params.allowed)
        for edits in params.edits:
            apply_edits(logits, edits)
        for step in self._row_steps:
            step.apply(logits, tokens, prompt_length)
        if not math.isfinite(highest := logits.max()):
            return Pick(ALL_FORBIDDEN if highest == -math.inf else NOT_NUMBERS)
        return Pick(self._filter_and_draw(logits, tokens, prompt_length))

    def token_of(self, pick: Pick) -> int:
        """Return the token that was picked, or raise the reason why there is none."""
        if pick.token >= 0:
            return pick.token
        if pick.token == NOT_NUMBERS:
            raise ModelError("The model gave no usable token: its logits are not numbers.")
        if self._masks and self._masks.banned_strings:
            raise InvalidRequestError(
                "banned_strings forbids every token that may come next. Ban less, or loosen the constraint."
            )
        raise InvalidRequestError(
            "Every token that may come next is forbidden. "
            "Leave out logit_bias, custom_token_bans or ignore_eos, or loosen the constraint."
        )

    def sample(self, logits: Floats, tokens: Tokens, prompt_length: int) -> int:
        """Return the token that follows `tokens`, with all the work done now. This may overwrite `logits`."""
        return self.token_of(self.pick(self.prepare(tokens, prompt_length), logits, tokens, prompt_length))

    def sample_draft(self, logits: Floats, tokens: Tokens, prompt_length: int) -> int:
        """Return a draft token that follows `tokens`. This overwrites `logits`."""
        params = self.prepare(tokens, prompt_length, is_draft=True)
        return self.token_of(self.pick(params, logits, tokens, prompt_length))

    def _key_at(self, position: int) -> bytes:
        return self._key + position.to_bytes(8)

    def _filter_and_draw(self, logits: Floats, tokens: Tokens, prompt_length: int) -> int:
        position = len(tokens) - prompt_length
        candidates = Candidates(logits, self._first_candidates(logits), self._key_at(position))
        for step in self._candidate_steps:
            if len(candidates) == 1:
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

    def _first_candidates(self, logits: Floats) -> filters.Ids:
        if self._max_candidates == 1:
            return np.array([logits.argmax()])
        if self._max_candidates < len(logits):
            return filters.likeliest(logits, self._max_candidates)
        if self._candidate_steps[:1] == [filters.min_p]:
            # The floor is a little low, so that the filter itself decides the tokens at the edge.
            floor = float(logits.max()) + math.log(self._options.min_p) - 0.01
            return (logits >= floor).nonzero()[0]
        return (logits > -math.inf).nonzero()[0]


def _take_leading(chain: list[ChainStage], kind: type[Processor]) -> list[Processor]:
    """Remove the stages of this kind from the chain's start, and return them."""
    taken = []
    while chain and isinstance(first := chain[0], kind):
        taken.append(first)
        del chain[0]
    return taken


def _is_greedy(options: Options) -> bool:
    return options.temperature == 0 and not options.dynatemp_range


def _stateful_sampler(options: Options) -> StatefulSampler | None:
    if _is_greedy(options):
        return None
    if options.mirostat:
        return Mirostat(options)
    return AdaptiveP(options) if options.adaptive_target > 0 else None
