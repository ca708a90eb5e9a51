"""Narrows a normalized JSON schema to one that llguidance enforces, and that a model answers well.

A reply that obeys the narrowed schema obeys the given one, but for the rules on keys that no single pattern can hold.
"""

from collections.abc import Iterator
from copy import deepcopy
from functools import partial
from typing import Any

from corral.engine.structured_output import formats
from corral.engine.structured_output.schemas import Schema, conjuncts, merge, standalone, subschemas
from corral.engine.structured_output.validation import Budget, Validator

# llguidance holds numbers as doubles.
_LARGEST_EXACT = 2**53 - 1
_COMBINING = {"anyOf", "oneOf", "$ref"}
_CONDITIONAL = {"if", "dependentSchemas", "dependentRequired"}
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
    if "format" not in part or part["format"] in formats.BUILT_IN:
        return
    name = str(part.pop("format"))
    if name not in formats.PATTERNS:
        return
    if "pattern" not in part:
        part["pattern"] = formats.PATTERNS[name]
    elif isinstance(others := part.get("allOf", []), list):
        part["allOf"] = [*others, {"pattern": formats.PATTERNS[name]}]


def _rewrite_property_names(part: Schema, root: Schema) -> None:
    """Express as much of `propertyNames` as `properties` and `patternProperties` can."""
    if "propertyNames" not in part:
        return
    names = part.pop("propertyNames")
    allows = partial(Validator(standalone(names, root), lenient=True).allows, budget=Budget())
    named, others = part.get("properties", {}), part.get("additionalProperties", True)
    if not isinstance(named, dict):
        return
    if named:
        part["properties"] = named = {key: value if allows(key) else False for key, value in named.items()}
    if others is False or "patternProperties" in part:
        return
    rules = {"enum": []} if names is False else merge(conjuncts(names, root))
    if (keys := _listed_keys(rules, root)) is not None:
        listed = {key: others for key in keys if isinstance(key, str) and key not in named and allows(key)}
        part |= {"properties": named | listed, "additionalProperties": False}
    elif not named and (pattern := _key_pattern(rules)):
        part |= {"patternProperties": {pattern: others}, "additionalProperties": False}


def _listed_keys(rules: Schema, root: Schema) -> list[Any] | None:
    """Return a list that holds every key which the rules allow, or None if they spell out no such list."""
    if "string" not in _as_list(rules.get("type", "string")):
        return []
    branches = _as_list(rules.get("anyOf") or rules.get("oneOf") or [])
    for alternatives in ([rules], [merge(conjuncts(branch, root)) for branch in branches]):
        if alternatives and all(one.keys() & {"enum", "const"} for one in alternatives):
            return [key for one in alternatives for key in _as_list(one.get("enum", one.get("const")))]
    return None


def _key_pattern(rules: Schema) -> str | None:
    """Return one pattern for the rules of a key: that of its most telling keyword."""
    if "pattern" in rules:
        return str(rules["pattern"])
    if pattern := formats.KEY_PATTERNS.get(str(rules.get("format"))):
        return pattern
    if rules.keys() & {"minLength", "maxLength"}:
        return f"^.{{{rules.get('minLength', 0)},{rules.get('maxLength', '')}}}$"
    return None


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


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
