"""What the model is told of its tools, where the template says too little or nothing."""

import json
from contextlib import suppress
from typing import Any

from corral.chat.tools.formats import ToolCallFormat
from corral.chat.tools.schema import FAULTS, SchemaWalker
from corral.engine.structured_output.schemas import Schema, parts_of

_LISTING = """You can call these functions:

{functions}

To call one, write this, and wait for its result:

{example}"""


def listing(tools: list[dict[str, Any]], form: ToolCallFormat) -> str:
    functions = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    return _LISTING.format(
        functions=functions, example=form.write([("function_name", {"parameter": "value"})])
    )


def spelled_out(tool: dict[str, Any]) -> dict[str, Any]:
    """For a template that prints little but each argument's type and description: the rest goes into the latter."""
    parameters = tool["function"]["parameters"]
    with suppress(*FAULTS):  # The template then shows what it can.
        shapes = SchemaWalker(parameters)
        properties = {key: _argument(schema, shapes) for key, schema in parameters["properties"].items()}
        return tool | {"function": tool["function"] | {"parameters": parameters | {"properties": properties}}}
    return tool


def _argument(schema: Any, shapes: SchemaWalker) -> Any:
    if not any(part.keys() & {"$ref", "anyOf", "oneOf", "allOf", "properties"} for part in parts_of(schema)):
        return schema
    exact = json.dumps(_inlined(schema, shapes, within=()), ensure_ascii=False, separators=(",", ":"))
    kind = next(
        shape["type"] for shape in [*shapes.of(schema), {"type": "string"}] if shape["type"] != "null"
    )
    return {"type": kind, "description": f"{schema.get('description', '')} JSON schema: {exact}".strip()}


def _inlined(node: Any, shapes: SchemaWalker, within: tuple[str, ...]) -> Any:
    """References are followed as deep as a reader needs, which also ends a recursion."""
    if isinstance(node, list):
        return [_inlined(item, shapes, within) for item in node]
    if not isinstance(node, dict):
        return node
    if isinstance(reference := node.get("$ref"), str) and reference not in within and len(within) < 3:
        rest: Schema = {key: value for key, value in node.items() if key != "$ref"}
        return _inlined(shapes.referred_to(reference) | rest, shapes, (*within, reference))
    return {key: _inlined(value, shapes, within) for key, value in node.items()}
