"""Converts Corral's settings, options and prompts into the messages of LocalAI's protocol.

An option that the protocol has no field for is refused, and never dropped in silence.
"""

import base64
import json
import secrets
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, NoReturn

from corral.backends.external.protocol import messages
from corral.chat.history import replace_unreadable
from corral.chat.images import load
from corral.chat.reasoning_controls import ReasoningControls
from corral.chat.template import ChatTemplate, load_template_source
from corral.config.chat import ChatOptions, SomeTools
from corral.config.load_spec import LoadSpec, Reference
from corral.config.model import Settings
from corral.config.options import KOBOLD_ORDER, Options, OutputOptions, sampler_stages
from corral.core.errors import InvalidRequestError
from corral.core.requests import Chat, Edit, Infill, Message, MultimodalPrompt, Prompt

# Each table maps Corral's names to the protocol's fields. The first goes with the load and with each request.
_ALWAYS_SENT = {
    "rope_freq_base": "RopeFreqBase", "rope_freq_scale": "RopeFreqScale", "mlock": "MLock", "mmap": "MMap",
}  # fmt: skip
_SENT_AT_LOAD = _ALWAYS_SENT | {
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
_SENT_WITH_REQUESTS = _ALWAYS_SENT | {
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
# Corral applies the output options to the backend's text itself, except for these, which need tokens.
_TOKEN_OPTIONS = {"min_tokens", "bypass_eos", "render_special", "stop_token_ids"}
_TEXT_OPTIONS = OutputOptions.model_fields.keys() - _TOKEN_OPTIONS
# Each of these only tunes a sampler that is off unless a refused option turns it on. Some APIs set them unasked.
_INACTIVE_OPTIONS = {
    "dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers", "xtc_threshold",
    "dynatemp_exponent", "smoothing_curve", "adaptive_decay",
}  # fmt: skip
# These options allow something and demand nothing, so it is safe to ignore them.
_HINT_OPTIONS = {"truncate", "prediction", "formulas"}
_ACCEPTED_OPTIONS = {
    *_OPTIONS, *_TEXT_OPTIONS, *_INACTIVE_OPTIONS, *_HINT_OPTIONS,
    "seed", "n", "logit_bias", "max_context_length",
}  # fmt: skip
_INT32 = 2**31

SUPPORTED_SETTINGS = {
    "query_prompt", "document_prompt",
    *_SENT_AT_LOAD, *_SENT_WITH_REQUESTS, "threads", "parallel", "accelerator", "f16", "main_gpu",
    "tensor_split", "lora", "lora_scale", "lora_base", "no_mulmatq", "flash_attention", "voice",
    "chat_template", "completion_template", "system_prompt", "image_bytes", "fetch_images",
}  # fmt: skip
"""The settings that have an effect on an external backend."""


class PromptConverter:
    """Converts a prompt into text, or into chat messages if the backend is to apply its own template."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._chat_template, self._completion_template = (
            ChatTemplate(load_template_source(source)) if source else None
            for source in (settings.chat_template, settings.completion_template)
        )

    def convert(self, prompt: Prompt) -> tuple[Any, str | None]:
        """Return a `PredictOptions` that holds only the prompt's fields, and a warning if it left anything out."""
        read_image = cache(partial(load.read, settings=self._settings))  # An image is fetched only once.
        match prompt:
            case Chat():
                chat, warning = replace_unreadable(prompt, read_image)
                return self._convert_chat(chat, read_image), warning
            case Edit(instruction, text) if (
                self._completion_template and "instruction" in self._completion_template.source
            ):
                text = self._completion_template.render([], {"input": text, "instruction": instruction})
            case Edit(instruction, text):
                return self.convert(Chat([{"role": "user", "content": f"{instruction}\n\n{text}"}]))
            case str(text):
                text = (
                    self._completion_template.render([], {"input": text})
                    if self._completion_template
                    else text
                )
            case MultimodalPrompt(parts) if all(isinstance(part, str) for part in parts):
                text = "".join(map(str, parts))
            case _:
                _refuse("suffix" if isinstance(prompt, Infill) else "a raw prompt with token ids or images")
        return messages.PredictOptions(Prompt=text), None

    def _convert_chat(self, chat: Chat, read_image: Callable[[str | bytes], bytes]) -> Any:
        options, turns = chat.options, chat.messages
        self._check_chat(chat)
        if self._settings.system_prompt and turns[0]["role"] != "system":
            turns = [{"role": "system", "content": self._settings.system_prompt}, *turns]
        images = [
            base64.b64encode(read_image(part["image"])).decode()
            for turn in turns
            for part in _content_parts(turn)
            if isinstance(part, dict)
        ]
        turns = [turn | {"content": _text_content(turn)} for turn in turns]
        if template := ChatTemplate(chat.template) if chat.template else self._chat_template:
            controls = ReasoningControls(partial(template.render, [{"role": "user", "content": "Hi"}]))
            text = template.render(turns, controls.variables(options))
            return messages.PredictOptions(Prompt=text, Images=images)
        return messages.PredictOptions(
            Messages=map(_message, turns),
            UseTokenizerTemplate=True,
            Images=images,
            Metadata={"enable_thinking": "false"} if options.reasoning_effort == "none" else {},
            **_tool_fields(options),
        )

    def _check_chat(self, chat: Chat) -> None:
        """Refuse the chat options that cannot be carried out, here or by the backend."""
        options, is_rendered_here = chat.options, bool(chat.template or self._chat_template)
        if not chat.add_generation_prompt:
            _refuse("add_generation_prompt")
        if chat.earlier:
            _refuse("context")
        if options.continue_final_message and chat.messages[-1]["role"] == "assistant":
            _refuse("continue_final_message")
        if is_rendered_here and options.callable_tools:
            _refuse("tools with a chat_template of Corral's")
        if not is_rendered_here and options.chat_template_kwargs:
            _refuse("chat_template_kwargs")
        if options.reasoning_effort not in (None, "none"):
            _refuse("reasoning_effort")
        if options.reasoning_budget not in (None, -1):
            _refuse("reasoning_budget")
        if options.callable_tools and not options.parallel_tool_calls:
            _refuse("parallel_tool_calls")


def reference_of(spec: LoadSpec) -> Reference:
    """Return the name and folder by which the backend knows the model."""
    return spec.reference or Reference(spec.parts[0].name, spec.parts[0].parent)


def model_options(spec: LoadSpec, threads: int) -> Any:
    """Build the `ModelOptions` for `LoadModel`."""
    settings, reference = spec.settings, reference_of(spec)
    adapters = [(str(path), scale) for path, scale in settings.adapters]
    fields = _as_fields(settings, _SENT_AT_LOAD) | _hardware_fields(settings, threads)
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
        TrustRemoteCode=spec.trusts_code,
        **fields,
    )


def request_options(spec: LoadSpec, threads: int) -> Any:
    """Build a `PredictOptions` with the settings that every request repeats."""
    settings = spec.settings
    return messages.PredictOptions(
        ModelIdentity=reference_of(spec).name,
        F16KV=_asks_for_f16(settings),
        DebugMode=settings.debug,
        **_as_fields(settings, _SENT_WITH_REQUESTS) | _hardware_fields(settings, threads),
    )


def sampling_options(options: Options, choice: int) -> Any:
    """Build a `PredictOptions` with the sampling options for one of a request's `n` choices."""
    if refused := _unsupported_options(options):
        _refuse(", ".join(refused))
    if any(isinstance(key, str) for key in options.logit_bias):
        _refuse("a text in logit_bias")
    fields = {
        field: min(value, _INT32 - 1) if type(value) is int else value
        for field, value in _as_fields(options, _OPTIONS).items()
    }
    return messages.PredictOptions(
        Seed=secrets.randbelow(_INT32) if options.seed is None else (options.seed + choice) % _INT32,
        # A backend drops the stop string, so it gets none if the reply is to keep it.
        StopPrompts=filter(None, options.stop) if options.trim_stop else (),
        LogitBias=json.dumps(options.logit_bias) if options.logit_bias else "",
        **fields,
    )


def _unsupported_options(options: Options) -> list[str]:
    """List the options that have no field, and whose values would have an effect."""
    is_neutral = {
        "samplers": options.samplers == sampler_stages(KOBOLD_ORDER),
        "repeat_slope": options.repeat_penalty == 1 or not 0 < options.repeat_slope < 1,
        "top_n_sigma": options.top_n_sigma <= 0,
        "adaptive_target": options.adaptive_target <= 0,
    }
    given = options.model_dump(exclude_defaults=True).keys() - _ACCEPTED_OPTIONS
    return sorted(name for name in given if not is_neutral.get(name))


def _hardware_fields(settings: Settings, threads: int) -> dict[str, Any]:
    return {
        "Threads": threads,
        "MainGPU": "" if settings.main_gpu is None else str(settings.main_gpu),
        "TensorSplit": ",".join(f"{share:g}" for share in settings.tensor_split),
    }


def _asks_for_f16(settings: Settings) -> bool:
    """Whether `f16` was turned on explicitly. It is on by default in Corral, and off in LocalAI."""
    return settings.f16 and "f16" in settings.model_fields_set


def _as_fields(values: Settings | Options, fields: dict[str, str]) -> dict[str, Any]:
    """Read the values that a table names, and key them by the protocol's fields."""
    return {field: getattr(values, name) for name, field in fields.items()}


def _content_parts(turn: Message) -> list[Any]:
    content = turn.get("content") or ""
    return [content] if isinstance(content, str) else content


def _text_content(turn: Message) -> str:
    return "".join(part for part in _content_parts(turn) if isinstance(part, str))


def _message(turn: Message) -> Any:
    texts = {key: turn.get(key) for key in ("role", "content", "name", "tool_call_id", "reasoning_content")}
    calls = turn.get("tool_calls")
    return messages.Message(
        tool_calls=json.dumps(calls) if calls else "", **{key: str(text or "") for key, text in texts.items()}
    )


def _tool_fields(options: ChatOptions) -> dict[str, str]:
    """Return the tools and the tool choice as JSON in OpenAI's form."""
    if not (tools := options.callable_tools):
        return {}
    choice: Any = "required" if options.must_call else "auto"
    if isinstance(options.tool_choice, SomeTools) and options.must_call and len(tools) == 1:
        choice = {"type": "function", "function": {"name": tools[0].name}}
    listed = [{"type": "function", "function": tool.model_dump()} for tool in tools]
    return {"Tools": json.dumps(listed), "ToolChoice": json.dumps(choice)}


def _refuse(what: str) -> NoReturn:
    raise InvalidRequestError(f"An external backend cannot honour {what}. Send the request without that.")
