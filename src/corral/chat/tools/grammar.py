"""The grammar of a tool's arguments, in a format's syntax."""

import json
import re
from functools import lru_cache
from typing import Any

from llguidance import regex_to_lark

from corral.chat.lark import Lark, either
from corral.chat.tools import formats
from corral.chat.tools.formats import CONSTANTS, JSON, Arguments, ToolCallFormat, words
from corral.chat.tools.schema import FAULTS, SchemaWalker, assertions_of, ever_looser, is_open, schema_of
from corral.config.chat import Tool
from corral.core.errors import InvalidRequestError
from corral.core.vocab import Vocab
from corral.engine.structured_output.constraint import Constraint
from corral.engine.structured_output.gbnf import lark_literal
from corral.engine.structured_output.schemas import Schema, parts_of

_ANY = "/(?s:.*)/"
_ANY_KEY = r'/[^"<>\\\x00-\x1f]+/'
_BARE_KEY = r'/[^"<>\\\x00-\x20:,{}]+/'
_SPACING = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# llguidance gives a rule this many bits of state.
_TRACKED_KEYS = 64
# Counting further, in a string that also may not hold its closing tag, exhausts llguidance's lexer.
_LONGEST_COUNTED = 256


class ArgumentGrammar:
    def __init__(self, lark: Lark, syntax: Arguments, shapes: SchemaWalker) -> None:
        self._lark, self._syntax, self._shapes = lark, syntax, shapes
        self._rules: dict[str, str] = {}
        self._within = self if syntax.quote else ArgumentGrammar(lark, JSON, shapes)
        """Between tags, a value that is no string is JSON."""
        self.ignored: set[str] = set() if syntax.quote else self._within.ignored
        """The keywords that the grammar does not enforce."""

    def object(self, shape: Schema) -> str:
        """Its keys come in any order, each at most once, since a model that had to skip one could not go back."""
        lark, syntax = self._lark, self._syntax
        required = list(dict.fromkeys(shape.get("required", [])))
        keys = [
            key
            for key in dict.fromkeys([*required, *shape.get("properties", {})])
            if schema_of(shape, key) is not False
        ]
        if syntax == JSON and (not keys or assertions_of(shape) or len(required) > _TRACKED_KEYS):
            return self.json(shape)
        if "enum" in shape:
            return either(lark.literal(syntax.write(value)) for value in shape["enum"])
        self.ignored |= assertions_of(shape) | ({"required"} if len(required) > _TRACKED_KEYS else set())
        pairs = [self._pair(lark.literal(syntax.write_key(key)), schema_of(shape, key)) for key in keys]
        once, repeated = pairs[:_TRACKED_KEYS], pairs[_TRACKED_KEYS:]
        if is_open(shape):
            repeated.append(self._pair(self._other_key(keys), shape.get("additionalProperties", True)))
        return lark.pattern(syntax.opening) + self._in_any_order(once, repeated, len(required))

    def _in_any_order(self, once: list[str], repeated: list[str], required: int) -> str:
        """The first `required` of `once` must come before the closing. A rule's state has a bit for each that did."""
        lark, closing = self._lark, self._lark.pattern(self._syntax.closing)
        if not (once or repeated):
            return closing
        ending = (closing or '""') + (f" %if is_ones([0:{min(required, len(once))}])" if required else "")
        first, rest = lark.new_name("keys"), lark.new_name("keys")
        for name, joint in ((first, ""), (rest, lark.pattern(self._syntax.between))):
            steps = [
                f"{joint}{pair} {rest}::set_bit({bit}) %if bit_clear({bit})" for bit, pair in enumerate(once)
            ]
            steps += [f"{joint}{pair} {rest}::_" for pair in repeated]
            lark.rules[f"{name}::_"] = "\n  | ".join([ending, *steps])
        return f"{first}::0x0"

    def _other_key(self, named: list[str]) -> str:
        lark = self._lark
        unnamed = f" & ~{either(map(lark_literal, named))}" if named else ""
        key = lark.define("KEY", _ANY_KEY + unnamed)
        if not self._syntax.nests:
            return key
        quote = lark.literal(self._syntax.quote)
        return either([lark.define("KEY", _BARE_KEY + unnamed), f"{quote}{key} {quote}"])

    def _pair(self, key: str, schema: Any) -> str:
        lark = self._lark
        if not self._syntax.quote:
            return lark.define("pair", either(self._tagged(key, shape) for shape in self._shapes.of(schema)))
        before, middle, _ = map(lark.pattern, self._syntax.around(string=False))
        return lark.define("pair", f"{before}{key} {middle}{self.value(schema)}")

    def _tagged(self, key: str, shape: Schema) -> str:
        """Line breaks next to a value would be taken for part of a string, so here they are exactly the format's."""
        lark, kind = self._lark, shape["type"]
        before, middle, after = self._syntax.around(string=kind == "string")
        opening, closer = middle.rstrip("\n"), formats.words(after)[0]
        breaks, _, rest = after.partition(closer)
        if kind == "string":
            value = self._string(shape, closer, breaks)
        else:
            constants = [] if "enum" in shape else map(lark_literal, CONSTANTS.get(kind, ()))
            value = f"{either([self._within.value(shape), *constants])} {lark.literal(breaks + closer)}"
        start = lark.pattern(opening) + lark.literal(middle[len(opening) :])
        return f"{lark.pattern(before)}{key} {start}{value} {lark.pattern(rest)}"

    def value(self, schema: Any) -> str:
        if self._syntax == JSON and not any(
            part.keys() & {"properties", "$ref"} for part in parts_of(schema)
        ):
            return self.json(schema)
        if (written := json.dumps(schema)) not in self._rules:  # Also what ends a recursion.
            name = self._rules[written] = self._lark.new_name("value")
            self._lark.rules[name] = either(map(self._nested, self._shapes.of(schema)))
        return self._rules[written]

    def _nested(self, shape: Schema) -> str:
        lark, syntax, kind = self._lark, self._syntax, shape["type"]
        if kind == "object" and "enum" not in shape:
            return self.object(shape)
        beyond = assertions_of(shape) - {"minItems", "maxItems"}
        if kind == "array" and "enum" not in shape and (syntax.nests or not beyond):
            self.ignored |= beyond
            return self._list(shape)
        if syntax.nests and kind == "string":
            return lark.literal(syntax.quote) + self._string(shape, syntax.quote)
        if syntax.nests and "enum" in shape:
            return either(lark.literal(syntax.write_value(value)) for value in shape["enum"])
        return self.json(shape)

    def _list(self, shape: Schema) -> str:
        least, most = shape.get("minItems", 0), shape.get("maxItems")
        if most == 0:
            return '"[]"'
        items = item = self.value(shape.get("items", True))
        if most != 1:
            count = f"{{{max(least - 1, 0)},{most - 1 if most else ''}}}"
            items += f" ({self._lark.pattern(self._syntax.between)}{item}){count}"
        return f'"[" {items} "]"' if least else f'"[" ({items})? "]"'

    def _string(self, shape: Schema, closer: str, breaks: str = "") -> str:
        """Text without escapes, and its closer. They are one terminal, or the text would swallow the closer's start."""
        lark = self._lark
        rules = [either(map(lark_literal, shape["enum"]))] if "enum" in shape else self._bounds(shape)
        # Free text can hold the line breaks itself, and so may also end without them.
        ending = lark_literal(breaks if rules else "")
        text = f"({' & '.join([*rules, f'~({_ANY} {lark_literal(closer)} {_ANY})', _ANY])}) {ending}"
        first = lark.vocab.split_at_controls(closer)[0]
        if isinstance(first, str):
            text, closer = f"{text} {lark_literal(first)}", closer.removeprefix(first)
        return f"{lark.define('TEXT', text)} {lark.literal(closer)}"

    def _bounds(self, shape: Schema) -> list[str]:
        lengths = {
            key: shape[key]
            for key in ("minLength", "maxLength")
            if 0 <= shape.get(key, -1) <= _LONGEST_COUNTED
        }
        self.ignored |= assertions_of(shape) - {"pattern", *lengths}
        rules = []
        if lengths:
            rules.append(f"/(?s:.{{{lengths.get('minLength', 0)},{lengths.get('maxLength', '')}}})/")
        if "pattern" in shape:
            rules.append(f"/{regex_to_lark(_whole_match(shape['pattern']), 'dw')}/")
        return rules

    def json(self, schema: Any) -> str:
        whole = self._shapes.standalone(schema) | {"x-guidance": _SPACING}
        return self._lark.define("json", f"%json {json.dumps(whole)}")


def _whole_match(pattern: str) -> str:
    """A schema's pattern may match anywhere, unless it says otherwise."""
    start = "" if pattern.startswith("^") else "(?s:.*)"
    anchored = re.search(r"(?<!\\)(\\\\)*\$$", pattern)
    return f"{start}({pattern.removeprefix('^')[: -1 if anchored else None]}){'' if anchored else '(?s:.*)'}"


# MERGED: The constraints of a reply's calls: one until a name is known, and then that tool's own.
# MERGED:
# MERGED: So a request with many tools costs no more for each token, and a tool is compiled once for all turns.


class ToolGrammar:
    def __init__(
        self, vocab: Vocab, form: ToolCallFormat, schema: Schema, tenant: str, *, parallel: bool
    ) -> None:
        self._vocab, self._tenant = vocab, tenant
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
        self.constraint = Constraint.of(lark.finish(" ".join(start)), vocab, tenant)
        """From the end of its name to the end of all calls, or to the start of another."""
        self.ignored = values.ignored

    def accepts_json(self, shapes: list[Schema], text: str) -> bool:
        lark = Lark(self._vocab)
        grammar = lark.finish(ArgumentGrammar(lark, JSON, self.shapes).value({"anyOf": shapes}))
        check = Constraint.of(grammar, self._vocab, self._tenant)
        return check.follow(text) and check.satisfied


class ToolCallGrammar:
    def __init__(
        self, vocab: Vocab, form: ToolCallFormat, tools: list[Tool], tenant: str, *, parallel: bool
    ) -> None:
        self.form, self._vocab, self._tenant = form, vocab, tenant
        self.callees = {
            tool.name: _callee(vocab, form, json.dumps(tool.parameters), parallel, self._tenant)
            for tool in tools
        }
        self._naming: dict[str, Constraint] = {}

    def naming(self, lead: str) -> Constraint:
        """From the pattern `lead` to where a call's arguments start."""
        if lead not in self._naming:
            self._naming[lead] = Constraint.of(self.naming_grammar(lead), self._vocab, self._tenant)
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
def _callee(vocab: Vocab, form: ToolCallFormat, parameters: str, parallel: bool, tenant: str) -> ToolGrammar:
    for schema, dropped in ever_looser(json.loads(parameters)):
        try:
            callee = ToolGrammar(vocab, form, schema, tenant, parallel=parallel)
        except FAULTS as error:
            fault = error
        else:
            callee.ignored |= dropped
            return callee
    raise InvalidRequestError(f"This model cannot write calls in its tool format. {fault}")
