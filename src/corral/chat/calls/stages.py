"""The constraints of a reply's calls: one until a name is known, and then that tool's own.

So a request with many tools costs no more for each token, and a tool is compiled once for all turns.
"""

import json
from functools import lru_cache

from corral.chat.calls.loosening import ever_looser
from corral.chat.calls.patterns import words
from corral.chat.lark import Lark, either
from corral.chat.tools.formats import JSON, ToolCallFormat
from corral.chat.tools.grammar import ArgumentGrammar
from corral.chat.tools.schema import FAULTS, SchemaWalker, is_open
from corral.config.chat import Tool
from corral.core import tenants
from corral.core.errors import InvalidRequestError
from corral.core.vocab import Vocab
from corral.engine.structured_output.constraint import Constraint
from corral.engine.structured_output.gbnf import lark_literal
from corral.engine.structured_output.schemas import Schema


class ToolGrammar:
    def __init__(self, vocab: Vocab, form: ToolCallFormat, schema: Schema, *, parallel: bool) -> None:
        self._vocab, self._tenant = vocab, tenants.current()
        self.shapes, lark = SchemaWalker(schema), Lark(vocab)
        values = ArgumentGrammar(lark, form.arguments, self.shapes)
        arguments = either(map(values.object, self.shapes.objects))
        endings = [form.closing]
        if parallel and form.between is not None:
            # Some models break the line before they stop, which must not commit them to another call.
            endings += [form.closing + "\n", form.between + form.head]
        start = [
            lark.pattern(form.middle),
            arguments,
            lark.pattern(form.tail),
            either(map(lark.pattern, endings)),
        ]
        self.constraint = Constraint.of(lark.finish(" ".join(start)), vocab)
        """From the end of its name to the end of all calls, or to the start of another."""
        self.ignored = values.ignored

    def accepts_json(self, shapes: list[Schema], text: str) -> bool:
        lark = Lark(self._vocab)
        grammar = lark.finish(ArgumentGrammar(lark, JSON, self.shapes).value({"anyOf": shapes}))
        with tenants.working_for(self._tenant):
            check = Constraint.of(grammar, self._vocab)
        return check.follow(text) and check.satisfied


class ToolCallGrammar:
    def __init__(self, vocab: Vocab, form: ToolCallFormat, tools: list[Tool], *, parallel: bool) -> None:
        self.form, self._vocab, self._tenant = form, vocab, tenants.current()
        self.callees = {
            tool.name: _callee(vocab, form, json.dumps(tool.parameters), parallel, self._tenant)
            for tool in tools
        }
        self._naming: dict[str, Constraint] = {}

    def naming(self, lead: str) -> Constraint:
        """From the pattern `lead` to where a call's arguments start."""
        if lead not in self._naming:
            with tenants.working_for(self._tenant):  # This is the step loop's thread.
                self._naming[lead] = Constraint.of(self.naming_grammar(lead), self._vocab)
        return self._naming[lead].copy()

    def naming_grammar(self, lead: str) -> str:
        lark = Lark(self._vocab)
        names = [
            f"{lark_literal(name)} {either(map(lark.pattern, self._followers(callee.shapes)))}"
            for name, callee in self.callees.items()
        ]
        return lark.finish(lark.pattern(lead + self.form.head) + either(names))

    def _followers(self, shapes: SchemaWalker) -> list[str]:
        """What tells a whole name from the start of a longer one."""
        form, syntax = self.form, self.form.arguments
        if words(form.middle):
            return [form.middle]
        followers = []
        if any(shape.get("properties") or is_open(shape) for shape in shapes.objects):
            followers.append(syntax.around(string=False)[0])
        if not all(shape.get("required") for shape in shapes.objects):
            followers.append(syntax.closing or form.closing)
        return [form.middle + syntax.opening + follower for follower in followers or [""]]


@lru_cache(maxsize=512)
def _callee(vocab: Vocab, form: ToolCallFormat, parameters: str, parallel: bool, _tenant: str) -> ToolGrammar:
    for schema, dropped in ever_looser(json.loads(parameters)):
        try:
            callee = ToolGrammar(vocab, form, schema, parallel=parallel)
        except FAULTS as error:
            fault = error
        else:
            callee.ignored |= dropped
            return callee
    raise InvalidRequestError(f"This model cannot write calls in its tool format. {fault}")
