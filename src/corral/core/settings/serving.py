"""The settings that Corral's own code honours: limits, drafts, prompts, images and the prompt cache."""

from typing import Self

from pydantic import ByteSize, Field, model_validator

from corral.config.base import ConfigModel
from corral.config.values import Name, also
from corral.core.units import Duration


class CommonSettings(ConfigModel):
    context: int | None = also("context", "context_size", "contextsize", "num_ctx", ge=16, le=2**24)
    """The window of one request, prompt and reply together, in tokens. Default: the model's own, if it fits."""

    kv_tokens: int | None = Field(default=None, ge=16, le=2**24)
    """The pool that all requests to a model share, in tokens. Default: chosen from free memory."""

    threads: int | None = also("threads", "num_thread", ge=1, le=512)
    """Threads that compute. Default: the physical cores that this process may use."""

    gpu_layers: int | None = also("gpu_layers", "gpulayers", "n_gpu_layers", "num_gpu", ge=0, lt=2**31)
    """Layers to put on the GPU. Default: as many as fit."""

    parallel: int | None = also("parallel", "n_parallel", ge=1)
    """The most requests that a model runs at once; the others wait. 1 turns parallel requests off."""

    keep_alive: Duration | None = None
    """How long a model stays loaded once idle, such as 5m. 0: unload at once. Default: until its room is needed."""

    backend: str | None = None
    """What runs the model: llama-cpp, transformers or an external backend. Default: the one that can."""

    debug: bool = False
    """Pass on the backend's own log."""

    @model_validator(mode="after")
    def _the_pool_holds_a_window(self) -> Self:
        if self.context and self.kv_tokens and self.context > self.kv_tokens:
            raise ValueError(
                f"a context of {self.context} tokens does not fit in a pool of {self.kv_tokens}: "
                "lower the context or raise kv_tokens"
            )
        return self


class DraftSettings(ConfigModel):
    drafts: bool = True
    """Guess at tokens that repeat, and check several in one step, wherever that is measured to be faster."""

    draft_model: Name | None = also("draft_model", "draftmodel")
    """A smaller model with the same vocabulary, as a further source of drafts."""

    n_draft: int | None = also("n_draft", "draftamount", ge=1, le=62)
    """The most tokens drafted for a reply in one step. Default: 8 from a draft model, 62 from text."""

    @model_validator(mode="after")
    def _a_draft_model_drafts(self) -> Self:
        if self.draft_model and not self.drafts:
            raise ValueError("draft_model needs drafts to be on")
        return self


class PromptSettings(ConfigModel):
    chat_template: Name | None = None
    """A Jinja chat template, or a file that holds one, in place of the model's own."""

    completion_template: str | None = None
    """A Jinja template that is put around the text of each completion, which it gets as `input`."""

    system_prompt: str | None = None
    """The system message of a conversation that has none."""

    tool_format: str | None = None
    """How the model writes tool calls. Default: detected from its chat template."""

    mmproj: Name | None = None
    """The projector with which the model sees images. Default: one that lies beside the model."""

    image_bytes: ByteSize = Field(default=ByteSize(20 * 10**6))
    """The largest image file in a request."""

    image_pixels: int = Field(default=50_000_000, ge=1)
    """The most pixels that an image may have."""

    fetch_images: bool = False
    """Fetch an image that a request names by an http or https URL."""


class PromptCacheSettings(ConfigModel):
    cache_ram: ByteSize | None = None
    """RAM for each model's evicted prefixes, such as 2GB. Default: a tenth of what is free, up to 1GiB."""

    cache_disk: ByteSize = Field(default=ByteSize(8 * 10**9))
    """Disk for all models' prefixes, which then survive a restart. 0 turns it off."""

    prompt_cache_path: Name | None = None
    """A folder for this model's prefixes, in place of the shared one. It has a cache_disk of its own."""

    prompt_cache_ro: bool = False
    """Read the prefixes on disk, but never add, change or delete one."""

    prompt_cache_all: bool = True
    """Cache replies as well as prompts."""

    context_shift: bool = False
    """Keep the cache when a client cuts text from the middle of a long prompt. The result is not exact."""

    @model_validator(mode="after")
    def _a_folder_needs_room(self) -> Self:
        if self.prompt_cache_path and not self.cache_disk:
            raise ValueError("prompt_cache_path needs a cache_disk above 0")
        return self
