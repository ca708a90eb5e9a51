"""Takes a tool's JSON schema apart, for the grammars that llguidance cannot derive from it, and relaxes it if needed.

A *variant* is a schema of exactly one type, with no `$ref`, `anyOf`, `oneOf` or `allOf` at its top level. Only a
string with several patterns keeps an `allOf`, of all but one of them.
"""

from collections.abc import Callable, Iterator
from copy import deepcopy
from typing import Any

from corral.core.cancellation import check_cancelled
from corral.engine.structured_output.narrowing import narrow
from corral.engine.structured_output.relaxation import (
    ASSERTIONS,
    ASSERTIONS_BY_TYPE,
    GENERAL_ASSERTIONS,
    without,
    without_unsupported,
)
from corral.engine.structured_output.schemas import Schema, resolve, standalone, subschemas
from corral.engine.structured_output.validation import Validator

SCHEMA_ERRORS = (ValueError, TypeError, LookupError, AttributeError, RecursionError)
"""The exceptions that come of a schema that is invalid, or that cannot be taken apart exactly."""

_JSON_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", dict: "object", list: "array"}
_ALL_TYPES = ["string", "number", "boolean", "null", "object", "array"]
_MAX_VARIANTS = 256
_ONE_OF = frozenset({"oneOf"})
_ALL_ASSERTIONS = ASSERTIONS | _ONE_OF | {"format"}


class SchemaWalker:
    """Resolves the references in a tool's `parameters`, and splits any part of them into variants."""

    def __init__(self, parameters: Schema) -> None:
        # A tool that declares no arguments takes none, but exactly {"type": "object"} means any object.
        other_keywords = parameters.keys() - {"type", "required", "properties", "$schema"}
        declares_nothing = not (other_keywords or parameters.get("properties") or parameters.get("required"))
        takes_nothing = declares_nothing and parameters != {"type": "object"}
        self._root = narrow({"additionalProperties": False} if takes_nothing else parameters)
        self.root_variants = [variant for variant in self.variants(self._root) if variant["type"] == "object"]
        """The variants of the whole set of arguments, each of which is an object."""
        if not self.root_variants:
            raise ValueError("it allows no object")

    def variants(self, schema: Any) -> list[Schema]:
        """Split a part of the schema into variants."""
        return [variant for flat in self._flatten(schema) for variant in _split_by_type(flat)]

    def argument_variants(self, key: str) -> list[Schema]:
        """Return the variants of one argument's value."""
        return [
            variant for root in self.root_variants for variant in self.variants(property_schema(root, key))
        ]

    def standalone(self, schema: Any) -> Schema:
        """Return a part of the schema as a schema of its own, which includes all that it refers to."""
        return standalone(schema, self._root)

    def resolve(self, reference: str) -> Any:
        """Return the target of a `$ref`. Raises ValueError unless that is a JSON pointer into this schema."""
        if (target := resolve(self._root, reference)) is None:
            raise ValueError(f"{reference} is not in it")
        return target

    def _flatten(self, schema: Any) -> list[Schema]:
        """Multiply out a schema's `$ref`, `allOf`, `anyOf` and `oneOf`, into a list of alternatives without them."""
        if isinstance(schema, bool):
            return [{}] if schema else []
        if not isinstance(schema, dict):
            raise ValueError(f"{schema!r} is no schema")
        required = schema.get("required", [])
        if not (isinstance(required, list) and all(isinstance(key, str) for key in required)):
            raise ValueError(f"{required!r} is no list of keys")
        rest = dict(schema)
        # A value must match one alternative of each factor.
        factors = [[member] for member in rest.pop("allOf", [])]
        factors += [rest.pop(key) for key in ("anyOf", "oneOf") if key in rest]
        if "$ref" in rest:
            factors.append([self.resolve(rest.pop("$ref"))])
        flat = [rest]
        for alternatives in factors:
            flat = [
                _intersect(left, right)
                for left in flat
                for alternative in alternatives
                for right in self._flatten(alternative)
            ]
            if len(flat) > _MAX_VARIANTS:
                raise ValueError("it has too many alternatives")
        return flat


def property_schema(variant: Schema, key: str) -> Any:
    """Return the schema of the value that an object has under `key`."""
    return variant.get("properties", {}).get(key, variant.get("additionalProperties", True))


def allows_other_keys(variant: Schema) -> bool:
    """Whether an object takes keys that it does not name. By default, only an object that names none does."""
    return variant.get("additionalProperties", not variant.get("properties")) is not False


def assertions_of(variant: Schema) -> set[str]:
    """Return the assertion keywords that a variant has and that apply to its type."""
    return variant.keys() & f"{GENERAL_ASSERTIONS} {ASSERTIONS_BY_TYPE.get(variant['type'], '')}".split()


def relaxed_schemas(
    schema: Schema, validator: Validator, works: Callable[[Schema], bool]
) -> Iterator[tuple[Schema, set[str]]]:
    """Yield the schema and then ever looser versions of it, down to any object, each with what it leaves out.

    Agents send schemas that no grammar can enforce, and must not be refused over a tool that they may never call.
    `works` says whether a schema compiles, so that an argument loses nothing through the fault of another.
    """
    yield schema, set()
    schema, dropped = without_unsupported(validator.repaired if validator.broken else schema)
    dropped |= validator.broken
    yield schema, dropped
    schema, more = _with_working_leaves(schema, works)
    dropped = dropped | more
    yield schema, dropped
    if isinstance(named := schema.get("properties"), dict):
        arguments = {key: _strictest_argument(value, schema, works) for key, value in named.items()}
        dropped = dropped.union(*(keywords for _, keywords in arguments.values()))
        schema = schema | {"properties": {key: version for key, (version, _) in arguments.items()}}
        yield schema, dropped
        required = schema["required"] if isinstance(schema.get("required"), list) else []
        kept = {key: schema[key] for key in schema.keys() & {"properties", "$defs"}}
        yield kept | {"required": required}, dropped | {"the rules across its arguments"}
    for keywords in (_ONE_OF, _ALL_ASSERTIONS):
        looser, more = without(schema, keywords)
        yield looser, dropped | more
    yield {"type": "object"}, {"all of it"}


def _split_by_type(schema: Schema) -> Iterator[Schema]:
    """Yield a variant for each type that a flattened schema allows. A `const` becomes an `enum`."""
    types = _type_list(schema.get("type", _ALL_TYPES))
    if unknown := set(types) - {*_ALL_TYPES, "integer"}:
        raise ValueError(f"{unknown.pop()!r} is no type")
    if not schema.keys() & {"const", "enum"}:
        yield from (schema | {"type": json_type} for json_type in types)
        return
    values_by_type: dict[str, list[Any]] = {}
    for value in [schema["const"]] if "const" in schema else schema["enum"]:
        values_by_type.setdefault(_JSON_TYPES.get(type(value), "null"), []).append(value)
    allowed = {*types, "integer"} if "number" in types else types
    for json_type, values in values_by_type.items():
        if json_type in allowed:
            yield {"type": json_type, "enum": values}


def _type_list(types: str | list[str]) -> list[str]:
    return [types] if isinstance(types, str) else types


def _intersect(left: Schema, right: Schema) -> Schema:
    """Return the schema of the values that match both. Raises ValueError if they give one restriction differently."""
    merged = left | right
    for key in left.keys() & right.keys():
        if key == "required":
            merged[key] = list(dict.fromkeys([*left[key], *right[key]]))
        elif key == "properties":
            shared = {
                name: {"allOf": [left[key][name], right[key][name]]}
                for name in left[key].keys() & right[key].keys()
            }
            merged[key] = left[key] | right[key] | shared
        elif key == "pattern" and left[key] != right[key]:
            merged["allOf"] = [*left.get("allOf", []), {key: left[key]}]
        elif key == "type":
            merged[key] = [name for name in _type_list(left[key]) if name in _type_list(right[key])]
        elif left[key] != right[key] and key in {*ASSERTIONS, "items", "enum", "const"}:
            raise ValueError(f"it gives one value's {key} twice")
    return merged


def _with_working_leaves(schema: Schema, works: Callable[[Schema], bool]) -> tuple[Schema, set[str]]:
    """Return a copy in which each innermost property works by itself, at any depth, and what that leaves out."""
    relaxed, dropped = deepcopy(schema), set()
    for part in subschemas(relaxed):
        named = part["properties"] if isinstance(part.get("properties"), dict) else {}
        for key, value in named.items():
            if not any(inner.keys() & {"properties", "$ref"} for inner in subschemas(value)):
                named[key], keywords = _strictest_argument(value, relaxed, works)
                dropped |= keywords
    return relaxed, dropped


def _strictest_argument(argument: Any, root: Schema, works: Callable[[Schema], bool]) -> tuple[Any, set[str]]:
    """Return the strictest version of one argument's schema that works by itself, and what that leaves out."""
    check_cancelled()
    versions: list[tuple[Any, set[str]]] = [(argument, set())]
    if isinstance(argument, dict):
        versions += [without(argument, _ONE_OF), without(argument, _ALL_ASSERTIONS)]
    for version, dropped in versions:
        alone = standalone(version, root)
        if works({"properties": {"value": {"anyOf": alone.pop("anyOf")}}, "required": ["value"]} | alone):
            return version, dropped
    return _type_only(argument), {"all but an argument's type"}


def _type_only(schema: object) -> Schema:
    if isinstance(schema, dict) and schema.get("type") in _JSON_TYPES.values():
        return {"type": schema["type"]}
    return {}
