"""The items of a conversation, and the messages that they make."""

import json
from collections.abc import Iterable
from itertools import groupby
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, field_validator

from corral.apis.common.encoding import Json
from corral.apis.common.protocol import BlocksRequest, Unsupported, one_text_part
from corral.apis.common.reasoning import unseal
from corral.apis.openai.protocol import ResponseFormat
from corral.apis.responses.tools import FREE_TEXT, flat_name
from corral.config.base import ConfigModel
from corral.core.errors import InvalidRequestError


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


# MERGED: The request's body.


class Format(ResponseFormat):
    name: str | None = None

    @property
    def enforced(self) -> dict[str, Any] | None:
        if self.type == "json_schema" and not self.json_schema and self.schema_ is None:
            raise InvalidRequestError("text.format of type json_schema needs a schema.")
        return super().enforced


class TextConfig(ConfigModel):
    format: Format = Format(type="text")
    verbosity: str | None = None
    """Only OpenAI's own models know it. Any but `medium` gets a warning."""


def _one_user_message(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


Input = Annotated[list[Item], BeforeValidator(_one_user_message, json_schema_input_type=str | list[Item])]


class ResponsesRequest(BlocksRequest):
    unsupported: ClassVar[Unsupported] = BlocksRequest.unsupported | {
        "background": (False,),
        "conversation": (),
        "prompt": (),
        "context_management": ([],),
        "moderation": (),
    }

    input: Input = Field(default_factory=list)
    instructions: str | None = None
    """A system message for this response only: one that continues it does not inherit it."""
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: int | None = Field(default=None, ge=0)
    truncation: Literal["auto", "disabled"] = "disabled"
    """`auto` drops the oldest turns of too long a conversation, and says so in `warning`."""
    tools: tuple[dict[str, Any], ...] = ()
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig()
    continue_final_message: bool = False
    """If the last item is the assistant's, the reply continues it."""
    include: tuple[str, ...] = ()
    metadata: dict[str, Any] = Field(default_factory=dict)
    prompt_cache_key: str | None = None
    """Echoed. The cache finds a prefix without it."""

    @field_validator("include")
    @classmethod
    def _no_logprobs(cls, include: tuple[str, ...]) -> tuple[str, ...]:
        if "message.output_text.logprobs" in include:
            raise ValueError("message.output_text.logprobs is not supported; use /v1/chat/completions")
        return include
