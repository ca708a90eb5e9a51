"""Field types that several options and settings share, and the notations in which users may write them."""

import math
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import AliasChoices, BeforeValidator, Field

# llama_model_kv_override holds a key or a value in 128 bytes, with a terminating zero.
_MAX_OVERRIDE_BYTES = 127


@dataclass(frozen=True)
class Accepts:
    """Field metadata that gives the type a caller may pass, where a validator takes more than the stored type.

    `scripts/keywords.py` reads it. Unlike pydantic's `json_schema_input_type`, it leaves the JSON schema alone,
    from which the web UI's forms and the OpenAPI document are made.
    """

    annotation: Any


def also(*spellings: str, default: Any = None, **bounds: Any) -> Any:
    """Declare a field that has aliases. The first spelling is the field's own name."""
    return Field(default=default, validation_alias=AliasChoices(*spellings), **bounds)


def absent_if(*sentinels: int) -> BeforeValidator:
    """Make a validator that reads each of `sentinels`, such as -1, as None."""
    return BeforeValidator(lambda value: None if value in sentinels else value)


def _path_to_str(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _as_list(value: object) -> Sequence[object]:
    return value if isinstance(value, list | tuple) else [value]


def _split_numbers(value: object) -> object:
    return [
        number
        for item in _as_list(value)
        for number in (re.findall(r"[^\s,/]+", item) if isinstance(item, str) else [item])
    ]


def _str_to_tuple(value: object) -> object:
    if isinstance(value, str):
        return (value,) if value else ()
    return value


Fraction = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-100, le=100)]

StrPath = str | os.PathLike[str]

PathAsStr = Annotated[str, BeforeValidator(_path_to_str), Accepts(StrPath)]
"""A string that may also be given as a `Path`."""

Name = Annotated[PathAsStr, Field(pattern=r"^[^\x00]*$")]
"""The name of a file or a model, which cannot hold a NUL."""

Names = Annotated[tuple[Name, ...], BeforeValidator(_as_list), Accepts(StrPath | Sequence[StrPath])]
"""One `Name`, or a list of them."""

Strings = Annotated[tuple[str, ...], BeforeValidator(_as_list), Accepts(str | Sequence[str])]
"""One string or a list of them, for a setting."""

Texts = Annotated[tuple[str, ...], BeforeValidator(_str_to_tuple), Accepts(str | Iterable[str])]
"""One string or several, for a request option. Unlike in `Strings`, an empty string stands for no strings."""

SPLIT_NUMBERS = BeforeValidator(_split_numbers)
"""Lets a tuple of numbers be given as one number, as a list, or as text such as "3,1"."""

ZERO_IS_ONE = BeforeValidator(lambda value: 1.0 if value == 0 else value)
"""Reads 0 as 1, for an option that is off at 1 and that LocalAI writes as 0 where it is not set."""

Value = int | float | bool | str
"""The value of an override of GGUF metadata."""


def parse_override(text: str) -> tuple[str, Value]:
    """Parse an override of GGUF metadata, written `key=type:value` as in llama.cpp and LocalAI."""
    match = re.fullmatch(r"([\w.\-]+)=(int|float|bool|str):([^\x00]*)", text.strip(), re.ASCII)
    if not match:
        raise ValueError(f"{text!r} is not key=type:value, with a type of int, float, bool or str")
    key, kind, written = match.groups()
    if max(len(key), len(written.encode())) > _MAX_OVERRIDE_BYTES:
        raise ValueError(f"the key and the value of {key} may have {_MAX_OVERRIDE_BYTES} bytes each at most")
    try:
        return key, _parse_value(kind, written)
    except (KeyError, ValueError):
        raise ValueError(f"{written!r} is no {kind} that {key} can take") from None


def _parse_value(kind: str, written: str) -> Value:
    if kind == "str":
        return written
    if kind == "bool":
        return {"true": True, "false": False}[written.lower()]
    number = int(written) if kind == "int" else float(written)
    if not abs(number) < (2**32 if kind == "int" else math.inf):
        raise ValueError
    return number
