"""Walks a JSON schema and follows its references."""

from collections.abc import Iterable, Iterator
from copy import deepcopy
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

# A keyword holds a subschema or a list of them, or else a map from names to subschemas.
_DESCRIBING = ("items", "prefixItems", "allOf", "anyOf", "oneOf", "additionalProperties", "additionalItems")
_DESCRIBING_MAPS = ("properties", "patternProperties")
_TESTING = (
    "not",
    "if",
    "then",
    "else",
    "contains",
    "propertyNames",
    "unevaluatedItems",
    "unevaluatedProperties",
)
_TESTING_MAPS = ("dependencies", "dependentSchemas")
DEFINITIONS = ("$defs", "definitions")


def children(part: Schema, *, tests: bool = False) -> Iterator[Schema]:
    """Yield a schema's own subschemas. With `tests`, also those that only test a value, such as that of a `not`."""
    found = [part.get(key) for key in _DESCRIBING + (_TESTING if tests else ())]
    for key in _DESCRIBING_MAPS + DEFINITIONS + (_TESTING_MAPS if tests else ()):
        if isinstance(named := part.get(key), dict):
            found += named.values()
    for value in found:
        yield from (one for one in (value if isinstance(value, list) else [value]) if isinstance(one, dict))


def subschemas(schema: object, *, tests: bool = False) -> Iterator[Schema]:
    """Yield a schema and, recursively, its `children`. The caller may change each one before the walk enters it."""
    if isinstance(schema, dict):
        yield schema
        for child in children(schema, tests=tests):
            yield from subschemas(child, tests=tests)


def resolve(root: Schema, reference: object) -> Any:
    """Return the target of a `$ref`, or None unless that is a JSON pointer to a part of `root`."""
    document, *steps = str(reference).split("/")
    target: Any = root if document == "#" else None
    for step in (unquote(step).replace("~1", "/").replace("~0", "~") for step in steps):
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        target = target.get(step) if isinstance(target, dict) else None
    return target


def conjuncts(schema: object, root: Schema) -> Iterator[Schema]:
    """Yield a schema and all that its `$ref` and `allOf` add to it, each once and the nearest first."""
    parts, seen = [schema], set()
    for part in parts:
        if isinstance(part, dict) and id(part) not in seen:
            seen.add(id(part))
            yield part
            members = part.get("allOf")
            parts += [resolve(root, part.get("$ref")), *(members if isinstance(members, list) else [])]


def merge(parts: Iterable[Schema]) -> Schema:
    """Return the keywords of several schemas. Of one that several have, the first is kept."""
    return {key: value for part in reversed(list(parts)) for key, value in part.items()}


def standalone(schema: Any, root: Schema) -> Schema:
    """Return a part of `root` as a schema of its own, which includes all that it refers to."""
    names: dict[str, str] = {}
    copies = [deepcopy(schema)]
    for copy in copies:  # The loop goes on to the targets that it appends.
        for part in subschemas(copy, tests=True):
            for key in DEFINITIONS:
                part.pop(key, None)
            if "$ref" in part:
                reference = str(part["$ref"])
                if reference not in names:
                    names[reference] = str(len(names))
                    copies.append(deepcopy(resolve(root, reference)))
                part["$ref"] = f"#/$defs/{names[reference]}"
    definitions = dict(zip(names.values(), copies[1:], strict=True))
    return {"anyOf": copies[:1]} | ({"$defs": definitions} if definitions else {})
