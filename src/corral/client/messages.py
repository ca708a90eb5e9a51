"""Checks a conversation as agents send it, and gives it the one form that `corral.core.requests.Message` describes."""

import json
from collections.abc import Mapping, Sequence
from io import BytesIO
from os import PathLike
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from corral.core.errors import InvalidRequestError
from corral.core.requests import Message

Messages = str | Sequence[Mapping[str, Any]]
"""OpenAI's messages, or the text of a single user message."""

_ROLES = {"developer": "system", "function": "tool"} | {
    role: role for role in ("system", "user", "assistant", "tool")
}
_PNG_MODES = ("1", "L", "LA", "I;16", "P", "RGB", "RGBA")


def conversation(messages: Messages) -> list[Message]:
    if isinstance(messages, str):
        return [{"role": "user", "content": messages}]
    if not isinstance(messages, list | tuple):
        raise InvalidRequestError("messages must be a list of objects with role and content.")
    if not messages:
        raise InvalidRequestError("messages is empty; give at least one.")
    return [_message(message, f"messages[{index}]") for index, message in enumerate(messages)]


def _message(given: object, where: str) -> Message:
    given = given.model_dump() if isinstance(given, BaseModel) else given  # As the openai package returns it.
    if not isinstance(given, Mapping):
        raise InvalidRequestError(f"{where} must be an object with role and content.")
    message = {key: value for key, value in given.items() if value is not None}
    role = message["role"] = _ROLES.get(str(message.get("role")))
    if not role:
        raise InvalidRequestError(f"{where}.role must be one of {', '.join(sorted(_ROLES))}.")
    message["content"] = _content(message.get("content", message.pop("refusal", "")), f"{where}.content")
    if "content" not in given and role != "assistant":
        raise InvalidRequestError(f"{where}.content is missing.")
    thoughts = [message.pop(key, None) for key in ("reasoning_content", "reasoning", "thinking")]
    if reasoning := next((text for text in thoughts if text and isinstance(text, str)), None):
        message["reasoning_content"] = reasoning
    calls = message.pop("tool_calls", None) or [*filter(None, [message.pop("function_call", None)])]
    if not isinstance(calls, list | tuple):
        raise InvalidRequestError(f"{where}.tool_calls must be a list.")
    if calls:
        message["tool_calls"] = [_call(call, f"{where}.tool_calls[{i}]") for i, call in enumerate(calls)]
    return message


def _content(given: object, where: str) -> str | list[Any]:
    if isinstance(given, str):
        return given
    if not isinstance(given, list | tuple):
        raise InvalidRequestError(f"{where} must be text or a list of parts.")
    parts = [_part(part, where) for part in given]
    texts = [part for part in parts if isinstance(part, str)]
    return "\n".join(texts) if len(texts) == len(parts) else parts


def _part(given: object, where: str) -> str | dict[str, str | bytes]:
    match given:
        case (
            str(text)
            | {"type": "text" | "input_text" | "output_text", "text": str(text)}
            | {"refusal": str(text)}
        ):
            return text
        case {"image_url": {"url": str(source)} | str(source)} | {"image": str(source)}:
            return {"image": source}
        case {"image": image}:
            return _part(image, where)
        # What follows only Python can give, so no request from the network reaches a file.
        case bytes():
            return {"image": given}
        case PathLike():
            try:
                return {"image": Path(given).read_bytes()}
            except OSError as error:
                raise InvalidRequestError(f"The image {given} cannot be read: {error.strerror}.") from None
    if hasattr(given, "getpixel") and hasattr(given, "save"):  # Pillow's image.
        return {"image": _as_png(given)}
    kind = given.get("type") if isinstance(given, Mapping) else type(given).__name__
    raise InvalidRequestError(
        f"{where} has a part of type {kind!r}; only parts with text or an image are supported."
    )


def _as_png(picture: Any) -> bytes:
    try:
        kept = picture if picture.mode in _PNG_MODES else picture.convert("RGBA")
        kept.save(file := BytesIO(), "PNG", exif=picture.getexif(), compress_level=1)
    except (OSError, ValueError) as error:
        raise InvalidRequestError(
            f"A Pillow image cannot be read ({error}). Give its file instead."
        ) from None
    return file.getvalue()


def _call(given: Any, where: str) -> dict[str, Any]:
    function = given.get("function", given) if isinstance(given, Mapping) else None
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise InvalidRequestError(f"{where} needs a function with a name.")
    arguments = function.get("arguments") or "{}"
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False, default=str)
    return {
        "id": str(given.get("id") or ""),
        "type": "function",
        "function": {"name": function["name"], "arguments": text},
    }
