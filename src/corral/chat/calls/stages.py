"""The constraints of a reply's calls: one until a name is known, and then that tool's own.

So a request with many tools costs no more for each token, and a tool is compiled once for all turns.
"""

import json
from dataclasses import dataclass
from functools import lru_cache

from corral.chat.calls.formats import Format
from corral.chat.calls.grammar import CallGrammar, either
from corral.chat.calls.patterns import words
from corral.chat.calls.shapes import Shapes, ever_looser
from corral.core.chat_options import Tool
from corral.core.errors import InvalidRequestError
from corral.engine.constraint import Constraint
from corral.engine.gbnf import lark_literal
from corral.llama.vocab import Vocab


@dataclass(frozen=True)
class Callee:
    shapes: Shapes
    constraint: Constraint
    """From the end of its name on."""
    loosened: str | None
    """Why its schema is enforced only in part, if it is."""


class Stages:
    def __init__(self, vocab: Vocab, form: Format, tools: list[Tool], *, parallel: bool) -> None:
        self.form = form
        self._vocab, self._parallel = vocab, parallel
        self.callees = {
            tool.name: _callee(vocab, form, json.dumps(tool.parameters), parallel) for tool in tools
        }
        self._naming: dict[str, Constraint] = {}

    def naming(self, lead: str) -> Constraint:
        """From the pattern `lead` to where a call's arguments start."""
        if lead not in self._naming:
            self._naming[lead] = Constraint.of(self.naming_grammar(lead), self._vocab)
        return self._naming[lead].copy()

    def naming_grammar(self, lead: str) -> str:
        form, grammar = self.form, CallGrammar(self._vocab, self.form)
        follower = form.middle if words(form.middle) else form.middle + form.arguments.opening
        names = []
        for name, callee in self.callees.items():
            # Where nothing fixed follows, only its arguments tell a name from a longer one.
            if not words(form.middle) and any(
                other != name and other.startswith(name) for other in self.callees
            ):
                names.append(
                    f"{lark_literal(name)} {grammar.after_name(callee.shapes, parallel=self._parallel)}"
                )
            else:
                names.append(f"{lark_literal(name)} {grammar.pattern(follower)}")
        return grammar.finish(grammar.pattern(lead + form.head) + either(names))


@lru_cache(maxsize=512)
def _callee(vocab: Vocab, form: Format, parameters: str, parallel: bool) -> Callee:
    """Agents send schemas that no grammar can hold, and must not be refused for a tool that they may never call."""
    fault = None
    for schema in ever_looser(json.loads(parameters)):
        try:
            shapes, grammar = Shapes(schema), CallGrammar(vocab, form)
            lark = grammar.finish(grammar.after_name(shapes, parallel=parallel))
            return Callee(shapes, Constraint.of(lark, vocab), fault)
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            fault = fault or str(error)
    raise InvalidRequestError(f"This model cannot write calls in its tool format. {fault}")
