"""KoboldCpp's saved settings: one JSON object, whose keys are its flags."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path

from corral.catalog import folders
from corral.catalog import folders as described
from corral.catalog.model import Candidate, broken
from corral.catalog.modelfiles import builder
from corral.catalog.modelfiles.builder import ConfigBuilder
from corral.catalog.modelfiles.documents import ConfigEntry, json_inside, read_json
from corral.catalog.templates.go import literal
from corral.core.errors import ModelError
from corral.core.files import stamp

# MERGED: KoboldCpp's prompts: an adapter gives the text before and after each role's message.


# What KoboldCpp uses for a key that an adapter leaves out.
_ALPACA = {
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
KEYS = (*_ALPACA, "assistant_gen")

_CHAT = """\
{{ marks.chat_start }}
{%- for m in messages %}
{% set role = "tools" if m.role == "tool" else m.role %}
{{ marks[role ~ "_start"] }}{{ m.get("content") or "" }}{{ marks[role ~ "_end"] }}
{%- endfor %}
{{ marks.get("assistant_gen", marks.assistant_start) if add_generation_prompt }}"""


def chat(adapter: Mapping[str, str]) -> str:
    return f"{{% set marks = {literal({**_ALPACA, **adapter})} %}}\n{_CHAT}"


def stops(adapter: Mapping[str, str]) -> list[str]:
    """Many of these formats have no token that ends a turn, so the start of the next one does."""
    return [{**_ALPACA, **adapter}[key].strip() for key in ("user_start", "assistant_start")]


# MERGED: The keys of a `.kcpps` file that set nothing about a model here, and why.


_REASONS = {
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
    r"autofit\w* smartcache nofastforward useswa noswa swapadding enableguidance": "Corral decides this by itself",
    (
        "device overridetensors overridenativecontext moecpu mmprojcpu visionmaxres genlimit gendefaultsoverwrite "
        r"draftgpu\w+ (no)?pipelineparallel usemtp"
    ): "Corral has no such setting",
}


@lru_cache(maxsize=1024)
def why_unused(key: str) -> str | None:
    return next(
        (reason for keys, reason in _REASONS.items() if re.fullmatch(keys.replace(" ", "|"), key)), None
    )


SUFFIXES = (".kcpps", ".kcppt")

_Keys = dict[str, ConfigEntry]
_UNSET_BELOW = {"threads": 1, "blasthreads": 1, "gpulayers": 0, "maingpu": 0, "contextsize": 1}
_CACHE_TYPES = {0: "f16", 1: "q8_0", 2: "q4_0", 3: "bf16"}
_CUDA_WORDS = {
    "lowvram": ("low_vram", True),
    "rowsplit": ("split_mode", "row"),
    "nommq": ("no_mulmatq", True),
}
_SMALLEST_BATCH = 8


def model(file: Path, models_dirs: Sequence[Path]) -> Candidate:
    try:
        document = read_json(file)
        keys = document.keys()
        weights = [item for key in ("model_param", "model") if key in keys for item in keys[key].items()]
        if not weights:
            raise document.fault("names no weights; set `model_param` to a GGUF file")
        return described.candidate(file.stem, weights[0], models_dirs, partial(_read, document))
    except ModelError as error:
        return broken(file.stem, file, error)


def _read(document: ConfigEntry, config: ConfigBuilder) -> None:
    """Each step removes the keys that it deals with. The rest have the same meaning here."""
    keys = {
        key: entry
        for key, entry in document.keys().items()
        if key not in ("model", "model_param", "istemplate")
    }
    for step in (_server, _accelerator, _memory, _rope, _extras, _overrides, _chat):
        step(keys, config)
    config.set("context_shift", document.holding(not _switch(keys, "noshift")))
    generation = json_inside(keys.pop("gendefaults")).keys() if "gendefaults" in keys else {}
    for entry in (*generation.values(), *keys.values()):
        _take(entry, config)
    config.set("formulas", document.holding("koboldcpp"))


def _take(entry: ConfigEntry, config: ConfigBuilder) -> None:
    if reason := why_unused(entry.key):
        if entry.unquoted:  # The file lists every flag, and one that is off asks for nothing.
            config.skip(entry, reason)
    elif entry.key == "debugmode":
        config.set("debug", entry.holding(entry.number() > 0))
    elif entry.key == "defaultgenamt":
        config.set("max_tokens", entry)
    elif entry.key in ("batchsize", "blasbatchsize"):
        config.take(entry.holding(max(entry.number(), _SMALLEST_BATCH)))
    elif entry.key not in _UNSET_BELOW or entry.number() >= _UNSET_BELOW[entry.key]:
        config.take(entry)


def _switch(keys: _Keys, key: str) -> ConfigEntry | None:
    entry = keys.pop(key, None)
    return entry if entry and entry.switch() else None


def _server(keys: _Keys, config: ConfigBuilder) -> None:
    """`kobold_server` reads these."""
    keys.pop("port_param" if "port" in keys else "port", None)
    for key in ("port", "port_param", "password"):
        if entry := keys.pop(key, None):
            config.warnings.append(entry.says("counts only if `corral serve` is given this file first"))


def _accelerator(keys: _Keys, config: ConfigBuilder) -> None:
    for entry in filter(None, [_switch(keys, "usecpu"), _switch(keys, "noblas")]):
        config.set("accelerator", entry.holding("cpu"))
    for key, accelerator in (("usecuda", "cuda"), ("usecublas", "cuda"), ("usevulkan", "vulkan")):
        if key in keys and (entry := keys.pop(key)).unquoted is not False:
            # The file may come from another machine, and KoboldCpp too carries on without the device.
            config.set("accelerator", entry.holding(f"{accelerator},auto"))
            words = [word.text() for word in entry.items()]
            if gpus := [word for word in words if word.isdecimal()]:
                config.set("gpus", entry.holding(gpus))
            for field, value in (_CUDA_WORDS[word] for word in words if word in _CUDA_WORDS):
                config.set(field, entry.holding(value))


def _memory(keys: _Keys, config: ConfigBuilder) -> None:
    """KoboldCpp has turned some switches around. A file holds both kinds, and only the newer one is true."""
    if (unmapped := _switch(keys, "nommap")) and "usemmap" not in keys:
        config.set("mmap", unmapped.holding(False))
    flash = keys.pop("flashattention", None)
    if "noflashattention" in keys:
        flash = (off := _switch(keys, "noflashattention")) and off.holding(False)
    if flash:
        config.set("flash_attention", flash)
    if (quant := keys.pop("quantkv", None)) and quant.unquoted:
        if quant.unquoted in [*_CACHE_TYPES]:
            quant = quant.holding(_CACHE_TYPES[quant.unquoted])
        config.set("cache_type_k", quant)
        if not flash or flash.switch():
            config.set("cache_type_v", quant)


def _rope(keys: _Keys, config: ConfigBuilder) -> None:
    entry = keys.pop("ropeconfig", None)
    if entry and isinstance(entry.content, list) and entry.content[0].is_blank:
        raise entry.fault("lacks its first number, the scale; write 0 to have it chosen")
    scale, base, *_ = [*(item.number() for item in entry.items()), 10_000] if entry else (0, 0)
    if entry and scale > 0:
        config.set("rope_freq_scale", entry.holding(scale))
        config.set("rope_freq_base", entry.holding(base))
    else:
        config.set("auto_rope", ConfigEntry("ropeconfig", True, config.weights, 1))


def _extras(keys: _Keys, config: ConfigBuilder) -> None:
    if lora := keys.pop("lora", None):
        for field, entry in zip(("lora", "lora_base"), lora.items(), strict=False):
            config.set(field, entry)
    else:
        keys.pop("loramult", None)
    if "draftmodel" not in keys:
        keys.pop("draftamount", None)


def _overrides(keys: _Keys, config: ConfigBuilder) -> None:
    if entry := keys.pop("overridekv", None):
        config.set("overrides", entry.holding(entry.text().split(",")))
    if (entry := keys.pop("moeexperts", None)) and entry.number() > 0:
        config.set(
            "overrides", entry.holding(f"{config.summary.architecture}.expert_used_count=int:{entry.text()}")
        )
    if entry := _switch(keys, "nobostoken"):
        config.set("overrides", entry.holding("tokenizer.ggml.add_bos_token=bool:false"))


def _chat(keys: _Keys, config: ConfigBuilder) -> None:
    if entry := keys.pop("jinjatemplate", None):
        config.set("chat_template", entry)
    if entry := keys.pop("jinja_kwargs", None):
        config.set("chat_template_kwargs", json_inside(entry))
    uses_jinja = any([_switch(keys, "jinja"), _switch(keys, "jinja_tools")])
    entry = keys.pop("chatcompletionsadapter", None)
    if not entry or (uses_jinja and config.kind == "chat") or (adapter := _adapter(entry, config)) is None:
        return
    for key in adapter.keys() - KEYS:
        config.skip(adapter[key], "Corral does not read it from an adapter")
    marks = {key: mark.text() for key, mark in adapter.items() if key in KEYS}
    config.set("chat_template", entry.holding(chat(marks)))
    config.set("stop", entry.holding(stops(marks)))


def _adapter(entry: ConfigEntry, config: ConfigBuilder) -> _Keys | None:
    """None leaves the GGUF's own template, which is what AutoGuess looks at."""
    if isinstance(entry.content, dict) or entry.text().lstrip().startswith("{"):
        return _marks(json_inside(entry))
    name = entry.text().removesuffix(".json")
    if name.lower().endswith("autoguess"):
        return None if config.kind == "chat" else {}
    for place in (entry.text(), f"{name}.json", f"kcpp_adapters/{name}.json"):
        if path := builder.local(entry.holding(place), config.folders):
            config.read(path)
            return _marks(read_json(path))
    if config.kind != "chat":
        raise entry.fault(
            f"names {name!r}, which is not beside it; copy it there from KoboldCpp's kcpp_adapters"
        )
    config.skip(entry, f"{name}.json is not beside the file, so the GGUF's own template is used")
    return None


def _marks(adapter: ConfigEntry) -> _Keys:
    """An empty mark is not an absent one, which would be Alpaca's."""
    return adapter.keys() | {key: mark for key, mark in (adapter.content or {}).items() if mark.content == ""}


# MERGED: The keys of a `.kcpps` file that are about the server. They count only where it is the model to serve.


_USUAL_PORT = 5001


@dataclass(frozen=True)
class Server:
    """It has no host: a file may come from anyone, and must not open the server to the network."""

    port: int | None = None
    password: str | None = None


def server_of(model: str) -> Server:
    """Empty, unless `model` is the path of such a file."""
    file = folders.absolute(model)
    if file.suffix.lower() not in SUFFIXES or not stamp(file):
        return Server()
    keys = read_json(file).keys()
    # The first of these that was changed counts.
    ports = [_port(keys[key]) for key in ("port_param", "port") if key in keys]
    port = min(ports, key=lambda port: port == _USUAL_PORT, default=None)
    return Server(port, keys["password"].text() if "password" in keys else None)


def _port(entry: ConfigEntry) -> int:
    if (port := entry.number()) not in range(2**16):
        raise entry.fault("must be a whole number up to 65535")
    return int(port)
