"""Takes a tool's JSON schema apart, for a grammar that is not JSON's, and loosens one that cannot be enforced."""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any
from urllib.parse import unquote

from corral.engine.schemas import Schema, narrow, parts_of

_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", dict: "object", list: "array"}
_ALL_TYPES = ["string", "number", "boolean", "null", "object", "array"]
_MOST_SHAPES = 256
# Keywords that llguidance lacks, or has only in part.
_HARD = {
    *("not", "if", "then", "else", "contains", "minContains", "maxContains", "uniqueItems", "propertyNames"),
    *("dependencies", "dependentRequired", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties"),
    *("format", "additionalItems", "minProperties", "maxProperties"),
}
_BOUNDS = {
    *("pattern", "patternProperties", "minLength", "maxLength", "minItems", "maxItems", "prefixItems"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}
ASSERTIONS = _HARD - {"format"} | _BOUNDS


def ever_looser(schema: Schema) -> Iterator[Schema]:
    """The schema, and then versions that keep less of it, down to any object."""
    yield schema
    for dropped in (_HARD, _HARD | _BOUNDS):
        looser = deepcopy(schema)
        for part in parts_of(looser):
            for key in dropped & part.keys():
                del part[key]
            if "oneOf" in part:
                part.setdefault("anyOf", part.pop("oneOf"))
        yield looser
    if isinstance(named := schema.get("properties"), dict):
        required = schema["required"] if isinstance(schema.get("required"), list) else []
        yield {"properties": {key: _only_type(value) for key, value in named.items()}, "required": required}
    yield {"type": "object"}


def _only_type(schema: object) -> Schema:
    return (
        {"type": schema["type"]} if isinstance(schema, dict) and schema.get("type") in _TYPES.values() else {}
    )


class Shapes:
    """A shape is a schema of one type, with no reference or alternative at its top.

    The methods raise `ValueError` for what they cannot take apart exactly.
    """

    def __init__(self, parameters: Schema) -> None:
        bare = not (
            parameters.keys() - {"type", "required", "properties", "$schema"} or parameters.get("properties")
        )
        takes_nothing = bare and parameters != {"type": "object"} and not parameters.get("required")
        self.root = narrow({"additionalProperties": False} if takes_nothing else parameters)
        self.objects = self.of(self.root, ["object"])
        if not self.objects:
            raise ValueError("it allows no object")

    def of(self, schema: Any, types: list[str] = _ALL_TYPES) -> list[Schema]:
        shapes = [shape for flat in self._flattened(schema) for shape in _by_type(flat)]
        return [shape for shape in shapes if shape["type"] in types or types is _ALL_TYPES]

    def types_of(self, key: str) -> set[str]:
        """Those that the argument may have."""
        return {shape["type"] for whole in self.objects for shape in self.of(schema_of(whole, key))}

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
        factors = [[one] for one in rest.pop("allOf", [])] + [
            rest.pop(key) for key in ("anyOf", "oneOf") if key in rest
        ]
        if "$ref" in rest:
            factors.append([self._referred_to(rest.pop("$ref"))])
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

    def _referred_to(self, reference: str) -> Any:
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


def _by_type(schema: Schema) -> Iterator[Schema]:
    given = schema.get("type", _ALL_TYPES)
    types = [given] if isinstance(given, str) else given
    if unknown := set(types) - {*_ALL_TYPES, "integer"}:
        raise ValueError(f"{unknown.pop()!r} is no type")
    if not schema.keys() & {"const", "enum"}:
        yield from (schema | {"type": kind} for kind in types)
        return
    for value in [schema["const"]] if "const" in schema else schema["enum"]:
        kind = _TYPES.get(type(value), "null")
        if kind in types or (kind == "integer" and "number" in types):
            yield {"type": kind, "const": value}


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
