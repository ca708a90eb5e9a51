"""Reads text, JSON and YAML files into `ConfigEntry` trees, which keep each value's line for error messages.

A model file may come from anyone, so its size, its nesting and the expansion of its YAML aliases are bounded.
"""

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

_KEYWORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_BOOLEAN_WORDS = {"yes": True, "on": True, "no": False, "off": False}
_INTEGER = re.compile(r"[-+]?[0-9]{1,30}")
_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")

_MAX_BYTES = 4 * 2**20
_MAX_DEPTH = 32
_JSON_KEY = re.compile(r'"((?:[^"\\]|\\.)*)"(\s*:)?|\n')

_MAX_EXPANDED_BYTES = 16 * 2**20
_ENTRY_BYTES = 64  # What an entry is taken to cost in memory, beyond its text.
_PLAIN_TAGS = {f"tag:yaml.org,2002:{kind}" for kind in ("str", "int", "float", "bool", "null", "seq", "map")}
# Maps what is on the line of a syntax error to the likely remedy.
_YAML_REMEDIES = {
    "\t": "indent with spaces, not tabs",
    "\\": "write / for \\, or use single quotes",
    "```": "remove the Markdown fence",
}


@dataclass(frozen=True)
class ConfigEntry:
    """One key of a configuration file, with its value and the line that it is on.

    The accessors raise a `ModelError` that names the file, the line and the key if the value has the wrong
    type.
    """

    key: str
    content: Any
    """A scalar, a list of entries, or a dict of entries by their keys."""
    file: Path
    line: int
    written: str | None = None
    """A YAML scalar's spelling in the file, since the name `3.10` is not the number 3.1."""

    @classmethod
    def of(cls, key: str, value: Any, file: Path, line: int) -> "ConfigEntry":
        """Wrap a plain value, and everything nested in it, in entries that all point to one line."""
        if isinstance(value, dict):
            value = {name: cls.of(name, item, file, line) for name, item in value.items()}
        elif isinstance(value, list | tuple):
            value = [cls.of(key, item, file, line) for item in value]
        return cls(key, value, file, line)

    def with_value(self, value: Any) -> "ConfigEntry":
        """Return an entry with another value, whose errors still point to this key and line."""
        return self.of(self.key, value, self.file, self.line)

    def with_key(self, key: str) -> "ConfigEntry":
        return replace(self, key=key)

    @property
    def is_blank(self) -> bool:
        """Whether the value is null, is empty, or is a list of blank items."""
        return self.content in (None, "", {}) or (
            isinstance(self.content, list) and all(item.is_blank for item in self.content)
        )

    @property
    def value(self) -> Any:
        """The value as plain Python data."""
        if isinstance(self.content, dict):
            return {key: item.value for key, item in self.content.items()}
        return [item.value for item in self.content] if isinstance(self.content, list) else self.content

    @property
    def unquoted(self) -> Any:
        """The value as plain data, with any quoted number or boolean read as if it had no quotes."""
        if isinstance(self.content, list):
            return [item.unquoted for item in self.as_list()]
        if isinstance(self.content, str) and (value := _parse_scalar(self.content)) is not None:
            return value
        return self.value

    def texts(self) -> str | list[str]:
        """Return a scalar as text, or a list as a list of texts."""
        return [item.text() for item in self.as_list()] if isinstance(self.content, list) else self.text()

    def text(self) -> str:
        """Return a scalar as the file spells it, or "" for null."""
        if isinstance(self.content, list | dict):
            raise self.error("must be text; put it in quotes")
        return "" if self.content is None else self.written or str(self.content)

    def number(self) -> float:
        """Return the value as a finite number."""
        if isinstance(value := self.unquoted, int | float) and abs(value) < math.inf:
            return value
        raise self.error(f"must be a number such as 2 or 0.5, not {self.value!r:.60}")

    def boolean(self) -> bool:
        """Return the value as a boolean. `yes`, `no`, `on`, `off`, 1 and 0 are accepted too."""
        value = self.unquoted
        value = _BOOLEAN_WORDS.get(value.lower(), value) if isinstance(value, str) else value
        if value in (True, False):
            return bool(value)
        raise self.error(f"must be true or false, not {self.value!r:.60}")

    def as_list(self) -> list["ConfigEntry"]:
        """Return the items that are not blank. A single value counts as a list of one."""
        return [
            item for item in (self.content if isinstance(self.content, list) else [self]) if not item.is_blank
        ]

    def as_dict(self) -> dict[str, "ConfigEntry"]:
        """Return the nested entries by their keys. A key with a blank value counts as absent."""
        if not isinstance(self.content, dict) and not self.is_blank:
            raise self.error("must hold keys with values")
        pairs = self.content.items() if isinstance(self.content, dict) else ()
        return {key: entry for key, entry in pairs if not entry.is_blank}

    def message(self, what: str) -> str:
        """Return a sentence about this key that starts with its file and line, and ends with `what`."""
        return f"{self.file}, line {self.line}: {f'`{self.key}`' if self.key else 'the entry'} {what}."

    def error(self, what: str) -> ModelError:
        """Return a `ModelError` whose text is `message(what)`."""
        return ModelError(self.message(what))


def read_text(path: Path) -> str:
    """Return the text of a small UTF-8 or UTF-16 file. Raises `ModelError` for any other file."""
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
    """Return a JSON file as one entry, from a cache if it is unchanged. Only top-level keys have their own lines."""
    return _read_json(path, cache_key(path))


def json_inside(entry: ConfigEntry) -> ConfigEntry:
    """Parse an entry's text as JSON. An entry that is not text, such as an object, is returned unchanged."""
    if not isinstance(entry.content, str):
        return entry
    try:
        return entry.with_value(_parse_json(entry.content))
    except ValueError as error:
        raise entry.error(f"does not hold JSON ({error})") from None


def read_yaml(path: Path) -> list[ConfigEntry]:
    """Return one entry for each document in a YAML file, from a cache if the file is unchanged."""
    return _read_yaml(path, cache_key(path))


def _parse_scalar(written: str) -> Any:
    """Interpret an unquoted scalar as YAML 1.2 does, in which `no` and `12:30` stay text."""
    word = written.strip()
    if word.lower() in _KEYWORDS:
        return _KEYWORDS[word.lower()]
    if _INTEGER.fullmatch(word):
        return int(word)
    return float(word) if _NUMBER.fullmatch(word) else written


@lru_cache(maxsize=8192)
def _read_json(path: Path, _key: object) -> ConfigEntry:
    text = read_text(path)
    try:
        value = _parse_json(text)
    except json.JSONDecodeError as error:
        # The json module has one exception type for all syntax errors, so only its message tells them apart.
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
    """Parse JSON, and raise `ValueError` if it is nested too deeply or could not be encoded as UTF-8."""
    try:
        level = [value := json.loads(text)]
        for _ in range(_MAX_DEPTH):
            lists = ([*item.values()] if isinstance(item, dict) else item for item in level)
            level = [item for items in lists if isinstance(items, list) for item in items]
    except RecursionError:
        level = [None]
    if level:
        raise ValueError(f"it is nested more than {_MAX_DEPTH} deep")
    if re.search("[\ud800-\udfff]", json.dumps(value, ensure_ascii=False)):
        raise ValueError("it holds half of a surrogate pair")
    return value


@lru_cache(maxsize=8192)
def _read_yaml(path: Path, _key: object) -> list[ConfigEntry]:
    import yaml  # Not needed for a folder of GGUF files.

    text = read_text(path)
    try:
        return _YamlReader(path, yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))).documents()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        remedy = _yaml_remedy(text, line)
        raise ModelError(f"{path}, line {line}: this is not YAML ({error.problem}); {remedy}.") from None
    except yaml.reader.ReaderError as error:
        line = text.encode()[: error.position].count(b"\n") + 1
        raise ModelError(f"{path}, line {line}: this is not YAML ({error.reason}); correct it.") from None


def _yaml_remedy(text: str, line: int) -> str:
    if ":\xa0" in text:  # The parser reports this mistake only at a later line.
        return "replace each non-breaking space after a colon with a plain one"
    faulty = "".join(text.split("\n")[line - 1 : line])
    return next((remedy for sign, remedy in _YAML_REMEDIES.items() if sign in faulty), "correct it")


class _YamlReader:
    """Builds entries from the events of PyYAML's parser. PyYAML's own loaders have no bounds and drop the lines."""

    def __init__(self, path: Path, events: Iterator[Any]) -> None:
        self._path = path
        self._events = events
        self._anchors: dict[str, tuple[ConfigEntry, int, int]] = {}
        """The entry of each anchor, with its expanded size and its height, which every alias to it is charged."""
        self._size = 0
        self._deepest = 0

    def documents(self) -> list[ConfigEntry]:
        starts = (event for event in self._events if _event_kind(event) == "DocumentStart")
        return [self._entry("", next(self._events), 0) for _ in starts]

    def _entry(self, key: str, event: Any, depth: int) -> ConfigEntry:
        """Read the value or alias that starts with `event`."""
        here = ConfigEntry(key, None, self._path, event.start_mark.line + 1)
        if _event_kind(event) == "Alias":
            if event.anchor not in self._anchors:
                raise here.error(f"refers to *{event.anchor}, which is not defined before it")
            entry, size, height = self._anchors[event.anchor]
            self._charge(here, size, depth + height)
            return entry.with_key(key)
        if event.tag not in (None, "!", *_PLAIN_TAGS):
            raise here.error(f"has the tag {event.tag}, which is not supported; remove the tag")
        size, deepest, self._deepest = self._size, self._deepest, 0
        self._charge(here, _ENTRY_BYTES + len(getattr(event, "value", "")), depth)
        entry = self._fill(here, event, depth + 1)
        if event.anchor:
            self._anchors[event.anchor] = entry, self._size - size, self._deepest - depth
        self._deepest = max(self._deepest, deepest)
        return entry

    def _fill(self, here: ConfigEntry, event: Any, depth: int) -> ConfigEntry:
        """Read a scalar, a sequence or a mapping as the content of the empty entry `here`."""
        if _event_kind(event) == "Scalar":
            content = _parse_scalar(event.value) if event.implicit[0] else event.value
            # A block's text starts on the line after its `|` or `>`.
            line = here.line + 1 if event.style in ("|", ">") else here.line
            return ConfigEntry(here.key, content, here.file, line, written=event.value)
        if _event_kind(event) == "SequenceStart":
            return replace(here, content=[self._entry(here.key, item, depth) for item in self._members()])
        return replace(here, content=self._mapping(depth))

    def _mapping(self, depth: int) -> dict[str, ConfigEntry]:
        """Read a mapping, refusing duplicate keys and applying the merge key `<<`."""
        own: dict[str, ConfigEntry] = {}
        for event in self._members():
            key = self._entry("", event, depth)
            if isinstance(key.content, list | dict):
                raise key.error("starts with { or [ but is no list or object; put it in quotes")
            entry = self._entry(key.text(), next(self._events), depth)
            if own.setdefault(entry.key, entry) is not entry:
                raise entry.error(f"is also on line {own[entry.key].line}; remove one")
        merged = own.pop("<<").as_list() if "<<" in own else []
        return {key: entry for other in reversed(merged) for key, entry in other.as_dict().items()} | own

    def _members(self) -> Iterator[Any]:
        """Yield the first event of each member of the current sequence or mapping."""
        while not _event_kind(event := next(self._events)).endswith("End"):
            yield event

    def _charge(self, here: ConfigEntry, size: int, depth: int) -> None:
        """Count a value toward the bounds on expanded size and depth, and raise if either is exceeded."""
        self._size += size
        self._deepest = max(self._deepest, depth)
        if depth > _MAX_DEPTH:
            raise here.error(f"is nested more than {_MAX_DEPTH} deep; simplify the file")
        if self._size > _MAX_EXPANDED_BYTES:
            raise here.error("makes the file too large once aliases are expanded; simplify it")


def _event_kind(event: Any) -> str:
    return type(event).__name__.removesuffix("Event")
