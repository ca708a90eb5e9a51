"""The items of a conversation, and the messages that they make."""

import json
from collections.abc import Iterable
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from corral.apis.common.encoding import Json
from corral.apis.common.protocol import one_text_part
from corral.apis.responses.tools import FREE_TEXT, flat_name
from corral.config.base import ConfigModel
from corral.server.sealed import unseal


class Text(ConfigModel):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str


class Refusal(ConfigModel):
    type: Literal["refusal"]
    refusal: str


class Image(ConfigModel):
    type: Literal["input_image"]
    image_url: str


Part = Annotated[Text | Refusal | Image, Field(discriminator="type")]
Content = Annotated[list[Part], BeforeValidator(one_text_part, json_schema_input_type=str | list[Part])]


class Message(ConfigModel):
    type: Literal["message"]
    role: Literal["user", "assistant", "system", "developer"]
    content: Content


class ReasoningItem(ConfigModel):
    type: Literal["reasoning"]
    content: tuple[Text, ...] = ()
    summary: tuple[Text, ...] = ()
    encrypted_content: str = ""

    @property
    def text(self) -> str:
        return _joined(self.content) or unseal(self.encrypted_content) or _joined(self.summary)


class _Call(ConfigModel):
    call_id: str
    name: str
    namespace: str | None = None


class FunctionCall(_Call):
    type: Literal["function_call"]
    arguments: str | dict[str, Any] = "{}"


class CustomCall(_Call):
    type: Literal["custom_tool_call"]
    input: str

    @property
    def arguments(self) -> str:
        return json.dumps({FREE_TEXT: self.input}, ensure_ascii=False)


class Output(ConfigModel):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Content


class MoreTools(ConfigModel):
    type: Literal["additional_tools"]
    tools: list[dict[str, Any]]


class Reference(ConfigModel):
    type: Literal["item_reference"]
    id: str


def _with_type(given: Any) -> Any:
    if isinstance(given, dict) and given.get("type") is None:
        return given | {"type": "item_reference" if "id" in given and "role" not in given else "message"}
    return given


Item = Annotated[
    Message | ReasoningItem | FunctionCall | CustomCall | Output | MoreTools | Reference,
    Field(discriminator="type"),
    BeforeValidator(_with_type),
]


def messages(items: Iterable[Item]) -> list[Json]:
    """The assistant's reasoning, text and calls are separate items, but one turn to a chat template."""
    turns: list[Json] = []
    for assistants, run in groupby(items, _is_assistants):
        neighbours = list(run)
        turns += [_turn(neighbours)] if assistants else filter(None, map(_message, neighbours))
    return turns


def _is_assistants(item: Item) -> bool:
    return isinstance(item, ReasoningItem | _Call) or (isinstance(item, Message) and item.role == "assistant")


def _turn(items: list[Item]) -> Json:
    thoughts = (item.text for item in items if isinstance(item, ReasoningItem))
    return {
        "role": "assistant",
        "content": [part for item in items if isinstance(item, Message) for part in _parts(item.content)],
        "reasoning_content": "\n".join(filter(None, thoughts)),
        "tool_calls": [
            {"id": item.call_id, "name": flat_name(item.name, item.namespace), "arguments": item.arguments}
            for item in items
            if isinstance(item, FunctionCall | CustomCall)
        ],
    }


def _message(item: Item) -> Json | None:
    match item:
        case Message():
            return {"role": item.role, "content": _parts(item.content)}
        case Output():
            return {"role": "tool", "tool_call_id": item.call_id, "content": _parts(item.output)}
    return None


def _parts(content: list[Part]) -> list[Json | str]:
    return [part.text if isinstance(part, Text) else part.model_dump() for part in content]


def _joined(parts: Iterable[Text]) -> str:
    return "\n".join(part.text for part in parts)
