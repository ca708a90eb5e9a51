"""Settings that come from other programs and do nothing on llama.cpp. Setting one is reported, never ignored."""

from typing import Any

from pydantic import Field, field_validator

from corral.config import backends
from corral.config.base import ConfigModel
from corral.config.values import Strings, also
from corral.core.units import Duration


class ExternalSettings(ConfigModel):
    """Where LocalAI's gRPC backends are, and how long Corral waits for them."""

    external_grpc_backends: Strings = ()
    """The LocalAI backends that models may use, each as name:host:port or name:executable."""

    grpc_attempts: int | None = Field(default=None, ge=1)
    """How many times a backend that is starting is asked whether it is ready. Default: 20."""

    grpc_attempts_sleep_time: float | None = Field(default=None, gt=0)
    """The seconds between two of the grpc_attempts. Default: 2."""

    grpc_timeout: Duration | None = None
    """How long a backend may leave a call unanswered before it counts as hung. -1: no limit. Default: 10m."""

    @field_validator("external_grpc_backends")
    @classmethod
    def _check_declarations(cls, texts: tuple[str, ...]) -> tuple[str, ...]:
        backends.parse_external(texts)
        return texts

    @field_validator("grpc_timeout")
    @classmethod
    def _check_timeout(cls, seconds: float | None) -> float | None:
        if seconds is not None and seconds < 1:
            raise ValueError("must be a second or more, or -1 for no limit")
        return seconds


class ForwardedSettings(ConfigModel):
    """Settings that are only passed on, to transformers or to an external backend."""

    backend_options: Strings = ()
    """An external backend's own options, each as name:value. In a model file, they are its `options`."""

    model_type: str | None = also("model_type", "type")
    """The model's class, for a Python backend."""

    pipeline_type: str | None = None
    """The pipeline that a Python backend uses, or for a reranker its language."""

    quantization: str | None = None
    """The quantization method, for vLLM and transformers."""

    tokenizer: str | None = None
    """A tokenizer's file or folder, in place of the model's own."""

    audio_path: str | None = None
    """A sample of the voice, for a speech backend."""

    voice: str | None = None
    """A speech backend's voice, for a request that names none."""

    autogptq_model_base_name: str | None = None
    """The name of AutoGPTQ's weights file."""

    autogptq_device: str | None = None
    """The device that AutoGPTQ uses."""

    autogptq_triton: bool = False
    """Let AutoGPTQ use Triton."""

    autogptq_use_fast_tokenizer: bool = False
    """Let AutoGPTQ use the fast tokenizer."""


class ObsoleteSettings(ConfigModel):
    """Settings that are accepted and do nothing. Each one's docstring is the reason, which its warning quotes."""

    lora_base: Any = None
    """Adapters are applied as the model runs, over quantised weights too."""

    no_mulmatq: Any = also("no_mulmatq", "nommq")
    """llama.cpp chooses its matrix kernels when it is built (GGML_CUDA_FORCE_CUBLAS)."""

    forceversion: Any = None
    """It named a file format older than GGUF, and those do not load."""

    useclblast: Any = None
    """llama.cpp has dropped CLBlast. A Vulkan build serves those GPUs."""

    noavx2: Any = None
    """The instruction sets are chosen when llama.cpp is built; `corral doctor` checks them."""

    launch: Any = None
    """It belongs to KoboldCpp's launcher, which opened a browser."""

    skiplauncher: Any = also("skiplauncher", "showgui")
    """It belongs to KoboldCpp's launcher; Corral has no window."""

    foreground: Any = None
    """It belongs to KoboldCpp's launcher, which raised its console."""

    highpriority: Any = None
    """It belongs to KoboldCpp's launcher. Start Corral under `nice` instead."""

    benchmark: Any = None
    """It belongs to KoboldCpp's launcher, which timed the model and exited."""

    config: Any = None
    """It belongs to KoboldCpp's launcher. One settings file does not load another."""

    psutil_set_threads: Any = None
    """It belongs to KoboldCpp's launcher. Threads follow the physical cores anyway."""

    stream: Any = None
    """It belongs to KoboldCpp's launcher. Each request says whether it streams."""

    onready: Any = None
    """It belongs to KoboldCpp's launcher. A model's file never runs a command."""

    remotetunnel: Any = None
    """It belongs to KoboldCpp's tunnel; Corral opens none."""

    nocertify: Any = None
    """It belongs to KoboldCpp's tunnel and downloads; Corral always checks certificates."""
