"""Reads YAML within bounds on its nesting and its aliases, and keeps each value's line."""

import json
import math
import re
import stat
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from corral.core.errors import ModelError
from corral.core.files import NOT_TEXT, cache_key, lines_of

# MERGED: One key of a configuration file, with its value and the line that it is on.


_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_SWITCHES = {"yes": True, "on": True, "no": False, "off": False}
_INTEGER = re.compile(r"[-+]?[0-9]{1,30}")
_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")


@dataclass(frozen=True)
class ConfigEntry:
    key: str
    content: Any
    """A scalar, a list of entries, or entries by their keys."""
    file: Path
    line: int
    written: str | None = None
    """A scalar's own spelling: the name `3.10` is not the number 3.1."""

    @classmethod
    def of(cls, key: str, value: Any, file: Path, line: int) -> "ConfigEntry":
        if isinstance(value, dict):
            value = {name: cls.of(name, item, file, line) for name, item in value.items()}
        elif isinstance(value, list | tuple):
            value = [cls.of(key, item, file, line) for item in value]
        return cls(key, value, file, line)

    def holding(self, value: Any) -> "ConfigEntry":
        return self.of(self.key, value, self.file, self.line)

    def named(self, key: str) -> "ConfigEntry":
        return replace(self, key=key)

    @property
    def is_blank(self) -> bool:
        return self.content in (None, "", {}) or (
            isinstance(self.content, list) and all(item.is_blank for item in self.content)
        )

    @property
    def value(self) -> Any:
        if isinstance(self.content, dict):
            return {key: item.value for key, item in self.content.items()}
        return [item.value for item in self.content] if isinstance(self.content, list) else self.content

    @property
    def unquoted(self) -> Any:
        """The value, with a number or a truth that was put in quotes taken out of them."""
        if isinstance(self.content, list):
            return [item.unquoted for item in self.items()]
        if isinstance(self.content, str) and (value := scalar(self.content)) is not None:
            return value
        return self.value

    def texts(self) -> str | list[str]:
        return [item.text() for item in self.items()] if isinstance(self.content, list) else self.text()

    def text(self) -> str:
        if isinstance(self.content, list | dict):
            raise self.fault("must be text; put it in quotes")
        return "" if self.content is None else self.written or str(self.content)

    def number(self) -> float:
        if isinstance(value := self.unquoted, int | float) and abs(value) < math.inf:
            return value
        raise self.fault(f"must be a number such as 2 or 0.5, not {self.value!r:.60}")

    def switch(self) -> bool:
        value = self.unquoted
        value = _SWITCHES.get(value.lower(), value) if isinstance(value, str) else value
        if value in (True, False):
            return bool(value)
        raise self.fault(f"must be true or false, not {self.value!r:.60}")

    def items(self) -> list["ConfigEntry"]:
        """One value counts as a list of one."""
        return [
            item for item in (self.content if isinstance(self.content, list) else [self]) if not item.is_blank
        ]

    def keys(self) -> dict[str, "ConfigEntry"]:
        """A key with a blank value is as good as absent."""
        if not isinstance(self.content, dict) and not self.is_blank:
            raise self.fault("must hold keys with values")
        pairs = self.content.items() if isinstance(self.content, dict) else ()
        return {key: entry for key, entry in pairs if not entry.is_blank}

    def says(self, what: str) -> str:
        return f"{self.file}, line {self.line}: {f'`{self.key}`' if self.key else 'the entry'} {what}."

    def fault(self, what: str) -> ModelError:
        return ModelError(self.says(what))


def scalar(written: str) -> Any:
    """As YAML 1.2 reads it, in which `no` and `12:30` stay text."""
    word = written.strip()
    if word.lower() in _WORDS:
        return _WORDS[word.lower()]
    if _INTEGER.fullmatch(word):
        return int(word)
    return float(word) if _NUMBER.fullmatch(word) else written


# MERGED: Reads text and JSON files within bounds, and names the line of any fault.


_MAX_BYTES = 4 * 2**20
MAX_DEPTH = 32
_JSON_KEY = re.compile(r'"((?:[^"\\]|\\.)*)"(\s*:)?|\n')


def read_text(path: Path) -> str:
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise ModelError(f"{path} is not a regular file; remove it.")
        if path.stat().st_size > _MAX_BYTES:
            raise ModelError(
                f"{path} is larger than {_MAX_BYTES // 2**20} MiB, so it cannot be a model's settings."
            )
        with path.open("rb") as file:
            text = lines_of(file).read()
    except OSError as error:
        raise ModelError(f"{path} cannot be read ({error.strerror}); check its path and rights.") from error
    if unreadable := NOT_TEXT.search(text):
        line = text.count("\n", 0, unreadable.start()) + 1
        raise ModelError(f"{path}, line {line}: this is not UTF-8 text; save the file as UTF-8.")
    return text


def read_json(path: Path) -> ConfigEntry:
    return _read_json(path, cache_key(path))


def json_inside(entry: ConfigEntry) -> ConfigEntry:
    """For a value that is either an object, or text that holds one."""
    if not isinstance(entry.content, str):
        return entry
    try:
        return entry.holding(_parse_json(entry.content))
    except ValueError as error:
        raise entry.fault(f"does not hold JSON ({error})") from None


@lru_cache(maxsize=8192)
def _read_json(path: Path, _key: object) -> ConfigEntry:
    text = read_text(path)
    try:
        value = _parse_json(text)
    except json.JSONDecodeError as error:
        remedy = r"write each \ twice" if "escape" in error.msg else "correct it"
        raise ModelError(f"{path}, line {error.lineno}: this is not JSON ({error.msg}); {remedy}.") from None
    except ValueError as error:
        raise ModelError(f"{path} cannot be read ({error}); correct it.") from None
    if not isinstance(value, dict):
        return ConfigEntry.of("", value, path, 1)
    line, lines = 1, dict[str, int]()
    for match in _JSON_KEY.finditer(text):
        if match[2]:
            lines.setdefault(match[1], line)
        line += match[0].count("\n")
    return ConfigEntry(
        "", {key: ConfigEntry.of(key, item, path, lines.get(key, 1)) for key, item in value.items()}, path, 1
    )


def _parse_json(text: str) -> Any:
    try:
        level = [value := json.loads(text)]
        for _ in range(MAX_DEPTH):
            lists = ([*item.values()] if isinstance(item, dict) else item for item in level)
            level = [item for items in lists if isinstance(items, list) for item in items]
    except RecursionError:
        level = [None]
    if level:
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
    if re.search("[\ud800-\udfff]", json.dumps(value, ensure_ascii=False)):
        raise ValueError("it holds half of a surrogate pair")
    return value


_MAX_EXPANDED = 16 * 2**20
_VALUE_COST = 64  # An entry takes more memory than its text.
_PLAIN_TAGS = {f"tag:yaml.org,2002:{kind}" for kind in ("str", "int", "float", "bool", "null", "seq", "map")}
_REMEDIES = {
    "\t": "indent with spaces, not tabs",
    "\\": "write / for \\, or use single quotes",
    "```": "remove the Markdown fence",
}


def read_yaml(path: Path) -> list[ConfigEntry]:
    """One entry for each document in the file."""
    return _read_yaml(path, cache_key(path))


@lru_cache(maxsize=8192)
def _read_yaml(path: Path, _key: object) -> list[ConfigEntry]:
    import yaml  # Not needed for a folder of GGUF files.

    text = read_text(path)
    try:
        return _Builder(path, yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))).documents()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        remedy = _remedy(text, line)
        raise ModelError(f"{path}, line {line}: this is not YAML ({error.problem}); {remedy}.") from None
    except yaml.reader.ReaderError as error:
        line = text.encode()[: error.position].count(b"\n") + 1
        raise ModelError(f"{path}, line {line}: this is not YAML ({error.reason}); correct it.") from None


def _remedy(text: str, line: int) -> str:
    if ":\xa0" in text:  # The parser stumbles only at a later line.
        return "replace each non-breaking space after a colon with a plain one"
    faulty = "".join(text.split("\n")[line - 1 : line])
    return next((remedy for sign, remedy in _REMEDIES.items() if sign in faulty), "correct it")


class _Builder:
    """Makes entries from the parser's events. PyYAML's own loaders have no bounds, and forget the lines."""

    def __init__(self, path: Path, events: Iterator[Any]) -> None:
        self._path = path
        self._events = events
        self._anchors: dict[str, tuple[ConfigEntry, int, int]] = {}
        self._size = 0
        self._deepest = 0

    def documents(self) -> list[ConfigEntry]:
        starts = (event for event in self._events if _kind(event) == "DocumentStart")
        return [self._entry("", next(self._events), 0) for _ in starts]

    def _entry(self, key: str, event: Any, depth: int) -> ConfigEntry:
        here = ConfigEntry(key, None, self._path, event.start_mark.line + 1)
        if _kind(event) == "Alias":
            if event.anchor not in self._anchors:
                raise here.fault(f"refers to *{event.anchor}, which is not defined before it")
            entry, size, height = self._anchors[event.anchor]
            self._spend(here, size, depth + height)
            return entry.named(key)
        if event.tag not in (None, "!", *_PLAIN_TAGS):
            raise here.fault(f"has the tag {event.tag}, which is not supported; remove the tag")
        size, deepest, self._deepest = self._size, self._deepest, 0
        self._spend(here, _VALUE_COST + len(getattr(event, "value", "")), depth)
        entry = self._fill(here, event, depth + 1)
        if event.anchor:
            self._anchors[event.anchor] = entry, self._size - size, self._deepest - depth
        self._deepest = max(self._deepest, deepest)
        return entry

    def _fill(self, here: ConfigEntry, event: Any, depth: int) -> ConfigEntry:
        if _kind(event) == "Scalar":
            content = scalar(event.value) if event.implicit[0] else event.value
            # A block's text starts on the line after its `|`.
            return ConfigEntry(
                here.key, content, here.file, here.line + (event.style in ("|", ">")), event.value
            )
        if _kind(event) == "SequenceStart":
            return replace(here, content=[self._entry(here.key, item, depth) for item in self._members()])
        return replace(here, content=self._mapping(depth))

    def _mapping(self, depth: int) -> dict[str, ConfigEntry]:
        own: dict[str, ConfigEntry] = {}
        for event in self._members():
            key = self._entry("", event, depth)
            if isinstance(key.content, list | dict):
                raise key.fault("starts with { or [ but is no list or object; put it in quotes")
            entry = self._entry(key.text(), next(self._events), depth)
            if own.setdefault(entry.key, entry) is not entry:
                raise entry.fault(f"is also on line {own[entry.key].line}; remove one")
        merged = own.pop("<<").items() if "<<" in own else []
        return {key: entry for other in reversed(merged) for key, entry in other.keys().items()} | own

    def _members(self) -> Iterator[Any]:
        while not _kind(event := next(self._events)).endswith("End"):
            yield event

    def _spend(self, here: ConfigEntry, size: int, depth: int) -> None:
        self._size += size
        self._deepest = max(self._deepest, depth)
        if depth > MAX_DEPTH:
            raise here.fault(f"is nested more than {MAX_DEPTH} deep; simplify the file")
        if self._size > _MAX_EXPANDED:
            raise here.fault("makes the file too large once aliases are expanded; simplify it")


def _kind(event: Any) -> str:
    return type(event).__name__.removesuffix("Event")
