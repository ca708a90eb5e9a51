"""Describes tools to the model where its chat template says too little about them, or nothing."""

import json
from contextlib import suppress
from copy import deepcopy
from typing import Any

from corral.chat.tools.formats import ToolCallFormat
from corral.chat.tools.schema import SCHEMA_ERRORS, SchemaWalker
from corral.engine.structured_output.schemas import Schema, subschemas

_TOOL_PROMPT = """You can call these functions:

{functions}

To call one, write this, and wait for its result:

{example}"""
# References are followed as deep as a reader needs.
_MAX_REFERENCE_DEPTH = 3


def describe_tools(tools: list[dict[str, Any]], tool_format: ToolCallFormat) -> str:
    """Return the text for a system message that lists the tools and shows how to call one."""
    functions = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = tool_format.write([("function_name", {"parameter": "value"})])
    return _TOOL_PROMPT.format(functions=functions, example=example)


def inline_schemas(tool: dict[str, Any]) -> dict[str, Any]:
    """Return a tool with the JSON schema of each complex argument written into that argument's description.

    This serves a template that prints little more than each argument's type and description.
    """
    parameters = tool["function"]["parameters"]
    with suppress(*SCHEMA_ERRORS):  # The template then shows what it can of the original.
        walker = SchemaWalker(parameters)
        properties = {key: _flat_argument(schema, walker) for key, schema in parameters["properties"].items()}
        return tool | {"function": tool["function"] | {"parameters": parameters | {"properties": properties}}}
    return tool


def rename_arguments(tool: dict[str, Any], new_names: dict[str, str]) -> dict[str, Any]:
    """Return a tool whose arguments, at any depth, are renamed as in `new_names`."""
    tool = deepcopy(tool)
    for schema in [*subschemas(tool["function"]["parameters"])]:
        if isinstance(properties := schema.get("properties"), dict):
            schema["properties"] = {new_names.get(name, name): value for name, value in properties.items()}
        if isinstance(required := schema.get("required"), list):
            schema["required"] = [new_names.get(str(name), name) for name in required]
    return tool


def _flat_argument(schema: Any, walker: SchemaWalker) -> Any:
    """Reduce an argument's schema to a type and a description, unless it is simple already."""
    if not any(
        part.keys() & {"$ref", "anyOf", "oneOf", "allOf", "properties"} for part in subschemas(schema)
    ):
        return schema
    text = json.dumps(
        _inline_references(schema, walker, followed=()), ensure_ascii=False, separators=(",", ":")
    )
    types = (variant["type"] for variant in walker.variants(schema) if variant["type"] != "null")
    description = f"{schema.get('description', '')} JSON schema: {text}".strip()
    return {"type": next(types, "string"), "description": description}


def _inline_references(node: Any, walker: SchemaWalker, followed: tuple[str, ...]) -> Any:
    """Replace each `$ref` by its target. `followed` has the references around `node`, so recursive ones end."""
    if isinstance(node, list):
        return [_inline_references(item, walker, followed) for item in node]
    if not isinstance(node, dict):
        return node
    reference = node.get("$ref")
    if isinstance(reference, str) and reference not in followed and len(followed) < _MAX_REFERENCE_DEPTH:
        rest: Schema = {key: value for key, value in node.items() if key != "$ref"}
        return _inline_references(walker.resolve(reference) | rest, walker, (*followed, reference))
    return {key: _inline_references(value, walker, followed) for key, value in node.items()}
