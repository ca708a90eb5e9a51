"""Request bodies. A field that we know is honoured or refused by name; an unknown one is ignored."""

from typing import Any, Literal, Self

from pydantic import AliasChoices, Field, field_validator, model_validator

from corral.core.declared import Declared
from corral.core.errors import InvalidRequestError
from corral.core.options import Options

# Fields that Corral cannot honour, each with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "structured_outputs": (),
    "reasoning_effort": ("none",),
    "chat_template_kwargs": ({},),
    "modalities": (["text"],),
    "audio": (),
    "web_search_options": (),
    "min_tokens": (0,),
    "continue_final_message": (False,),
    "add_generation_prompt": (True,),
    "suffix": ("",),
    "mirostat": (0,),
    "tfs_z": (1,),
    "top_a": (0,),
    "dry_multiplier": (0,),
    "xtc_probability": (0,),
    "dynatemp_range": (0,),
    "top_n_sigma": (-1, 0),
}


class Body(Declared):
    model: str | None = None
    """A name from /v1/models. Default: the first model served."""


class StreamOptions(Declared):
    include_usage: bool = False
    """End the stream with a chunk that has usage and no choices."""


class NamedSchema(Declared):
    schema_: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Declared):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    schema_: dict[str, Any] | None = Field(default=None, alias="schema")
    """Where llama-server's clients put it."""

    @property
    def enforced(self) -> dict[str, Any] | None:
        given = self.json_schema.schema_ if self.json_schema else self.schema_
        if self.type == "json_schema" and given is None:
            raise InvalidRequestError("response_format of type json_schema needs json_schema.schema.")
        return None if self.type == "text" else {"type": "object"} if given is None else given


class GenerationBody(Body, Options):
    response_format: ResponseFormat | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        if body.get("tool_choice") == "none":
            body = body | {"tools": None}
        for name, idle_values in _UNSUPPORTED.items():
            if body.get(name) not in (None, *idle_values):
                raise ValueError(f"{name} is not supported; send the request without it.")
        return body

    def options(self, **overrides: Any) -> Options:
        given = self.given(Options)
        if self.response_format and (schema := self.response_format.enforced) is not None:
            if self.json_schema is not None:
                raise InvalidRequestError(
                    "response_format and json_schema cannot be enforced together; give one."
                )
            given["json_schema"] = schema
        return Options.from_keywords(given | overrides)


class ChatBody(GenerationBody):
    messages: list[dict[str, Any]]
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=100)

    def options(self, **overrides: Any) -> Options:
        wanted = self.logprobs or self.top_logprobs
        return super().options(logprobs=self.top_logprobs if wanted else None, **overrides)


class CompletionBody(GenerationBody):
    prompt: str | list[Any]
    """Text or token ids, or a list of either."""
    echo: bool = False
    """Put the prompt before the reply, with its log-probabilities if `logprobs` is set."""
    best_of: int | None = None
    """Only the value of `n`."""

    @model_validator(mode="after")
    def _all_replies_are_returned(self) -> Self:
        if self.best_of not in (None, 1, self.n):
            raise ValueError("best_of is not supported; use n, and choose by logprobs.")
        return self

    def options(self, **overrides: Any) -> Options:
        if self.echo and self.prompt_logprobs is None:
            overrides["prompt_logprobs"] = self.logprobs
        return super().options(**overrides)


class _PoolingBody(Body):
    truncate: bool = False
    """Cut an input that is longer than the model's window, and say so in `warning`, instead of refusing it."""


class EmbeddingBody(_PoolingBody):
    input: str | list[Any]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None

    @field_validator("input")
    @classmethod
    def _only_text(cls, given: str | list[Any]) -> str | list[Any]:
        if isinstance(given, list) and any(isinstance(item, int | list) for item in given):
            raise ValueError(
                "send text, not token ids, which would be another tokenizer's. "
                "In LangChain, set check_embedding_ctx_length=False."
            )
        return given


class Document(Declared):
    text: str


class RerankBody(_PoolingBody):
    query: str
    documents: list[str | Document] = Field(validation_alias=AliasChoices("documents", "texts"))
    top_n: int | None = Field(default=None, ge=1)
    return_documents: bool = False

    @property
    def texts(self) -> list[str]:
        return [document if isinstance(document, str) else document.text for document in self.documents]
