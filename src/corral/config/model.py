"""The settings with which a model is loaded, in groups, and `Settings`, which joins them.

A setting's group says what becomes of it. Corral's own code reads the common, prompt, prefix cache and draft settings.
The weight, compute, device and position settings are passed on to llama.cpp. The groups in `model_compat.py` are for
other backends, or obsolete.
"""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import ByteSize, Field, field_validator, model_validator

from corral.config import backends
from corral.config.base import ConfigModel
from corral.config.model_compat import ExternalSettings, ForwardedSettings, ObsoleteSettings
from corral.config.values import SPLIT_NUMBERS, Accepts, Name, Names, Strings, absent_if, also, parse_override
from corral.core.units import Duration

CacheType = Literal["f32", "f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl"]

DEFAULT_TOKEN_BUDGET = 512
"""The most tokens in one step, unless `batch_tokens` says otherwise."""

_INTS = Accepts(int | str | Sequence[int | str])
_FLOATS = Accepts(float | str | Sequence[float | str])
_Indexes = Annotated[tuple[Annotated[int, Field(ge=0)], ...], SPLIT_NUMBERS, _INTS]
_Shares = Annotated[tuple[Annotated[float, Field(ge=0, le=1e9)], ...], SPLIT_NUMBERS, _FLOATS]
_Scales = Annotated[tuple[Annotated[float, Field(ge=-100, le=100)], ...], SPLIT_NUMBERS, _FLOATS]


class CommonSettings(ConfigModel):
    """The settings that are changed most often."""

    context: Annotated[int | None, absent_if(0)] = also(
        "context", "context_size", "contextsize", "num_ctx", "n_ctx", ge=16, le=2**24
    )
    """The context length: the most tokens in a request's prompt and reply. Default: the model's own, if it fits."""

    kv_tokens: int | None = Field(default=None, ge=16, le=2**24)
    """The size of the KV cache that all requests to a model share, in tokens. Default: chosen from free memory."""

    threads: int | None = also("threads", "num_thread", "n_threads", ge=1, le=512)
    """The number of compute threads. Default: the physical performance cores that this process may use."""

    gpu_layers: Annotated[int | None, absent_if(-1)] = also(
        "gpu_layers", "gpulayers", "n_gpu_layers", "num_gpu", ge=0, lt=2**31
    )
    """The number of layers to offload to the GPU. Default, or -1: as many as fit, once their experts are in RAM."""

    parallel: int | None = also("parallel", "n_parallel", ge=1)
    """The most requests that a model runs at once, while the others wait. 1 turns continuous batching off.

    Default: as many as the device has slots. More, up to 255, gives it more slots if memory allows.
    """

    keep_alive: Duration | None = None
    """How long an idle model stays loaded, such as 5m. 0 unloads it at once. Default: until its room is needed."""

    backend: str | None = None
    """The backend that runs the model: llama-cpp, transformers or an external one. Default: the one that can."""

    debug: bool = False
    """Show the backend's own log."""

    @model_validator(mode="after")
    def _check_context_fits_kv_cache(self) -> Self:
        if self.context and self.kv_tokens and self.context > self.kv_tokens:
            raise ValueError(
                f"a context of {self.context} tokens does not fit in a KV cache of {self.kv_tokens}: "
                "lower the context or raise kv_tokens"
            )
        return self


class PromptSettings(ConfigModel):
    """How messages, text and images become a prompt."""

    chat_template: Name | None = None
    """A Jinja chat template, a file that holds one, or `chatml`, in place of the model's own."""

    completion_template: str | None = None
    """A Jinja template that wraps the prompt of each completion, which it receives as `input`."""

    system_prompt: str | None = None
    """The system message for a conversation that has none."""

    query_prompt: str | None = None
    """What goes before each text to embed whose `input_type` is `query`. Default: the model's own."""

    document_prompt: str | None = None
    """What goes before each text to embed whose `input_type` is `document`. Default: the model's own."""

    tool_format: str | None = None
    """The format in which the model writes tool calls. Default: detected from its chat template."""

    mmproj: Name | None = None
    """The multimodal projector that lets the model take images. Default: one that lies beside the model."""

    image_bytes: ByteSize = Field(default=ByteSize(20 * 10**6))
    """The size of the largest image file that a request may hold."""

    image_pixels: int = Field(default=50_000_000, ge=1)
    """The most pixels that an image may have."""

    fetch_images: bool = False
    """Download an image that a request names by an http or https URL."""

    fetch_bytes: ByteSize = Field(default=ByteSize(100 * 10**6))
    """The largest total size of the images that one request names by http or https URLs."""


class PromptCacheSettings(ConfigModel):
    """Prefix caching, and the offloading of evicted prefixes from the KV cache to RAM and disk."""

    cache_ram: ByteSize | None = None
    """The RAM to which each model offloads prefixes that are evicted from its KV cache, such as 2GB.

    Default: a tenth of what is free, up to 1GiB.
    """

    cache_disk: ByteSize = Field(default=ByteSize(8 * 10**9))
    """The disk space to which all models together offload prefixes, which then survive a restart. 0 turns it off."""

    prompt_cache_path: Name | None = None
    """A folder for this model's offloaded prefixes, in place of the shared one. It has a cache_disk of its own."""

    prompt_cache_ro: bool = False
    """Read the prefixes on disk, but never add, change or delete one."""

    prompt_cache_all: bool = True
    """Cache replies as well as prompts."""

    context_shift: bool = False
    """Shift the KV cache and reuse it when a client cuts text from the middle of a long prompt.

    The result is not exact.
    """

    @model_validator(mode="after")
    def _check_cache_path(self) -> Self:
        if self.prompt_cache_path and not self.cache_disk:
            raise ValueError("prompt_cache_path needs a cache_disk above 0")
        return self


class DraftSettings(ConfigModel):
    """Speculative decoding."""

    drafts: bool = True
    """Use speculative decoding wherever it is measured to be faster.

    Draft tokens come from text that repeats, and several are verified in one step.
    """

    draft_model: Name | None = also("draft_model", "draftmodel")
    """A smaller model with the same vocabulary, as a further source of draft tokens for speculative decoding."""

    mtp: bool = True
    """Draft with the model's head for multi-token prediction, if it has one in its file or beside it."""

    n_draft: int | None = also("n_draft", "draftamount", ge=1, le=127)
    """The most draft tokens of a reply in one step. Default: 8 from a draft model or head, 127 from repeated text."""

    @model_validator(mode="after")
    def _check_draft_model(self) -> Self:
        if self.draft_model and not self.drafts:
            raise ValueError("draft_model needs drafts to be on")
        return self


class WeightSettings(ConfigModel):
    """LoRA adapters, pooling and overrides of GGUF metadata."""

    lora: Names = also("lora", "lora_adapter", "lora_adapters", default=())
    """The LoRA adapters to apply, as GGUF files."""

    lora_scale: _Scales = also("lora_scale", "lora_scales", "loramult", default=())
    """The scale of the LoRA adapters: one value for all, or one for each. Default: 1."""

    embeddings: bool = False
    """Let a language model also embed texts, of up to batch_tokens each. An embedding model needs no setting."""

    reranking: bool = False
    """Use the model as a reranker, even though its file does not say that it is one."""

    pooling: Literal["mean", "cls", "last"] | None = None
    """How the vectors of a text's tokens are pooled into one embedding. Default: the model's own, or else mean."""

    overrides: Strings = ()
    """GGUF metadata to replace, each entry as key=type:value. The types are int, float, bool and str."""

    ngqa: int | None = Field(default=None, ge=1)
    """The number of query heads for each key-value head, in place of the file's value."""

    rms_norm_eps: float | None = Field(default=None, gt=0, le=1)
    """The epsilon of RMS normalization, in place of the file's value."""

    @field_validator("overrides")
    @classmethod
    def _check_overrides(cls, texts: tuple[str, ...]) -> tuple[str, ...]:
        for text in texts:
            parse_override(text)
        return texts

    @model_validator(mode="after")
    def _check_scales_and_pooling(self) -> Self:
        if len(self.lora_scale) > 1 and len(self.lora_scale) != len(self.lora):
            raise ValueError(f"lora_scale has {len(self.lora_scale)} values for {len(self.lora)} adapters")
        if self.reranking and self.pooling:
            raise ValueError("a reranker has its own pooling: leave out pooling or reranking")
        return self

    @property
    def adapters(self) -> list[tuple[Path, float]]:
        """The path and scale of each LoRA adapter."""
        scales = self.lora_scale or (1.0,)
        return [(Path(path), scales[index % len(scales)]) for index, path in enumerate(self.lora)]

    @property
    def changes_metadata(self) -> bool:
        """Whether any of these settings overrides GGUF metadata."""
        return bool(self.overrides or self.ngqa or self.rms_norm_eps)


class ComputeSettings(ConfigModel):
    """The batch size, the attention kernel, the KV cache's types and how the weights are held in memory."""

    batch_tokens: int | None = also(
        "batch_tokens",
        "batch",
        "batchsize",
        "blasbatchsize",
        "n_ubatch",
        "n_batch",
        "num_batch",
        ge=8,
        le=2**14,
    )
    """The token budget of one step, and so the largest chunk of a prefill. Default: 512, or 2,048 on a large GPU."""

    batch_threads: int | None = also("batch_threads", "blasthreads", ge=1, le=512)
    """The number of threads for steps of more than one token. Default: the same as threads."""

    flash_attention: Annotated[bool | None, Accepts(bool | Literal["auto"])] = also(
        "flash_attention", "flashattention"
    )
    """Use flash attention. Default: on wherever the device supports it."""

    cpu_kernels: Literal["corral", "ggml"] = "corral"
    """Whose attention and matrix products run on the CPU. ggml's are slower, but run where Corral's cannot."""

    cache_type_k: CacheType | None = None
    """The type of the KV cache's keys. q8_0 halves their memory. Default: f16."""

    cache_type_v: CacheType | None = None
    """The type of the KV cache's values. A quantized type needs flash attention. Default: f16."""

    f16: bool = True
    """When off, both cache types default to f32, which doubles the KV cache's memory."""

    mmap: bool | None = also("mmap", "usemmap", "use_mmap")
    """Memory-map the weights instead of reading them. Default: on when they take over an eighth of free memory."""

    mlock: bool = also("mlock", "mmlock", "usemlock", "use_mlock", default=False)
    """Lock the weights in memory, so that they are never paged out."""

    numa: bool = False
    """Spread the threads evenly over the NUMA nodes."""

    @field_validator("flash_attention", mode="before")
    @classmethod
    def _auto_is_the_default(cls, value: object) -> object:
        return None if value == "auto" else value

    @model_validator(mode="after")
    def _check_flash_attention(self) -> Self:
        if self.flash_attention is False and "q" in (self.cache_type_v or ""):
            raise ValueError(f"a cache_type_v of {self.cache_type_v} needs flash_attention to be on")
        return self

    @property
    def cache_types(self) -> tuple[CacheType, CacheType]:
        """The types of the KV cache's keys and values, with the default filled in."""
        default: CacheType = "f16" if self.f16 else "f32"
        return self.cache_type_k or default, self.cache_type_v or default


class DeviceSettings(ConfigModel):
    """Which devices run the model, and how it is split among them."""

    accelerator: str | None = None
    """The kind of device to run on: cpu, auto, or a kind that `corral doctor` lists.

    Of several, as in cuda,auto, the first that is found is used. Default: auto.
    """

    gpus: _Indexes = ()
    """Which of the accelerator's devices to use, counted from 0. Default: all."""

    split_mode: Literal["layer", "row", "tensor", "none"] | None = None
    """How the model is split among several GPUs. With none, main_gpu holds all of it. Default: layer.

    tensor is llama.cpp's experimental tensor parallelism. row falls back to layer where a backend lacks it.
    """

    tensor_split: _Shares = ()
    """Each GPU's share of the model, such as 3,1. Default: in proportion to their free memory."""

    main_gpu: int | None = also("main_gpu", "maingpu", ge=0)
    """The GPU that holds the model when it is not split, counted among those in use."""

    low_vram: bool = also("low_vram", "lowvram", "no_kv_offloading", default=False)
    """Keep the KV cache, and the attention that reads it, off the GPU."""

    cpu_moe: bool = False
    """Keep all the experts of a mixture of experts in RAM."""

    n_cpu_moe: int | None = also("n_cpu_moe", "moecpu", ge=0, lt=2**31)
    """Keep the experts of this many layers in RAM, counted from the first. Default: as few as the GPU allows."""

    override_tensor: Strings = also("override_tensor", "overridetensors", default=())
    """Put the tensors whose names match a pattern on a device, as in ffn_down_exps=CPU. Commas separate entries."""

    moe_cache_mib: int = Field(default=0, ge=0, le=2**24)
    """The size, in MiB, of llama.cpp's experimental GPU cache for the experts that are in RAM."""

    fit_target: int = Field(default=1024, ge=0, le=2**24)
    """How much of each GPU's memory stays free, in MiB, for the driver's own buffers and for other programs."""

    op_offload: bool = True
    """Let the GPU compute a prefill with the weights that are in RAM, even when gpu_layers is 0."""

    mmproj_offload: bool = True
    """Put the multimodal projector on the GPU, if any layer is there."""

    @model_validator(mode="after")
    def _check_tensor_overrides(self) -> Self:
        if not all(pattern and device for pattern, device in self.tensor_overrides):
            raise ValueError("each entry of override_tensor must be PATTERN=DEVICE, as in ffn_down_exps=CPU")
        return self

    @property
    def tensor_overrides(self) -> list[tuple[str, str]]:
        """The pattern and the device of each entry of `override_tensor`."""
        # A comma inside a pattern, as in {1,2}, is followed by no device.
        entries = [
            entry for text in self.override_tensor for entry in re.findall(r"[^,][^=]*(?:=[^,]*)?", text)
        ]
        return [(entry.partition("=")[0].strip(), entry.partition("=")[2].strip()) for entry in entries]


class PositionSettings(ConfigModel):
    """RoPE and YaRN, which extend a model's context past the length that it was trained on."""

    rope_scaling: Literal["none", "linear", "yarn"] | None = None
    """How RoPE is scaled past the trained context length. Default: the model's own, as for all of this group."""

    rope_freq_base: float | None = Field(default=None, gt=1, le=1e12)
    """RoPE's base frequency."""

    rope_freq_scale: float | None = Field(default=None, ge=1e-3, le=1e3)
    """RoPE's frequency scale. 0.5 doubles the model's own context length."""

    auto_rope: bool = False
    """Raise RoPE's base frequency to suit a context longer than the trained one, as KoboldCpp does."""

    yarn_ext_factor: float | None = Field(default=None, ge=0, le=1)
    """YaRN's extrapolation mix factor."""

    yarn_attn_factor: float | None = Field(default=None, gt=0, le=100)
    """The factor by which YaRN scales the magnitude of attention."""

    yarn_beta_fast: float | None = Field(default=None, gt=0, le=1e6)
    """YaRN's low correction dimension."""

    yarn_beta_slow: float | None = Field(default=None, gt=0, le=1e6)
    """YaRN's high correction dimension."""

    yarn_orig_ctx: int | None = Field(default=None, ge=16, le=2**24)
    """The original context length that YaRN extends, in tokens."""

    @model_validator(mode="after")
    def _check_rope_scaling(self) -> Self:
        if self.rope_scaling == "none" and self.rope_freq_scale not in (None, 1):
            raise ValueError("rope_freq_scale needs a rope_scaling other than none")
        return self


GROUPS: dict[str, type[ConfigModel]] = {
    "Common settings": CommonSettings,
    "Prompts and images": PromptSettings,
    "Prefix cache": PromptCacheSettings,
    "Speculative decoding": DraftSettings,
    "Adapters, embeddings and metadata": WeightSettings,
    "Compute and memory": ComputeSettings,
    "GPUs": DeviceSettings,
    "RoPE and YaRN": PositionSettings,
    "External backends": ExternalSettings,
    "For transformers and external backends": ForwardedSettings,
    "Obsolete": ObsoleteSettings,
}
"""Each group of settings by its title, in the order in which the reference and the web UI show them."""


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
    """How a model is loaded and run. Each field is a keyword of `Engine`, `Engine.load` and `Engine.estimate`."""

    def anchored(self, folder: Path) -> Self:
        """Return a copy whose relative paths are resolved against `folder`.

        `draft_model` may be a model's name and a template may be given as its text, so each counts as a path only if
        such a file exists.
        """

        def absolute(path: str) -> str:
            return str(folder.absolute() / os.path.expanduser(path))  # noqa: PTH111 (never raises)

        paths: dict[str, Any] = {"lora": tuple(map(absolute, self.lora))} if self.lora else {}
        for name in ("mmproj", "prompt_cache_path", "draft_model", "chat_template", "completion_template"):
            if path := getattr(self, name):
                may_be_other = name not in ("mmproj", "prompt_cache_path")
                if not may_be_other or os.path.exists(absolute(path)):  # noqa: PTH110 (never raises)
                    paths[name] = absolute(path)
        if targets := backends.parse_external(self.external_grpc_backends):
            paths["external_grpc_backends"] = tuple(
                f"{name}:{target if backends.is_address(target) else absolute(target)}"
                for name, target in targets.items()
            )
        return self.model_copy(update=paths)

    def for_draft_model(self) -> "Settings":
        """Return the settings that the draft model shares: those about the machine, and not about the weights."""
        shared = self.given(ComputeSettings) | self.given(DeviceSettings)
        shared.pop("override_tensor", None)
        return Settings(**shared)

    def for_mtp_head(self) -> "Settings":
        """Return the settings of an MTP head that has a file of its own. It must rotate positions as its model does."""
        return self.for_draft_model().model_copy(update=self.given(PositionSettings))

    def unused(self) -> list[str]:
        """Return a warning for each setting that asks for something which llama.cpp does not do."""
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
