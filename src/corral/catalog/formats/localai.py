"""LocalAI's YAML, which is Corral's own model file too: any of our settings and options is a key in it."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

from corral.catalog.candidate import Candidate, broken
from corral.catalog.config import Config
from corral.catalog.entry import Entry
from corral.catalog.formats import described, localai_prompts, registrations
from corral.catalog.yaml_files import read_yaml
from corral.core.errors import ModelError
from corral.core.settings.backends import is_llama_cpp

VERSION = 1
SUFFIXES = (".yaml", ".yml")

# Read when the model is listed, or meant only for people.
_ABOUT = ("name", "model", "version", "backend", "disabled", "download_files", "description", "usage")
_PROMPTS = ("template", "roles", "system_prompt")
_KEYS = (*_ABOUT, *_PROMPTS, "parameters", "options", "known_usecases", "function")
_PREFIXES = {"grpc": "grpc_", "autogptq": "autogptq_", "vall-e": "", "tts": ""}
_ZERO_IS_UNSET = {
    "context_size", "batch", "rope_freq_base", "rope_freq_scale", "yarn_ext_factor",
    "yarn_attn_factor", "yarn_beta_fast", "yarn_beta_slow", "lora_scale", "n_draft", "ngqa", "rms_norm_eps",
    "max_tokens", "top_p", "repeat_last_n", "mirostat_tau", "mirostat_eta", "grpc_attempts",
    "grpc_attempts_sleep_time", "n",
}  # fmt: skip
_CHOSEN_BELOW_ONE = ("threads", "parallel", "n_parallel")
_USES = {"embeddings": "embeddings", "rerank": "reranking"}
_UNUSED = {
    "function": "Corral finds the format of tool calls in the template, or takes it from `tool_format`",
    "cuda": "a GPU is used if there is one; see `accelerator`",
    "cache_reuse": "every common prefix is reused; see also `context_shift`",
    "use_jinja": "the GGUF's own template is used unless the file gives another",
}


def models(files: Iterable[Path], models_dirs: Sequence[Path]) -> Iterator[Candidate]:
    registered: list[Entry] = []
    for file in files:
        try:
            entries = [item for document in read_yaml(file) for item in document.items()]
            if not entries:
                raise ModelError(f"{file} is empty; describe a model in it, or remove it.")
        except ModelError as error:
            yield broken(file.stem, file, error)
            continue
        registered += filter(registrations.is_one, entries)
        for entry in entries:
            if not registrations.is_one(entry):
                yield _candidate([entry], models_dirs)
    for entries in registrations.by_model(registered):
        yield _candidate(entries, models_dirs)


def _candidate(entries: list[Entry], models_dirs: Sequence[Path]) -> Candidate:
    first = entries[0]
    name = first.file.stem
    try:
        listed = [key for entry in entries for key in _keys(entry)]
        keys = {entry.key: entry for entry in reversed(listed)}
        name = keys["name"].text().strip() if "name" in keys else name
        _check_runs_here(keys)
        if "model" not in keys:
            raise first.fault("names no weights; set `model` under `parameters` to a GGUF file")
        uri = _uri(keys["model"].text(), keys.get("download_files"))
        return described.candidate(name, keys["model"], models_dirs, partial(_read, listed), uri)
    except ModelError as error:
        return broken(name, first.file, error, line=first.line)


def _keys(model: Entry) -> Iterator[Entry]:
    """With what LocalAI nests brought to the top."""
    for entry in registrations.keys(model) if registrations.is_one(model) else model.keys().values():
        if entry.key == "parameters":
            yield from entry.keys().values()
        elif entry.key in _PREFIXES:
            yield from (item.named(_PREFIXES[entry.key] + key) for key, item in entry.keys().items())
        else:
            yield entry


def _check_runs_here(keys: dict[str, Entry]) -> None:
    if (version := keys.get("version")) and version.number() != VERSION:
        raise version.fault(f"is {version.text()}, but this Corral reads version {VERSION}; upgrade Corral")
    if (disabled := keys.get("disabled")) and disabled.switch():
        raise disabled.fault("is on; turn it off to use the model")
    if (backend := keys.get("backend")) and not is_llama_cpp(backend.text()):
        raise backend.fault(
            f"is {backend.text():.80}, but Corral runs only llama-cpp; use a GGUF model with that"
        )


def _uri(filename: str, downloads: Entry | None) -> str | None:
    for download in map(Entry.keys, downloads.items() if downloads else ()):
        if {"filename", "uri"} <= download.keys() and download["filename"].text() == filename:
            return download["uri"].text()
    return None


def _read(entries: list[Entry], config: Config) -> None:
    for entry in entries:
        if entry.key == "options":
            for option in entry.items():
                _take(_option(option), config)
        elif entry.key not in _ABOUT + _PROMPTS:
            _take(entry, config)
    localai_prompts.read([entry for entry in entries if entry.key in _PROMPTS], config)


def _take(entry: Entry, config: Config) -> None:
    key, value = entry.key, entry.unquoted
    is_negative = isinstance(value, int | float) and value < 0
    if key in _UNUSED:
        config.skip(entry, _UNUSED[key])
    elif key == "known_usecases":
        for use in {item.text().lower().removeprefix("flag_") for item in entry.items()} & _USES.keys():
            config.set(_USES[use], entry.holding(True))
    elif key == "pooling" and value == "rank":
        config.set("reranking", entry.holding(True))
    elif key == "pooling" and value == "none":
        config.skip(entry, "Corral gives one embedding for each text")
    elif key in _CHOSEN_BELOW_ONE and (is_negative or value == 0):
        return
    elif key == "context_size" and is_negative:
        config.set("context", entry.holding(config.summary.trained_context))
    elif key in ("gpu_layers", "temperature") and is_negative:
        config.take(entry.holding(999 if key == "gpu_layers" else 0))
    elif key not in _ZERO_IS_UNSET or value != 0:
        config.take(entry, _KEYS)


def _option(entry: Entry) -> Entry:
    """One of the backend's options: `name:value`, or a name alone for a switch."""
    if isinstance(entry.content, dict) and len(entry.keys()) == 1:  # A space followed the colon.
        return next(iter(entry.keys().values()))
    name, colon, value = (part.strip() for part in entry.text().partition(":"))
    if name == "cache_ram" and value.lstrip("-").isdecimal():
        return entry.named(name).holding(None if value.startswith("-") else f"{value}MiB")
    return entry.named(name).holding(value if colon else True)
