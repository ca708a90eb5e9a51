"""What request bodies share. A field that we know is honoured or refused by name; an unknown one is ignored."""

from typing import Any, ClassVar

from pydantic import field_validator, model_validator

from corral.core.declared import Declared
from corral.core.durations import Duration
from corral.core.errors import InvalidRequestError
from corral.core.options import Options

Unsupported = dict[str, tuple[object, ...]]
"""Fields that Corral cannot honour, each with the values that ask for nothing."""


class Body(Declared):
    unsupported: ClassVar[Unsupported] = {}

    model: str | None = None
    """A name from /v1/models. Default: `--default-model`, else the first model served."""
    keep_alive: Duration | None = None
    """How long the model stays loaded afterwards: seconds, a duration such as `1h30m`, or -1 for no limit."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, body: Any) -> Any:
        for name, idle_values in cls.unsupported.items():
            if isinstance(body, dict) and body.get(name) not in (None, *idle_values):
                raise ValueError(f"{name} is not supported; send the request without it.")
        return body


class GenerationBody(Body, Options):
    """Every dialect takes Corral's own options beside its own."""

    unsupported: ClassVar[Unsupported] = {"structured_outputs": ()}

    stream: bool = False

    def with_schema(self, field: str, schema: dict[str, Any] | None) -> dict[str, Any]:
        """The options that were given, and the schema that the dialect has in `field`."""
        if schema is None:
            return self.given(Options)
        if self.json_schema is not None:
            raise InvalidRequestError(f"{field} and json_schema cannot be enforced together; give one.")
        return self.given(Options) | {"json_schema": schema}


class BlocksBody(GenerationBody):
    """For a dialect whose reply is one list of blocks, with no place for choices or log-probabilities."""

    unsupported: ClassVar[Unsupported] = GenerationBody.unsupported | {
        "logprobs": (),
        "top_logprobs": (0,),
        "prompt_logprobs": (),
    }

    chat_template_kwargs: dict[str, Any] | None = None
    """Further variables for the chat template."""

    @field_validator("n")
    @classmethod
    def _one_reply(cls, n: int) -> int:
        if n > 1:
            raise ValueError("more than one reply is not supported here; use /v1/chat/completions")
        return n
