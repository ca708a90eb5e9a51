"""The messages between a parent and its worker. Each is MessagePack, and follows its length on the pipe.

A load goes `LoadModel`, `MemoryEstimate`, `GrantMemory`, `Loaded`. After that, `Submit` and `Cancel` go down the
pipe, and `Events` come back.
"""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import msgspec

from corral.config.base import ConfigModel
from corral.config.load_spec import LoadSpec
from corral.core.errors import InvalidRequestError
from corral.core.events import Event, Failed
from corral.core.model_info import Forecast, MemoryNeed, ModelFacts
from corral.core.requests import Request, map_strings
from corral.core.stats import EngineStats


class _Message(msgspec.Struct, frozen=True, tag=True):
    pass


class LoadModel(_Message, frozen=True):
    """The first message to a worker, which names its model."""

    spec: LoadSpec
    ceiling_bytes: int
    """The RAM that the model could have if every other model left."""
    held_gpu_bytes: dict[str, int] = {}
    """What the other models hold of each GPU, by its id."""


class GrantMemory(_Message, frozen=True):
    """The answer to `MemoryEstimate`: load the model within this much RAM, and what is free of the GPUs."""

    free_bytes: int


class UseThreads(_Message, frozen=True):
    """Compute with this many threads from the next step on."""

    threads: int


class Submit(_Message, frozen=True):
    """Start a request."""

    request_id: int
    request: memoryview
    """The request, packed on its own, so that one which cannot be unpacked fails alone."""
    tenant: str = ""
    """The request's tenant, on whose share of the threads it is unpacked and prepared."""


class Cancel(_Message, frozen=True):
    """Drop a request. The worker answers with a `Done` event that has its usage so far."""

    request_id: int


class GetStats(_Message, frozen=True):
    """Ask for `EngineStats`."""


class Unload(_Message, frozen=True):
    """Save the prefix cache, and exit."""


class MemoryEstimate(_Message, frozen=True):
    """The first message from a worker, unless that is `LoadFailed`."""

    least_bytes: int
    wanted: Forecast
    gpu_needs: dict[str, MemoryNeed] = {}


class LoadProgress(_Message, frozen=True):
    """How much of the weights has been read, from 0 to 1."""

    fraction: float


class Loaded(_Message, frozen=True):
    """The model is ready for requests."""

    facts: ModelFacts


class LoadFailed(_Message, frozen=True):
    """The model cannot be loaded, and the worker exits."""

    failure: Failed


class FilesChanged(_Message, frozen=True):
    """A file was replaced during the load, so the worker cannot say which version it read. It exits."""


class Terminating(_Message, frozen=True):
    """The worker has got SIGTERM. It serves what it is sent, and waits for `Unload`."""


class Events(_Message, frozen=True):
    """A batch of events, by request id."""

    by_request: dict[int, list[Event]]
    """This is empty in a heartbeat, which only shows that the worker is still stepping."""


class Log(_Message, frozen=True):
    """An entry for the parent's log."""

    level: int
    text: str


Message = (
    LoadModel
    | GrantMemory
    | UseThreads
    | Submit
    | Cancel
    | GetStats
    | Unload
    | MemoryEstimate
    | LoadProgress
    | Loaded
    | LoadFailed
    | FilesChanged
    | Terminating
    | Events
    | EngineStats
    | Log
)

_LENGTH_BYTES = 4


def _flatten(value: object) -> str | bytes:
    match value:
        case Path():
            return os.fsencode(value)
        case ConfigModel():
            # As JSON, since MessagePack's integers end at 64 bits and a caller's seed may not.
            return json.dumps(value.model_dump(exclude_unset=True), ensure_ascii=False)
    raise TypeError(f"{type(value).__name__} is not a JSON type")


def _inflate(kind: type[Path | ConfigModel], flat: Any) -> Path | ConfigModel:
    return kind.model_validate(json.loads(flat)) if issubclass(kind, ConfigModel) else Path(os.fsdecode(flat))


_REQUESTS: msgspec.msgpack.Decoder[Request] = msgspec.msgpack.Decoder(Request, dec_hook=_inflate)


def pack(value: object) -> bytes:
    return msgspec.msgpack.encode(value, enc_hook=_flatten)


def pack_input(value: LoadModel | Request) -> bytes:
    """Pack a value that holds a caller's own data, and blame the caller if that cannot be done."""
    try:
        return pack(value)
    except UnicodeEncodeError:
        if isinstance(value, LoadModel):
            raise InvalidRequestError("A path or a setting is not valid Unicode.") from None
        # A JavaScript client that cuts a text inside an emoji leaves half a surrogate pair, which becomes U+FFFD.
        data = msgspec.to_builtins(value, enc_hook=_flatten, builtin_types=[bytes])
        return pack(
            map_strings(data, lambda text: text.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))
        )
    except (msgspec.EncodeError, TypeError, ValueError, OverflowError, RecursionError) as error:
        raise InvalidRequestError(f"The request holds a value that cannot be sent: {error}") from None


def unpack_request(packed: bytes | memoryview) -> Request:
    return _REQUESTS.decode(packed)


def write(pipe: IO[bytes], message: Message) -> None:
    body = pack(message)
    pipe.write(len(body).to_bytes(_LENGTH_BYTES))
    pipe.write(body)
    pipe.flush()


def read(pipe: IO[bytes]) -> Iterator[Message]:
    """Yield messages until the other process closes the pipe or dies."""
    decoder = msgspec.msgpack.Decoder(Message, dec_hook=_inflate)
    while length := int.from_bytes(pipe.read(_LENGTH_BYTES)):
        body = pipe.read(length)
        if len(body) < length:
            return
        yield decoder.decode(body)
