"""The blocks of a conversation, and the messages that they make."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from corral.apis.common.encoding import Json
from corral.apis.common.protocol import BlocksRequest, Unsupported, one_text_part
from corral.apis.common.reasoning import unseal
from corral.config.base import ConfigModel
from corral.config.chat import Effort

Part = str | Json


class Text(ConfigModel):
    type: Literal["text"]
    text: str

    def parts(self) -> list[Part]:
        return [self.text]


class Base64(ConfigModel):
    type: Literal["base64"]
    media_type: str
    data: str

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.data}"


class Url(ConfigModel):
    type: Literal["url"]
    url: str


class Image(ConfigModel):
    type: Literal["image"]
    source: Base64 | Url = Field(discriminator="type")

    def parts(self) -> list[Part]:
        return [{"image": self.source.url}]


class PlainText(ConfigModel):
    type: Literal["text"]
    data: str


class Blocks(ConfigModel):
    type: Literal["content"]
    content: Annotated[
        list[Annotated[Text | Image, Field(discriminator="type")]], BeforeValidator(one_text_part)
    ]


class Document(ConfigModel):
    type: Literal["document"]
    source: PlainText | Blocks = Field(discriminator="type")
    title: str = ""
    context: str = ""

    @model_validator(mode="before")
    @classmethod
    def _no_pdf(cls, given: Any) -> Any:
        match given:
            case {"source": {"type": "base64" | "url" | "file"}}:
                raise ValueError("a PDF is not supported; send its text, or its pages as images")
        return given

    def parts(self) -> list[Part]:
        body = [self.source.data] if isinstance(self.source, PlainText) else _parts(self.source.content)
        return [*filter(None, (self.title, self.context)), *body]


class SearchResult(ConfigModel):
    type: Literal["search_result"]
    title: str
    source: str
    content: list[Text]

    def parts(self) -> list[Part]:
        return [f"{self.title} ({self.source})", *_parts(self.content)]


class ToolReference(ConfigModel):
    """What a client's own tool search found. Every tool is offered anyway, deferred or not."""

    type: Literal["tool_reference"]
    tool_name: str

    def parts(self) -> list[Part]:
        return [f"The tool {self.tool_name} is available."]


Shown = Text | Image | Document | SearchResult | ToolReference


class Thinking(ConfigModel):
    type: Literal["thinking", "redacted_thinking"]
    """Only Anthropic can read a redacted one, which so adds nothing."""
    thinking: str = ""
    signature: str = ""


class ToolUse(ConfigModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Any = None


class ToolResult(ConfigModel):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[
        tuple[Annotated[Shown, Field(discriminator="type")], ...], BeforeValidator(one_text_part)
    ] = ()
    is_error: bool = False

    @property
    def message(self) -> Json:
        """Chat templates have no place for `is_error`, so the text says it."""
        parts = ["Error:"] * self.is_error + _parts(self.content)
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": parts}


class NamedTool(ConfigModel):
    type: Literal["tool_reference"]
    name: str


class DefinedTool(ConfigModel):
    type: Literal["tool_definition"]
    definition: dict[str, Any]

    @property
    def name(self) -> str:
        return str(self.definition.get("name"))


class ToolChange(ConfigModel):
    type: Literal["tool_addition", "tool_removal"]
    tool: NamedTool | DefinedTool = Field(discriminator="type")


Block = Annotated[Shown | Thinking | ToolUse | ToolResult | ToolChange, Field(discriminator="type")]


class Effortful(ConfigModel):
    effort: Effort | None = None


class Turn(ConfigModel):
    role: Literal["user", "assistant", "system"]
    content: Annotated[
        list[Block], BeforeValidator(one_text_part, json_schema_input_type=str | list[Block])
    ] = Field(default_factory=list)
    clear_at: Literal["never", "next_user_message"] = "never"
    output_config: Effortful = Effortful()

    @model_validator(mode="after")
    def _blocks_suit_the_role(self) -> Self:
        if self.role != "system" and "content" not in self.model_fields_set:
            raise ValueError("content is missing")
        misplaced = ToolResult if self.role == "assistant" else ToolUse | Thinking
        for block in self.content:
            if isinstance(block, misplaced):
                raise ValueError(f"a {block.type} block cannot be in a message of the role {self.role}")
        return self


def tools(declared: Iterable[Json], turns: Iterable[Turn]) -> list[Json]:
    """The request's tools, with the changes that its messages make."""
    changes = [block for turn in turns for block in turn.content if isinstance(block, ToolChange)]
    defined = {
        change.tool.name: change.tool.definition for change in changes if isinstance(change.tool, DefinedTool)
    }
    removed = {change.tool.name: change.type == "tool_removal" for change in changes}
    known = [*(tool for tool in declared if str(tool.get("name")) not in defined), *defined.values()]
    return [tool for tool in known if not removed.get(str(tool.get("name")))]


def messages(turns: Sequence[Turn]) -> Iterator[Json]:
    """Neighbours of one role are one turn, as Anthropic has it. A tool's result is a message of its own."""
    last_user = max((index for index, turn in enumerate(turns) if turn.role == "user"), default=0)
    shown = (turn for index, turn in enumerate(turns) if turn.clear_at == "never" or index >= last_user)
    for role, run in groupby(shown, lambda turn: turn.role):
        blocks = [block for turn in run for block in turn.content]
        if role == "assistant":
            yield _assistants(blocks)
            continue
        results = [block.message for block in blocks if isinstance(block, ToolResult)]
        yield from results
        if (parts := _parts(blocks)) or (role == "user" and not results):
            yield {"role": role, "content": parts}


def _assistants(blocks: list[Block]) -> Json:
    thoughts = (block.thinking or unseal(block.signature) for block in blocks if isinstance(block, Thinking))
    return {
        "role": "assistant",
        "content": _parts(blocks),
        "reasoning_content": "\n".join(filter(None, thoughts)),
        "tool_calls": [
            {"id": block.id, "name": block.name, "arguments": block.input}
            for block in blocks
            if isinstance(block, ToolUse)
        ],
    }


def _parts(blocks: Iterable[Block]) -> list[Part]:
    return [part for block in blocks if isinstance(block, Shown) for part in block.parts()]


# MERGED: The request's body.


class ToolChoice(ConfigModel):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _a_tool_is_named(self) -> Self:
        if self.type == "tool" and not self.name:
            raise ValueError("the type tool needs a name")
        return self


class Format(ConfigModel):
    type: Literal["json_schema"]
    schema_: dict[str, Any] = Field(alias="schema")


class OutputConfig(Effortful):
    format: Format | None = None


class ContextManagement(ConfigModel):
    edits: tuple[dict[str, Any], ...] = ()
    """None is made. One that would remove something gets a warning."""


class MessagesRequest(BlocksRequest):
    unsupported: ClassVar[Unsupported] = BlocksRequest.unsupported | {"mcp_servers": ([],), "container": ()}

    messages: list[Turn] = Field(min_length=1)
    system: Annotated[
        tuple[Text, ...], BeforeValidator(one_text_part, json_schema_input_type=str | list[Text])
    ] = ()
    tools: tuple[dict[str, Any], ...] = ()
    tool_choice: ToolChoice = ToolChoice()
    output_config: OutputConfig = OutputConfig()
    output_format: Format | None = None
    """The older place of `output_config.format`."""
    context_management: ContextManagement = ContextManagement()
