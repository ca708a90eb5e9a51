"""Validation of a caller's arguments, which turns them into the internal requests of `corral.core.requests`.

There is one function for each kind of request, and each raises `InvalidRequestError` for a wrong argument. The Python
API and the HTTP APIs both use them.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from io import BytesIO
from os import PathLike
from pathlib import Path
from typing import Any

import msgspec
from pydantic import BaseModel

from corral.config.base import ConfigModel, plain
from corral.config.chat import ChatOptions
from corral.config.model import Settings
from corral.config.options import Options
from corral.core.errors import InvalidRequestError
from corral.core.requests import (
    Chat,
    Detokenize,
    Embed,
    Generate,
    Infill,
    Message,
    Prompt,
    Rerank,
    Speak,
    Tokenize,
    Transcribe,
)

Messages = str | Sequence[Mapping[str, Any]]
"""A conversation in OpenAI's format, or the text of a single user message."""

Prompts = str | Sequence[int] | Sequence[str] | Sequence[Sequence[int]]
"""One prompt as text or token ids, or a list of such prompts."""

NOT_FOR_EXTRACT = frozenset({"json_schema", "n"})
"""The options that `extract` refuses, since it returns one instance of its own class."""

TRANSCRIBE_OPTIONS = tuple(name for name in Transcribe.__struct_fields__ if name not in ("audio", "tenant"))
"""The fields of `Transcribe` that a caller gives as keywords."""

_ROLES = {"developer": "system", "function": "tool"} | {
    role: role for role in ("system", "user", "assistant", "tool")
}
_MAX_TYPE_CHARACTERS = 64
_PNG_MODES = ("1", "L", "LA", "I;16", "P", "RGB", "RGBA")

# Keywords that callers mistake for options, and the advice for each. `lora` is both a setting and an option.
_MISPLACED = {
    **dict.fromkeys(
        Settings.model_fields.keys() - {"lora"}, "It is a setting, so give it to Engine or load."
    ),
    "stream": "Call stream_chat or stream_complete.",
    "response_format": "Give json_schema, or call extract.",
}


def options_of(keywords: Mapping[str, Any], *beside: type[ConfigModel]) -> Options:
    """Validate keywords as `Options`, ignoring those that a class in `beside` declares."""
    if misplaced := keywords.keys() & _MISPLACED.keys():
        raise InvalidRequestError(f"There is no option {min(misplaced)!r}. {_MISPLACED[min(misplaced)]}")
    return Options.from_keywords(keywords, *beside)


def chat(messages: Messages, keywords: Mapping[str, Any], fallback: ChatOptions | None = None) -> Generate:
    """Make a chat request. `keywords` are the fields of `Options` and of `ChatOptions`, and `fallback` an API's own."""
    options, chat_options = options_of(keywords, ChatOptions), ChatOptions.from_keywords(keywords, Options)
    return Generate([Chat(conversation(messages), chat_options, fallback=fallback)], options)


def complete(prompts: Prompts, options: Options, suffix: str | None = None) -> Generate:
    """Make a completion request. With a `suffix`, each prompt becomes a fill-in-the-middle prompt."""
    expected = "text, a list of token ids, or a list of either"
    given = checked(prompts, str | list[int | str | list[int]], f"prompt must be {expected}")
    if isinstance(given, str) or (given and all(isinstance(item, int) for item in given)):
        given = [given]
    if not given or any(isinstance(item, int) for item in given):
        raise InvalidRequestError(f"prompt must be {expected}.")
    several: list[Prompt] = given
    if checked(suffix, str | None, "suffix must be text") and suffix:
        several = [
            Infill(checked(one, str, "with a suffix, the prompt must be text"), suffix) for one in given
        ]
    return Generate(several, options)


def embed(
    texts: str | Iterable[str],
    dimensions: int | None,
    truncate: bool | None,
    normalize: bool = True,
    *,
    truncate_fallback: bool = False,
    input_type: str | None = None,
) -> Embed:
    input_type = checked(input_type, str | None, "input_type must be text")
    dimensions = checked(dimensions, int | None, "dimensions must be a whole number")
    return Embed(
        texts_of(texts, "input"),
        dimensions,
        _optional_bool(truncate),
        bool(normalize),
        truncate_fallback,
        input_type,
    )


def rerank(
    query: str, documents: Iterable[str], truncate: bool | None, max_document_tokens: int | None = None
) -> Rerank:
    return Rerank(
        checked(query, str, "query must be text"),
        texts_of(documents, "documents"),
        _optional_bool(truncate),
        max_document_tokens,
    )


def speak(text: str, voice: str, language: str, instructions: str) -> Speak:
    texts = checked([text, voice, language, instructions], list[str], "The text and its options must be text")
    if not text.strip():
        raise InvalidRequestError("The text is empty; give something to say.")
    return Speak(*texts)


def transcribe(audio: bytes, options: Mapping[str, Any]) -> Transcribe:
    """Make a transcription request. `options` are those of `TRANSCRIBE_OPTIONS`."""
    if unknown := options.keys() - TRANSCRIBE_OPTIONS:
        raise InvalidRequestError(f"There is no option {min(unknown)!r}.")
    if not (audio and isinstance(audio, bytes)):
        raise InvalidRequestError("The audio must be the bytes of a file that is not empty.")
    request: Transcribe = checked({**options, "audio": audio}, Transcribe, "An option is wrong")
    return request


def tokenize(text: Messages, add_special: bool, keywords: Mapping[str, Any]) -> Tokenize:
    """Make a request to tokenize raw text or a conversation. `keywords` are the fields of `ChatOptions`."""
    chat_options, text = ChatOptions.from_keywords(keywords), plain(text)
    return Tokenize(
        text if isinstance(text, str) else Chat(conversation(text), chat_options), bool(add_special)
    )


def detokenize(tokens: Sequence[int]) -> Detokenize:
    return Detokenize(checked(tokens, list[int], "tokens must be a list of token ids"))


def _optional_bool(value: object) -> bool | None:
    return None if value is None else bool(value)


def checked(value: object, kind: Any, complaint: str) -> Any:
    """Convert a value, which may hold NumPy's, to the type `kind`, or raise with `complaint`."""
    try:
        return msgspec.convert(plain(value), kind)
    except msgspec.ValidationError as error:
        raise InvalidRequestError(f"{complaint} ({error}).") from None


def texts_of(texts: str | Iterable[str], name: str) -> list[str]:
    """Return one text or several as a list that is not empty. `name` is the argument's, for errors."""
    given = [texts] if isinstance(texts, str) or not isinstance(texts, Iterable) else list(texts)
    valid: list[str] = checked(given, list[str], f"{name} must be text or a list of texts")
    if not valid:
        raise InvalidRequestError(f"{name} is an empty list; give at least one text.")
    return valid


def conversation(messages: Messages) -> list[Message]:
    """Validate messages in the forms that agents send, and normalize them to `corral.core.requests.Message`."""
    messages = plain(messages)
    if isinstance(messages, str):
        return [{"role": "user", "content": messages}]
    if not isinstance(messages, list | tuple):
        raise InvalidRequestError(
            f"messages must be text, or a list of objects with role and content, not {type(messages).__name__}."
        )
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
    candidates = [message.pop(key, None) for key in ("reasoning_content", "reasoning", "thinking")]
    if reasoning := next((text for text in candidates if text and isinstance(text, str)), None):
        message["reasoning_content"] = reasoning
    calls = message.pop("tool_calls", None) or [*filter(None, [message.pop("function_call", None)])]
    if not isinstance(calls, list | tuple):
        raise InvalidRequestError(f"{where}.tool_calls must be a list.")
    if calls:
        message["tool_calls"] = [_tool_call(call, f"{where}.tool_calls[{i}]") for i, call in enumerate(calls)]
    return message


def _content(given: object, where: str) -> str | list[Any]:
    """Normalize a message's content. A list of parts stays a list only if it holds more than text."""
    if isinstance(given, str):
        return given
    if not isinstance(given, list | tuple):
        raise InvalidRequestError(f"{where} must be text or a list of parts.")
    parts = [_part(part, where) for part in given]
    texts = [part for part in parts if isinstance(part, str)]
    return "\n".join(texts) if len(texts) == len(parts) else parts


def tool_reference(name: str) -> str:
    """Return the text for a part that points to a deferred tool, which the model has been offered all along."""
    return f"The tool {name} is available."


def _part(given: object, where: str) -> str | dict[str, str | bytes]:
    """Normalize one part of a message's content to text, an image or an unsupported part."""
    match given:
        case (
            str(text)
            | {"type": "text" | "input_text" | "output_text", "text": str(text)}
            | {"refusal": str(text)}
        ):
            return text
        case {"type": "tool_reference", "name": str(name)}:
            return tool_reference(name)
        case {"image_url": {"url": str(source)} | str(source)} | {"image": str(source)}:
            return {"image": source}
        case {"image": image}:
            return _part(image, where)
        case {"unsupported": str(kind), "summary": str(summary)}:
            return {"unsupported": kind[:_MAX_TYPE_CHARACTERS], "summary": summary}
        case {"unsupported": str(kind)} | {"type": str(kind)} if kind not in ("text", "image_url"):
            return {"unsupported": kind[:_MAX_TYPE_CHARACTERS]}
        # Only a Python caller can give the types below, so no request from the network reaches a file.
        case bytes():
            return {"image": given}
        case PathLike():
            try:
                return {"image": Path(given).read_bytes()}
            except OSError as error:
                raise InvalidRequestError(f"The image {given} cannot be read: {error.strerror}.") from None
    if hasattr(given, "getpixel") and hasattr(given, "save"):  # Pillow's image.
        return {"image": _as_png(given)}
    found = given.get("type") if isinstance(given, Mapping) else type(given).__name__
    raise InvalidRequestError(f"{where} has a part of type {found!r} that holds neither text nor an image.")


def _as_png(image: Any) -> bytes:
    try:
        kept = image if image.mode in _PNG_MODES else image.convert("RGBA")
        kept.save(file := BytesIO(), "PNG", exif=image.getexif(), compress_level=1)
    except (OSError, ValueError) as error:
        raise InvalidRequestError(
            f"A Pillow image cannot be read ({error}). Give its file instead."
        ) from None
    return file.getvalue()


def _tool_call(given: Any, where: str) -> dict[str, Any]:
    match given:
        case {"custom": {"name": name, "input": text}}:  # A call of one of OpenAI's custom tools.
            given = {**given, "function": {"name": name, "arguments": {"input": text}}}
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
