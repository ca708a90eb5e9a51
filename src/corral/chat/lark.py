"""Builds a grammar in llguidance's Lark."""

from collections.abc import Iterable

from corral.chat.tools import formats
from corral.core.vocab import Vocab
from corral.engine.structured_output.gbnf import lark_literal


class Lark:
    """Each method gives an expression. The rules that these need are kept for `finish`."""

    def __init__(self, vocab: Vocab) -> None:
        self.vocab = vocab
        self.rules: dict[str, str] = {}
        self._named = 0

    def finish(self, start: str) -> str:
        return "\n".join(f"{name}: {body}" for name, body in {"start": start, **self.rules}.items())

    def new_name(self, kind: str) -> str:
        """Of a rule, or of a terminal if `kind` is in capitals."""
        self._named += 1
        return f"{kind}_{self._named}"

    def define(self, kind: str, body: str) -> str:
        self.rules[name := self.new_name(kind)] = body
        return name

    def literal(self, text: str) -> str:
        """Control tokens are no text to llguidance, and go by their ids."""
        pieces = self.vocab.split_at_controls(text)
        return "".join(
            f"<[{piece}]> " if isinstance(piece, int) else f"{lark_literal(piece)} " for piece in pieces
        )

    def pattern(self, pattern: str) -> str:
        return formats.translate(pattern, self.literal, lambda regex: f"/{regex}/ ")


def either(alternatives: Iterable[str]) -> str:
    options = [option or '""' for option in dict.fromkeys(alternatives)]
    if not options:
        raise ValueError("no value can satisfy a part of it")
    return f"({' | '.join(options)})"
