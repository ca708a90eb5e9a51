"""How a model is loaded."""

from typing import Self

from pydantic import Field, model_validator

from corral.core.declared import Declared


class Settings(Declared):
    context: int | None = Field(None, ge=16, le=2**24)
    """The window of one request, prompt and reply together, in tokens. Default: the model's own, if it fits."""

    kv_tokens: int | None = Field(None, ge=16, le=2**24)
    """The pool that all requests to a model share, in tokens. Default: chosen from free memory."""

    threads: int | None = Field(None, ge=1, le=512)
    """Threads that compute. Default: the physical cores that this process may use."""

    @model_validator(mode="after")
    def _the_pool_holds_a_window(self) -> Self:
        if self.context and self.kv_tokens and self.context > self.kv_tokens:
            raise ValueError(
                f"a context of {self.context} tokens does not fit in a pool of {self.kv_tokens}: "
                "lower the context or raise kv_tokens"
            )
        return self
