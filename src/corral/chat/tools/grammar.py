"""Compiles the grammars that constrain a reply's tool calls.

A call is constrained in two stages: one grammar holds until the tool's name is known, and then that tool's own takes
over. So a request with many tools costs no more for each token, and a tool is compiled once for all turns.
"""

import json
import re
from functools import lru_cache, partial
from typing import Any

from llguidance import regex_to_lark

from corral.chat.lark import LarkBuilder, any_of
from corral.chat.tools.formats import (
    CONSTANT_SPELLINGS,
    JSON_SYNTAX,
    ArgumentSyntax,
    ToolCallFormat,
    required_words,
)
from corral.chat.tools.schema import (
    SCHEMA_ERRORS,
    SchemaWalker,
    allows_other_keys,
    assertions_of,
    property_schema,
    relaxed_schemas,
)
from corral.config.chat import Tool
from corral.core.errors import InvalidRequestError
from corral.core.vocab import Vocab
from corral.engine.structured_output.constraint import Constraint
from corral.engine.structured_output.gbnf import lark_literal
from corral.engine.structured_output.normalization import normalize
from corral.engine.structured_output.schemas import Schema, subschemas
from corral.engine.structured_output.validation import Budget, Validator

_ANY_TEXT = "/(?s:.*)/"
_ANY_KEY = r'/[^"<>\\\x00-\x1f]+/'
_UNQUOTED_KEY = r'/[^"<>\\\x00-\x20:,{}]+/'
_JSON_SPACING = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# llguidance gives a rule this many bits of state, and each key that may occur only once takes one.
_MAX_TRACKED_KEYS = 64
# Enforcing a larger length, in a string that also may not hold its closing tag, exhausts llguidance's lexer.
_MAX_ENFORCED_LENGTH = 256


class ToolCallGrammar:
    """The grammars of one request's tools: the stage that picks a name, and a `ToolGrammar` for each tool."""

    def __init__(
        self, vocab: Vocab, tool_format: ToolCallFormat, tools: list[Tool], tenant: str, *, parallel: bool
    ) -> None:
        self.format, self._vocab, self._tenant = tool_format, vocab, tenant
        self.tools = {
            tool.name: _compile_tool(
                vocab, tool_format, json.dumps(tool.parameters), tenant=tenant, parallel=parallel
            )
            for tool in tools
        }
        """The grammar of each tool, by its name."""
        self.check_budget = Budget()
        """What the checks of all the request's calls may spend."""
        self._name_constraints: dict[str, Constraint] = {}

    def name_constraint(self, lead: str) -> Constraint:
        """Return a fresh constraint for `name_grammar(lead)`, which is compiled when it is first needed."""
        if lead not in self._name_constraints:
            self._name_constraints[lead] = Constraint.from_lark(
                self.name_grammar(lead), self._vocab, self._tenant
            )
        return self._name_constraints[lead].copy()

    def name_grammar(self, lead: str) -> str:
        """Return the grammar of the first stage: from the pattern `lead`, over a tool's name, up to its arguments."""
        lark = LarkBuilder(self._vocab)
        names = [
            f"{lark_literal(name)} {any_of(map(lark.pattern, self._name_terminators(tool.schema)))}"
            for name, tool in self.tools.items()
        ]
        return lark.finish(lark.pattern(lead + self.format.before_name) + any_of(names))

    def _name_terminators(self, schema: SchemaWalker) -> list[str]:
        """Return the patterns that may follow a tool's name, which tell it from the start of a longer name."""
        after_name, syntax = self.format.after_name, self.format.arguments
        if required_words(after_name):
            return [after_name]
        terminators = []
        if any(variant.get("properties") or allows_other_keys(variant) for variant in schema.root_variants):
            terminators.append(syntax.split_pair(is_string=False)[0])
        if not all(variant.get("required") for variant in schema.root_variants):
            terminators.append(syntax.closing or self.format.after_arguments or self.format.closing)
        return [after_name + syntax.opening + terminator for terminator in terminators or [""]]


class ToolGrammar:
    """The second stage of a call to one tool. The constructor raises one of `SCHEMA_ERRORS` for an unusable schema."""

    validator: Validator
    """Checks a finished call against the tool's whole schema, of which the grammar may hold only a part."""

    def __init__(
        self, vocab: Vocab, tool_format: ToolCallFormat, parameters: Schema, *, tenant: str, parallel: bool
    ) -> None:
        self._vocab, self._tenant = vocab, tenant
        self.schema = SchemaWalker(parameters)
        lark = LarkBuilder(vocab)
        argument_grammar = _ArgumentGrammar(lark, tool_format.arguments, self.schema)
        arguments = any_of(map(argument_grammar.object, self.schema.root_variants))
        endings = [tool_format.closing]
        if parallel and tool_format.separator is not None:
            # Some models break the line before they stop, which must not commit them to another call.
            endings += [tool_format.closing + "\n", tool_format.separator + tool_format.before_name]
        start = [
            lark.pattern(tool_format.after_name),
            arguments,
            lark.pattern(tool_format.after_arguments),
            any_of(map(lark.pattern, endings)),
        ]
        self.constraint = Constraint.from_lark(lark.finish(" ".join(start)), vocab, tenant)
        """Holds from the end of the tool's name to the end of all calls, or to the start of the next call."""
        self.unenforced = argument_grammar.unenforced
        """The schema's keywords that the constraint does not enforce."""

    def accepts_json(self, variants: list[Schema], text: str) -> bool:
        """Whether the text is JSON that matches one of the variants."""
        lark = LarkBuilder(self._vocab)
        grammar = lark.finish(_ArgumentGrammar(lark, JSON_SYNTAX, self.schema).value({"anyOf": variants}))
        constraint = Constraint.from_lark(grammar, self._vocab, self._tenant)
        return constraint.follow(text) and constraint.satisfied


@lru_cache(maxsize=512)
def _compile_tool(
    vocab: Vocab, tool_format: ToolCallFormat, parameters_json: str, *, tenant: str, parallel: bool
) -> ToolGrammar:
    """Compile a tool's grammar from the strictest version of its schema that works. Tenants share no cache entries."""
    build = partial(ToolGrammar, vocab, tool_format, tenant=tenant, parallel=parallel)

    def works(parameters: Schema) -> bool:
        try:
            build(parameters)
        except SCHEMA_ERRORS:
            return False
        return True

    whole = normalize(json.loads(parameters_json))
    validator = Validator(whole, lenient=True)
    for parameters, dropped in relaxed_schemas(whole, validator, works):
        try:
            grammar = build(parameters)
        except SCHEMA_ERRORS as error:
            last_error = error
        else:
            grammar.unenforced |= dropped
            grammar.validator = validator
            return grammar
    raise InvalidRequestError(f"This model cannot write calls in its tool format. {last_error}")


class _ArgumentGrammar:
    """Translates parts of a tool's schema to Lark expressions for their values, in one argument syntax."""

    def __init__(self, lark: LarkBuilder, syntax: ArgumentSyntax, schema: SchemaWalker) -> None:
        self._lark, self._syntax, self._schema = lark, syntax, schema
        self._rule_names: dict[str, str] = {}
        """The rule for each schema that has been translated, by the schema's JSON."""
        self._inner = _ArgumentGrammar(lark, JSON_SYNTAX, schema) if syntax.is_tagged else self
        """Translates the values inside a pair. Between tags, a value that is not a string is JSON."""
        self.unenforced: set[str] = self._inner.unenforced if syntax.is_tagged else set()
        """The keywords that the grammar does not enforce."""

    def object(self, variant: Schema) -> str:
        """Return the expression for an object whose keys come in any order, each at most once.

        The order is free because a model that had to skip a key could not go back to it.
        """
        lark, syntax = self._lark, self._syntax
        required = list(dict.fromkeys(variant.get("required", [])))
        keys = [
            key
            for key in dict.fromkeys([*required, *variant.get("properties", {})])
            if property_schema(variant, key) is not False
        ]
        too_many_required = len(required) > _MAX_TRACKED_KEYS
        if syntax == JSON_SYNTAX and (not keys or assertions_of(variant) or too_many_required):
            return self._json(variant)
        if "enum" in variant:
            return any_of(lark.literal(syntax.write(value)) for value in variant["enum"])
        self.unenforced |= assertions_of(variant)
        if too_many_required:
            self.unenforced.add("required")
        pairs = [
            self._pair(lark.literal(syntax.write_key(key)), property_schema(variant, key)) for key in keys
        ]
        once, repeatable = pairs[:_MAX_TRACKED_KEYS], pairs[_MAX_TRACKED_KEYS:]
        if allows_other_keys(variant):
            repeatable.append(self._pair(self._other_key(keys), variant.get("additionalProperties", True)))
        return lark.pattern(syntax.opening) + self._in_any_order(once, repeatable, len(required))

    def value(self, schema: Any) -> str:
        """Return the expression for any value that matches a schema."""
        if self._syntax == JSON_SYNTAX and not any(
            part.keys() & {"properties", "$ref"} for part in subschemas(schema)
        ):
            return self._json(schema)
        key = json.dumps(schema)
        if key not in self._rule_names:
            # The name is registered before the body is built, which ends the recursion in a recursive schema.
            name = self._rule_names[key] = self._lark.new_name("value")
            self._lark.rules[name] = any_of(map(self._variant, self._schema.variants(schema)))
        return self._rule_names[key]

    def _in_any_order(self, once: list[str], repeatable: list[str], num_required: int) -> str:
        """Return the expression for pairs in any order, and the closing after them.

        The closing is allowed only after the first `num_required` of `once`. The rules are parametric: their state has
        a bit for each pair of `once` that has occurred.
        """
        lark, closing = self._lark, self._lark.pattern(self._syntax.closing)
        if not (once or repeatable):
            return closing
        ending = closing or '""'
        if num_required:
            ending += f" %if is_ones([0:{min(num_required, len(once))}])"
        first, rest = lark.new_name("keys"), lark.new_name("keys")
        for name, separator in ((first, ""), (rest, lark.pattern(self._syntax.separator))):
            steps = [
                f"{separator}{pair} {rest}::set_bit({bit}) %if bit_clear({bit})"
                for bit, pair in enumerate(once)
            ]
            steps += [f"{separator}{pair} {rest}::_" for pair in repeatable]
            lark.rules[f"{name}::_"] = "\n  | ".join([ending, *steps])
        return f"{first}::0x0"

    def _other_key(self, named_keys: list[str]) -> str:
        """Return the expression for any key but the named ones."""
        lark = self._lark
        not_named = f" & ~{any_of(map(lark_literal, named_keys))}" if named_keys else ""
        key = lark.define("KEY", _ANY_KEY + not_named)
        if not self._syntax.is_json_like:
            return key
        quote = lark.literal(self._syntax.quote)
        return any_of([lark.define("KEY", _UNQUOTED_KEY + not_named), f"{quote}{key} {quote}"])

    def _pair(self, key: str, schema: Any) -> str:
        """Define the rule for one argument. `key` is an expression."""
        lark = self._lark
        if self._syntax.is_tagged:
            variants = self._schema.variants(schema)
            return lark.define("pair", any_of(self._tagged_pair(key, variant) for variant in variants))
        before, middle, _ = map(lark.pattern, self._syntax.split_pair(is_string=False))
        return lark.define("pair", f"{before}{key} {middle}{self.value(schema)}")

    def _tagged_pair(self, key: str, variant: Schema) -> str:
        """Return the expression for one argument between tags.

        The line breaks next to the value must be exactly the format's, or they would be taken for part of a string.
        """
        lark, json_type = self._lark, variant["type"]
        before, middle, after = self._syntax.split_pair(is_string=json_type == "string")
        opening_tag, closing_tag = middle.rstrip("\n"), required_words(after)[0]
        line_breaks, _, rest = after.partition(closing_tag)
        if json_type == "string":
            value = self._raw_string(variant, closing_tag, line_breaks)
        else:
            constants = [] if "enum" in variant else map(lark_literal, CONSTANT_SPELLINGS.get(json_type, ()))
            value = f"{any_of([self._inner.value(variant), *constants])} {lark.literal(line_breaks + closing_tag)}"
        value_start = lark.pattern(opening_tag) + lark.literal(middle[len(opening_tag) :])
        return f"{lark.pattern(before)}{key} {value_start}{value} {lark.pattern(rest)}"

    def _variant(self, variant: Schema) -> str:
        """Return the expression for a value of one type, in JSON or in a JSON-like syntax."""
        lark, syntax, json_type = self._lark, self._syntax, variant["type"]
        if json_type == "object" and "enum" not in variant:
            return self.object(variant)
        other_assertions = assertions_of(variant) - {"minItems", "maxItems"}
        if json_type == "array" and "enum" not in variant and (syntax.is_json_like or not other_assertions):
            self.unenforced |= other_assertions
            return self._array(variant)
        if syntax.is_json_like and json_type == "string":
            return lark.literal(syntax.quote) + self._raw_string(variant, syntax.quote)
        if syntax.is_json_like and "enum" in variant:
            return any_of(lark.literal(syntax.write_value(value)) for value in variant["enum"])
        return self._json(variant)

    def _array(self, variant: Schema) -> str:
        min_items, max_items = variant.get("minItems", 0), variant.get("maxItems")
        if max_items == 0:
            return '"[]"'
        items = item = self.value(variant.get("items", True))
        if max_items != 1:
            repeats = f"{{{max(min_items - 1, 0)},{max_items - 1 if max_items else ''}}}"
            items += f" ({self._lark.pattern(self._syntax.separator)}{item}){repeats}"
        return f'"[" {items} "]"' if min_items else f'"[" ({items})? "]"'

    def _raw_string(self, variant: Schema, closer: str, line_breaks: str = "") -> str:
        """Return the expression for a string without escapes, followed by `line_breaks` and `closer`.

        They are one terminal, since the string would otherwise swallow the start of the closer.
        """
        lark = self._lark
        if "enum" in variant:
            conditions = [any_of(map(lark_literal, variant["enum"]))]
        else:
            conditions = self._string_conditions(variant)
        # An unrestricted string can hold the line breaks itself, and so may also end without them.
        ending = lark_literal(line_breaks if conditions else "")
        without_closer = f"~({_ANY_TEXT} {lark_literal(closer)} {_ANY_TEXT})"
        text = f"({' & '.join([*conditions, without_closer, _ANY_TEXT])}) {ending}"
        closer_start = lark.vocab.split_at_controls(closer)[0]
        if isinstance(closer_start, str):  # A control token cannot be part of a terminal.
            text, closer = f"{text} {lark_literal(closer_start)}", closer.removeprefix(closer_start)
        return f"{lark.define('TEXT', text)} {lark.literal(closer)}"

    def _string_conditions(self, variant: Schema) -> list[str]:
        """Return the regular expressions that enforce a string's length and pattern."""
        lengths = {
            key: variant[key]
            for key in ("minLength", "maxLength")
            if 0 <= variant.get(key, -1) <= _MAX_ENFORCED_LENGTH
        }
        self.unenforced |= assertions_of(variant) - {"pattern", *lengths}
        conditions = []
        if lengths:
            conditions.append(f"/(?s:.{{{lengths.get('minLength', 0)},{lengths.get('maxLength', '')}}})/")
        for part in (variant, *variant.get("allOf", ())):
            if "pattern" in part:
                conditions.append(f"/{regex_to_lark(_as_full_match(part['pattern']), 'dw')}/")
        return conditions

    def _json(self, schema: Any) -> str:
        """Define a rule that leaves a schema to llguidance's own JSON compiler."""
        standalone = self._schema.standalone(schema) | {"x-guidance": _JSON_SPACING}
        return self._lark.define("json", f"%json {json.dumps(standalone)}")


def _as_full_match(pattern: str) -> str:
    """Rewrite a schema's `pattern`, which may match anywhere unless it is anchored, to match the whole string."""
    start = "" if pattern.startswith("^") else "(?s:.*)"
    body = pattern.removeprefix("^")
    if re.search(r"(?<!\\)(\\\\)*\$$", pattern):
        return f"{start}({body[:-1]})"
    return f"{start}({body})(?s:.*)"
