"""The request types of OpenAI's API, with the fields that vLLM, llama-server and LocalAI add to them."""

from typing import Any, ClassVar, Literal, Self

from pydantic import AliasChoices, Field, field_validator, model_validator

from corral.apis.common.encoding import Json
from corral.apis.common.protocol import (
    GenerationRequest,
    GenkeyRequest,
    PoolingRequest,
    Unsupported,
    logprobs_keyword,
)
from corral.apis.common.reasoning import ReasoningFields
from corral.client.inputs import conversation
from corral.config.base import ConfigModel
from corral.config.chat import ChatOptions
from corral.config.options import Options
from corral.core.errors import InvalidRequestError
from corral.core.requests import Chat

_LOCALAI_ENVELOPE = "x-localai-extensions"

# Most of LocalAI's extra fields are Corral's options already, under the same names. These apply when a model is
# loaded, so only a model file or a flag can set them.
_LOCALAI_UNSUPPORTED: Unsupported = {
    "rope_freq_base": (0,),
    "rope_freq_scale": (0,),
    "tokenizer": ("",),
    "model_base_name": ("",),
    "backend": ("", "llama-cpp", "llama", "go-llama", "llama-stable"),
}


class StreamOptions(ConfigModel):
    include_usage: bool = False
    """End the stream with a chunk that has usage and no choices."""


class NamedSchema(ConfigModel):
    """The `json_schema` object of a response format. Only its schema is used."""

    schema_: dict[str, Any] = Field(alias="schema")


class ResponseFormat(ConfigModel):
    """The structured output that a request asks for."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    schema_: dict[str, Any] | None = Field(default=None, alias="schema")
    """The JSON schema, in the place where llama-server's clients put it."""

    @property
    def enforced_schema(self) -> dict[str, Any] | None:
        """The JSON schema that the reply must match, or None for free text."""
        given = self.json_schema.schema_ if self.json_schema else self.schema_
        if self.type == "json_schema" and given is None:
            raise InvalidRequestError("response_format of type json_schema needs json_schema.schema.")
        if self.type == "text":
            return None
        return {"type": "object"} if given is None else given


class ChoicesRequest(GenerationRequest, GenkeyRequest):
    """A request whose reply is a list of choices: the base of chats, completions and edits."""

    unsupported: ClassVar[Unsupported] = {
        **GenerationRequest.unsupported,
        **_LOCALAI_UNSUPPORTED,
        "modalities": (["text"],),
        "audio": (),
        "web_search_options": (),
    }

    response_format: ResponseFormat | None = None
    stream_options: StreamOptions = StreamOptions()
    api_type: str | None = None
    """The backend that SillyTavern takes this server for. With `koboldcpp`, `formulas` defaults to `koboldcpp`."""

    @model_validator(mode="before")
    @classmethod
    def _accept_localai_fields(cls, body: Any) -> Any:
        return _unpack_localai_fields(body) if isinstance(body, dict) else body

    def options(self, **overrides: Any) -> Options:
        """Build Corral's options from the request's fields."""
        return Options.from_keywords(
            self.options_with_schema("response_format", self.response_format) | overrides
        )

    @property
    def fallback(self) -> Options | None:
        """The defaults that `api_type` stands for, which a model file overrides."""
        return Options(formulas="koboldcpp") if self.api_type == "koboldcpp" else None


class ChatCompletionRequest(ChoicesRequest, ReasoningFields, ChatOptions):
    """A request to /v1/chat/completions."""

    unsupported: ClassVar[Unsupported] = ChoicesRequest.unsupported | {"suffix": ("",)}

    messages: list[dict[str, Any]]
    logprobs: bool = False
    top_logprobs: int = Field(
        default=0, ge=0, le=100, validation_alias=AliasChoices("top_logprobs", "n_probs")
    )
    add_generation_prompt: bool | None = None
    """The opposite of `continue_final_message`. If false after any other role's message, no reply is opened."""
    functions: list[dict[str, Any]] | None = None
    """The older form of `tools`. The reply then has one `function_call` at most."""
    function_call: str | dict[str, Any] | None = None
    """The older form of `tool_choice`."""

    @model_validator(mode="after")
    def _refuse_conflicts(self) -> Self:
        if self.functions and self.tools:
            raise ValueError("functions is the older form of tools; give one of them.")
        continues = self.continue_final_message if "continue_final_message" in self.model_fields_set else None
        if continues is not None and continues == self.add_generation_prompt:
            raise ValueError(
                "add_generation_prompt and continue_final_message are opposites; give one of them."
            )
        return self

    def options(self, **overrides: Any) -> Options:
        return super().options(logprobs=logprobs_keyword(self), **overrides)

    @property
    def chat(self) -> Chat:
        """The messages, tools and template options, as Corral's prompt."""
        options = self.given(ChatOptions) | self.reasoning_options
        if self.add_generation_prompt is not None:
            options["continue_final_message"] = not self.add_generation_prompt
        if self.function_call is not None:
            options["tool_choice"] = self.function_call
        if self.functions:
            options |= {"tools": self.functions, "parallel_tool_calls": False}
        messages = conversation(self.messages)
        # A message is continued by opening a turn, and writing the message into it.
        opens_turn = self.add_generation_prompt is not False or messages[-1]["role"] == "assistant"
        return Chat(messages, ChatOptions.from_keywords(options), add_generation_prompt=opens_turn)


class CompletionRequest(ChoicesRequest):
    """A request to /v1/completions."""

    unsupported: ClassVar[Unsupported] = ChoicesRequest.unsupported | {
        "tools": ([],),
        "functions": ([],),
        "reasoning_effort": ("none",),
        "reasoning_budget": (-1, 0),
        "enable_thinking": (False,),
        "chat_template_kwargs": ({},),
    }

    prompt: str | list[Any]
    """The prompt as text or token ids, or a list of such prompts."""
    suffix: str | None = None
    """The text after the reply, for a model that fills in the middle."""
    best_of: int | None = None
    """The number of choices to sample. Only 1 and the value of `n` are accepted."""

    @model_validator(mode="before")
    @classmethod
    def _convert_n_probs(cls, body: Any) -> Any:
        """Read llama-server's `n_probs` as `logprobs`, except that 0 means off."""
        match body:
            case {"n_probs": int(count)} if count and body.get("logprobs") is None:
                return body | {"logprobs": count}
        return body

    @model_validator(mode="after")
    def _refuse_best_of(self) -> Self:
        if self.best_of not in (None, 1, self.n):
            raise ValueError("best_of is not supported; use n, and choose by logprobs.")
        return self

    def options(self, **overrides: Any) -> Options:
        if self.echo and self.prompt_logprobs is None:
            overrides["prompt_logprobs"] = self.logprobs
        return super().options(**overrides)


class EmbeddingRequest(PoolingRequest):
    """A request to /v1/embeddings."""

    input: str | list[Any]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    input_type: str | None = None

    @field_validator("input", mode="before", json_schema_input_type=str | list[Any])
    @classmethod
    def _accept_objects(cls, given: Any) -> Any:
        return [*map(_text_of_input, given)] if isinstance(given, list) else _text_of_input(given)

    @field_validator("input")
    @classmethod
    def _refuse_token_ids(cls, given: str | list[Any]) -> str | list[Any]:
        if isinstance(given, list) and any(isinstance(item, int | list) for item in given):
            raise ValueError(
                "send text, not token ids, which would be another tokenizer's. "
                "In LangChain, set check_embedding_ctx_length=False."
            )
        return given


class Document(ConfigModel):
    """A document to rerank, given as an object."""

    text: str


class RerankRequest(PoolingRequest):
    """A request to /v1/rerank."""

    query: str
    documents: list[str | Document] = Field(validation_alias=AliasChoices("documents", "texts"))
    top_n: int | None = Field(default=None, ge=1)
    return_documents: bool = False
    max_tokens_per_doc: int | None = Field(default=None, ge=1)

    @property
    def texts(self) -> list[str]:
        return [document if isinstance(document, str) else document.text for document in self.documents]


def _text_of_input(given: Any) -> Any:
    """Read an input to embed that is one of llama-server's objects. Any other value is left for validation."""
    match given:
        case {"prompt_string": str(text)} if not given.get("multimodal_data"):
            return text
        case {"content": [*parts]} if all(
            isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts
        ):
            return "".join(part["text"] for part in parts)
        case dict():
            raise ValueError(
                "an object must have content with only text parts, or prompt_string with no images"
            )
    return given


def _unpack_localai_fields(body: Json) -> Json:
    """Move LocalAI's extension fields to the top level, and read `grammar_json_functions` as `json_schema`.

    A field that is already at the top level, under any of its spellings, takes precedence.
    """
    if (inner := body.get(_LOCALAI_ENVELOPE)) is not None:
        if not isinstance(inner, dict):
            raise ValueError(f"{_LOCALAI_ENVELOPE} must be an object.")
        body = {name: value for name, value in body.items() if value is not None}
        taken = {name for names in Options.spellings().values() if body.keys() & names for name in names}
        body = {name: value for name, value in inner.items() if name not in taken} | body
    if schema := body.get("grammar_json_functions"):
        if body.get("json_schema") is not None:
            raise ValueError("grammar_json_functions and json_schema cannot be enforced together; give one.")
        return body | {"json_schema": schema}
    return body
