"""Checks a caller's arguments and makes the internal request of them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec
from pydantic import BaseModel, PydanticUserError

from corral.core.errors import InvalidRequestError
from corral.core.options import Options
from corral.core.requests import Chat, Detokenize, Embed, Generate, Message, Prompt, Rerank, Tokenize

Messages = str | Sequence[Mapping[str, Any]]
"""OpenAI's messages, or the text of a single user message."""
Prompts = str | Sequence[int] | Sequence[str] | Sequence[Sequence[int]]
"""Text or token ids, or several of either."""

_ROLES = ("system", "developer", "user", "assistant", "tool")


def chat(messages: Messages, options: Options) -> Generate:
    return Generate([_conversation(messages)], options)


def extract(messages: Messages, kind: type[BaseModel], options: Mapping[str, Any]) -> Generate:
    if not (isinstance(kind, type) and issubclass(kind, BaseModel)):
        raise InvalidRequestError("extract needs a pydantic class. For a schema, use chat with json_schema.")
    if refused := {"json_schema", "n"} & options.keys():
        raise InvalidRequestError(f"extract gives one instance of its class, so it takes no {min(refused)}.")
    try:
        schema = kind.model_json_schema()
    except PydanticUserError as error:
        raise InvalidRequestError(f"{kind.__name__} has no JSON schema: {error.message}") from None
    return chat(messages, Options.from_keywords({**options, "json_schema": schema}))


def complete(prompts: Prompts, options: Options, echo: bool) -> Generate:
    expected = "text, a list of token ids, or a list of either"
    given = _checked(prompts, str | list[int | str | list[int]], f"prompt must be {expected}")
    if isinstance(given, str) or (given and all(isinstance(item, int) for item in given)):
        given = [given]
    if not given or any(isinstance(item, int) for item in given):
        raise InvalidRequestError(f"prompt must be {expected}.")
    several: list[Prompt] = given
    return Generate(several, options, bool(echo))


def embed(texts: str | Iterable[str], dimensions: int | None, truncate: bool) -> Embed:
    dimensions = _checked(dimensions, int | None, "dimensions must be a whole number")
    return Embed(_texts(texts, "input"), dimensions, bool(truncate))


def rerank(query: str, documents: Iterable[str], truncate: bool) -> Rerank:
    return Rerank(_checked(query, str, "query must be text"), _texts(documents, "documents"), bool(truncate))


def tokenize(text: Messages, add_special: bool) -> Tokenize:
    return Tokenize(text if isinstance(text, str) else _conversation(text), bool(add_special))


def detokenize(tokens: Sequence[int]) -> Detokenize:
    return Detokenize(_checked(tokens, list[int], "tokens must be a list of token ids"))


def _checked(value: object, kind: Any, complaint: str) -> Any:
    try:
        return msgspec.convert(value.tolist() if hasattr(value, "tolist") else value, kind)
    except msgspec.ValidationError as error:
        raise InvalidRequestError(f"{complaint} ({error}).") from None


def _texts(texts: str | Iterable[str], name: str) -> list[str]:
    given = [texts] if isinstance(texts, str) or not isinstance(texts, Iterable) else list(texts)
    checked: list[str] = _checked(given, list[str], f"{name} must be text or a list of texts")
    if not checked:
        raise InvalidRequestError(f"{name} is an empty list; give at least one text.")
    return checked


def _conversation(messages: Messages) -> Chat:
    if isinstance(messages, str):
        return Chat([{"role": "user", "content": messages}])
    given = _checked(
        messages, list[dict[str, Any]], "messages must be a list of objects with role and content"
    )
    if not given:
        raise InvalidRequestError("messages is empty; give at least one.")
    return Chat([_message(message, f"messages[{index}]") for index, message in enumerate(given)])


def _message(message: dict[str, Any], where: str) -> Message:
    role, content = message.get("role"), message.get("content")
    if role not in _ROLES:
        raise InvalidRequestError(f"{where}.role must be one of {', '.join(_ROLES)}.")
    if isinstance(content, list):
        content = "\n".join(_text_of(part, f"{where}.content") for part in content)
    elif content is None and role == "assistant":
        content = ""
    elif not isinstance(content, str):
        raise InvalidRequestError(f"{where}.content must be text or a list of text parts.")
    others = {key: value for key, value in message.items() if value is not None}
    return others | {"role": "system" if role == "developer" else role, "content": content}


def _text_of(part: object, where: str) -> str:
    kind = part.get("type") if isinstance(part, dict) else None
    if isinstance(part, dict) and kind == "text" and isinstance(text := part.get("text"), str):
        return text
    raise InvalidRequestError(f"{where} has a part of type {kind!r}; only parts with text are supported.")
