"""Reads text and JSON files within bounds, and names the line of any fault."""

import json
import re
import stat
from functools import lru_cache
from pathlib import Path
from typing import Any

from corral.catalog.keys.entry import ConfigEntry
from corral.core.errors import ModelError
from corral.core.stamps import cache_key
from corral.core.textfiles import NOT_TEXT, lines_of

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
