"""LocalAI's YAML, which is Corral's own model file too: any of our settings and options is a key in it."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

from corral.catalog import folders
from corral.catalog.model import Candidate, broken
from corral.catalog.modelfiles import localai_prompts
from corral.catalog.modelfiles.builder import ConfigBuilder
from corral.catalog.modelfiles.documents import ConfigEntry, read_yaml
from corral.config import backends
from corral.core.errors import ModelError
from corral.core.model_info import Kind

# MERGED: The `request_defaults` form of LocalAI's YAML, which has a file for each endpoint of a model.


_SECTIONS = ("local_paths", "request_defaults", "x-localai-extensions")
_RENAMED = {"keep": "n_keep"}
_TEMPLATES = ("chat", "edit", "completion")


def is_one(entry: ConfigEntry) -> bool:
    return isinstance(entry.content, dict) and "registration" in entry.content


def by_model(entries: Iterable[ConfigEntry]) -> list[list[ConfigEntry]]:
    """A model has one set of defaults. The chat endpoint's come first, and so win."""
    groups: dict[str, list[ConfigEntry]] = {}
    for entry in sorted(entries, key=lambda entry: "chat" not in _registered(entry, "endpoint")):
        groups.setdefault(_registered(entry, "model") or str(entry.file), []).append(entry)
    return list(groups.values())


def keys(model: ConfigEntry) -> Iterator[ConfigEntry]:
    """The keys that say the same in the usual form."""
    endpoint = _registered(model, "endpoint")
    for entry in _flattened(model):
        if entry.key == "registration":
            yield from (item.named("name") for key, item in entry.keys().items() if key == "model")
        elif entry.key == "template":
            kind = next((kind for kind in _TEMPLATES if kind in endpoint), "completion")
            yield entry.holding({kind: entry.text()})
        elif entry.key == "roles":  # This form puts a space after the role.
            yield entry.holding({role: f"{text.text()} " for role, text in entry.keys().items()})
        else:
            yield entry.named(_RENAMED.get(entry.key, entry.key))


def _flattened(section: ConfigEntry) -> Iterator[ConfigEntry]:
    for entry in section.keys().values():
        if entry.key in _SECTIONS:
            yield from _flattened(entry)
        elif (section.key, entry.key) != ("request_defaults", "model"):  # It repeats the registered name.
            yield entry


def _registered(model: ConfigEntry, key: str) -> str:
    registration = model.content["registration"].value
    return str(registration.get(key) or "") if isinstance(registration, dict) else ""


VERSION = 1
SUFFIXES = (".yaml", ".yml")

# Read when the model is listed, or meant only for people.
_ABOUT = ("name", "model", "version", "disabled", "download_files", "description", "usage")
_PROMPTS = ("template", "roles", "system_prompt")
_KEYS = (*_ABOUT, *_PROMPTS, "parameters", "options", "known_usecases", "function", "trust_remote_code")
_PREFIXES = {"grpc": "grpc_", "autogptq": "autogptq_", "vall-e": "", "tts": ""}
_ZERO_IS_UNSET = {
    "context_size", "batch", "rope_freq_base", "rope_freq_scale", "yarn_ext_factor",
    "yarn_attn_factor", "yarn_beta_fast", "yarn_beta_slow", "lora_scale", "n_draft", "ngqa", "rms_norm_eps",
    "max_tokens", "top_p", "repeat_last_n", "mirostat_tau", "mirostat_eta", "grpc_attempts",
    "grpc_attempts_sleep_time", "n",
}  # fmt: skip
_CHOSEN_BELOW_ONE = ("threads", "parallel", "n_parallel")
_USES = {"embeddings": "embeddings", "rerank": "reranking"}
_KINDS: dict[str, Kind] = {"tts": "speech", "transcript": "transcription"}
_UNUSED = {
    "function": "Corral finds the format of tool calls in the template, or takes it from `tool_format`",
    "cuda": "a GPU is used if there is one; see `accelerator`",
    "cache_reuse": "every common prefix is reused; see also `context_shift`",
    "use_jinja": "the GGUF's own template is used unless the file gives another",
}


def models(
    files: Iterable[Path], models_dirs: Sequence[Path], external: Collection[str] = ()
) -> Iterator[Candidate]:
    """`external` has the names of the external backends."""
    registered: list[ConfigEntry] = []
    for file in files:
        try:
            entries = [item for document in read_yaml(file) for item in document.items()]
            if not entries:
                raise ModelError(f"{file} is empty; describe a model in it, or remove it.")
        except ModelError as error:
            yield broken(file.stem, file, error)
            continue
        registered += filter(is_one, entries)
        for entry in entries:
            if not is_one(entry):
                yield _candidate([entry], models_dirs, external)
    for entries in by_model(registered):
        yield _candidate(entries, models_dirs, external)


def _candidate(
    entries: list[ConfigEntry], models_dirs: Sequence[Path], external: Collection[str]
) -> Candidate:
    first = entries[0]
    name = first.file.stem
    try:
        listed = [key for entry in entries for key in _keys(entry)]
        keys = {entry.key: entry for entry in reversed(listed)}
        name = keys["name"].text().strip() if "name" in keys else name
        _check_runs_here(keys)
        read, backend = partial(_read, listed), keys["backend"].text().strip() if "backend" in keys else ""
        if backend in external:
            return folders.external(name, keys.get("model") or first.holding(""), models_dirs, read)
        if backend and not backends.is_built_in(backend):
            raise keys["backend"].fault(
                f"is {backend:.80}, which is unknown. {backends.how_to_declare(backend)}"
            )
        if "model" not in keys:
            raise first.fault("names no weights; set `model` under `parameters` to a GGUF file")
        uri = _uri(keys["model"].text(), keys.get("download_files"))
        label = backends.SAFETENSORS if backends.demanded(backend) == backends.TRANSFORMERS else None
        return folders.candidate(name, keys["model"], models_dirs, read, uri, label)
    except ModelError as error:
        return broken(name, first.file, error, line=first.line)


def _keys(model: ConfigEntry) -> Iterator[ConfigEntry]:
    """With what LocalAI nests brought to the top."""
    for entry in keys(model) if is_one(model) else model.keys().values():
        if entry.key == "parameters":
            yield from entry.keys().values()
        elif entry.key in _PREFIXES:
            yield from (item.named(_PREFIXES[entry.key] + key) for key, item in entry.keys().items())
        else:
            yield entry


def _check_runs_here(keys: dict[str, ConfigEntry]) -> None:
    if (version := keys.get("version")) and version.number() != VERSION:
        raise version.fault(f"is {version.text()}, but this Corral reads version {VERSION}; upgrade Corral")
    if (disabled := keys.get("disabled")) and disabled.switch():
        raise disabled.fault("is on; turn it off to use the model")


def _uri(filename: str, downloads: ConfigEntry | None) -> str | None:
    for download in map(ConfigEntry.keys, downloads.items() if downloads else ()):
        if {"filename", "uri"} <= download.keys() and download["filename"].text() == filename:
            return download["uri"].text()
    return None


def _read(entries: list[ConfigEntry], config: ConfigBuilder) -> None:
    for entry in entries:
        if entry.key == "options" and config.is_external:
            config.set("backend_options", entry.holding([*map(_as_written, entry.items())]))
        elif entry.key == "options":
            for option in entry.items():
                _take(_option(option), config)
        elif entry.key not in _ABOUT + _PROMPTS:
            _take(entry, config)
    localai_prompts.read([entry for entry in entries if entry.key in _PROMPTS], config)


def _take(entry: ConfigEntry, config: ConfigBuilder) -> None:
    key, value = entry.key, entry.unquoted
    is_negative = isinstance(value, int | float) and value < 0
    if key == "trust_remote_code":
        config.trusts_code = entry.switch()
    elif key == "backend" and not config.is_external:
        if backends.demanded(entry.text()) not in (None, config.backend):
            raise entry.fault(f"is {entry.text()}, which cannot load {config.weights}; leave it out")
    elif key == "cuda" and config.is_external:
        config.set("accelerator", entry.holding("cuda" if entry.switch() else "cpu"))
    elif key in _UNUSED:
        config.skip(entry, _UNUSED[key])
    elif key == "known_usecases":
        for use in sorted({item.text().lower().removeprefix("flag_") for item in entry.items()}):
            if use in _USES:
                config.set(_USES[use], entry.holding(True))
            elif use in _KINDS and config.is_external:
                config.kind = _KINDS[use]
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


def _option(entry: ConfigEntry) -> ConfigEntry:
    """One of the backend's options: `name:value`, or a name alone for a switch."""
    if isinstance(entry.content, dict) and len(entry.keys()) == 1:  # A space followed the colon.
        return next(iter(entry.keys().values()))
    name, colon, value = (part.strip() for part in entry.text().partition(":"))
    if name == "cache_ram" and value.lstrip("-").isdecimal():
        return entry.named(name).holding(None if value.startswith("-") else f"{value}MiB")
    return entry.named(name).holding(value if colon else True)


def _as_written(entry: ConfigEntry) -> str:
    """An option for an external backend, which takes it apart itself."""
    if not isinstance(entry.content, dict):
        return entry.text()
    option = _option(entry)
    return f"{option.key}:{option.text()}"
