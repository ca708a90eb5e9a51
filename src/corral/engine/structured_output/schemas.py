"""Narrows a JSON schema to one that llguidance enforces exactly, and that a model answers well.

Every reply that obeys the narrowed schema obeys the given one.
"""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any

Schema = dict[str, Any]

# llguidance holds numbers as doubles.
_LARGEST_EXACT = 2**53 - 1
_UUID = "^[0-9a-f]{{8}}-[0-9a-f]{{4}}-{version}[0-9a-f]{{3}}-[89ab][0-9a-f]{{3}}-[0-9a-f]{{12}}$"
# Pydantic writes these formats, and any string satisfies them.
_FREE_FORMATS = ("binary", "password", "path")
_COMBINING = {"anyOf", "oneOf", "$ref"}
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
        _keep_numbers_exact(part)
        named, required = part.get("properties"), part.get("required", [])
        if not (isinstance(named, dict) and named and isinstance(required, list)):
            continue
        # Without its tag, a member of a tagged union could be any of them.
        part["required"] = required + [key for key in named if key in tags and key not in required]
        # Nobody wants a model to invent keys, and the text after each value could then never be forced.
        if (
            may_close
            and all(key in list(named) for key in required)
            and not part.keys() & _ASKING_FOR_MORE_KEYS
        ):
            part["additionalProperties"] = False
    return schema


def _describes_jointly(part: Schema) -> bool:
    """Return whether several subschemas describe one object, so that none of them alone names all its keys."""
    may_overlap = "oneOf" in part and "discriminator" not in part
    return "allOf" in part or may_overlap or bool(part.keys() & _COMBINING and part.keys() & _ABOUT_KEYS)


def _simplify(part: Schema) -> None:
    """Remove or rewrite, in place, the keywords that llguidance would refuse or that must not reach it."""
    part.pop("x-guidance", None)  # llguidance's own options, which can turn enforcement off.
    for key, neutral in {"uniqueItems": False, "propertyNames": {"type": "string"}}.items():
        if part.get(key) == neutral:
            del part[key]
    if part.get("format") in _FREE_FORMATS:
        del part["format"]
    elif part.get("format") in ("uuid1", "uuid3", "uuid4", "uuid5") and "pattern" not in part:
        part["pattern"] = _UUID.format(version=part.pop("format")[-1])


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


def subschemas(schema: object) -> Iterator[Schema]:
    """Yield a schema and, recursively, its subschemas."""
    if isinstance(schema, list):
        for item in schema:
            yield from subschemas(item)
    elif isinstance(schema, dict):
        yield schema
        for key in ("items", "prefixItems", "allOf", "anyOf", "oneOf", "additionalProperties"):
            yield from subschemas(schema.get(key))
        for key in ("properties", "patternProperties", "$defs", "definitions"):
            if isinstance(named := schema.get(key), dict):
                yield from subschemas(list(named.values()))
