"""The keywords of `Engine` and `AsyncEngine` as `TypedDict`s, so that editors and type checkers know them.

`scripts/keywords.py` generates this file from the declarations of the options and settings. Do not edit it.
`corral.Options`, `corral.ChatOptions`, `corral.Settings` and `corral.Hosting` say what each keyword means.
An alias follows the keyword that it stands for, and None is the same as leaving a keyword out.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from os import PathLike
from typing import Any, Literal, TypedDict

from corral.config.chat import SomeTools, Tool
from corral.config.options import AdapterScale


class _CommonKeywords(TypedDict, total=False):
    """The options that every method that generates text takes."""

    max_tokens: int | None
    max_completion_tokens: int | None
    n_predict: int | None
    num_predict: int | None
    max_new_tokens: int | None
    max_length: int | None
    min_tokens: int | None
    min_length: int | None
    ignore_eos: bool | None
    ban_eos_token: bool | None
    use_default_badwordsids: bool | None
    bypass_eos: bool | None
    stop: str | Iterable[str] | None
    stop_sequence: str | Iterable[str] | None
    stop_sequences: str | Iterable[str] | None
    stopping_strings: str | Iterable[str] | None
    stopwords: str | Iterable[str] | None
    stop_token_ids: Iterable[int] | None
    trim_stop: bool | None
    render_special: bool | None
    reply_prefix: str | None
    echo: bool | None
    cutstrings: str | Iterable[str] | None
    extract_regex: str | Iterable[str] | None
    trimspace: str | Iterable[str] | None
    trimstrings: str | Iterable[str] | None
    trimsuffix: str | Iterable[str] | None
    seed: int | None
    sampler_seed: int | None
    temperature: float | None
    top_k: int | None
    top_a: float | None
    tfs: float | None
    tfs_z: float | None
    tfz: float | None
    typical_p: float | None
    typical: float | None
    top_p: float | None
    min_p: float | None
    top_n_sigma: float | None
    nsigma: float | None
    xtc_probability: float | None
    xtc_threshold: float | None
    dynatemp_range: float | None
    dynatemp_exponent: float | None
    smoothing_factor: float | None
    smoothing_curve: float | None
    adaptive_target: float | None
    adaptive_decay: float | None
    mirostat: int | None
    mirostat_mode: int | None
    mirostat_tau: float | None
    mirostat_eta: float | None
    samplers: str | Iterable[int | str] | None
    sampler_order: str | Iterable[int | str] | None
    negative_prompt: str | None
    guidance_scale: float | None
    negative_prompt_scale: float | None
    cfg_scale: float | None
    formulas: Literal["llama.cpp", "koboldcpp", "koboldai"] | str | None
    repeat_penalty: float | None
    repetition_penalty: float | None
    rep_pen: float | None
    repeat_last_n: int | None
    rep_pen_range: int | None
    repetition_penalty_range: int | None
    repeat_slope: float | None
    rep_pen_slope: float | None
    frequency_penalty: float | None
    presence_penalty: float | None
    dry_multiplier: float | None
    dry_base: float | None
    dry_allowed_length: int | None
    dry_penalty_last_n: int | None
    dry_sequence_breakers: str | Iterable[str] | None
    logit_bias: Mapping[Any, float] | Sequence[Sequence[Any]] | None
    custom_token_bans: str | Iterable[int] | None
    banned_strings: str | Iterable[str] | None
    banned_tokens: str | Iterable[str] | None
    truncate: bool | None
    n_keep: int | None
    num_keep: int | None
    memory: str | None
    max_context_length: int | None
    truncation_length: int | None
    num_ctx: int | None
    smart_context: bool | None
    smartcontext: bool | None
    n_cmpl: int | None
    deterministic: bool | None
    guided_json: Mapping[str, Any] | None
    regex: str | None
    guided_regex: str | None
    choices: Iterable[str] | None
    guided_choice: Iterable[str] | None
    grammar: str | None
    guided_grammar: str | None
    grammar_string: str | None
    grammar_retain_state: bool | None
    prediction: str | Mapping[str, Any] | None
    adapters: Iterable[AdapterScale | Mapping[str, Any]] | None
    lora: Iterable[AdapterScale | Mapping[str, Any]] | None
    logprobs: int | None
    prompt_logprobs: int | None


class CompleteKeywords(_CommonKeywords, total=False):
    """The keywords of `complete` and `stream_complete`, which are the fields of `corral.Options`."""

    json_schema: Mapping[str, Any] | None
    n: int | None


class _ChatKeywords(TypedDict, total=False):
    """The fields of `corral.ChatOptions` but `tools`."""

    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | str | None
    reasoning_budget: int | None
    reasoning_budget_tokens: int | None
    thinking_budget_tokens: int | None
    thinking_budget: int | None
    chat_template_kwargs: Mapping[str, Any] | None
    tool_choice: Literal["auto", "none", "required"] | str | SomeTools | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    continue_final_message: bool | None


class TokenizeKeywords(_ChatKeywords, total=False):
    """The keywords of `tokenize`, which are the fields of `corral.ChatOptions`."""

    tools: Iterable[Tool | Mapping[str, Any] | Callable[..., Any]] | None


class ChatKeywords(CompleteKeywords, TokenizeKeywords, total=False):
    """The keywords of `chat` and `stream_chat`: the fields of `corral.Options` and `corral.ChatOptions`."""


class ExtractKeywords(_CommonKeywords, TokenizeKeywords, total=False):
    """The keywords of `extract`, which are those of `chat` without `json_schema` and `n`."""


class ActKeywords(_CommonKeywords, _ChatKeywords, total=False):
    """The keywords of `act`, which are those of `chat` without `tools` and `n`."""

    json_schema: Mapping[str, Any] | None


class TranscribeKeywords(TypedDict, total=False):
    """The keywords of `transcribe`."""

    filename: str
    language: str
    prompt: str
    temperature: float
    translate: bool


class LoadKeywords(TypedDict, total=False):
    """The keywords of `load`: the fields of `corral.Settings` but `keep_alive`, which is a parameter."""

    context: int | None
    context_size: int | None
    contextsize: int | None
    num_ctx: int | None
    n_ctx: int | None
    kv_tokens: int | None
    threads: int | None
    num_thread: int | None
    n_threads: int | None
    gpu_layers: int | None
    gpulayers: int | None
    n_gpu_layers: int | None
    num_gpu: int | None
    parallel: int | None
    n_parallel: int | None
    backend: str | None
    debug: bool | None
    chat_template: str | PathLike[str] | None
    completion_template: str | None
    system_prompt: str | None
    query_prompt: str | None
    document_prompt: str | None
    tool_format: str | None
    mmproj: str | PathLike[str] | None
    image_bytes: float | str | None
    image_pixels: int | None
    fetch_images: bool | None
    fetch_bytes: float | str | None
    cache_ram: float | str | None
    cache_disk: float | str | None
    prompt_cache_path: str | PathLike[str] | None
    prompt_cache_ro: bool | None
    prompt_cache_all: bool | None
    context_shift: bool | None
    drafts: bool | None
    draft_model: str | PathLike[str] | None
    draftmodel: str | PathLike[str] | None
    mtp: bool | None
    n_draft: int | None
    draftamount: int | None
    lora: str | PathLike[str] | Sequence[str | PathLike[str]] | None
    lora_adapter: str | PathLike[str] | Sequence[str | PathLike[str]] | None
    lora_adapters: str | PathLike[str] | Sequence[str | PathLike[str]] | None
    lora_scale: float | str | Sequence[float | str] | None
    lora_scales: float | str | Sequence[float | str] | None
    loramult: float | str | Sequence[float | str] | None
    embeddings: bool | None
    reranking: bool | None
    pooling: Literal["mean", "cls", "last"] | str | None
    overrides: str | Sequence[str] | None
    ngqa: int | None
    rms_norm_eps: float | None
    batch_tokens: int | None
    batch: int | None
    batchsize: int | None
    blasbatchsize: int | None
    n_ubatch: int | None
    n_batch: int | None
    num_batch: int | None
    batch_threads: int | None
    blasthreads: int | None
    flash_attention: bool | Literal["auto"] | str | None
    flashattention: bool | Literal["auto"] | str | None
    cpu_kernels: Literal["corral", "ggml"] | str | None
    cache_type_k: Literal["f32", "f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl"] | str | None
    cache_type_v: Literal["f32", "f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl"] | str | None
    f16: bool | None
    mmap: bool | None
    usemmap: bool | None
    use_mmap: bool | None
    mlock: bool | None
    mmlock: bool | None
    usemlock: bool | None
    use_mlock: bool | None
    numa: bool | None
    accelerator: str | None
    gpus: int | str | Sequence[int | str] | None
    split_mode: Literal["layer", "row", "tensor", "none"] | str | None
    tensor_split: float | str | Sequence[float | str] | None
    main_gpu: int | None
    maingpu: int | None
    low_vram: bool | None
    lowvram: bool | None
    no_kv_offloading: bool | None
    cpu_moe: bool | None
    n_cpu_moe: int | None
    moecpu: int | None
    override_tensor: str | Sequence[str] | None
    overridetensors: str | Sequence[str] | None
    moe_cache_mib: int | None
    fit_target: int | None
    op_offload: bool | None
    mmproj_offload: bool | None
    rope_scaling: Literal["none", "linear", "yarn"] | str | None
    rope_freq_base: float | None
    rope_freq_scale: float | None
    auto_rope: bool | None
    yarn_ext_factor: float | None
    yarn_attn_factor: float | None
    yarn_beta_fast: float | None
    yarn_beta_slow: float | None
    yarn_orig_ctx: int | None
    external_grpc_backends: str | Sequence[str] | None
    grpc_attempts: int | None
    grpc_attempts_sleep_time: float | None
    grpc_timeout: float | str | None
    backend_options: str | Sequence[str] | None
    model_type: str | None
    type: str | None
    pipeline_type: str | None
    quantization: str | None
    tokenizer: str | None
    audio_path: str | None
    voice: str | None
    autogptq_model_base_name: str | None
    autogptq_device: str | None
    autogptq_triton: bool | None
    autogptq_use_fast_tokenizer: bool | None
    lora_base: Any
    no_mulmatq: Any
    nommq: Any
    forceversion: Any
    useclblast: Any
    noavx2: Any
    launch: Any
    skiplauncher: Any
    showgui: Any
    foreground: Any
    highpriority: Any
    benchmark: Any
    config: Any
    psutil_set_threads: Any
    stream: Any
    onready: Any
    remotetunnel: Any
    nocertify: Any


class EstimateKeywords(LoadKeywords, total=False):
    """The keywords of `estimate`, which are the fields of `corral.Settings`."""

    keep_alive: float | str | None


class EngineKeywords(EstimateKeywords, total=False):
    """The keywords of an engine's constructor: the fields of `corral.Settings` and `corral.Hosting`."""

    max_loaded: int | None
    memory: float | str | None
    default_model: str | PathLike[str] | None
    allow_downloads: bool | None
    hang_timeout: float | str | None
