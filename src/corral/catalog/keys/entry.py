"""One key of a configuration file, with its value and the line that it is on."""

import math
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from corral.core.errors import ModelError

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
