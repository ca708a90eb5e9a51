"""Corral's settings and options as the protocol's fields. An option that has no field is refused."""

import json
import secrets
from pathlib import Path
from typing import Any

from corral.backends.external.protocol import messages
from corral.config.load_spec import LoadSpec, Reference
from corral.core.errors import InvalidRequestError
from corral.core.options import Options
from corral.core.options.order import KOBOLD_ORDER, sampler_stages
from corral.core.options.output import OutputOptions
from corral.core.settings import Settings

# These go with the load and again with each request.
_REPEATED = {
    "rope_freq_base": "RopeFreqBase", "rope_freq_scale": "RopeFreqScale", "mlock": "MLock", "mmap": "MMap",
}  # fmt: skip
_AT_LOAD = _REPEATED | {
    "context": "ContextSize", "batch_tokens": "NBatch", "gpu_layers": "NGPULayers", "numa": "NUMA",
    "low_vram": "LowVRAM", "embeddings": "Embeddings", "reranking": "Reranking", "ngqa": "NGQA",
    "rms_norm_eps": "RMSNormEps", "rope_scaling": "RopeScaling", "yarn_ext_factor": "YarnExtFactor",
    "yarn_attn_factor": "YarnAttnFactor", "yarn_beta_fast": "YarnBetaFast", "yarn_beta_slow": "YarnBetaSlow",
    "cache_type_k": "CacheTypeKey", "cache_type_v": "CacheTypeValue", "overrides": "Overrides",
    "draft_model": "DraftModel", "mmproj": "MMProj", "model_type": "Type", "quantization": "Quantization",
    "tokenizer": "Tokenizer", "audio_path": "AudioPath", "backend_options": "Options",
    "autogptq_model_base_name": "ModelBaseName", "autogptq_device": "Device", "autogptq_triton": "UseTriton",
    "autogptq_use_fast_tokenizer": "UseFastTokenizer", "pipeline_type": "PipelineType",
}  # fmt: skip
_WITH_REQUESTS = _REPEATED | {
    "batch_tokens": "Batch", "n_draft": "NDraft", "prompt_cache_path": "PromptCachePath",
    "prompt_cache_all": "PromptCacheAll", "prompt_cache_ro": "PromptCacheRO", "debug": "Debug",
}  # fmt: skip
_OPTIONS = {
    "max_tokens": "Tokens", "temperature": "Temperature", "top_k": "TopK", "top_p": "TopP", "min_p": "MinP",
    "typical_p": "TypicalP", "tfs": "TailFreeSamplingZ", "repeat_penalty": "Penalty", "repeat_last_n": "Repeat",
    "frequency_penalty": "FrequencyPenalty", "presence_penalty": "PresencePenalty", "mirostat": "Mirostat",
    "mirostat_tau": "MirostatTAU", "mirostat_eta": "MirostatETA", "grammar": "Grammar", "n_keep": "NKeep",
    "ignore_eos": "IgnoreEOS", "negative_prompt": "NegativePrompt", "guidance_scale": "NegativePromptScale",
}  # fmt: skip
_TOKEN_OPTIONS = {"min_tokens", "bypass_eos", "render_special", "stop_token_ids"}
_TEXT_OPTIONS = OutputOptions.model_fields.keys() - _TOKEN_OPTIONS
# Each only tunes a sampler that is off unless an option which is refused turns it on. Dialects set these unasked.
_IDLE_OPTIONS = {
    "dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers", "xtc_threshold",
    "dynatemp_exponent", "smoothing_curve", "adaptive_decay",
}  # fmt: skip
# These allow something, and demand nothing.
_PERMISSIONS = {"truncate", "prediction", "formulas"}
_ACCEPTED_OPTIONS = {
    *_OPTIONS, *_TEXT_OPTIONS, *_IDLE_OPTIONS, *_PERMISSIONS, "seed", "n", "logit_bias", "max_context_length",
}  # fmt: skip
_INT32 = 2**31

HONOURED_SETTINGS = {
    *_AT_LOAD, *_WITH_REQUESTS, "threads", "parallel", "accelerator", "f16", "main_gpu", "tensor_split", "lora",
    "lora_scale", "lora_base", "no_mulmatq", "flash_attention", "voice", "chat_template", "completion_template",
    "system_prompt", "image_bytes", "fetch_images",
}  # fmt: skip


def reference_of(loading: LoadSpec) -> Reference:
    return loading.reference or Reference(loading.parts[0].name, loading.parts[0].parent)


def model_options(loading: LoadSpec, threads: int) -> Any:
    settings, reference = loading.settings, reference_of(loading)
    adapters = [(str(path), scale) for path, scale in settings.adapters]
    fields = _renamed(settings, _AT_LOAD) | _shared(settings, threads)
    if len(adapters) == 1:
        fields["LoraAdapter"], fields["LoraScale"] = adapters[0]
    elif adapters:
        fields["LoraAdapters"], fields["LoraScales"] = zip(*adapters, strict=True)
    return messages.ModelOptions(
        Model=reference.name,
        ModelFile=str(reference.folder / Path(reference.name)),
        ModelPath=str(reference.folder),
        Seed=secrets.randbelow(_INT32),
        F16Memory=_asks_for_f16(settings),
        NoKVOffload=settings.low_vram,
        CUDA=(settings.accelerator or "").lower().startswith("cuda"),
        FlashAttention={True: "on", False: "off", None: ""}[settings.flash_attention],
        LoraBase=str(settings.lora_base or ""),
        NoMulMatQ=bool(settings.no_mulmatq),
        TrustRemoteCode=loading.trusts_code,
        **fields,
    )


def request_options(loading: LoadSpec, threads: int) -> Any:
    """What every request repeats."""
    settings = loading.settings
    return messages.PredictOptions(
        ModelIdentity=reference_of(loading).name,
        F16KV=_asks_for_f16(settings),
        DebugMode=settings.debug,
        **_renamed(settings, _WITH_REQUESTS) | _shared(settings, threads),
    )


def sampling(options: Options, stream: int) -> Any:
    """For one of the `n` replies."""
    if refused := _refused(options):
        raise InvalidRequestError(
            f"An external backend cannot honour {', '.join(refused)}. Send the request without that."
        )
    fields = {
        field: min(value, _INT32 - 1) if type(value) is int else value
        for field, value in _renamed(options, _OPTIONS).items()
    }
    return messages.PredictOptions(
        Seed=secrets.randbelow(_INT32) if options.seed is None else (options.seed + stream) % _INT32,
        # A backend leaves a stop string out.
        StopPrompts=filter(None, options.stop) if options.trim_stop else (),
        LogitBias=json.dumps(options.logit_bias) if options.logit_bias else "",
        **fields,
    )


def _refused(options: Options) -> list[str]:
    asks_nothing = {
        "samplers": options.samplers == sampler_stages(KOBOLD_ORDER),
        "repeat_slope": options.repeat_penalty == 1 or not 0 < options.repeat_slope < 1,
        "top_n_sigma": options.top_n_sigma <= 0,
        "adaptive_target": options.adaptive_target <= 0,
    }
    given = options.model_dump(exclude_defaults=True).keys() - _ACCEPTED_OPTIONS
    return sorted(name for name in given if not asks_nothing.get(name))


def _shared(settings: Settings, threads: int) -> dict[str, Any]:
    return {
        "Threads": threads,
        "MainGPU": "" if settings.main_gpu is None else str(settings.main_gpu),
        "TensorSplit": ",".join(f"{share:g}" for share in settings.tensor_split),
    }


def _asks_for_f16(settings: Settings) -> bool:
    """LocalAI's default is off."""
    return settings.f16 and "f16" in settings.model_fields_set


def _renamed(values: Settings | Options, fields: dict[str, str]) -> dict[str, Any]:
    return {field: getattr(values, name) for name, field in fields.items()}
