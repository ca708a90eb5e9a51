"""Keeps a reply inside a schema, a pattern, a list of choices or a grammar, through llguidance."""

import json
from functools import lru_cache

import numpy as np
from llguidance import LLMatcher, LLParserLimits, regex_to_lark

from corral.core.errors import InvalidRequestError
from corral.core.options import Options
from corral.engine.gbnf import to_lark
from corral.engine.schemas import closed
from corral.llama.context import Floats
from corral.llama.vocab import Vocab


class Constraint:
    """The state of one reply. llguidance reports faults by state; here each one is raised."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher
        self._check()

    @staticmethod
    def compile(options: Options, vocab: Vocab) -> "Constraint | None":
        grammar = _grammar_of(options)
        return None if grammar is None else _compiled(grammar, vocab).copy()

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy())

    @property
    def complete(self) -> bool:
        """Nothing may follow."""
        return self._matcher.is_stopped()

    def dictated(self) -> list[int]:
        """The tokens that must come next. It stops short of one that could merge with what follows."""
        return self._matcher.compute_ff_tokens()

    def allowed(self, tokens: list[int]) -> list[int]:
        """The longest start of `tokens` that may come next."""
        return tokens[: self._matcher.validate_tokens(tokens)]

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
            raise _unenforceable(self._matcher.get_error())


@lru_cache(maxsize=16)
def _compiled(grammar: str, vocab: Vocab) -> Constraint:
    matcher = LLMatcher(vocab.for_grammars, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
    constraint = Constraint(matcher)
    # A warning means that some part of it would be ignored.
    if warnings := matcher.get_grammar_warnings():
        raise _unenforceable(warnings[0])
    constraint.mask(np.zeros(vocab.size, np.float32))  # Some faults show only in the first mask.
    return constraint


def _grammar_of(options: Options) -> str | None:
    if options.json_schema is not None:
        try:
            return LLMatcher.grammar_from_json_schema(
                json.dumps(closed(options.json_schema)),
                # Fixed white space, so that all the text between two values is dictated.
                defaults={"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "},
                overrides={"lenient": False, "coerce_one_of": False},
            )
        except ValueError as error:
            raise _unenforceable(str(error)) from None
    if options.regex is not None:
        return LLMatcher.grammar_from_regex(regex_to_lark(options.regex, "dw"))
    if options.choices is not None:
        return LLMatcher.grammar_from_lark("start: " + " | ".join(map(_literal, options.choices)))
    return LLMatcher.grammar_from_lark(to_lark(options.grammar)) if options.grammar else None


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _unenforceable(reason: str) -> InvalidRequestError:
    return InvalidRequestError(f"The constraint cannot be enforced: {' '.join(reason.split())[:400]}")
