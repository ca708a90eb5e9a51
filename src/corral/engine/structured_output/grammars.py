"""Writes the constraint in a request's options as a grammar for llguidance."""

import json
from collections.abc import Callable
from functools import lru_cache, partial
from typing import TYPE_CHECKING

from llguidance import LLMatcher, regex_to_lark

from corral.config.options import Options
from corral.core.errors import ExtractionError, InvalidRequestError
from corral.core.vocab import Vocab
from corral.engine.structured_output.gbnf import lark_literal, to_lark
from corral.engine.structured_output.narrowing import narrow
from corral.engine.structured_output.normalization import normalize
from corral.engine.structured_output.relaxation import enforceable_part, objection
from corral.engine.structured_output.schemas import Schema
from corral.engine.structured_output.validation import Validator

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


def grammar_of(options: Options, vocab: Vocab, tenant: str) -> str | None:
    """Return the options' constraint as an llguidance grammar, or None if they have no constraint."""
    if options.json_schema is not None:
        return _compile_schema(json.dumps(options.json_schema), tenant)[0]
    if options.regex is not None:
        return LLMatcher.grammar_from_regex(regex_to_lark(options.regex, "dw"))
    if options.choices is not None:
        # As one terminal they are a regular expression, which no limit of the parser applies to.
        return LLMatcher.grammar_from_lark(
            "start: CHOICE\nCHOICE: " + " | ".join(map(lark_literal, options.choices))
        )
    return LLMatcher.grammar_from_lark(to_lark(options.grammar, vocab)) if options.grammar else None


def check_of(options: Options, tenant: str) -> ReplyCheck | None:
    """Return the check of a finished answer, if the options have a schema."""
    return (
        None if options.json_schema is None else _compile_schema(json.dumps(options.json_schema), tenant)[1]
    )


def unenforceable(reason: str) -> InvalidRequestError:
    """Make the error for a constraint that is refused."""
    reason = "no text can satisfy it" if reason.startswith("NoExtension") else reason
    return InvalidRequestError(f"The constraint cannot be enforced: {' '.join(reason.split())[:400]}")


@lru_cache(maxsize=16)
def _compile_schema(schema_json: str, _tenant: str) -> tuple[str, ReplyCheck]:
    """Compile a schema into a grammar and a check of the finished answer. Tenants share no cache entries."""
    try:
        schema = normalize(json.loads(schema_json))
        is_enforceable = not objection(schema)
        # A keyword that only llguidance can read is still enforced, and is no reason to refuse the schema.
        check = partial(_check_reply, Validator(schema, lenient=is_enforceable))
        schema = schema if is_enforceable else enforceable_part(schema)
        whitespace = _FLEXIBLE_WHITESPACE if _is_open_ended(schema) else _FIXED_WHITESPACE
        return LLMatcher.grammar_from_json_schema(json.dumps(narrow(schema)), defaults=whitespace), check
    except ValueError as error:
        raise unenforceable(str(error)) from None


def _check_reply(validator: Validator, reply: str) -> None:
    if violation := validator.violation(reply):
        raise ExtractionError(
            f"The reply breaks a part of its schema that can only be checked afterwards, {violation}. "
            "Ask again, or state that rule in the prompt.",
            reply,
        )


def _is_open_ended(schema: Schema) -> bool:
    """Return whether the schema is an array or an object that names no properties."""
    return schema.get("type") in ("array", "object") and not schema.get("properties")
