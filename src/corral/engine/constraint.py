"""Keeps a reply inside a grammar, through llguidance."""

import numpy as np
from llguidance import LLMatcher, LLParserLimits

from corral.core.errors import InvalidRequestError
from corral.core.options import Options
from corral.engine.gbnf import to_lark
from corral.llama.context import Floats
from corral.llama.vocab import Vocab


class Constraint:
    """The state of one reply. llguidance reports faults by state; here each one is raised."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher
        self._check()

    @classmethod
    def compile(cls, options: Options, vocab: Vocab) -> "Constraint | None":
        if not options.grammar:
            return None
        grammar = LLMatcher.grammar_from_lark(to_lark(options.grammar))
        limits = LLParserLimits(verbose_errors=False)
        return cls(LLMatcher(vocab.for_grammars, grammar, log_level=0, limits=limits))

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy())

    @property
    def complete(self) -> bool:
        """Nothing may follow."""
        return self._matcher.is_stopped()

    def mask(self, logits: Floats) -> None:
        """Forbid, in place, every token that may not come next."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        forbidden = np.unpackbits(~bits, count=len(logits), bitorder="little").view(np.bool_)
        np.putmask(logits, forbidden, -np.inf)

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            reason = " ".join(self._matcher.get_error().split())
            raise InvalidRequestError(f"The constraint cannot be enforced: {reason[:400]}")
