"""Options for a prompt that outgrows the window."""

from typing import Annotated

from pydantic import AliasChoices, Field

from corral.config.base import ConfigModel
from corral.core.options.values import absent_if


class TruncationOptions(ConfigModel):
    truncate: bool | None = None
    """Cut the oldest part of too long a prompt, and say so in `warning`.

    Default: only with `n_keep`, `memory`, `max_context_length` or `smart_context`.
    """

    n_keep: int = Field(default=0, ge=-1, validation_alias=AliasChoices("n_keep", "num_keep"))
    """How many of a raw prompt's first tokens are never cut. -1: all."""

    memory: str = ""
    """Text that goes before a raw prompt, and stays when that is cut."""

    max_context_length: Annotated[int | None, absent_if(0, -1)] = Field(
        default=None,
        ge=2,
        validation_alias=AliasChoices("max_context_length", "truncation_length", "num_ctx"),
    )
    """A smaller window than the model's, for prompt and reply together."""

    smart_context: bool = Field(default=False, validation_alias=AliasChoices("smart_context", "smartcontext"))
    """Cut a story at the same place each turn, even if the client drops its start, so that the cache keeps matching."""

    @property
    def trims(self) -> bool:
        if self.truncate is not None:
            return self.truncate
        return bool(self.n_keep > 0 or self.memory or self.max_context_length or self.smart_context)
