"""Reads Ollama's Modelfile, which describes a model as another one with other parameters, prompts and adapters."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from corral.catalog.model import ModelFile
from corral.catalog.modelfiles import ollama
from corral.catalog.modelfiles.builder import ConfigBuilder, find_local, missing_file_error
from corral.catalog.modelfiles.documents import ConfigEntry, read_text
from corral.catalog.templates.go import GoTemplate
from corral.catalog.templates.ollama import opened_with
from corral.catalog.weights.header import read_header
from corral.catalog.weights.sampling import SamplingDefaults
from corral.catalog.weights.summary import summarize
from corral.core.errors import ModelError

_INSTRUCTIONS = (
    "FROM", "PARAMETER", "SYSTEM", "TEMPLATE", "MESSAGE", "ADAPTER", "DRAFT", "LICENSE",
    "RENDERER", "PARSER", "REQUIRES",
)  # fmt: skip
_ROLES = ("system", "user", "assistant")
_BLANKS_AND_COMMENTS = re.compile(r"(?:\s|#.*)*")
_WORD = re.compile(r"(\S*)[^\S\n]*")
# As in Ollama, a quoted value has no escapes, and ends at the first closing quote that ends a line.
_VALUE = re.compile(
    r'"""(?P<triple>(?s:.*?))"""[^\S\n]*$|"(?!"")(?P<quoted>(?s:.*?))"[^\S\n]*$|(?P<bare>(?!").*)',
    re.MULTILINE,
)
_COMMENT_AFTER_VALUE = re.compile(r"[^\S\n]+#.*")
_TYPOGRAPHIC_QUOTES = ("\u201c", "\u201d", "\u201e")


class Modelfile:
    """The instructions of a Modelfile. Reading one that is malformed raises a `ModelError` with its line."""

    def __init__(self, path: Path) -> None:
        self._entries: defaultdict[str, list[ConfigEntry]] = defaultdict(list)
        for instruction, entry in _parse(path):
            self._entries[instruction].append(entry)
        if not self._entries["FROM"]:
            raise ModelError(f"{path} has no FROM line; add one that names a model or a GGUF file.")

    @property
    def base(self) -> str:
        """The model that the first FROM names: an absolute path, or else a name."""
        entry = self._entries["FROM"][0]
        if path := find_local(entry, ()):
            return str(path)
        if re.match(r"[.~/\\]|[A-Za-z]:[/\\]|[^:]*\.gguf$", entry.text()):
            raise missing_file_error(entry)
        return entry.text()

    def values_over(self, base: ModelFile) -> tuple[dict[str, Any], list[str]]:
        """Return the settings and default options that the file sets, and a warning for all that has no effect."""
        entries = self._entries
        config = ConfigBuilder(base.path, summarize(base.path))
        config.kind, config.sampling = base.kind, SamplingDefaults()
        # The last value of a parameter counts, except that stop strings add up.
        last = {entry.key: entry for entry in entries["PARAMETER"]}
        for entry in entries["PARAMETER"]:
            if entry.key == "stop" or entry is last[entry.key]:
                ollama.read_parameter(entry, config)
        for instruction, field in (("SYSTEM", "system_prompt"), ("DRAFT", "draft_model")):
            if entries[instruction]:
                config.set(field, entries[instruction][-1])
        if adapters := entries["ADAPTER"]:
            paths = [str(_adapter(entry, config)) for entry in adapters]
            config.set("lora", adapters[0].with_value(paths))
        for entry in entries["FROM"][1:]:
            config.set("mmproj", _projector(entry))
        for entry in entries["LICENSE"]:
            config.skip(entry, "Corral keeps no license text")
        if base.kind in ("chat", "completion") and (jinja := self._chat_template(base, config)):
            config.set("chat_template", entries["FROM"][0].with_value(jinja))
        config.finish()
        return config.settings | config.defaults, config.warnings

    def _chat_template(self, base: ModelFile, config: ConfigBuilder) -> str | None:
        """Return TEMPLATE as Jinja, with the MESSAGE lines written in, or None if the base's template stays."""
        entries, jinja = self._entries, None
        if entries["TEMPLATE"]:
            entry = entries["TEMPLATE"][-1]
            template = GoTemplate(entry.text(), f"The TEMPLATE in line {entry.line} of {entry.file}")
            built_in = bool(entries["RENDERER"] or entries["PARSER"])
            jinja = ollama.choose_template(entry, template, config, built_in=built_in)
        if not (messages := entries["MESSAGE"]):
            return jinja
        jinja = jinja or base.settings.get("chat_template")
        if not jinja and base.path.suffix != ".json":
            jinja = str(read_header(base.path).metadata.get("tokenizer.chat_template", ""))
        if not jinja or "{" not in jinja:
            raise (
                messages[0]
                .with_key("MESSAGE")
                .error(f"needs a TEMPLATE, since {base.name} has none in Jinja")
            )
        return opened_with([(message.key, message.text()) for message in messages], jinja)


def _adapter(entry: ConfigEntry, config: ConfigBuilder) -> Path:
    path = config.require_file(entry)
    if path.is_dir() or path.suffix == ".safetensors":
        raise entry.error("must be a GGUF file; convert it with llama.cpp's convert_lora_to_gguf.py")
    return path


def _projector(entry: ConfigEntry) -> ConfigEntry:
    path = find_local(entry, ())
    if not (path and path.is_file() and read_header(path).metadata.get("general.architecture") == "clip"):
        raise entry.error("comes a second time, and names no projector; keep one FROM line")
    return entry


def _parse(path: Path) -> Iterator[tuple[str, ConfigEntry]]:
    """Yield each instruction with its value. The entry's key is a parameter's name, or a message's role."""
    text, at = read_text(path), 0

    def read(pattern: re.Pattern[str]) -> re.Match[str]:
        nonlocal at
        if not (match := pattern.match(text, at)):
            raise entry.error("opens a quote that no line ends with; close it, and put nothing after it")
        at = match.end()
        return match

    while read(_BLANKS_AND_COMMENTS).end() < len(text):
        line = text.count("\n", 0, at) + 1
        written = read(_WORD)[1]
        entry = ConfigEntry(written[:40], None, path, line)
        if (instruction := written.upper()) not in _INSTRUCTIONS:
            raise entry.error(
                f'is not one of {", ".join(_INSTRUCTIONS)}; put """ around a text of several lines'
            )
        if instruction in ("PARAMETER", "MESSAGE"):
            entry = entry.with_key(read(_WORD)[1].lower() or written)
        if instruction == "MESSAGE" and entry.key not in _ROLES:
            raise entry.error(f"is not a role; write {', '.join(_ROLES)}")
        yield instruction, _with_value(instruction, entry, read(_VALUE))


def _with_value(instruction: str, entry: ConfigEntry, match: re.Match[str]) -> ConfigEntry:
    """Give an entry its value, and refuse one that was surely not meant as Ollama would read it."""
    is_prose = instruction in ("SYSTEM", "TEMPLATE", "MESSAGE", "LICENSE")
    value = match[match.lastgroup or 0]
    if match["bare"] is not None:
        value = (value if is_prose or entry.key == "stop" else _COMMENT_AFTER_VALUE.sub("", value)).strip()
        if not value:
            raise entry.error("has no value on its line")
        if value.startswith(_TYPOGRAPHIC_QUOTES):
            raise entry.error('starts with a typographic quote; write a plain "')
    elif match["quoted"] and (lost := re.search(rf"\n({'|'.join(_INSTRUCTIONS)}) .*\Z", value)):
        raise entry.error(
            f"has a quote that runs on into a {lost[1]} line; close it, and put nothing after it"
        )
    return entry.with_value(value)
