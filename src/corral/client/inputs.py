"""Checks a caller's arguments and makes the internal request of them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec
from pydantic import BaseModel, PydanticUserError

from corral.client.messages import Messages, conversation
from corral.config.base import ConfigModel
from corral.config.chat import ChatOptions
from corral.core.errors import InvalidRequestError
from corral.core.options import Options
from corral.core.requests import (
    Chat,
    Detokenize,
    Embed,
    Generate,
    Infill,
    Prompt,
    Rerank,
    Speak,
    Tokenize,
    Transcribe,
)
from corral.core.settings import Settings

Prompts = str | Sequence[int] | Sequence[str] | Sequence[Sequence[int]]
"""Text or token ids, or several of either."""


# Keywords that callers try, and where each belongs. `lora` is an option too.
_ELSEWHERE = {
    **dict.fromkeys(
        Settings.model_fields.keys() - {"lora"}, "It is a setting, so give it to Engine or load."
    ),
    "stream": "Call stream_chat or stream_complete.",
    "response_format": "Give json_schema, or call extract.",
}


def options_of(keywords: Mapping[str, Any], *beside: type[ConfigModel]) -> Options:
    if misplaced := keywords.keys() & _ELSEWHERE.keys():
        raise InvalidRequestError(f"There is no option {min(misplaced)!r}. {_ELSEWHERE[min(misplaced)]}")
    return Options.from_keywords(keywords, *beside)


def chat(messages: Messages, keywords: Mapping[str, Any]) -> Generate:
    """`keywords` are the fields of `Options` and of `ChatOptions`."""
    options, chat_options = options_of(keywords, ChatOptions), ChatOptions.from_keywords(keywords, Options)
    return Generate([Chat(conversation(messages), chat_options)], options)


def extract(messages: Messages, kind: type[BaseModel], options: Mapping[str, Any]) -> Generate:
    if not (isinstance(kind, type) and issubclass(kind, BaseModel)):
        raise InvalidRequestError("extract needs a pydantic class. For a schema, use chat with json_schema.")
    if refused := {"json_schema", "n"} & options.keys():
        raise InvalidRequestError(f"extract gives one instance of its class, so it takes no {min(refused)}.")
    try:
        schema = kind.model_json_schema()
    except PydanticUserError as error:
        raise InvalidRequestError(f"{kind.__name__} has no JSON schema: {error.message}") from None
    return chat(messages, {**options, "json_schema": schema})


def complete(prompts: Prompts, options: Options, suffix: str | None = None) -> Generate:
    expected = "text, a list of token ids, or a list of either"
    given = _checked(prompts, str | list[int | str | list[int]], f"prompt must be {expected}")
    if isinstance(given, str) or (given and all(isinstance(item, int) for item in given)):
        given = [given]
    if not given or any(isinstance(item, int) for item in given):
        raise InvalidRequestError(f"prompt must be {expected}.")
    several: list[Prompt] = given
    if _checked(suffix, str | None, "suffix must be text") and suffix:
        several = [
            Infill(_checked(one, str, "with a suffix, the prompt must be text"), suffix) for one in given
        ]
    return Generate(several, options)


def embed(
    texts: str | Iterable[str], dimensions: int | None, truncate: bool, normalize: bool = True
) -> Embed:
    dimensions = _checked(dimensions, int | None, "dimensions must be a whole number")
    return Embed(_texts(texts, "input"), dimensions, bool(truncate), bool(normalize))


def rerank(query: str, documents: Iterable[str], truncate: bool) -> Rerank:
    return Rerank(_checked(query, str, "query must be text"), _texts(documents, "documents"), bool(truncate))


def speak(text: str, voice: str, language: str, instructions: str) -> Speak:
    texts = _checked(
        [text, voice, language, instructions], list[str], "The text and its options must be text"
    )
    if not text.strip():
        raise InvalidRequestError("The text is empty; give something to say.")
    return Speak(*texts)


def transcribe(audio: bytes, options: Mapping[str, Any]) -> Transcribe:
    """`options` are the other fields of `Transcribe`."""
    if unknown := options.keys() - Transcribe.__struct_fields__:
        raise InvalidRequestError(f"There is no option {min(unknown)!r}.")
    if not (audio and isinstance(audio, bytes)):
        raise InvalidRequestError("The audio must be the bytes of a file that is not empty.")
    request: Transcribe = _checked({**options, "audio": audio}, Transcribe, "An option is wrong")
    return request


def tokenize(text: Messages, add_special: bool, keywords: Mapping[str, Any]) -> Tokenize:
    """`keywords` are the fields of `ChatOptions`."""
    chat_options = ChatOptions.from_keywords(keywords)
    return Tokenize(
        text if isinstance(text, str) else Chat(conversation(text), chat_options), bool(add_special)
    )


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
