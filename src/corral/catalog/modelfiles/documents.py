"""Reads YAML within bounds on its nesting and its aliases, and keeps each value's line."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from corral.catalog.keys.documents import MAX_DEPTH, read_text
from corral.catalog.keys.entry import ConfigEntry, scalar
from corral.core.errors import ModelError
from corral.core.stamps import cache_key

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
