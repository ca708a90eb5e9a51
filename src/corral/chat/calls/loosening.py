"""Agents send schemas that no grammar can hold, and must not be refused for a tool that they may never call."""

import json
from collections.abc import Callable, Iterator
from copy import deepcopy
from typing import Any

from llguidance import LLMatcher

from corral.chat.tools.schema import ASSERTIONS, TYPES
from corral.engine.structured_output.schemas import Schema, narrow, parts_of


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
