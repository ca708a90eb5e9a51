"""How a model is loaded."""

import os
from typing import Self

from pydantic import ByteSize, Field, field_validator, model_validator

from corral.core.declared import Declared


class Settings(Declared):
    context: int | None = Field(default=None, ge=16, le=2**24)
    """The window of one request, prompt and reply together, in tokens. Default: the model's own, if it fits."""

    kv_tokens: int | None = Field(default=None, ge=16, le=2**24)
    """The pool that all requests to a model share, in tokens. Default: chosen from free memory."""

    threads: int | None = Field(default=None, ge=1, le=512)
    """Threads that compute. Default: the physical cores that this process may use."""

    drafts: bool = True
    """Guess at tokens that repeat, and check several in one step, wherever that is measured to be faster."""

    draft_model: str | None = None
    """A smaller model with the same vocabulary, as a further source of drafts."""

    mmproj: str | None = None
    """The projector with which the model sees images. Default: one that lies beside the model."""

    image_bytes: ByteSize = Field(default=ByteSize(20 * 10**6))
    """The largest image file in a request. Default: 20MB."""

    image_pixels: int = Field(default=50_000_000, ge=1)
    """The most pixels that an image may have."""

    fetch_images: bool = False
    """Fetch an image that a request names by an http or https URL."""

    tool_format: str | None = None
    """How the model writes tool calls. Default: detected from its chat template."""

    chat_template: str | None = None
    """A Jinja chat template, or a file that holds one, in place of the model's own."""

    completion_template: str | None = None
    """A Jinja template that is put around the text of each completion, which it gets as `input`."""

    system_prompt: str | None = None
    """The system message of a conversation that has none."""

    cache_ram: ByteSize | None = None
    """RAM for each model's evicted prefixes, such as 2GB. Default: a tenth of what is free, up to 1GiB."""

    cache_disk: ByteSize = Field(default=ByteSize(8 * 10**9))
    """Disk for all models' prefixes, which then survive a restart. 0 turns it off. Default: 8GB."""

    @field_validator("draft_model", "mmproj", "chat_template", mode="before")
    @classmethod
    def _a_path_is_a_name_too(cls, value: object) -> object:
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    @model_validator(mode="after")
    def _the_pool_holds_a_window(self) -> Self:
        if self.context and self.kv_tokens and self.context > self.kv_tokens:
            raise ValueError(
                f"a context of {self.context} tokens does not fit in a pool of {self.kv_tokens}: "
                "lower the context or raise kv_tokens"
            )
        if self.draft_model and not self.drafts:
            raise ValueError("draft_model needs drafts to be on")
        return self
