"""The settings that are passed on to llama.cpp."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from corral.config.base import ConfigModel
from corral.config.values import Name, Numbers, OneOrSeveral, also
from corral.core.settings import overrides

CacheType = Literal["f32", "f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl"]
_Share = Annotated[float, Field(ge=0, le=1e9)]
_Index = Annotated[int, Field(ge=0)]
_Scale = Annotated[float, Field(ge=-100, le=100)]


class WeightSettings(ConfigModel):
    lora: Annotated[tuple[Name, ...], OneOrSeveral] = also(
        "lora", "lora_adapter", "lora_adapters", default=()
    )
    """LoRA adapters, as GGUF files."""

    lora_scale: Annotated[tuple[_Scale, ...], Numbers] = also(
        "lora_scale", "lora_scales", "loramult", default=()
    )
    """The strength of all adapters, or of each in turn. Default: 1."""

    embeddings: bool = False
    """Let a language model also embed texts of up to batch_tokens. An embedding model needs no setting."""

    reranking: bool = False
    """Use the model as a reranker, when its file does not say that it is one."""

    pooling: Literal["mean", "cls", "last"] | None = None
    """How a text's tokens become one embedding. Default: the model's own, or else mean."""

    overrides: Annotated[tuple[str, ...], OneOrSeveral] = ()
    """Metadata to replace, each as key=type:value. The types are int, float, bool and str."""

    ngqa: int | None = Field(default=None, ge=1)
    """Query heads for each key-value head, in place of the file's figure."""

    rms_norm_eps: float | None = Field(default=None, gt=0, le=1)
    """The epsilon of RMS normalisation, in place of the file's."""

    @field_validator("overrides")
    @classmethod
    def _each_parses(cls, texts: tuple[str, ...]) -> tuple[str, ...]:
        for text in texts:
            overrides.parse_override(text)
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

    flash_attention: bool | None = also("flash_attention", "flashattention")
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

    gpus: Annotated[tuple[_Index, ...], Numbers] = ()
    """Which of the accelerator's devices to use, counted from 0. Default: all."""

    split_mode: Literal["layer", "row", "none"] | None = None
    """How several GPUs share the model. With none, main_gpu holds it all. Default: layer."""

    tensor_split: Annotated[tuple[_Share, ...], Numbers] = ()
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
