"""Writes the constraint in a request's options as a grammar for llguidance."""

import json
from collections.abc import Callable
from functools import lru_cache, partial
from typing import TYPE_CHECKING, NamedTuple

from llguidance import LLMatcher, regex_to_lark

from corral.config.options import Options
from corral.core.errors import ExtractionError, InvalidRequestError
from corral.core.vocab import Vocab
from corral.engine.structured_output.formats import HELD_IN_PART
from corral.engine.structured_output.gbnf import lark_literal, to_lark
from corral.engine.structured_output.narrowing import narrow
from corral.engine.structured_output.normalization import normalize
from corral.engine.structured_output.relaxation import enforceable_part, objection
from corral.engine.structured_output.schemas import Schema, subschemas
from corral.engine.structured_output.validation import Budget, UncheckedError, Validator

if TYPE_CHECKING:
    from llguidance._lib import JsonCompileOptions

ReplyCheck = Callable[[str], None]
"""Raises `ExtractionError` if a finished answer breaks its schema."""

# White space is fixed, so that all the text between two values is forced tokens.
_FIXED_WHITESPACE: "JsonCompileOptions" = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
}
# Where the model decides the shape, little is forced anyway, and the model writes better with its own line breaks.
_FLEXIBLE_WHITESPACE: "JsonCompileOptions" = {"whitespace_pattern": r"[ ]|\n[ \t]{0,16}"}


class _Compiled(NamedTuple):
    grammar: str
    validator: Validator
    is_exact: bool
    """Whether the grammar alone holds all of the schema."""


def grammar_of(options: Options, vocab: Vocab, tenant: str) -> str | None:
    """Return the options' constraint as an llguidance grammar, or None if they have no constraint."""
    if options.json_schema is not None:
        return _compile_schema(json.dumps(options.json_schema), tenant).grammar
    if options.regex is not None:
        return LLMatcher.grammar_from_regex(regex_to_lark(options.regex, "dw"))
    if options.choices is not None:
        # As one terminal they are a regular expression, which no limit of the parser applies to.
        return LLMatcher.grammar_from_lark(
            "start: CHOICE\nCHOICE: " + " | ".join(map(lark_literal, options.choices))
        )
    return _compile_gbnf(options.grammar, vocab, tenant) if options.grammar else None


def check_of(options: Options, tenant: str) -> ReplyCheck | None:
    """Return the check of a finished answer, if the options have a schema. A request's choices share it."""
    if options.json_schema is None:
        return None
    return partial(_check_reply, _compile_schema(json.dumps(options.json_schema), tenant), Budget())


def unenforceable(reason: str) -> InvalidRequestError:
    """Make the error for a constraint that is refused."""
    reason = "no text can satisfy it" if reason.startswith("NoExtension") else reason
    return InvalidRequestError(f"The constraint cannot be enforced: {' '.join(reason.split())[:400]}")


@lru_cache(maxsize=16)
def _compile_gbnf(grammar: str, vocab: Vocab, _tenant: str) -> str:
    return LLMatcher.grammar_from_lark(to_lark(grammar, vocab))


@lru_cache(maxsize=16)
def _compile_schema(schema_json: str, _tenant: str) -> _Compiled:
    """Compile a schema into a grammar and a check of the finished answer. Tenants share no cache entries."""
    try:
        schema = normalize(json.loads(schema_json))
        is_enforceable = not objection(schema)
        # A keyword that only llguidance can read is still enforced, and is no reason to refuse the schema.
        validator = Validator(schema, lenient=is_enforceable)
        is_exact = is_enforceable and not any(map(_is_held_in_part, subschemas(schema)))
        schema = schema if is_enforceable else enforceable_part(schema)
        whitespace = _FLEXIBLE_WHITESPACE if _is_open_ended(schema) else _FIXED_WHITESPACE
        grammar = LLMatcher.grammar_from_json_schema(json.dumps(narrow(schema)), defaults=whitespace)
        return _Compiled(grammar, validator, is_exact)
    except ValueError as error:
        raise unenforceable(str(error)) from None


def _check_reply(compiled: _Compiled, budget: Budget, reply: str) -> None:
    try:
        violation = compiled.validator.violation(reply, budget)
    except UncheckedError as cause:
        if compiled.is_exact:
            return
        raise ExtractionError(
            f"The reply could not be checked, since {cause}. Simplify the schema, or lower n.", reply
        ) from None
    if violation:
        raise ExtractionError(
            f"The reply breaks a part of its schema that can only be checked afterwards, {violation}. "
            "Ask again, or state that rule in the prompt.",
            reply,
        )


def _is_held_in_part(part: Schema) -> bool:
    """Whether a subschema that llguidance takes can yet be broken, as a count of keys is by one that occurs twice."""
    return bool(part.keys() & {"propertyNames", "minProperties"}) or part.get("format") in HELD_IN_PART


def _is_open_ended(schema: Schema) -> bool:
    """Return whether the schema is an array or an object that names no properties."""
    return schema.get("type") in ("array", "object") and not schema.get("properties")
