"""Reads the items and blocks of a history that only a vendor's service understands, such as its web searches."""

import json
from collections.abc import Callable
from typing import Any, Literal, get_args

from pydantic import BaseModel

from corral.apis.common.encoding import Json
from corral.config.base import ConfigModel
from corral.core.requests import map_strings

_MAX_SUMMARY_CHARACTERS = 1000
# A longer text without a space is encoded or encrypted data, which would only waste the context.
_MAX_WORD_CHARACTERS = 200
_BOOKKEEPING = (
    "type",
    "id",
    "call_id",
    "tool_use_id",
    "cache_control",
    "caller",
    "encrypted_content",
    "signature",
)


class Foreign(ConfigModel):
    """An item or a block of a type that Corral does not know. The model sees a summary of it."""

    type: Literal["foreign"]
    original_type: str
    summary: str

    def parts(self) -> list[str | Json]:
        return [{"unsupported": self.original_type, "summary": self.summary}]


def foreign_unless(known: Any) -> Callable[[Any], Any]:
    """Make a validator that reads an object as `Foreign` unless it has the `type` of a member of the union `known`."""
    members: tuple[type[BaseModel], ...] = get_args(known)
    types = {name for member in members for name in get_args(member.model_fields["type"].annotation)}

    def read(given: Any) -> Any:
        match given:
            case {"type": str(kind)} if kind not in types:
                return {"type": "foreign", "original_type": kind, "summary": _summary(given)}
        return given

    return read


def _summary(given: Json) -> str:
    fields = {name: value for name, value in given.items() if name not in _BOOKKEEPING and value is not None}
    readable = map_strings(
        fields, lambda text: "…" if len(text) > _MAX_WORD_CHARACTERS and " " not in text else text
    )
    text = json.dumps(readable, ensure_ascii=False) if fields else ""
    return text if len(text) <= _MAX_SUMMARY_CHARACTERS else f"{text[:_MAX_SUMMARY_CHARACTERS]}…"
