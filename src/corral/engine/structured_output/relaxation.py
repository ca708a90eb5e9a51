"""Loosens a JSON schema by what no grammar can enforce, and checks a finished reply against the whole of it."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from typing import Any

from llguidance import LLMatcher

from corral.core.errors import ExtractionError
from corral.engine.structured_output.schemas import Schema, drop_overruled_format, narrow, resolve, subschemas

# Assertions are the keywords that restrict a value beyond its structure.
GENERAL_ASSERTIONS = "not if then else"
_NUMERIC_ASSERTIONS = "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf"
ASSERTIONS_BY_TYPE = {
    "string": "pattern minLength maxLength",
    "number": _NUMERIC_ASSERTIONS,
    "integer": _NUMERIC_ASSERTIONS,
    "array": "minItems maxItems prefixItems additionalItems unevaluatedItems uniqueItems "
    "contains minContains maxContains",
    "object": "minProperties maxProperties patternProperties unevaluatedProperties propertyNames "
    "dependencies dependentRequired dependentSchemas",
}
ASSERTIONS = frozenset(" ".join([GENERAL_ASSERTIONS, *ASSERTIONS_BY_TYPE.values()]).split())

# Whether llguidance takes one of these depends on the keywords beside it.
_COUNTS_OF_KEYS = ("minProperties", "maxProperties")
# The pieces of a pattern: an escape, a character class, the opening of a look-around, or any other character.
_PATTERN_PIECE = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|\(\?<?[=!]|.", re.DOTALL)


def objection(schema: Schema) -> str:
    """Return why llguidance cannot enforce a schema, once that is narrowed. The result is empty if it can."""
    try:
        return LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(json.dumps(narrow(schema))))
    except ValueError as error:
        return str(error)


def without_unsupported(schema: Schema) -> tuple[Schema, set[str]]:
    """Return a copy without the assertions that llguidance refuses and the references that lead nowhere.

    The second result is the keywords that were dropped or loosened. A pattern loses only its look-arounds, if that is
    enough.
    """
    relaxed, dropped = deepcopy(schema), set()
    for part in subschemas(relaxed):
        for key in [key for key in part if _is_unsupported(key, part, schema)]:
            dropped.add(key)
            value = part.pop(key)
            if key == "pattern" and isinstance(value, str):
                _add_patterns(part, [one for one in _split_look_arounds(value) if not objection({key: one})])
    return relaxed, dropped


def without(schema: Schema, keywords: frozenset[str]) -> tuple[Schema, set[str]]:
    """Return a copy without these keywords, and those of them that it had. A `oneOf` becomes an `anyOf`."""
    relaxed, dropped = deepcopy(schema), set()
    for part in subschemas(relaxed):
        for key in part.keys() & keywords:
            dropped.add(key)
            value = part.pop(key)
            if key == "oneOf":
                part.setdefault("anyOf", value)
    return relaxed, dropped


def enforceable_part(schema: Schema) -> Schema:
    """Return the strictest looser version of a schema that llguidance enforces. Raise `ValueError` if there is none."""
    relaxed, _ = without_unsupported(schema)
    # These can fail in combination: branches or patterns that overlap, or conditions that are too large together.
    for keywords in ((), ["oneOf"], ["patternProperties", *_COUNTS_OF_KEYS], ["pattern", "format"]):
        relaxed, _ = without(relaxed, frozenset(keywords))
        reason = objection(relaxed)
        if not reason:
            return relaxed
        if reason.startswith("Unsatisfiable"):
            break
    raise ValueError(reason)


def reply_check(schema: Schema) -> Callable[[str], None]:
    """Make the function that raises `ExtractionError` for a reply that breaks a schema.

    A reply that is not JSON passes, since it was cut short and says so. This raises `ValueError` for an invalid schema.
    """
    validator = _validator(schema)

    def check(reply: str) -> None:
        try:
            value = json.loads(reply)
        except (ValueError, RecursionError):
            return
        if error := next(validator.iter_errors(value), None):
            place = "/".join(map(str, error.instance_path))
            raise ExtractionError(
                f"The reply breaks a part of its schema that can only be checked afterwards, at /{place}: "
                f"{error.message:.300}. Ask again, or state that rule in the prompt.",
                reply,
            )

    return check


def _validator(schema: Schema) -> Any:
    """Compile a schema, which fetches nothing. Many are in an older draft than they declare, or declare none."""
    import jsonschema_rs  # Few schemas need it.

    schema = deepcopy(schema)
    for part in subschemas(schema):
        drop_overruled_format(part)
    options: dict[str, Any] = {"offline": True, "validate_formats": True}
    try:
        return jsonschema_rs.validator_for(schema, **options)
    except (ValueError, jsonschema_rs.ReferencingError) as error:
        undeclared = {key: value for key, value in schema.items() if key != "$schema"}
        for draft in (jsonschema_rs.Draft7Validator, jsonschema_rs.Draft4Validator):
            with suppress(ValueError, jsonschema_rs.ReferencingError):
                return draft(undeclared, **options)
        raise ValueError(str(error).partition("\n")[0]) from None


def _is_unsupported(key: str, part: Schema, root: Schema) -> bool:
    if key == "$ref":
        return resolve(root, part[key]) is None
    if key not in ASSERTIONS:
        return False
    beside = {
        "properties": dict.fromkeys(named, True) if isinstance(named := part.get("properties"), dict) else {},
        "required": part.get("required", []),
    }
    value = resolve(root, part[key].get("$ref")) or part[key] if isinstance(part[key], dict) else part[key]
    if key in ("prefixItems", "patternProperties") or (key == "additionalItems" and "items" in part):
        return False  # Their subschemas are looked at in turn.
    return bool(objection({key: value} | (beside if key in (*_COUNTS_OF_KEYS, "propertyNames") else {})))


def _split_look_arounds(pattern: str) -> list[str]:
    """Return a pattern without its look-arounds, and then a pattern for each positive look-ahead at its start."""
    kept: list[str] = []
    ahead: list[str] = []
    inside: list[str] = []
    depth = 0
    for piece in _PATTERN_PIECE.findall(pattern):
        if not depth and not piece.startswith("(?"):
            kept += [] if piece in (r"\b", r"\B") else [piece]
            continue
        inside.append(piece)
        depth += 1 if piece.startswith("(") else -1 if piece == ")" else 0
        if not depth:
            if inside[0] == "(?=" and kept == ["^"]:
                ahead.append(f"^({''.join(inside[1:])}")
            inside = []
    return ["".join(kept), *ahead]


def _add_patterns(part: Schema, patterns: list[str]) -> None:
    if patterns:
        part["pattern"] = patterns[0]
    if patterns[1:]:
        part["allOf"] = [*part.get("allOf", []), *({"pattern": pattern} for pattern in patterns[1:])]
