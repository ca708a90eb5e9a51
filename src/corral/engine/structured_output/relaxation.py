"""Loosens a normalized JSON schema by what no grammar can enforce, which is then left to the validator."""

import json
import re
from collections.abc import Iterator
from copy import deepcopy
from typing import Any, cast

from llguidance import LLMatcher

from corral.engine.structured_output.narrowing import narrow
from corral.engine.structured_output.schemas import Schema, conjuncts, merge, resolve, subschemas

# Assertions are the keywords that restrict a value beyond its structure.
GENERAL_ASSERTIONS = "not if then else"
_NUMERIC_ASSERTIONS = "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf"
ASSERTIONS_BY_TYPE = {
    "string": "pattern minLength maxLength",
    "number": _NUMERIC_ASSERTIONS,
    "integer": _NUMERIC_ASSERTIONS,
    "array": "minItems maxItems prefixItems unevaluatedItems uniqueItems contains minContains maxContains",
    "object": "minProperties maxProperties patternProperties unevaluatedProperties propertyNames "
    "dependentRequired dependentSchemas",
}
ASSERTIONS = frozenset(" ".join([GENERAL_ASSERTIONS, *ASSERTIONS_BY_TYPE.values()]).split())

# Whether llguidance takes one of these depends on the keywords beside it.
_COUNTS_OF_KEYS = ("minProperties", "maxProperties")
_CONSEQUENCES = ("then", "else", "dependentRequired", "dependentSchemas")
_INTERSECTING = {"$ref", "anyOf", "allOf"}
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
            if key in _CONSEQUENCES:
                _allow_keys(part, _keys_named_by(key, value, schema))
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
    for relaxed in _ever_looser(schema):
        if not (reason := objection(relaxed)):
            return relaxed
        if reason.startswith("Unsatisfiable"):
            break
    raise ValueError(reason)


def _ever_looser(schema: Schema) -> Iterator[Schema]:
    relaxed, _ = without_unsupported(schema)
    yield relaxed
    relaxed, _ = without(relaxed, frozenset({"oneOf"}))
    yield relaxed
    if re.search("circular|stack level|too large", objection(relaxed)):
        yield (relaxed := _without_intersections(relaxed))
    # These can fail in combination: patterns that overlap, or conditions that are too large together.
    for keywords in (["patternProperties", *_COUNTS_OF_KEYS], ["pattern", "format", "propertyNames"]):
        relaxed, _ = without(relaxed, frozenset(keywords))
        yield relaxed
    yield _without_intersections(relaxed)


def _without_intersections(schema: Schema) -> Schema:
    """Return a copy in which one subschema alone describes each value, as llguidance needs where they are recursive."""
    root = deepcopy(schema)
    definitions = root.pop("$defs", {})
    # Each intersection becomes a definition, so that merging it never copies a recursive schema into itself.
    for outer in [root, *definitions.values()]:
        for part in reversed(list(subschemas(outer))[1:]):
            if part.keys() & _INTERSECTING and part.keys() != {"$ref"}:
                definitions[name := f"inner{len(definitions)}"] = dict(part)
                part.clear()
                part["$ref"] = f"#/$defs/{name}"
    whole = root | {"$defs": definitions}
    simple = {name: _one_description(part, whole) for name, part in definitions.items()}
    return cast(Schema, json.loads(json.dumps(_one_description(root, whole) | {"$defs": simple})))


def _one_description(part: Any, root: Schema) -> Any:
    """Return a looser schema without intersections. An object keeps the keys of all that describes it."""
    if not (isinstance(part, dict) and part.keys() & _INTERSECTING):
        return part
    if "$ref" in part and not part.keys() & {"properties", "allOf"}:
        return {"$ref": part["$ref"]}
    parts = list(conjuncts(part, root))
    if not (objects := [one for one in parts if isinstance(one.get("properties"), dict)]):
        telling = next((one for one in parts if "anyOf" in one), None)
        return (
            {"anyOf": telling["anyOf"]}
            if telling
            else {key: value for key, value in merge(parts).items() if key not in {*_INTERSECTING, "$defs"}}
        )
    return {
        "type": merge(parts).get("type", "object"),
        "properties": {key: value for one in reversed(objects) for key, value in one["properties"].items()},
        "required": list(dict.fromkeys(key for one in parts for key in one.get("required", []))),
        # The keys of an alternative, or of a pattern, are no longer named.
        "additionalProperties": any(
            one.keys() & {"anyOf", "patternProperties"} or one.get("additionalProperties") for one in parts
        ),
    }


def _keys_named_by(keyword: str, rule: Any, root: Schema) -> list[Any]:
    """Return the keys that the consequence of a condition describes or asks for."""
    rules = list(rule.values()) if keyword.startswith("dependent") and isinstance(rule, dict) else [rule]
    lists: list[Any] = [one for one in rules if isinstance(one, list)]
    lists += [
        part.get(key) for one in rules for part in conjuncts(one, root) for key in ("properties", "required")
    ]
    return [key for keys in lists if isinstance(keys, list | dict) for key in keys]


def _allow_keys(part: Schema, keys: list[Any]) -> None:
    """Name more keys in an object, which would else be narrowed to those that it names already."""
    if isinstance(named := part.get("properties"), dict) and "patternProperties" not in part:
        others = part.get("additionalProperties", True)
        named |= {key: deepcopy(others) for key in keys if isinstance(key, str) and key not in named}


def _is_unsupported(key: str, part: Schema, root: Schema) -> bool:
    if key == "$ref":
        return resolve(root, part[key]) is None
    if key not in ASSERTIONS:
        return False
    beside = {
        "properties": dict.fromkeys(named, True) if isinstance(named := part.get("properties"), dict) else {},
        "required": part.get("required", []),
    }
    if key in ("prefixItems", "patternProperties", "propertyNames"):
        return False  # Their subschemas are looked at in turn, or narrowed.
    return bool(objection({key: part[key]} | (beside if key in _COUNTS_OF_KEYS else {})))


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
