"""Writes the constraint in a request's options as a grammar for llguidance."""

import json
from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING

from llguidance import LLMatcher, regex_to_lark

from corral.config.options import Options
from corral.core.errors import InvalidRequestError
from corral.core.vocab import Vocab
from corral.engine.structured_output.gbnf import lark_literal, to_lark
from corral.engine.structured_output.relaxation import enforceable_part, objection, reply_check
from corral.engine.structured_output.schemas import Schema, narrow

if TYPE_CHECKING:
    from llguidance._lib import JsonCompileOptions

ReplyCheck = Callable[[str], None]
"""Raises `ExtractionError` if a finished answer breaks the part of its schema that the grammar left out."""

# White space is fixed, so that all the text between two values is forced tokens.
_FIXED_WHITESPACE: "JsonCompileOptions" = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
}
# Where the model decides the shape, little is forced anyway, and the model writes better with its own line breaks.
_FLEXIBLE_WHITESPACE: "JsonCompileOptions" = {"whitespace_pattern": r"[ ]|\n[ \t]{0,16}"}


def grammar_of(options: Options, vocab: Vocab, tenant: str) -> str | None:
    """Return the options' constraint as an llguidance grammar, or None if they have no constraint."""
    if options.json_schema is not None:
        return _split_schema(json.dumps(options.json_schema), tenant)[0]
    if options.regex is not None:
        return LLMatcher.grammar_from_regex(regex_to_lark(options.regex, "dw"))
    if options.choices is not None:
        # As one terminal they are a regular expression, which no limit of the parser applies to.
        return LLMatcher.grammar_from_lark(
            "start: CHOICE\nCHOICE: " + " | ".join(map(lark_literal, options.choices))
        )
    return LLMatcher.grammar_from_lark(to_lark(options.grammar, vocab)) if options.grammar else None


def check_of(options: Options, tenant: str) -> ReplyCheck | None:
    """Return the check of a finished answer, if the grammar does not enforce all of the options' constraint."""
    return None if options.json_schema is None else _split_schema(json.dumps(options.json_schema), tenant)[1]


def unenforceable(reason: str) -> InvalidRequestError:
    """Make the error for a constraint that is refused."""
    reason = "no text can satisfy it" if reason.startswith("NoExtension") else reason
    return InvalidRequestError(f"The constraint cannot be enforced: {' '.join(reason.split())[:400]}")


@lru_cache(maxsize=16)
def _split_schema(schema_json: str, _tenant: str) -> tuple[str, ReplyCheck | None]:
    """Split a schema into a grammar and a check of the rest. Tenants share no cache entries."""
    schema, check = json.loads(schema_json), None
    try:
        if objection(schema):
            check, schema = reply_check(schema), enforceable_part(schema)
        whitespace = _FLEXIBLE_WHITESPACE if _is_open_ended(schema) else _FIXED_WHITESPACE
        return LLMatcher.grammar_from_json_schema(json.dumps(narrow(schema)), defaults=whitespace), check
    except ValueError as error:
        raise unenforceable(str(error)) from None


def _is_open_ended(schema: Schema) -> bool:
    """Return whether the schema is an array or an object that names no properties."""
    return schema.get("type") in ("array", "object") and not schema.get("properties")
