"""Kinds of value that several settings share, and the ways in which people write them."""

import math
import os
import re
from typing import Annotated, Any

from pydantic import AliasChoices, BeforeValidator, Field


def also(*spellings: str, default: Any = None, **bounds: Any) -> Any:
    """A field that goes by several names, its own first."""
    return Field(default=default, validation_alias=AliasChoices(*spellings), **bounds)


def _name(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _several(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value]


def _numbers(value: object) -> object:
    items = value if isinstance(value, list | tuple) else [value]
    return [
        number
        for item in items
        for number in (re.findall(r"[^\s,/]+", item) if isinstance(item, str) else [item])
    ]


Name = Annotated[str, BeforeValidator(_name), Field(pattern=r"^[^\x00]*$")]
"""A file or a model; a `Path` will do."""
OneOrSeveral = BeforeValidator(_several)
Numbers = BeforeValidator(_numbers)
"""One number, a list, or text such as "3,1"."""


# MERGED: Kinds of value, in the forms that other programs' clients send them.


def absent_if(*marks: int) -> BeforeValidator:
    return BeforeValidator(lambda value: None if value in marks else value)


def _one_or_several(value: Any) -> Any:
    if isinstance(value, str):
        return (value,) if value else ()
    return value


Fraction = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-100, le=100)]
Texts = Annotated[tuple[str, ...], BeforeValidator(_one_or_several)]

ZERO_IS_ONE = BeforeValidator(lambda value: 1.0 if value == 0 else value)
"""For an option that is off at 1, and that LocalAI writes as 0 where it is not set."""


# MERGED: Changes to a model's metadata, written `key=type:value` as in llama.cpp and LocalAI.


Value = int | float | bool | str

# llama_model_kv_override holds each in 128 bytes, with a terminating zero.
_LONGEST_BYTES = 127


def parse_override(text: str) -> tuple[str, Value]:
    match = re.fullmatch(r"([\w.\-]+)=(int|float|bool|str):([^\x00]*)", text.strip(), re.ASCII)
    if not match:
        raise ValueError(f"{text!r} is not key=type:value, with a type of int, float, bool or str")
    key, kind, written = match.groups()
    if max(len(key), len(written.encode())) > _LONGEST_BYTES:
        raise ValueError(f"the key and the value of {key} may have {_LONGEST_BYTES} bytes each at most")
    try:
        return key, _value(kind, written)
    except (KeyError, ValueError):
        raise ValueError(f"{written!r} is no {kind} that {key} can take") from None


def _value(kind: str, written: str) -> Value:
    if kind == "str":
        return written
    if kind == "bool":
        return {"true": True, "false": False}[written.lower()]
    number = int(written) if kind == "int" else float(written)
    if not abs(number) < (2**32 if kind == "int" else math.inf):
        raise ValueError
    return number
