"""The request's body."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, field_validator

from corral.apis.common.protocol import BlocksRequest, Unsupported
from corral.apis.openai.protocol import ResponseFormat
from corral.apis.responses.protocol import Item
from corral.config.base import ConfigModel
from corral.core.errors import InvalidRequestError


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
