"""The settings that are passed on to llama.cpp."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import ByteSize, Field, field_validator, model_validator

from corral.config import backends, values
from corral.config.base import ConfigModel
from corral.config.model_compat import ExternalSettings, ForwardedSettings, ObsoleteSettings
from corral.config.values import SPLIT_NUMBERS, Accepts, Name, Names, Strings, also
from corral.core.units import Duration

CacheType = Literal["f32", "f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl"]

_INTS = Accepts(int | str | Sequence[int | str])
_FLOATS = Accepts(float | str | Sequence[float | str])
_Indexes = Annotated[tuple[Annotated[int, Field(ge=0)], ...], SPLIT_NUMBERS, _INTS]
_Shares = Annotated[tuple[Annotated[float, Field(ge=0, le=1e9)], ...], SPLIT_NUMBERS, _FLOATS]
_Scales = Annotated[tuple[Annotated[float, Field(ge=-100, le=100)], ...], SPLIT_NUMBERS, _FLOATS]


class WeightSettings(ConfigModel):
    lora: Names = also("lora", "lora_adapter", "lora_adapters", default=())
    """LoRA adapters, as GGUF files."""

    lora_scale: _Scales = also("lora_scale", "lora_scales", "loramult", default=())
    """The strength of all adapters, or of each in turn. Default: 1."""

    embeddings: bool = False
    """Let a language model also embed texts of up to batch_tokens. An embedding model needs no setting."""

    reranking: bool = False
    """Use the model as a reranker, when its file does not say that it is one."""

    pooling: Literal["mean", "cls", "last"] | None = None
    """How a text's tokens become one embedding. Default: the model's own, or else mean."""

    overrides: Strings = ()
    """Metadata to replace, each as key=type:value. The types are int, float, bool and str."""

    ngqa: int | None = Field(default=None, ge=1)
    """Query heads for each key-value head, in place of the file's figure."""

    rms_norm_eps: float | None = Field(default=None, gt=0, le=1)
    """The epsilon of RMS normalisation, in place of the file's."""

    @field_validator("overrides")
    @classmethod
    def _each_parses(cls, texts: tuple[str, ...]) -> tuple[str, ...]:
        for text in texts:
            values.parse_override(text)
        return texts

    @model_validator(mode="after")
    def _weights_agree(self) -> Self:
        if len(self.lora_scale) > 1 and len(self.lora_scale) != len(self.lora):
            raise ValueError(f"lora_scale has {len(self.lora_scale)} values for {len(self.lora)} adapters")
        if self.reranking and self.pooling:
            raise ValueError("a reranker has its own pooling: leave out pooling or reranking")
        return self

    @property
    def adapters(self) -> list[tuple[Path, float]]:
        scales = self.lora_scale or (1.0,)
        return [(Path(path), scales[index % len(scales)]) for index, path in enumerate(self.lora)]

    @property
    def changes_metadata(self) -> bool:
        return bool(self.overrides or self.ngqa or self.rms_norm_eps)


class ComputeSettings(ConfigModel):
    batch_tokens: int | None = also(
        "batch_tokens", "batch", "batchsize", "blasbatchsize", "n_ubatch", "num_batch", ge=8, le=2**14
    )
    """The most tokens computed in one step. Default: 512."""

    batch_threads: int | None = also("batch_threads", "blasthreads", ge=1, le=512)
    """Threads for steps of more than one token. Default: the same as threads."""

    flash_attention: Annotated[bool | None, Accepts(bool | Literal["auto"])] = also(
        "flash_attention", "flashattention"
    )
    """Use flash attention. Default: wherever the device has it."""

    cache_type_k: CacheType | None = None
    """The type of the pool's keys. q8_0 halves their memory, but a CPU reads prompts slower. Default: f16."""

    cache_type_v: CacheType | None = None
    """The type of the pool's values. A quantised one needs flash attention. Default: f16."""

    f16: bool = True
    """Off: f32 is the default of both cache types, which doubles the pool's memory."""

    mmap: bool | None = also("mmap", "usemmap", "use_mmap")
    """Map the weights instead of reading them. Default: when they take over an eighth of free memory."""

    mlock: bool = also("mlock", "mmlock", "usemlock", "use_mlock", default=False)
    """Lock the weights in memory, so that they are never paged out."""

    numa: bool = False
    """Spread the threads evenly over the NUMA nodes."""

    @field_validator("flash_attention", mode="before")
    @classmethod
    def _auto_is_the_default(cls, value: object) -> object:
        return None if value == "auto" else value

    @model_validator(mode="after")
    def _quantised_values_need_flash_attention(self) -> Self:
        if self.flash_attention is False and "q" in (self.cache_type_v or ""):
            raise ValueError(f"a cache_type_v of {self.cache_type_v} needs flash_attention to be on")
        return self

    @property
    def cache_types(self) -> tuple[CacheType, CacheType]:
        default: CacheType = "f16" if self.f16 else "f32"
        return self.cache_type_k or default, self.cache_type_v or default


class DeviceSettings(ConfigModel):
    accelerator: str | None = None
    """cpu, auto, or a kind that `corral doctor` lists. Of several, as in cuda,auto, the first found. Default: auto."""

    gpus: _Indexes = ()
    """Which of the accelerator's devices to use, counted from 0. Default: all."""

    split_mode: Literal["layer", "row", "none"] | None = None
    """How several GPUs share the model. With none, main_gpu holds it all. Default: layer."""

    tensor_split: _Shares = ()
    """Each GPU's share of the model, such as 3,1. Default: in proportion to their free memory."""

    main_gpu: int | None = also("main_gpu", "maingpu", ge=0)
    """The GPU that holds the model when it is not split, counted among those in use."""

    low_vram: bool = also("low_vram", "lowvram", "no_kv_offloading", default=False)
    """Keep the pool, and the attention that reads it, off the GPU."""


class PositionSettings(ConfigModel):
    rope_scaling: Literal["none", "linear", "yarn"] | None = None
    """How RoPE is stretched past the trained context. Default: the model's own, as for all of this group."""

    rope_freq_base: float | None = Field(default=None, gt=1, le=1e12)
    """RoPE's base frequency."""

    rope_freq_scale: float | None = Field(default=None, ge=1e-3, le=1e3)
    """RoPE's frequency scale. 0.5 doubles the model's own context."""

    auto_rope: bool = False
    """Raise RoPE's base to suit a context above the trained one, as KoboldCpp does."""

    yarn_ext_factor: float | None = Field(default=None, ge=0, le=1)
    """YaRN's mix of extrapolation."""

    yarn_attn_factor: float | None = Field(default=None, gt=0, le=100)
    """YaRN's scale of attention's magnitude."""

    yarn_beta_fast: float | None = Field(default=None, gt=0, le=1e6)
    """YaRN's low correction dimension."""

    yarn_beta_slow: float | None = Field(default=None, gt=0, le=1e6)
    """YaRN's high correction dimension."""

    yarn_orig_ctx: int | None = Field(default=None, ge=16, le=2**24)
    """The context that YaRN stretches, in tokens."""

    @model_validator(mode="after")
    def _a_scale_needs_scaling(self) -> Self:
        if self.rope_scaling == "none" and self.rope_freq_scale not in (None, 1):
            raise ValueError("rope_freq_scale needs a rope_scaling other than none")
        return self


# MERGED: The settings that Corral's own code honours: limits, drafts, prompts, images and the prompt cache.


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


# MERGED: How a model is loaded. A setting's group says whether it is honoured, forwarded or obsolete.


GROUPS: dict[str, type[ConfigModel]] = {
    "Common settings": CommonSettings,
    "Prompts and images": PromptSettings,
    "Prompt cache": PromptCacheSettings,
    "Drafts": DraftSettings,
    "Adapters, embeddings and metadata": WeightSettings,
    "Compute and memory": ComputeSettings,
    "GPUs": DeviceSettings,
    "RoPE and YaRN": PositionSettings,
    "External backends": ExternalSettings,
    "For transformers and external backends": ForwardedSettings,
    "Obsolete": ObsoleteSettings,
}


# Pydantic lists the fields of the last base first.
class Settings(
    ObsoleteSettings,
    ForwardedSettings,
    ExternalSettings,
    PositionSettings,
    DeviceSettings,
    ComputeSettings,
    WeightSettings,
    DraftSettings,
    PromptCacheSettings,
    PromptSettings,
    CommonSettings,
):
    def anchored(self, folder: Path) -> Self:
        """With each path made absolute. A draft model or a template is one only if such a file exists."""

        def absolute(path: str) -> str:
            return str(folder.absolute() / os.path.expanduser(path))  # noqa: PTH111 (never raises)

        paths: dict[str, Any] = {"lora": tuple(map(absolute, self.lora))} if self.lora else {}
        for name in ("mmproj", "prompt_cache_path", "draft_model", "chat_template"):
            if path := getattr(self, name):
                may_be_other = name in ("draft_model", "chat_template")
                if not may_be_other or os.path.exists(absolute(path)):  # noqa: PTH110 (never raises)
                    paths[name] = absolute(path)
        if targets := backends.declared(self.external_grpc_backends):
            paths["external_grpc_backends"] = tuple(
                f"{name}:{target if backends.is_address(target) else absolute(target)}"
                for name, target in targets.items()
            )
        return self.model_copy(update=paths)

    def for_draft_model(self) -> "Settings":
        """Those that are about the machine, and not about the weights."""
        return Settings(**self.given(ComputeSettings), **self.given(DeviceSettings))

    def unused(self) -> list[str]:
        """A line for each setting that asks for something which llama.cpp does not do."""
        forwarded = [
            f"{name} is only for transformers or an external backend, and this model runs on llama.cpp."
            for name in ForwardedSettings.model_fields
            if getattr(self, name)
        ]
        obsolete = [
            f"{name} is obsolete. {field.description}"
            for name, field in ObsoleteSettings.model_fields.items()
            if getattr(self, name)
        ]
        return forwarded + obsolete
