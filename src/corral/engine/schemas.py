"""Narrows a JSON schema to the keys that it names.

A schema allows any other key unless it says otherwise, but nobody wants a model to invent some, and the text after
each value could then never be dictated. Every reply that obeys the narrowed schema obeys the given one.
"""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any

Schema = dict[str, Any]

_COMBINING = {"anyOf", "oneOf", "$ref"}
_ASKING_FOR_MORE_KEYS = {"additionalProperties", "patternProperties", "minProperties"}


def closed(schema: Schema) -> Schema:
    narrowed = deepcopy(schema)
    parts = list(_parts(narrowed))
    # Where several parts describe one object, each names only some of its keys.
    if any(
        "allOf" in part or (part.keys() & _COMBINING and part.keys() & {"properties", "required"})
        for part in parts
    ):
        return schema
    for part in parts:
        named, required = part.get("properties"), part.get("required", [])
        if isinstance(named, dict) and named and isinstance(required, list):
            all_named = all(isinstance(key, str) and key in named for key in required)
            if all_named and not part.keys() & _ASKING_FOR_MORE_KEYS:
                part["additionalProperties"] = False
    return narrowed


def _parts(schema: object) -> Iterator[Schema]:
    if isinstance(schema, list):
        for item in schema:
            yield from _parts(item)
    elif isinstance(schema, dict):
        yield schema
        for key in ("items", "prefixItems", "anyOf", "oneOf", "additionalProperties"):
            yield from _parts(schema.get(key))
        for key in ("properties", "patternProperties", "$defs", "definitions"):
            if isinstance(named := schema.get(key), dict):
                yield from _parts(list(named.values()))
