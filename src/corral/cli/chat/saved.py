"""Chats that `/save` keeps in files. docs/formats.md describes them."""

import json
from pathlib import Path
from typing import Any

import msgspec

from corral.catalog.filenames import children
from corral.client import inputs
from corral.core.errors import InvalidRequestError
from corral.core.files import atomic_write, home_folder
from corral.core.requests import Message

VERSION = 1


class _Versioned(msgspec.Struct, kw_only=True):
    version: int


class SavedChat(_Versioned, kw_only=True):
    model: str
    system: str | None
    options: dict[str, Any]
    messages: list[Message]


def path_of(name: str) -> Path:
    """Return a chat's file: the path itself if `name` looks like one, or else a file in Corral's home."""
    file = Path(f"{name.removesuffix('.json')}.json").expanduser()
    return file if name.endswith(".json") or Path(name).name != name else home_folder() / "chats" / file


def saved_names() -> list[str]:
    return [path.stem for path in children(home_folder() / "chats") if path.suffix == ".json"]


def save(path: Path, chat: SavedChat) -> None:
    """Write a chat, where only the user can read it. It may replace only another chat."""
    if path.exists():
        load(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path, mode=0o600, durable=True) as file:
            file.write(json.dumps(msgspec.to_builtins(chat), indent=2).encode() + b"\n")
    except OSError as error:
        raise InvalidRequestError(f"{path} cannot be written: {error.strerror}.") from None


def load(path: Path) -> SavedChat:
    try:
        values = json.loads(path.read_bytes())
        if msgspec.convert(values, _Versioned).version > VERSION:
            raise msgspec.ValidationError("it needs a newer Corral")
        chat = msgspec.convert(values, SavedChat)
        if chat.messages:
            inputs.conversation(chat.messages)  # This raises for a malformed message.
        return chat
    except OSError as error:
        raise InvalidRequestError(f"{path} cannot be read: {error.strerror}.") from None
    except (ValueError, msgspec.ValidationError) as error:
        raise InvalidRequestError(f"{path} is not a saved chat ({error}). Choose another name.") from None
