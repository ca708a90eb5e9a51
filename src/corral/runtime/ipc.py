"""The messages between a parent and its worker. Each is MessagePack, and follows its length on the pipe.

A load goes `LoadModel`, `MemoryEstimate`, `GrantMemory`, `Loaded`. After that, `Submit` and `Cancel` go down the
pipe, and `Events` come back.

A request with images may have hundreds of megabytes. Its images are packed apart from it, and it is sent in parts,
so that it holds neither the interpreter's lock nor the pipe for long.
"""

import json
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from queue import SimpleQueue
from typing import IO, Any

import msgspec
from msgspec.msgpack import Ext
from msgspec.structs import replace

from corral.config.base import ConfigModel
from corral.config.load_spec import LoadSpec
from corral.core.errors import InvalidRequestError
from corral.core.events import Event, Failed
from corral.core.model_info import Forecast, MemoryNeed, ModelFacts
from corral.core.requests import Request, map_images, map_strings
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


class Part(_Message, frozen=True):
    """The next bytes of a large request, whose last bytes come in its `Submit`."""

    request_id: int
    data: bytes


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
    | Part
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
_PART_BYTES = 2**20
_URL, _FILE = range(2)
"""The codes of MessagePack's extension types for an image."""
_SPAN = struct.Struct("<QQ")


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


def pack(value: object) -> bytes:
    """Pack a value. Half a surrogate pair, as JavaScript leaves when it cuts an emoji, becomes U+FFFD."""
    try:
        return _encode(value)
    except UnicodeEncodeError:
        return _encode(_mended(value))


def pack_input(value: LoadModel | Request) -> bytes:
    """Pack a value that holds a caller's own data, and blame the caller if that cannot be done."""
    try:
        if isinstance(value, LoadModel):
            return _encode(value)
        try:
            return _pack_request(value)
        except UnicodeEncodeError:
            mended = msgspec.convert(_mended(value), type(value), dec_hook=_inflate, builtin_types=[bytes])
            return _pack_request(mended)
    except UnicodeEncodeError:
        raise InvalidRequestError("A path or a setting is not valid Unicode.") from None
    except (msgspec.MsgspecError, TypeError, ValueError, OverflowError, RecursionError) as error:
        raise InvalidRequestError(f"The request holds a value that cannot be sent: {error}") from None


def _encode(value: object) -> bytes:
    return msgspec.msgpack.encode(value, enc_hook=_flatten)


def _mended(value: object) -> Any:
    """Convert a value to built-in types, with U+FFFD for each half of a surrogate pair."""

    def mend(text: str) -> str:
        return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")

    return map_strings(msgspec.to_builtins(value, enc_hook=_flatten, builtin_types=[bytes]), mend)


def _pack_request(request: Request) -> bytes:
    """Pack a request's length, the request with a span in place of each image, and then the images."""
    pieces: list[bytes] = []
    end = 0

    def lift(image: str | bytes) -> Ext:
        nonlocal end
        start = end
        for at in range(0, len(image), _PART_BYTES):
            piece = image[at : at + _PART_BYTES]
            pieces.append(piece.encode() if isinstance(piece, str) else piece)
            end += len(pieces[-1])
        return Ext(_URL if isinstance(image, str) else _FILE, _SPAN.pack(start, end))

    head = _encode(map_images(request, lift))
    # CPython lets other threads run during a large join.
    return b"".join([len(head).to_bytes(_LENGTH_BYTES), head, *pieces])


def unpack_request(packed: bytes | memoryview) -> Request:
    view = memoryview(packed)
    head_end = _LENGTH_BYTES + int.from_bytes(view[:_LENGTH_BYTES])

    def restore(code: int, span: memoryview) -> str | bytes:
        start, end = _SPAN.unpack(span)
        image = view[head_end + start : head_end + end]
        return str(image, "utf-8") if code == _URL else bytes(image)

    request: Request = msgspec.msgpack.decode(
        view[_LENGTH_BYTES:head_end], type=Request, dec_hook=_inflate, ext_hook=restore
    )
    return request


def write(pipe: IO[bytes], message: Message) -> None:
    body = pack(message)
    pipe.write(len(body).to_bytes(_LENGTH_BYTES))
    pipe.write(body)
    pipe.flush()


def interleave(outgoing: SimpleQueue[Message | None]) -> Iterator[Message]:
    """Yield a queue's messages until it gives None. Large requests go in parts, by turns with all else."""
    unfinished: dict[int, Submit] = {}
    while True:
        if not (unfinished and outgoing.empty()):
            match message := outgoing.get():
                case None:
                    return
                case Submit(request_id, request) if len(request) > _PART_BYTES:
                    unfinished[request_id] = message
                case Cancel(request_id):
                    unfinished.pop(request_id, None)
                    yield message
                case _:
                    yield message
        if unfinished:
            submit = unfinished.pop(next(iter(unfinished)))
            if rest := submit.request[_PART_BYTES:]:
                unfinished[submit.request_id] = replace(submit, request=rest)
                yield Part(submit.request_id, bytes(submit.request[:_PART_BYTES]))
            else:
                yield submit


def read(pipe: IO[bytes]) -> Iterator[Message]:
    """Yield messages until the other process closes the pipe or dies."""
    decoder = msgspec.msgpack.Decoder(Message, dec_hook=_inflate)
    while length := int.from_bytes(pipe.read(_LENGTH_BYTES)):
        body = pipe.read(length)
        if len(body) < length:
            return
        yield decoder.decode(body)
