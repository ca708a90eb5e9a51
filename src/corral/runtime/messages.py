"""What a parent and its worker say to each other: MessagePack, each message behind its length."""

from collections.abc import Iterator
from typing import IO, Any

import msgspec

from corral.core.declared import Declared
from corral.core.events import Event, Failed
from corral.core.facts import ModelFacts
from corral.core.requests import Request
from corral.core.settings import Settings


class _Message(msgspec.Struct, frozen=True, tag=True):
    pass


class Load(_Message, frozen=True):
    """The first message to a worker."""

    path: bytes
    settings: Settings


class Submit(_Message, frozen=True):
    request_id: int
    request: Request


class Cancel(_Message, frozen=True):
    request_id: int


class Loaded(_Message, frozen=True):
    """The first message from a worker."""

    outcome: ModelFacts | Failed


class Events(_Message, frozen=True):
    by_request: dict[int, list[Event]]


Message = Load | Submit | Cancel | Loaded | Events

_LENGTH_BYTES = 4


def _flatten(declared: object) -> str:
    if not isinstance(declared, Declared):
        raise TypeError(f"{type(declared).__name__} is not a JSON type")
    # As JSON, since MessagePack's integers end at 64 bits and a caller's seed may not.
    return declared.model_dump_json(exclude_unset=True)


def _inflate(kind: type[Declared], text: Any) -> Declared:
    return kind.model_validate_json(text)


def encode(message: Message) -> bytes:
    body = msgspec.msgpack.encode(message, enc_hook=_flatten)
    return len(body).to_bytes(_LENGTH_BYTES) + body


def read(pipe: IO[bytes]) -> Iterator[Message]:
    """Until the other process closes the pipe or dies."""
    decoder = msgspec.msgpack.Decoder(Message, dec_hook=_inflate)
    while length := int.from_bytes(pipe.read(_LENGTH_BYTES)):
        body = pipe.read(length)
        if len(body) < length:
            return
        yield decoder.decode(body)
