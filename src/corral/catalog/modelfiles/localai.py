"""Reads LocalAI's YAML, which is also Corral's own model file: every setting and option is a valid key in it.

Two forms are read. In the usual form, each mapping describes one model. The *registration* form has a file
for each endpoint of a model, with the sections `registration`, `local_paths` and `request_defaults`; it is
translated to the usual form. localai_prompts.py reads the keys that shape prompts.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

from corral.catalog import folders
from corral.catalog.model import Candidate, broken_candidate
from corral.catalog.modelfiles import localai_prompts
from corral.catalog.modelfiles.builder import ConfigBuilder
from corral.catalog.modelfiles.documents import ConfigEntry, read_yaml
from corral.config import backends
from corral.core.errors import ModelError
from corral.core.model_info import Kind

VERSION = 1
SUFFIXES = (".yaml", ".yml")

# These keys are read when the model is listed, or are meant only for people.
_LISTING_KEYS = ("name", "model", "version", "disabled", "download_files", "description", "usage")
_PROMPT_KEYS = ("template", "roles", "system_prompt")
_OWN_KEYS = (
    *_LISTING_KEYS,
    *_PROMPT_KEYS,
    "parameters",
    "options",
    "known_usecases",
    "function",
    "trust_remote_code",
)
# The keys in each of these sections become top-level keys with this prefix.
_SECTION_PREFIXES = {"grpc": "grpc_", "autogptq": "autogptq_", "vall-e": "", "tts": ""}
_ZERO_IS_UNSET = {
    "context_size", "batch", "rope_freq_base", "rope_freq_scale", "yarn_ext_factor",
    "yarn_attn_factor", "yarn_beta_fast", "yarn_beta_slow", "lora_scale", "n_draft", "ngqa", "rms_norm_eps",
    "max_tokens", "top_p", "repeat_last_n", "mirostat_tau", "mirostat_eta", "grpc_attempts",
    "grpc_attempts_sleep_time", "n",
}  # fmt: skip
_UNSET_BELOW_ONE = ("threads", "parallel", "n_parallel")
_USE_CASE_SETTINGS = {"embeddings": "embeddings", "rerank": "reranking"}
_USE_CASE_KINDS: dict[str, Kind] = {"tts": "speech", "transcript": "transcription"}
_UNUSED_REASONS = {
    "function": "Corral finds the format of tool calls in the template, or takes it from `tool_format`",
    "cuda": "a GPU is used if there is one; see `accelerator`",
    "cache_reuse": "every common prefix is reused; see also `context_shift`",
    "use_jinja": "the GGUF's own template is used unless the file gives another",
}

# The sections, the spellings and the endpoints of the registration form.
_REGISTRATION_SECTIONS = ("local_paths", "request_defaults", "x-localai-extensions")
_REGISTRATION_ALIASES = {"keep": "n_keep"}
_ENDPOINT_TEMPLATES = ("chat", "edit", "completion")


def candidates(
    files: Iterable[Path], models_dirs: Sequence[Path], external: Collection[str] = ()
) -> Iterator[Candidate]:
    """Yield a candidate for each model that `files` describe. `external` names the external backends.

    A file or entry that cannot be read gives a broken candidate, so that it hides no other model.
    """
    registered: list[ConfigEntry] = []
    for file in files:
        try:
            entries = [item for document in read_yaml(file) for item in document.as_list()]
            if not entries:
                raise ModelError(f"{file} is empty; describe a model in it, or remove it.")
        except ModelError as error:
            yield broken_candidate(file.stem, file, error)
            continue
        registered += filter(_is_registration, entries)
        for entry in entries:
            if not _is_registration(entry):
                yield _candidate([entry], models_dirs, external)
    for entries in _group_by_model(registered):
        yield _candidate(entries, models_dirs, external)


def _candidate(
    entries: list[ConfigEntry], models_dirs: Sequence[Path], external: Collection[str]
) -> Candidate:
    """Return the candidate for one model: one entry, or in the registration form one for each endpoint."""
    first = entries[0]
    name = first.file.stem
    try:
        listed = [key for entry in entries for key in _flat_keys(entry)]
        keys = {entry.key: entry for entry in reversed(listed)}
        name = keys["name"].text().strip() if "name" in keys else name
        _check_usable(keys)
        read = partial(_read_keys, listed)
        backend = keys["backend"].text().strip() if "backend" in keys else ""
        if backend in external:
            return folders.external_candidate(
                name, keys.get("model") or first.with_value(""), models_dirs, read
            )
        if backend and not backends.is_built_in(backend):
            raise keys["backend"].error(
                f"is {backend:.80}, which is unknown. {backends.how_to_declare(backend)}"
            )
        if "model" not in keys:
            raise first.error("names no weights; set `model` under `parameters` to a GGUF file")
        uri = _download_uri(keys["model"].text(), keys.get("download_files"))
        label = backends.SAFETENSORS if backends.builtin_for(backend) == backends.TRANSFORMERS else None
        return folders.model_file_candidate(name, keys["model"], models_dirs, read, uri=uri, label=label)
    except ModelError as error:
        return broken_candidate(name, first.file, error, line=first.line)


def _flat_keys(model: ConfigEntry) -> Iterator[ConfigEntry]:
    """Yield a model's keys, with those in `parameters` and similar sections moved to the top level."""
    for entry in _registration_keys(model) if _is_registration(model) else model.as_dict().values():
        if entry.key == "parameters":
            yield from entry.as_dict().values()
        elif entry.key in _SECTION_PREFIXES:
            yield from (
                item.with_key(_SECTION_PREFIXES[entry.key] + key) for key, item in entry.as_dict().items()
            )
        else:
            yield entry


def _check_usable(keys: dict[str, ConfigEntry]) -> None:
    """Raise `ModelError` if the file has another format version, or the model is disabled."""
    if (version := keys.get("version")) and version.number() != VERSION:
        raise version.error(f"is {version.text()}, but this Corral reads version {VERSION}; upgrade Corral")
    if (disabled := keys.get("disabled")) and disabled.boolean():
        raise disabled.error("is on; turn it off to use the model")


def _download_uri(filename: str, downloads: ConfigEntry | None) -> str | None:
    """Return the URI that `download_files` gives for `filename`, if it gives one."""
    for download in map(ConfigEntry.as_dict, downloads.as_list() if downloads else ()):
        if {"filename", "uri"} <= download.keys() and download["filename"].text() == filename:
            return download["uri"].text()
    return None


def _read_keys(entries: list[ConfigEntry], config: ConfigBuilder) -> None:
    for entry in entries:
        if entry.key == "options" and config.is_external:
            config.set("backend_options", entry.with_value([*map(_option_text, entry.as_list())]))
        elif entry.key == "options":
            for option in entry.as_list():
                _take(_parse_option(option), config)
        elif entry.key not in _LISTING_KEYS + _PROMPT_KEYS:
            _take(entry, config)
    localai_prompts.read_prompts([entry for entry in entries if entry.key in _PROMPT_KEYS], config)


def _take(entry: ConfigEntry, config: ConfigBuilder) -> None:
    """Pass one key to `config`, translating the keys and values that have a special meaning in LocalAI."""
    key, value = entry.key, entry.unquoted
    is_negative = isinstance(value, int | float) and value < 0
    if key == "trust_remote_code":
        config.trusts_code = entry.boolean()
    elif key == "backend" and not config.is_external:
        if backends.builtin_for(entry.text()) not in (None, config.backend):
            raise entry.error(f"is {entry.text()}, which cannot load {config.weights}; leave it out")
    elif key == "cuda" and config.is_external:
        config.set("accelerator", entry.with_value("cuda" if entry.boolean() else "cpu"))
    elif key in _UNUSED_REASONS:
        config.skip(entry, _UNUSED_REASONS[key])
    elif key == "known_usecases":
        for use in sorted({item.text().lower().removeprefix("flag_") for item in entry.as_list()}):
            if use in _USE_CASE_SETTINGS:
                config.set(_USE_CASE_SETTINGS[use], entry.with_value(True))
            elif use in _USE_CASE_KINDS and config.is_external:
                config.kind = _USE_CASE_KINDS[use]
    elif key == "pooling" and value == "rank":
        config.set("reranking", entry.with_value(True))
    elif key == "pooling" and value == "none":
        config.skip(entry, "Corral gives one embedding for each text")
    elif key in _UNSET_BELOW_ONE and (is_negative or value == 0):
        return
    elif key == "context_size" and is_negative:
        config.set("context", entry.with_value(config.summary.trained_context))
    elif key in ("gpu_layers", "temperature") and is_negative:
        config.take(entry.with_value(999 if key == "gpu_layers" else 0))
    elif key not in _ZERO_IS_UNSET or value != 0:
        config.take(entry, _OWN_KEYS)


def _parse_option(entry: ConfigEntry) -> ConfigEntry:
    """Turn an item of `options` into an entry. An item is `name:value`, or a name alone for a boolean."""
    if isinstance(entry.content, dict) and len(entry.as_dict()) == 1:  # A space followed the colon.
        return next(iter(entry.as_dict().values()))
    name, colon, value = (part.strip() for part in entry.text().partition(":"))
    if name == "cache_ram" and value.lstrip("-").isdecimal():
        return entry.with_key(name).with_value(None if value.startswith("-") else f"{value}MiB")
    return entry.with_key(name).with_value(value if colon else True)


def _option_text(entry: ConfigEntry) -> str:
    """Return an item of `options` as `name:value` text for an external backend, which parses it itself."""
    if not isinstance(entry.content, dict):
        return entry.text()
    option = _parse_option(entry)
    return f"{option.key}:{option.text()}"


def _is_registration(entry: ConfigEntry) -> bool:
    return isinstance(entry.content, dict) and "registration" in entry.content


def _group_by_model(entries: Iterable[ConfigEntry]) -> list[list[ConfigEntry]]:
    """Group registrations by their model. The chat endpoint's comes first, so that its defaults win."""
    groups: dict[str, list[ConfigEntry]] = {}
    for entry in sorted(entries, key=lambda entry: "chat" not in _registration_value(entry, "endpoint")):
        groups.setdefault(_registration_value(entry, "model") or str(entry.file), []).append(entry)
    return list(groups.values())


def _registration_keys(model: ConfigEntry) -> Iterator[ConfigEntry]:
    """Yield the keys of the usual form that say what a registration says."""
    endpoint = _registration_value(model, "endpoint")
    for entry in _flatten_sections(model):
        if entry.key == "registration":
            yield from (item.with_key("name") for key, item in entry.as_dict().items() if key == "model")
        elif entry.key == "template":
            kind = next((kind for kind in _ENDPOINT_TEMPLATES if kind in endpoint), "completion")
            yield entry.with_value({kind: entry.text()})
        elif entry.key == "roles":  # This form puts a space after the role.
            yield entry.with_value({role: f"{text.text()} " for role, text in entry.as_dict().items()})
        else:
            yield entry.with_key(_REGISTRATION_ALIASES.get(entry.key, entry.key))


def _flatten_sections(section: ConfigEntry) -> Iterator[ConfigEntry]:
    for entry in section.as_dict().values():
        if entry.key in _REGISTRATION_SECTIONS:
            yield from _flatten_sections(entry)
        elif (section.key, entry.key) != ("request_defaults", "model"):  # It repeats the registered name.
            yield entry


def _registration_value(model: ConfigEntry, key: str) -> str:
    registration = model.content["registration"].value
    return str(registration.get(key) or "") if isinstance(registration, dict) else ""
