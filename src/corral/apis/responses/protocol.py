"""The request type of the Responses API, and the items that make up its conversation."""

import json
from collections.abc import Iterable
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, field_validator

from corral.apis.common.encoding import Json
from corral.apis.common.history import Foreign, foreign_unless
from corral.apis.common.protocol import BlocksRequest, Unsupported, wrap_text_part
from corral.apis.common.reasoning import decode_reasoning
from corral.apis.openai.protocol import ResponseFormat
from corral.apis.responses.tools import CUSTOM_TOOL_ARGUMENT
from corral.config.base import ConfigModel
from corral.core.errors import InvalidRequestError


class Text(ConfigModel):
    """A content part that holds text."""

    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str

    def parts(self) -> list[str | Json]:
        return [self.text]


class Refusal(ConfigModel):
    """A content part in which the assistant declined to answer."""

    type: Literal["refusal"]
    refusal: str

    def parts(self) -> list[str | Json]:
        return [self.refusal]


class Image(ConfigModel):
    """A content part that holds an image's URL."""

    type: Literal["input_image"]
    image_url: str | None = None
    """An image that was uploaded to OpenAI has none."""

    def parts(self) -> list[str | Json]:
        return [{"image": self.image_url} if self.image_url else {"unsupported": "file"}]


class Attachment(ConfigModel):
    """A content part that holds a file, a sound or a video."""

    type: Literal["input_file", "input_audio", "input_video"]

    def parts(self) -> list[str | Json]:
        return [{"unsupported": self.type}]


_AnyPart = Text | Refusal | Image | Attachment | Foreign
Part = Annotated[_AnyPart, Field(discriminator="type"), BeforeValidator(foreign_unless(_AnyPart))]
Content = Annotated[list[Part], BeforeValidator(wrap_text_part, json_schema_input_type=str | list[Part])]


class Message(ConfigModel):
    """An item that holds one message."""

    type: Literal["message"]
    role: Literal["user", "assistant", "system", "developer"]
    content: Content

    def parts(self) -> list[str | Json]:
        return [one for part in self.content for one in part.parts()]


class ReasoningItem(ConfigModel):
    """An item that holds the assistant's reasoning in an earlier turn."""

    type: Literal["reasoning"]
    content: tuple[Text, ...] = ()
    summary: tuple[Text, ...] = ()
    encrypted_content: str = ""

    @property
    def text(self) -> str:
        """The reasoning, from the first of `content`, `encrypted_content` and `summary` that has any."""
        return (
            _join_texts(self.content) or decode_reasoning(self.encrypted_content) or _join_texts(self.summary)
        )


class CallItem(ConfigModel):
    """An item that holds a tool call from an earlier turn."""

    call_id: str
    name: str
    namespace: str | None = None


class FunctionCall(CallItem):
    """A call of a function tool, whose arguments are JSON."""

    type: Literal["function_call"]
    arguments: str | dict[str, Any] = "{}"


class CustomCall(CallItem):
    """A call of a custom tool, whose input is free text."""

    type: Literal["custom_tool_call"]
    input: str

    @property
    def arguments(self) -> str:
        """The input as the JSON arguments of the function that stands for the tool."""
        return json.dumps({CUSTOM_TOOL_ARGUMENT: self.input}, ensure_ascii=False)


class CallOutput(ConfigModel):
    """An item that holds the result of a tool call."""

    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str | None = None
    output: Content


class AdditionalTools(ConfigModel):
    """An item that offers the model more tools."""

    type: Literal["additional_tools", "tool_search_output"]
    tools: list[dict[str, Any]]


class ItemReference(ConfigModel):
    """An item that stands for an output item of a stored response."""

    type: Literal["item_reference"]
    id: str


def _infer_type(given: Any) -> Any:
    """Fill in an item's `type`, which a message or a reference may leave out."""
    if isinstance(given, dict) and given.get("type") is None:
        return given | {"type": "item_reference" if "id" in given and "role" not in given else "message"}
    return given


_AnyItem = (
    Message
    | ReasoningItem
    | FunctionCall
    | CustomCall
    | CallOutput
    | AdditionalTools
    | ItemReference
    | Foreign
)
Item = Annotated[
    _AnyItem,
    Field(discriminator="type"),
    BeforeValidator(foreign_unless(_AnyItem)),
    BeforeValidator(_infer_type),
]


class Format(ResponseFormat):
    """The structured output that a request asks for in `text.format`."""

    name: str | None = None

    @property
    def enforced_schema(self) -> dict[str, Any] | None:
        if self.type == "json_schema" and not self.json_schema and self.schema_ is None:
            raise InvalidRequestError("text.format of type json_schema needs a schema.")
        return super().enforced_schema


class TextConfig(ConfigModel):
    """The `text` object of a request."""

    format: Format = Format(type="text")
    verbosity: str | None = None
    """A setting that only OpenAI's own models follow. Any value but `medium` gets a warning."""


def _wrap_user_message(given: Any) -> Any:
    """Read a string as one user message, where a list of items is expected."""
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


Input = Annotated[list[Item], BeforeValidator(_wrap_user_message, json_schema_input_type=str | list[Item])]


class ResponsesRequest(BlocksRequest):
    """A request to /v1/responses."""

    unsupported: ClassVar[Unsupported] = BlocksRequest.unsupported | {
        "background": (False,),
        "conversation": (),
        "prompt": (),
        "context_management": ([],),
        "moderation": (),
    }

    input: Input = Field(default_factory=list)
    instructions: str | None = None
    """A system message for this response only. A later response that continues it does not inherit the message."""
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: int | None = Field(default=None, ge=0)
    truncation: Literal["auto", "disabled"] = "disabled"
    """With `auto`, a conversation that is too long loses its oldest turns, and `warning` says so."""
    tools: tuple[dict[str, Any], ...] = ()
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig()
    continue_final_message: bool = False
    """If the last item is the assistant's, the reply continues it."""
    include: tuple[str, ...] = ()
    metadata: dict[str, Any] = Field(default_factory=dict)
    prompt_cache_key: str | None = None
    """A key that is only echoed in the response. The prefix cache needs no key."""

    @field_validator("include")
    @classmethod
    def _refuse_logprobs(cls, include: tuple[str, ...]) -> tuple[str, ...]:
        if "message.output_text.logprobs" in include:
            raise ValueError("message.output_text.logprobs is not supported; use /v1/chat/completions")
        return include

    @property
    def names_stored_input(self) -> bool:
        return bool(self.previous_response_id) or any(isinstance(item, ItemReference) for item in self.input)


def _join_texts(parts: Iterable[Text]) -> str:
    return "\n".join(part.text for part in parts)
