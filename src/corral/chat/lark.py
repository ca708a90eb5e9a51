"""Builds grammars in llguidance's variant of Lark."""

from collections.abc import Iterable

from corral.chat.tools.formats import translate_pattern
from corral.core.vocab import Vocab
from corral.engine.structured_output.gbnf import lark_literal


class LarkBuilder:
    """Collects the rules of one grammar. Its methods return expressions, which may refer to those rules."""

    def __init__(self, vocab: Vocab) -> None:
        self.vocab = vocab
        self.rules: dict[str, str] = {}
        self._num_names = 0

    def finish(self, start: str) -> str:
        """Return the text of the grammar whose start rule is the expression `start`."""
        return "\n".join(f"{name}: {body}" for name, body in {"start": start, **self.rules}.items())

    def new_name(self, prefix: str) -> str:
        """Return an unused name for a rule, or for a terminal if `prefix` is in capitals."""
        self._num_names += 1
        return f"{prefix}_{self._num_names}"

    def define(self, prefix: str, body: str) -> str:
        """Add a rule or a terminal, and return its name."""
        name = self.new_name(prefix)
        self.rules[name] = body
        return name

    def literal(self, text: str) -> str:
        """Return the expression for exactly this text. llguidance knows control tokens only by their ids."""
        pieces = self.vocab.split_at_controls(text)
        return "".join(
            f"<[{piece}]> " if isinstance(piece, int) else f"{lark_literal(piece)} " for piece in pieces
        )

    def pattern(self, pattern: str) -> str:
        """Return the expression for one of a tool-call format's patterns."""
        return translate_pattern(pattern, self.literal, lambda regex: f"/{regex}/ ")


def any_of(alternatives: Iterable[str]) -> str:
    """Return the expression that matches one of the alternatives. Raises ValueError if there are none."""
    options = [option or '""' for option in dict.fromkeys(alternatives)]
    if not options:
        raise ValueError("no value can satisfy a part of it")
    return f"({' | '.join(options)})"
