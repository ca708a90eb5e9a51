"""Scores prompts that differ only in their endings, such as one question with each of its possible answers.

Their common start is the stem, which the prefix cache computes once. Nothing is sampled.
"""

from dataclasses import replace
from itertools import pairwise

import numpy as np

from corral.core.errors import InvalidRequestError
from corral.core.types import Floats
from corral.engine.prompt import TokenizedPrompt
from corral.engine.tokens import Tokens, as_tokens, shared_length

_Ending = tuple[int, ...]


class EndingScorer:
    """Gathers the log-probability of each prompt's ending, given the stem, from the logits of its `branches`.

    No logits are needed after an ending's last token, and one row serves every ending that has come that far. So
    endings of one token take nothing but the stem.
    """

    def __init__(self, prompts: list[TokenizedPrompt]) -> None:
        first = as_tokens(prompts[0].tokens)
        self.stem_length = min(shared_length(first, as_tokens(prompt.tokens)) for prompt in prompts)
        self._endings = [tuple(prompt.tokens[self.stem_length :]) for prompt in prompts]
        if not self.stem_length or len(set(self._endings)) < len(prompts):
            raise InvalidRequestError("Two of the labels are the same to this model. Reword one.")
        self._logprobs: dict[_Ending, dict[int, float]] = {}
        """For each start of an ending, the log-probabilities of the tokens with which endings go on."""
        for ending in self._endings:
            for length, token in enumerate(ending):
                self._logprobs.setdefault(ending[:length], {})[token] = 0
        starts, stem = sorted(self._logprobs), prompts[0].tokens[: self.stem_length]
        longest = [start for start, after in pairwise([*starts, ()]) if not _extends(after, start)]
        self.branches = [replace(prompts[0], tokens=[*stem, *start]) for start in longest]
        """The prompts to compute. The first needs logits from the stem's last token on, and the others after it."""

    def read(self, tokens: Tokens, index: int, logits: Floats) -> None:
        """Take what the endings need from the logits that follow a branch's token at `index`."""
        following = self._logprobs[tuple(tokens[self.stem_length : index + 1])]
        wide = logits.astype(np.float64)
        highest = wide.max()
        log_total = highest + np.log(np.exp(wide - highest).sum())
        for token in following:
            following[token] = float(wide[token] - log_total)

    def scores(self) -> tuple[float, ...]:
        """Return each ending's log-probability. Where one starts a longer one, the longer one's share is left out."""
        whole = {
            ending: sum(self._logprobs[ending[:length]][token] for length, token in enumerate(ending))
            for ending in self._endings
        }
        own: dict[_Ending, float] = {}
        for ending in sorted(whole, key=len, reverse=True):
            taken = sum(np.exp(own[other] - whole[ending]) for other in own if _extends(other, ending))
            own[ending] = float(whole[ending] + np.log(max(1 - taken, np.finfo(float).eps)))
        return tuple(own[ending] for ending in self._endings)


def _extends(longer: _Ending, start: _Ending) -> bool:
    return len(longer) > len(start) and longer[: len(start)] == start
