"""Kinds of value that several settings share, and the ways in which people write them."""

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
