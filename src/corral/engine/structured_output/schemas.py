"""Narrows a JSON schema to one that llguidance enforces exactly, and that a model answers well.

Every reply that obeys the narrowed schema obeys the given one.
"""

import json
import re
from collections.abc import Iterator
from copy import deepcopy
from typing import Any
from urllib.parse import unquote

from llguidance import LLMatcher

from corral.engine.structured_output import formats

Schema = dict[str, Any]

# llguidance holds numbers as doubles.
_LARGEST_EXACT = 2**53 - 1
_DRAFT = re.compile(
    r"(http://json-schema\.org/draft-0[467]|https://json-schema\.org/draft/20(19-09|20-12))/schema#?"
)
_COMBINING = {"anyOf", "oneOf", "$ref"}
_CONDITIONAL = {"if", "dependencies", "dependentSchemas", "dependentRequired"}
_ANNOTATIONS = {"type", "title", "description", "default", "examples", "$comment"}
_ABOUT_KEYS = {"properties", "required", "minProperties"}
_ASKING_FOR_MORE_KEYS = {"additionalProperties", "patternProperties", "minProperties", "enum", "const"}


def narrow(given: Schema) -> Schema:
    """Return a narrowed copy of a schema. Raise `ValueError` if it has a number that cannot be matched exactly."""
    schema = deepcopy(given)
    parts = list(subschemas(schema))
    tags = [tag.get("propertyName") for part in parts if isinstance(tag := part.get("discriminator"), dict)]
    may_close = not any(map(_describes_jointly, parts))
    for part in parts:
        _simplify(part)
        _rewrite_format(part)
        _rewrite_property_names(part, given)
        _keep_numbers_exact(part)
        named, required = part.get("properties"), part.get("required", [])
        names_required = isinstance(required, list) and all(
            isinstance(named, dict) and key in list(named) for key in required
        )
        # This is how pydantic describes a dictionary's keys.
        if may_close and names_required and part.get("patternProperties"):
            part.setdefault("additionalProperties", False)
        if not (isinstance(named, dict) and named and isinstance(required, list)):
            continue
        # Without its tag, a member of a tagged union could be any of them.
        part["required"] = required + [key for key in named if key in tags and key not in required]
        # Nobody wants a model to invent keys, and the text after each value could then never be forced.
        if may_close and names_required and not part.keys() & _ASKING_FOR_MORE_KEYS:
            part["additionalProperties"] = False
    return schema


def _describes_jointly(part: Schema) -> bool:
    """Return whether several subschemas describe one object, so that none of them alone names all its keys."""
    may_overlap = "oneOf" in part and "discriminator" not in part
    members = part.get("allOf", [])
    combines = not isinstance(members, list) or any(
        not isinstance(one, dict) or one.keys() - {"pattern"} for one in members
    )
    return (
        combines
        or may_overlap
        or bool(part.keys() & _CONDITIONAL)
        or bool(part.keys() & _COMBINING and part.keys() & _ABOUT_KEYS)
    )


def _simplify(part: Schema) -> None:
    """Remove or rewrite, in place, the keywords that llguidance would refuse or that must not reach it."""
    part.pop("x-guidance", None)  # llguidance's own options, which can turn enforcement off.
    if not _DRAFT.fullmatch(str(part.get("$schema"))):
        part.pop("$schema", None)  # llguidance would refuse a draft that it does not know by this exact name.
    if part.get("uniqueItems") is False:
        del part["uniqueItems"]
    # zod writes "undefined" as a schema that nothing matches.
    if isinstance(alternatives := part.get("anyOf"), list):
        part["anyOf"] = [one for one in alternatives if not _matches_nothing(one)] or [False]
    if isinstance(named := part.get("properties"), dict):
        part["properties"] = {key: False if _matches_nothing(one) else one for key, one in named.items()}
    for key in ("additionalProperties", "items"):
        if _matches_nothing(part.get(key)):
            part[key] = False


def _matches_nothing(schema: object) -> bool:
    return isinstance(schema, dict) and schema.get("not") in ({}, True)


def _rewrite_format(part: Schema) -> None:
    """Replace a `format` that is not llguidance's by its pattern. An unknown one is only an annotation, and goes."""
    if part.get("contentEncoding") == "base64":
        part.setdefault("format", "base64")
    drop_overruled_format(part)
    if "format" not in part or part["format"] in formats.BUILT_IN:
        return
    name = str(part.pop("format"))
    if name not in formats.PATTERNS:
        return
    if "pattern" not in part:
        part["pattern"] = formats.PATTERNS[name]
    elif isinstance(others := part.get("allOf", []), list):
        part["allOf"] = [*others, {"pattern": formats.PATTERNS[name]}]


def drop_overruled_format(part: Schema) -> None:
    """Remove a `format` whose pattern would forbid what the schema spells out beside it.

    That is a list of values, or a `pattern` that shares no text with it, as where zod wants a time without a zone.
    """
    ours = formats.PATTERNS.get(str(part.get("format")))
    if ours and (part.keys() & {"enum", "const"} or ("pattern" in part and _disjoint(ours, part["pattern"]))):
        del part["format"]


def _disjoint(*patterns: object) -> bool:
    schema = {"type": "string", "allOf": [{"pattern": pattern} for pattern in patterns]}
    return "Unsatisfiable" in LLMatcher.validate_grammar(
        LLMatcher.grammar_from_json_schema(json.dumps(schema))
    )


def _rewrite_property_names(part: Schema, root: Schema) -> None:
    """Express `propertyNames` through `properties` or `patternProperties`, where one of them can say the same."""
    names = part.get("propertyNames")
    if isinstance(names, dict) and "$ref" in names:
        names = resolve(root, names["$ref"])
    if not isinstance(names, dict):
        return
    rules = {key: value for key, value in names.items() if key not in _ANNOTATIONS}
    values = part.get("additionalProperties", True)
    if rules and (part.get("properties") or part.get("patternProperties")):
        return
    match rules:
        case {"enum": [*keys]} if len(rules) == 1:
            part |= {"properties": dict.fromkeys(map(str, keys), values), "additionalProperties": False}
        case {"const": str(key)} if len(rules) == 1:
            part |= {"properties": {key: values}, "additionalProperties": False}
        case _ if pattern := _as_pattern(rules):
            part |= {"patternProperties": {pattern: values}, "additionalProperties": False}
        case _ if rules:
            return
    del part["propertyNames"]


def _as_pattern(rules: Schema) -> str | None:
    """Return one pattern for the keywords of a string, if they are of a single kind."""
    if "pattern" in rules and rules.keys() <= {"pattern", "format"}:
        return str(rules["pattern"])
    if rules.keys() == {"format"}:
        return formats.PATTERNS.get("uuid4" if rules["format"] == "uuid" else str(rules["format"]))
    if rules and rules.keys() <= {"minLength", "maxLength"}:
        return f"^.{{{rules.get('minLength', 0)},{rules.get('maxLength', '')}}}$"
    return None


def _keep_numbers_exact(part: Schema) -> None:
    """Clamp integer bounds to the range that a double holds exactly, and refuse any integer still outside it."""
    bounds = {"minimum": max, "exclusiveMinimum": max, "maximum": min, "exclusiveMaximum": min}
    for key, clamp in bounds.items():
        if type(part.get(key)) is int:
            part[key] = clamp(part[key], _LARGEST_EXACT if clamp is min else -_LARGEST_EXACT)
    for number in _integers([part.get(key) for key in (*bounds, "const", "enum")]):
        if abs(number) > _LARGEST_EXACT:
            raise ValueError(f"{number} is too large to match exactly; write it as a string")


def _integers(value: object) -> Iterator[int]:
    if isinstance(value, int):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _integers(item)


def resolve(root: Schema, reference: object) -> Any:
    """Return the target of a `$ref`, or None unless that is a JSON pointer to a part of `root`."""
    document, *steps = str(reference).split("/")
    target: Any = root if document == "#" else None
    for step in (unquote(step).replace("~1", "/").replace("~0", "~") for step in steps):
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        target = target.get(step) if isinstance(target, dict) else None
    return target


def subschemas(schema: object) -> Iterator[Schema]:
    """Yield a schema and, recursively, its subschemas."""
    if isinstance(schema, list):
        for item in schema:
            yield from subschemas(item)
    elif isinstance(schema, dict):
        yield schema
        for key in (
            "items",
            "prefixItems",
            "allOf",
            "anyOf",
            "oneOf",
            "additionalProperties",
            "additionalItems",
        ):
            yield from subschemas(schema.get(key))
        for key in ("properties", "patternProperties", "$defs", "definitions"):
            if isinstance(named := schema.get(key), dict):
                yield from subschemas(list(named.values()))
