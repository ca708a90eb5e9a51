"""Reads KoboldCpp's saved settings (.kcpps and .kcppt): one JSON object whose keys are its command-line flags."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path

from corral.catalog import folders
from corral.catalog.model import Candidate, broken_candidate
from corral.catalog.modelfiles.builder import ConfigBuilder, find_local
from corral.catalog.modelfiles.documents import ConfigEntry, json_inside, read_json
from corral.catalog.templates.go import literal
from corral.core.errors import ModelError
from corral.core.files import stamp

SUFFIXES = (".kcpps", ".kcppt")

_Keys = dict[str, ConfigEntry]

_DEFAULT_PORT = 5001
_SMALLEST_BATCH = 8
# A value below these minimums means that KoboldCpp should choose.
_UNSET_BELOW = {"threads": 1, "blasthreads": 1, "gpulayers": 0, "maingpu": 0, "moecpu": 1, "contextsize": 1}
# The KV cache types that the numbers of `quantkv` stand for.
_CACHE_TYPES = {0: "f16", 1: "q8_0", 2: "q4_0", 3: "bf16"}
# Maps each word that `usecuda` may hold to a setting and its value.
_CUDA_WORDS = {
    "lowvram": ("low_vram", True),
    "rowsplit": ("split_mode", "row"),
    "nommq": ("no_mulmatq", True),
}

# Maps the keys that set nothing about a model in Corral, as regexes separated by spaces, to the reason.
_UNUSED_REASONS = {
    "host": "a model's file never opens the server to the network; give `corral serve` a --host",
    "ssl multiuser ratelimit maxrequestsize quiet": "Corral's server does not take it from a model's file",
    r"sd\w+ tts\w+ music\w+ whisper\w+ embeddings\w+": "a file describes one language model",
    r"horde\w+ admin\w* \w*rpc\w* multiplayer websearch mcpfile preloadstory savedatafile routermode autoswapmode": (
        "Corral lacks these services of KoboldCpp"
    ),
    "prompt promptlimit cli nomodel singleinstance ignoremissing downloaddir unpack analyze export\\w+ version": (
        "Corral does not have KoboldCpp's launcher"
    ),
    "failsafe": "the instruction sets are chosen when llama.cpp is built",
    r"autofit\w* smartcache nofastforward useswa noswa swapadding enableguidance usemtp": (
        "Corral decides this by itself"
    ),
    (
        "device overridenativecontext visionmaxres genlimit gendefaultsoverwrite "
        r"draftgpu\w+ (no)?pipelineparallel"
    ): "Corral has no such setting",
}

# A chat adapter gives the text before and after each role's message. KoboldCpp uses Alpaca's for a key that
# an adapter leaves out.
_ALPACA_ADAPTER = {
    "chat_start": "",
    "system_start": "\n### Instruction:\n",
    "system_end": "",
    "user_start": "\n### Instruction:\n",
    "user_end": "",
    "assistant_start": "\n### Response:\n",
    "assistant_end": "",
    "tools_start": "",
    "tools_end": "",
}
_ADAPTER_KEYS = (*_ALPACA_ADAPTER, "assistant_gen")

_ADAPTER_JINJA = """\
{{ marks.chat_start }}
{%- for m in messages %}
{% set role = "tools" if m.role == "tool" else m.role %}
{{ marks[role ~ "_start"] }}{{ m.get("content") or "" }}{{ marks[role ~ "_end"] }}
{%- endfor %}
{{ marks.get("assistant_gen", marks.assistant_start) if add_generation_prompt }}"""


def candidate(file: Path, models_dirs: Sequence[Path]) -> Candidate:
    """Return the candidate for one settings file, named after the file. An unreadable file gives a broken one."""
    try:
        document = read_json(file)
        keys = document.as_dict()
        weights = [item for key in ("model_param", "model") if key in keys for item in keys[key].as_list()]
        if not weights:
            raise document.error("names no weights; set `model_param` to a GGUF file")
        return folders.model_file_candidate(file.stem, weights[0], models_dirs, partial(_read_keys, document))
    except ModelError as error:
        return broken_candidate(file.stem, file, error)


@dataclass(frozen=True)
class ServerKeys:
    """The server's keys in a settings file, which apply only if `corral serve` is given that file first.

    There is no host: a file may come from anyone, and must not open the server to the network.
    """

    port: int | None = None
    password: str | None = None


def read_server_keys(model: str) -> ServerKeys:
    """Return the server's keys if `model` is the path of a KoboldCpp settings file, and empty ones if not."""
    file = folders.absolute(model)
    if file.suffix.lower() not in SUFFIXES or not stamp(file):
        return ServerKeys()
    keys = read_json(file).as_dict()
    # The first port that differs from the default wins.
    ports = [_port(keys[key]) for key in ("port_param", "port") if key in keys]
    port = min(ports, key=lambda port: port == _DEFAULT_PORT, default=None)
    return ServerKeys(port, keys["password"].text() if "password" in keys else None)


def _port(entry: ConfigEntry) -> int:
    if (port := entry.number()) not in range(2**16):
        raise entry.error("must be a whole number up to 65535")
    return int(port)


def _read_keys(document: ConfigEntry, config: ConfigBuilder) -> None:
    """Pass a file's keys to `config`.

    Each step pops the keys that need translating. Most of those that are left mean the same in Corral.
    """
    keys = {
        key: entry
        for key, entry in document.as_dict().items()
        if key not in ("model", "model_param", "istemplate")
    }
    for step in (
        _read_server,
        _read_accelerator,
        _read_memory,
        _read_rope,
        _read_lora_and_draft,
        _read_overrides,
        _read_chat,
    ):
        step(keys, config)
    config.set("context_shift", document.with_value(not _pop_if_on(keys, "noshift")))
    generation = _loose_object(keys.pop("gendefaults"), config).as_dict() if "gendefaults" in keys else {}
    for entry in (*generation.values(), *keys.values()):
        _take(entry, config)
    config.set("formulas", document.with_value("koboldcpp"))


def _loose_object(entry: ConfigEntry, config: ConfigBuilder) -> ConfigEntry:
    """Read a JSON object as KoboldCpp does: it may lack its braces, or have its quotation marks escaped.

    Anything else is left out with a warning, since KoboldCpp carries on without it too.
    """
    readings = [entry]
    if isinstance(text := entry.content, str):
        texts = (text, text.replace('\\"', '"'))
        readings = [entry.with_value(form) for one in texts for form in (one, f"{{{one}}}")]
    for reading in readings:
        with suppress(ModelError):
            if isinstance((parsed := json_inside(reading)).content, dict):
                return parsed
    config.skip(entry, "it does not hold a JSON object")
    return entry.with_value({})


def _take(entry: ConfigEntry, config: ConfigBuilder) -> None:
    """Pass on one of the keys that no step has popped."""
    if reason := _why_unused(entry.key):
        if entry.unquoted:  # The file lists every flag, and one that is off asks for nothing.
            config.skip(entry, reason)
    elif entry.key == "debugmode":
        config.set("debug", entry.with_value(entry.number() > 0))
    elif entry.key == "defaultgenamt":
        config.set("max_tokens", entry)
    elif entry.key in ("batchsize", "blasbatchsize"):
        config.take(entry.with_value(max(entry.number(), _SMALLEST_BATCH)))
    elif entry.key not in _UNSET_BELOW or entry.number() >= _UNSET_BELOW[entry.key]:
        config.take(entry)


@lru_cache(maxsize=1024)
def _why_unused(key: str) -> str | None:
    return next(
        (reason for keys, reason in _UNUSED_REASONS.items() if re.fullmatch(keys.replace(" ", "|"), key)),
        None,
    )


def _pop_if_on(keys: _Keys, key: str) -> ConfigEntry | None:
    """Remove a boolean key, and return its entry if it is on."""
    entry = keys.pop(key, None)
    return entry if entry and entry.boolean() else None


def _read_server(keys: _Keys, config: ConfigBuilder) -> None:
    """Warn that the server's keys, which `server_of` reads, do not configure the model."""
    keys.pop("port_param" if "port" in keys else "port", None)
    for key in ("port", "port_param", "password"):
        if entry := keys.pop(key, None):
            config.warnings.append(entry.message("counts only if `corral serve` is given this file first"))


def _read_accelerator(keys: _Keys, config: ConfigBuilder) -> None:
    for entry in filter(None, [_pop_if_on(keys, "usecpu"), _pop_if_on(keys, "noblas")]):
        config.set("accelerator", entry.with_value("cpu"))
    for key, accelerator in (("usecuda", "cuda"), ("usecublas", "cuda"), ("usevulkan", "vulkan")):
        if key in keys and (entry := keys.pop(key)).unquoted is not False:
            # The file may come from another machine, and KoboldCpp too carries on without the device.
            config.set("accelerator", entry.with_value(f"{accelerator},auto"))
            words = [word.text() for word in entry.as_list()]
            if gpus := [word for word in words if word.isdecimal()]:
                config.set("gpus", entry.with_value(gpus))
            for field, value in (_CUDA_WORDS[word] for word in words if word in _CUDA_WORDS):
                config.set(field, entry.with_value(value))


def _read_memory(keys: _Keys, config: ConfigBuilder) -> None:
    """Read the keys for mmap, the projector's device, flash attention and the KV cache's type.

    KoboldCpp has inverted some of its flags over time. A file holds both forms, and only the newer one is
    right.
    """
    if (unmapped := _pop_if_on(keys, "nommap")) and "usemmap" not in keys:
        config.set("mmap", unmapped.with_value(False))
    if entry := _pop_if_on(keys, "mmprojcpu"):
        config.set("mmproj_offload", entry.with_value(False))
    flash = keys.pop("flashattention", None)
    if "noflashattention" in keys:
        off = _pop_if_on(keys, "noflashattention")
        flash = off.with_value(False) if off else None
    if flash:
        config.set("flash_attention", flash)
    if (quant := keys.pop("quantkv", None)) and quant.unquoted:
        if quant.unquoted in [*_CACHE_TYPES]:
            quant = quant.with_value(_CACHE_TYPES[quant.unquoted])
        config.set("cache_type_k", quant)
        if not flash or flash.boolean():
            config.set("cache_type_v", quant)


def _read_rope(keys: _Keys, config: ConfigBuilder) -> None:
    """Read `ropeconfig`, which is [scale, base]. A scale of 0, or none at all, asks for automatic scaling."""
    entry = keys.pop("ropeconfig", None)
    if entry and isinstance(entry.content, list) and entry.content[0].is_blank:
        raise entry.error("lacks its first number, the scale; write 0 to have it chosen")
    scale, base, *_ = [*(item.number() for item in entry.as_list()), 10_000] if entry else (0, 0)
    if entry and scale > 0:
        config.set("rope_freq_scale", entry.with_value(scale))
        config.set("rope_freq_base", entry.with_value(base))
    else:
        config.set("auto_rope", ConfigEntry("ropeconfig", True, config.weights, 1))


def _read_lora_and_draft(keys: _Keys, config: ConfigBuilder) -> None:
    """Read `lora`, which is [adapter, base], and drop the keys of an adapter or draft model that is not set."""
    if lora := keys.pop("lora", None):
        for field, entry in zip(("lora", "lora_base"), lora.as_list(), strict=False):
            config.set(field, entry)
    else:
        keys.pop("loramult", None)
    if "draftmodel" not in keys:
        keys.pop("draftamount", None)


def _read_overrides(keys: _Keys, config: ConfigBuilder) -> None:
    """Read the keys that override GGUF metadata."""
    if entry := keys.pop("overridekv", None):
        config.set("overrides", entry.with_value(entry.text().split(",")))
    if (entry := keys.pop("moeexperts", None)) and entry.number() > 0:
        config.set(
            "overrides",
            entry.with_value(f"{config.summary.architecture}.expert_used_count=int:{entry.text()}"),
        )
    if entry := _pop_if_on(keys, "nobostoken"):
        config.set("overrides", entry.with_value("tokenizer.ggml.add_bos_token=bool:false"))


def _read_chat(keys: _Keys, config: ConfigBuilder) -> None:
    """Read the chat template, from a Jinja template or else from a chat adapter."""
    if entry := keys.pop("jinjatemplate", None):
        config.set("chat_template", entry)
    if entry := keys.pop("jinja_kwargs", None):
        config.set("chat_template_kwargs", _loose_object(entry, config))
    uses_jinja = any([_pop_if_on(keys, "jinja"), _pop_if_on(keys, "jinja_tools")])
    entry = keys.pop("chatcompletionsadapter", None)
    if (
        not entry
        or (uses_jinja and config.kind == "chat")
        or (adapter := _find_adapter(entry, config)) is None
    ):
        return
    for key in adapter.keys() - _ADAPTER_KEYS:
        config.skip(adapter[key], "Corral does not read it from an adapter")
    marks = {key: mark.text() for key, mark in adapter.items() if key in _ADAPTER_KEYS}
    config.set("chat_template", entry.with_value(_adapter_template(marks)))
    config.set("stop", entry.with_value(_adapter_stop_strings(marks)))


def _find_adapter(entry: ConfigEntry, config: ConfigBuilder) -> _Keys | None:
    """Return the keys of the chat adapter that an entry holds or names.

    None means that the GGUF's own template is used, which is also what KoboldCpp's AutoGuess goes by.
    """
    if isinstance(entry.content, dict) or entry.text().lstrip().startswith("{"):
        return _adapter_entries(json_inside(entry))
    name = entry.text().removesuffix(".json")
    if name.lower().endswith("autoguess"):
        return None if config.kind == "chat" else {}
    for place in (entry.text(), f"{name}.json", f"kcpp_adapters/{name}.json"):
        if path := find_local(entry.with_value(place), config.models_dirs):
            config.read_text(path)
            return _adapter_entries(read_json(path))
    if config.kind != "chat":
        raise entry.error(
            f"names {name!r}, which is not beside it; copy it there from KoboldCpp's kcpp_adapters"
        )
    config.skip(entry, f"{name}.json is not beside the file, so the GGUF's own template is used")
    return None


def _adapter_entries(adapter: ConfigEntry) -> _Keys:
    """Return an adapter's entries, including empty ones: only a key that is absent gets Alpaca's text."""
    return adapter.as_dict() | {
        key: mark for key, mark in (adapter.content or {}).items() if mark.content == ""
    }


def _adapter_template(adapter: Mapping[str, str]) -> str:
    """Return the Jinja chat template that formats messages as the adapter does."""
    return f"{{% set marks = {literal({**_ALPACA_ADAPTER, **adapter})} %}}\n{_ADAPTER_JINJA}"


def _adapter_stop_strings(adapter: Mapping[str, str]) -> list[str]:
    """Return the starts of a turn as stop strings, since many of these formats have no token that ends one."""
    return [{**_ALPACA_ADAPTER, **adapter}[key].strip() for key in ("user_start", "assistant_start")]
