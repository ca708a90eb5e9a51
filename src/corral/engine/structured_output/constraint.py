"""Constrains a reply to a JSON schema, a regular expression, a list of choices or a grammar, through llguidance."""

import json
from collections.abc import Mapping
from functools import lru_cache

from llguidance import LLMatcher, LLParserLimits

from corral.config.options import Options
from corral.core.vocab import Vocab
from corral.engine.structured_output.grammars import grammar_of, unenforceable

_CLOSERS = {b"[": b"]", b"{": b"}"}
# The bytes that can begin a JSON value other than a string.
_OTHER_VALUE_STARTS = b"0123456789-[{tfn"


class Constraint:
    """One reply's position in its grammar.

    llguidance reports a fault by putting its matcher into an error state. This class raises an error instead.
    """

    def __init__(self, matcher: LLMatcher, vocab: Vocab, is_json: bool) -> None:
        self._matcher, self._vocab, self._is_json = matcher, vocab, is_json
        self._check()

    @staticmethod
    def compile(options: Options, vocab: Vocab, tenant: str) -> "Constraint | None":
        """Return the constraint that the options ask for, if they ask for one."""
        grammar = grammar_of(options, vocab, tenant)
        if grammar is None:
            return None
        return _compiled(grammar, vocab, options.json_schema is not None, tenant).copy()

    @staticmethod
    def from_lark(
        lark: str, vocab: Vocab, tenant: str, *, is_json: bool = False, parts: Mapping[str, str] | None = None
    ) -> "Constraint":
        """Compile a Lark grammar. `parts` are other grammars, to which it refers as `@name`."""
        grammars = [{"lark_grammar": lark}]
        for name, part in (parts or {}).items():
            own = json.loads(part)["grammars"][0] if part.startswith("{") else {"lark_grammar": part}
            grammars.append(own | {"name": name})
        return _compiled(json.dumps({"grammars": grammars}), vocab, is_json, tenant).copy()

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy(), self._vocab, self._is_json)

    @property
    def complete(self) -> bool:
        """Whether the grammar allows no further token."""
        return self._matcher.is_stopped()

    @property
    def satisfied(self) -> bool:
        """Whether the grammar allows the reply to end here."""
        return self._matcher.is_accepting()

    def forced_tokens(self) -> list[int]:
        """Return the tokens that must come next, stopping short of one that could merge with the text after it."""
        return self._matcher.compute_ff_tokens()

    def allowed_prefix(self, tokens: list[int]) -> list[int]:
        """Return the longest prefix of `tokens` that may come next."""
        return tokens[: self._matcher.validate_tokens(tokens)]

    def forced_flags(self, tokens: list[int]) -> list[bool]:
        """Return for each of `tokens`, which must be allowed, whether the tokens before it force it."""
        matcher = self._matcher.deep_copy()
        certain: list[bool] = []
        while len(certain) < len(tokens):
            forced = len(matcher.compute_ff_tokens())
            matcher.consume_tokens(tokens[len(certain) : len(certain) + max(forced, 1)])
            certain += [True] * forced if forced else [False]
        return certain[: len(tokens)]

    def allowed_bits(self) -> bytes:
        """Return a bit for each token, lowest first, which is set if the token may come next."""
        bits = self._matcher.compute_bitmask()
        self._check()
        return bits

    def heal_token(self, token: int) -> int:
        """Merge a sampled opening bracket with the quotation mark after it, if only a string can follow the bracket.

        A model that picks a lone bracket means to break the line, which fixed white space forbids. It has never seen a
        quotation mark as a token of its own there, and would go on with `":` or close the bracket again.
        """
        piece = self._vocab.piece(token)
        closer = _CLOSERS.get(piece[-1:]) if self._is_json else None
        if not closer:
            return token
        tokenize = self._vocab.for_grammars.tokenize_bytes
        alternatives = [bytes([start]) for start in _OTHER_VALUE_STARTS]
        # A model that wanted it empty would have picked "[]", if there is such a token.
        if len(tokenize(piece + closer)) > 1:
            alternatives.append(closer)
        for other in ([token, *tokenize(text)] for text in alternatives):
            if self.allowed_prefix(other) == other:
                return token
        joined = tokenize(piece + b'"')
        return joined[0] if len(joined) == 1 and self.allowed_prefix(joined) else token

    def accept(self, token: int) -> None:
        """Advance over the reply's next token."""
        self._matcher.consume_token(token)
        self._check()

    def follow(self, text: str) -> bool:
        """Accept as much as is allowed of text that was written unconstrained. Return whether that was all of it."""
        tokens = list(self._vocab.spell(text))
        return not tokens or self._matcher.try_consume_tokens(tokens) == len(tokens)

    def rollback(self, count: int) -> None:
        """Take back the last `count` tokens that were accepted."""
        self._matcher.rollback(count)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise unenforceable(self._matcher.get_error())


@lru_cache(maxsize=16)
def _compiled(grammar: str, vocab: Vocab, is_json: bool, _tenant: str) -> Constraint:
    """Compile a grammar to a cached constraint, which callers must copy.

    The tenant is part of the cache key. Otherwise a quick answer would tell one tenant what another had sent.
    """
    matcher = LLMatcher(vocab.for_grammars, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
    constraint = Constraint(matcher, vocab, is_json)
    # A warning means that some part of the grammar would be ignored.
    if warnings := matcher.get_grammar_warnings():
        raise unenforceable(warnings[0])
    constraint.allowed_bits()  # Some faults show only in the first mask.
    return constraint
