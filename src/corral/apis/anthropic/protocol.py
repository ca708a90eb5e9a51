"""The request type of the Messages API, and the blocks that make up its messages."""

from collections.abc import Iterable
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from corral.apis.common.encoding import Json
from corral.apis.common.history import Foreign, foreign_unless
from corral.apis.common.protocol import BlocksRequest, Unsupported, wrap_text_part
from corral.client.inputs import tool_reference
from corral.config.base import ConfigModel
from corral.config.chat import Effort

Part = str | Json
"""One part of the content of Corral's chat message: text, an image, or a part that no model takes."""


class Text(ConfigModel):
    """A block of text."""

    type: Literal["text"]
    text: str

    def parts(self) -> list[Part]:
        return [self.text]


class Base64(ConfigModel):
    """The source of an image or a PDF that is sent inline."""

    type: Literal["base64"]
    media_type: str
    data: str

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.data}"


class Url(ConfigModel):
    """The source of an image or a PDF that is given by its URL."""

    type: Literal["url"]
    url: str


class StoredFile(ConfigModel):
    """The source of an image or a document that was uploaded to Anthropic."""

    type: Literal["file"]


class Image(ConfigModel):
    """A block that holds an image."""

    type: Literal["image"]
    source: Base64 | Url | StoredFile = Field(discriminator="type")

    def parts(self) -> list[Part]:
        return [
            {"unsupported": "file"} if isinstance(self.source, StoredFile) else {"image": self.source.url}
        ]


class PlainText(ConfigModel):
    """The source of a document that is plain text."""

    type: Literal["text"]
    data: str


class Blocks(ConfigModel):
    """The source of a document that is made of text and image blocks."""

    type: Literal["content"]
    content: Annotated[
        list[Annotated[Text | Image, Field(discriminator="type")]], BeforeValidator(wrap_text_part)
    ]


class Document(ConfigModel):
    """A block that holds a document. The model sees its title, its context and its content."""

    type: Literal["document"]
    source: PlainText | Blocks | Base64 | Url | StoredFile = Field(discriminator="type")
    title: str = ""
    context: str = ""

    def parts(self) -> list[Part]:
        body: list[Part]
        match self.source:
            case PlainText(data=text):
                body = [text]
            case Blocks(content=blocks):
                body = content_parts(blocks)
            case _:
                body = [{"unsupported": "file" if isinstance(self.source, StoredFile) else "PDF"}]
        return [*filter(None, (self.title, self.context)), *body]


class SearchResult(ConfigModel):
    """A block that holds a search result. The model sees its title, its source and its text."""

    type: Literal["search_result"]
    title: str
    source: str
    content: list[Text]

    def parts(self) -> list[Part]:
        return [f"{self.title} ({self.source})", *content_parts(self.content)]


class ToolReference(ConfigModel):
    """A block that names a tool which the client's tool search found. Corral offers every tool, deferred or not."""

    type: Literal["tool_reference"]
    tool_name: str

    def parts(self) -> list[Part]:
        return [tool_reference(self.tool_name)]


class Compaction(ConfigModel):
    """A block that holds a summary of the conversation so far. It replaces the messages before its own."""

    type: Literal["compaction"]
    content: str = ""
    """The summary, which is empty if the compaction failed."""

    def parts(self) -> list[Part]:
        return [self.content] if self.content else []


ContentBlock = Text | Image | Document | SearchResult | ToolReference | Compaction | Foreign
"""The blocks that become part of a message's content."""


class Thinking(ConfigModel):
    """A block that holds the assistant's reasoning in an earlier turn."""

    type: Literal["thinking", "redacted_thinking"]
    """A redacted block adds nothing to the prompt, since only Anthropic can read it."""
    thinking: str = ""
    signature: str = ""


class ToolUse(ConfigModel):
    """A block that holds a tool call from an earlier turn."""

    type: Literal["tool_use"]
    id: str
    name: str
    input: Any = None


class ToolResult(ConfigModel):
    """A block that holds the result of a tool call."""

    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[
        tuple[
            Annotated[
                ContentBlock, Field(discriminator="type"), BeforeValidator(foreign_unless(ContentBlock))
            ],
            ...,
        ],
        BeforeValidator(wrap_text_part),
    ] = ()
    is_error: bool = False


class NamedTool(ConfigModel):
    """The tool of a `ToolChange`, given by its name."""

    type: Literal["tool_reference"]
    name: str


class DefinedTool(ConfigModel):
    """The tool of a `ToolChange`, given by its whole definition."""

    type: Literal["tool_definition"]
    definition: dict[str, Any]

    @property
    def name(self) -> str:
        return str(self.definition.get("name"))


class ServerTool(ConfigModel):
    """The tool of a `ToolChange` that one of Anthropic's MCP connections has. Corral never offers it."""

    type: Literal["mcp_tool_reference", "mcp_toolset_reference"]


class ToolChange(ConfigModel):
    """A block that adds a tool to the request's tools, or removes one."""

    type: Literal["tool_addition", "tool_removal"]
    tool: NamedTool | DefinedTool | ServerTool = Field(discriminator="type")


_AnyBlock = ContentBlock | Thinking | ToolUse | ToolResult | ToolChange
Block = Annotated[_AnyBlock, Field(discriminator="type"), BeforeValidator(foreign_unless(_AnyBlock))]


class EffortConfig(ConfigModel):
    """The reasoning effort, which the request or any of its messages may set."""

    effort: Effort | None = None


class Turn(ConfigModel):
    """One message of the conversation."""

    role: Literal["user", "assistant", "system"]
    content: Annotated[
        list[Block], BeforeValidator(wrap_text_part, json_schema_input_type=str | list[Block])
    ] = Field(default_factory=list)
    clear_at: Literal["never", "next_user_message"] = "never"
    """With `next_user_message`, the model no longer sees this message once a user message follows it."""
    output_config: EffortConfig = EffortConfig()

    @model_validator(mode="after")
    def _check_blocks_for_role(self) -> Self:
        if self.role != "system" and "content" not in self.model_fields_set:
            raise ValueError("content is missing")
        misplaced = ToolResult if self.role == "assistant" else ToolUse | Thinking
        for block in self.content:
            if isinstance(block, misplaced):
                raise ValueError(f"a {block.type} block cannot be in a message of the role {self.role}")
        return self


class ToolChoice(ConfigModel):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _require_name(self) -> Self:
        if self.type == "tool" and not self.name:
            raise ValueError("the type tool needs a name")
        return self


class Format(ConfigModel):
    """The JSON schema that the reply must match."""

    type: Literal["json_schema"]
    enforced_schema: dict[str, Any] = Field(alias="schema")


class OutputConfig(EffortConfig):
    format: Format | None = None


class ContextManagement(ConfigModel):
    edits: tuple[dict[str, Any], ...] = ()
    """The edits to make to the history. Corral makes none, and warns if one would have removed something."""


class MessagesRequest(BlocksRequest):
    """A request to /v1/messages."""

    unsupported: ClassVar[Unsupported] = BlocksRequest.unsupported | {"mcp_servers": ([],), "container": ()}

    messages: list[Turn] = Field(min_length=1)
    system: Annotated[
        tuple[Text, ...], BeforeValidator(wrap_text_part, json_schema_input_type=str | list[Text])
    ] = ()
    tools: tuple[dict[str, Any], ...] = ()
    tool_choice: ToolChoice = ToolChoice()
    output_config: OutputConfig = OutputConfig()
    output_format: Format | None = None
    """The older form of `output_config.format`."""
    context_management: ContextManagement = ContextManagement()


def content_parts(blocks: Iterable[Block]) -> list[Part]:
    """Return the text and images of some blocks, without their reasoning, tool calls and tool results."""
    return [part for block in blocks if isinstance(block, ContentBlock) for part in block.parts()]
