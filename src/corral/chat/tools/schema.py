"""Takes a tool's JSON schema apart, for a grammar that llguidance cannot write from it."""

import json
from collections.abc import Callable, Iterator
from copy import deepcopy
from typing import Any
from urllib.parse import unquote

from llguidance import LLMatcher

from corral.engine.structured_output.schemas import Schema, narrow, parts_of

TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", dict: "object", list: "array"}
FAULTS = (ValueError, TypeError, LookupError, AttributeError, RecursionError)
"""What comes of a schema that is wrong, or that cannot be taken apart exactly."""

_ALL_TYPES = ["string", "number", "boolean", "null", "object", "array"]
_MOST_SHAPES = 256
_NUMERIC = "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf"
# By the type that they bear on: the keywords beyond a value's structure.
_ASSERTIONS = {
    "": "not if then else",
    "string": "pattern minLength maxLength",
    "number": _NUMERIC,
    "integer": _NUMERIC,
    "array": "minItems maxItems prefixItems additionalItems unevaluatedItems uniqueItems "
    "contains minContains maxContains",
    "object": "minProperties maxProperties patternProperties unevaluatedProperties propertyNames "
    "dependencies dependentRequired dependentSchemas",
}
ASSERTIONS = frozenset(" ".join(_ASSERTIONS.values()).split())


class SchemaWalker:
    """A shape is a schema of one type, with no reference or alternative at its top."""

    def __init__(self, parameters: Schema) -> None:
        bare = not (
            parameters.keys() - {"type", "required", "properties", "$schema"} or parameters.get("properties")
        )
        takes_nothing = bare and parameters != {"type": "object"} and not parameters.get("required")
        self.root = narrow({"additionalProperties": False} if takes_nothing else parameters)
        self.objects = [shape for shape in self.of(self.root) if shape["type"] == "object"]
        if not self.objects:
            raise ValueError("it allows no object")

    def of(self, schema: Any) -> list[Schema]:
        return [shape for flat in self._flattened(schema) for shape in _by_type(flat)]

    def of_argument(self, key: str) -> list[Schema]:
        return [shape for whole in self.objects for shape in self.of(schema_of(whole, key))]

    def standalone(self, schema: Any) -> Schema:
        """A part of the root, with all that it refers to."""
        whole: Schema = {"anyOf": [deepcopy(schema)]}
        if any("$ref" in part for part in parts_of(schema)):
            whole["$defs"] = {
                "root": {key: deepcopy(value) for key, value in self.root.items() if key != "$id"}
            }
            for part in parts_of(whole):
                if "$ref" in part:
                    part["$ref"] = str(part["$ref"]).replace("#", "#/$defs/root", 1)
        return whole

    def _flattened(self, schema: Any) -> list[Schema]:
        if isinstance(schema, bool):
            return [{}] if schema else []
        if not isinstance(schema, dict):
            raise ValueError(f"{schema!r} is no schema")
        rest = dict(schema)
        factors = [[one] for one in rest.pop("allOf", [])]
        factors += [rest.pop(key) for key in ("anyOf", "oneOf") if key in rest]
        if "$ref" in rest:
            factors.append([self.referred_to(rest.pop("$ref"))])
        flat = [rest]
        for alternatives in factors:
            flat = [
                _both(one, other)
                for one in flat
                for option in alternatives
                for other in self._flattened(option)
            ]
            if len(flat) > _MOST_SHAPES:
                raise ValueError("it has too many alternatives")
        return flat

    def referred_to(self, reference: str) -> Any:
        target: Any = self.root
        opening, *steps = reference.split("/")
        for step in (unquote(step).replace("~1", "/").replace("~0", "~") for step in steps):
            target = target[int(step)] if isinstance(target, list) else target.get(step)
            if target is None:
                break
        if opening != "#" or target is None:
            raise ValueError(f"{reference} is not in it")
        return target


def schema_of(whole: Schema, key: str) -> Any:
    return whole.get("properties", {}).get(key, whole.get("additionalProperties", True))


def is_open(shape: Schema) -> bool:
    """Whether an object takes keys that it does not name. Unless it says so, one that names any does not."""
    return shape.get("additionalProperties", not shape.get("properties")) is not False


def assertions_of(shape: Schema) -> set[str]:
    return shape.keys() & f"{_ASSERTIONS['']} {_ASSERTIONS.get(shape['type'], '')}".split()


def _by_type(schema: Schema) -> Iterator[Schema]:
    given = schema.get("type", _ALL_TYPES)
    types = [given] if isinstance(given, str) else given
    if unknown := set(types) - {*_ALL_TYPES, "integer"}:
        raise ValueError(f"{unknown.pop()!r} is no type")
    if not schema.keys() & {"const", "enum"}:
        yield from (schema | {"type": kind} for kind in types)
        return
    by_kind: dict[str, list[Any]] = {}
    for value in [schema["const"]] if "const" in schema else schema["enum"]:
        by_kind.setdefault(TYPES.get(type(value), "null"), []).append(value)
    allowed = {*types, "integer"} if "number" in types else types
    yield from ({"type": kind, "enum": values} for kind, values in by_kind.items() if kind in allowed)


def _both(one: Schema, other: Schema) -> Schema:
    both = one | other
    for key in one.keys() & other.keys():
        if key == "required":
            both[key] = list(dict.fromkeys([*one[key], *other[key]]))
        elif key == "properties":
            shared = {
                name: {"allOf": [one[key][name], other[key][name]]}
                for name in one[key].keys() & other[key].keys()
            }
            both[key] = one[key] | other[key] | shared
        elif key == "type":
            ours, theirs = ([given] if isinstance(given, str) else given for given in (one[key], other[key]))
            both[key] = [kind for kind in ours if kind in theirs]
        elif one[key] != other[key] and key in {*ASSERTIONS, "items", "enum", "const"}:
            raise ValueError(f"it gives one value's {key} twice")
    return both


# MERGED: Agents send schemas that no grammar can hold, and must not be refused for a tool that they may never call.


def ever_looser(schema: Schema) -> Iterator[tuple[Schema, set[str]]]:
    """The schema, and then versions that keep less of it, down to any object. With each, what it leaves out."""
    yield schema, set()
    yield _without(schema, _is_unsupported)
    yield _without(schema, lambda key, value: True)
    if isinstance(named := schema.get("properties"), dict):
        required = schema["required"] if isinstance(schema.get("required"), list) else []
        properties = {key: _only_type(value) for key, value in named.items()}
        yield {"properties": properties, "required": required}, {"all but its arguments' names and types"}
    yield {"type": "object"}, {"all of it"}


def _without(schema: Schema, drops: Callable[[str, Any], bool]) -> tuple[Schema, set[str]]:
    looser, dropped = deepcopy(schema), set()
    for part in parts_of(looser):
        for key in [key for key in part if key in {*ASSERTIONS, "format", "oneOf"} and drops(key, part[key])]:
            value = part.pop(key)
            dropped.add(key)
            if key == "oneOf":
                part.setdefault("anyOf", value)
    return looser, dropped


def _is_unsupported(key: str, value: Any) -> bool:
    return bool(
        LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(json.dumps(narrow({key: value}))))
    )


def _only_type(schema: object) -> Schema:
    return (
        {"type": schema["type"]} if isinstance(schema, dict) and schema.get("type") in TYPES.values() else {}
    )
