"""The request's body."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from corral.apis.anthropic.protocol import Effortful, Text, Turn
from corral.apis.common.protocol import BlocksRequest, Unsupported, one_text_part
from corral.config.base import ConfigModel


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
