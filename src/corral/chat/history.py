"""Replaces what a model cannot take in a conversation by short notes, so that no history ends an agent's session.

An attachment in the newest message is what the caller is asking about, so there it is an error.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from msgspec.structs import replace

from corral.chat.images.load import one_download_limit
from corral.core.errors import InvalidRequestError
from corral.core.requests import Chat, Message, images_in

_MAX_NAMED_KINDS = 8


def replace_unreadable(chat: Chat, read_image: Callable[[str | bytes], object]) -> tuple[Chat, str | None]:
    """Return the chat with only text and readable images in its messages, and a warning if anything was replaced.

    `read_image` raises `InvalidRequestError` for an image that the model cannot take.
    """
    kinds: dict[str, None] = {}
    newest = max(
        (at for at, message in enumerate(chat.messages) if message["role"] in ("user", "tool")), default=0
    )
    can_read = cache(partial(_can_read, read_image=read_image))

    def readable(part: str | dict[str, Any], *, is_newest: bool) -> str | dict[str, Any]:
        match part:
            case {"image": source} if is_newest:
                read_image(source)
                return part
            case {"image": source} if not can_read(source):
                kind, note = "image", "[An image was here, which you cannot see.]"
            case {"unsupported": kind, "summary": summary}:
                note = f"[{kind}: {summary}]" if summary else f"[{kind}]"
            case {"unsupported": kind} if is_newest:
                raise InvalidRequestError(
                    f"The newest message has a part of type {kind!r}, which is not supported. "
                    "Send its text, or images of it."
                )
            case {"unsupported": kind}:
                note = f"[An attachment ({kind}) was here, which you cannot read.]"
            case _:
                return part
        kinds[kind] = None
        return note

    def rewritten(message: Message, *, is_newest: bool) -> Message:
        if isinstance(content := message["content"], str):
            return message
        return message | {"content": [readable(part, is_newest=is_newest) for part in content]}

    messages = list(chat.messages)
    with one_download_limit(images_in(chat)):
        for at in reversed(range(len(messages))):  # So the oldest images give way to the limit.
            messages[at] = rewritten(messages[at], is_newest=at == newest)
    if not kinds:
        return chat, None
    named = ", ".join(map(repr, list(kinds)[:_MAX_NAMED_KINDS]))
    warning = f"The model saw a short note in place of what it cannot take in this conversation: {named}."
    return replace(chat, messages=messages), warning


def _can_read(source: str | bytes, read_image: Callable[[str | bytes], object]) -> bool:
    try:
        read_image(source)
    except InvalidRequestError:
        return False
    return True
