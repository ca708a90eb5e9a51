"""The limits on one request: on its body before any route parses it, and on its contents once it is converted."""

import json
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from itertools import accumulate

from msgspec.structs import replace
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive

from corral.config.options import Options
from corral.config.server import RequestLimits
from corral.core.requests import (
    Chat,
    Embed,
    Generate,
    Prompt,
    Render,
    Request,
    Rerank,
    Tokenize,
    Transcribe,
    images_in,
    map_images,
)
from corral.runtime import ipc
from corral.server.errors import OverLimitError

_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))

_VALUES_PER_KEY = 4

_Measure = tuple[str, int, str]
"""The name of a limit, a count, and what was counted."""

# The lists of each API's body, with the limit on each and what it counts. They are counted before validation.
_LISTS = {
    "messages": ("max_messages", "messages"),
    "images": ("max_images", "images"),
    **dict.fromkeys(("tools", "functions"), ("max_tools", "tools")),
    **dict.fromkeys(("documents", "texts"), ("max_prompts", "texts")),
}

# The bytes with which a JSON array or object can start, in any encoding.
_JSON_STARTS = b"[{\xef\xfe\xff\0"


class JsonScanner:
    """Measures the nesting and the number of values of JSON as it arrives, however it is cut into chunks.

    That comes before parsing, which takes the server's one thread and up to 60 times the text's size in memory.
    """

    def __init__(self) -> None:
        self.nesting = 0
        self.values = 1
        """The number of values so far. An empty array or object counts as two."""
        self.keys = 0
        self._depth = 0
        self._in_string = self._escaping = self._is_wide = False

    def add(self, chunk: bytes) -> None:
        # In UTF-16, which Python's parser takes too, a byte may only look like a quotation mark.
        self._is_wide = self._is_wide or b"\0" in chunk
        structure = chunk if self._is_wide else self._outside_strings(chunk)
        self.values += sum(map(structure.count, (b",", b"[", b"{")))
        self.keys += structure.count(b":")
        steps = memoryview(structure.translate(_STEPS, _NOT_BRACKETS)).cast("b")
        depths = list(accumulate(steps, initial=self._depth))
        self._depth, self.nesting = depths[-1], max(self.nesting, max(depths))

    def _outside_strings(self, chunk: bytes) -> bytes:
        if self._escaping or b"\\" in chunk:
            chunk = (b"\\" + chunk if self._escaping else chunk).replace(b"\\\\", b"").replace(b'\\"', b"")
            self._escaping = chunk.endswith(b"\\")
        pieces = chunk.split(b'"')
        outside = pieces[1::2] if self._in_string else pieces[::2]
        self._in_string ^= len(pieces) % 2 == 0
        return b"".join(outside)


class BodyLimiter:
    """Reads one request's body within the limits. The body counts against its tenant in `held` until `release`."""

    def __init__(self, receive: Receive, limits: RequestLimits, held: Counter[str], tenant: str) -> None:
        self._receive, self._limits, self._held, self._tenant = receive, limits, held, tenant
        self._messages: deque[Message] = deque()
        self._bytes = 0
        self._scanner: JsonScanner | None = None

    async def read(self, announced_bytes: int) -> int:
        """Read the whole body, and return its size."""
        self._check_size(announced_bytes)
        while not self._messages or self._messages[-1].get("more_body"):
            message = await self._receive()
            if message["type"] == "http.disconnect":
                raise ClientDisconnect
            self._messages.append(message)
            if chunk := message.get("body"):
                self._take(chunk)
        return self._bytes

    async def replay(self) -> Message:
        """Stand in for the ASGI `receive`, and give the route the messages that were read."""
        return self._messages.popleft() if self._messages else await self._receive()

    def release(self) -> None:
        self._held[self._tenant] -= self._bytes

    def _take(self, chunk: bytes) -> None:
        # An uploaded form or file is not scanned. The content type is no guide, since any is read as JSON.
        if not self._bytes and chunk.lstrip()[:1] in _JSON_STARTS:
            self._scanner = JsonScanner()
        self._bytes += len(chunk)
        self._held[self._tenant] += len(chunk)
        self._check_size(self._bytes)
        held, most = self._held[self._tenant], self._limits.max_queue_bytes
        if held > max(most, self._bytes):
            raise OverLimitError(
                429, f"Your requests in the queue have {held:,} bytes", "max_queue_bytes", most
            )
        if self._scanner:
            self._scanner.add(chunk)
            self._check_structure(self._scanner)

    def _check_size(self, size: int) -> None:
        if size > (most := self._limits.max_body):
            raise OverLimitError(413, f"The body has {size:,} bytes or more", "max_body", most)

    def _check_structure(self, scanner: JsonScanner) -> None:
        if scanner.nesting > (most := self._limits.max_nesting):
            raise OverLimitError(400, "The body is nested too deeply", "max_nesting", most)
        if scanner.values > (most := self._limits.max_values):
            raise OverLimitError(413, "The body has too many JSON values", "max_values", most)
        if scanner.keys * _VALUES_PER_KEY > most:
            what = f"The body has too many keys, each of which costs as much as {_VALUES_PER_KEY} JSON values"
            raise OverLimitError(413, what, "max_values", most)


def check_list_lengths(body: object, limits: RequestLimits) -> None:
    """Refuse a parsed body with a list that is too long, before any item of it is validated."""
    _check(_list_lengths(body) if isinstance(body, dict) else (), limits)


def check_request_size(request: Request, limits: RequestLimits) -> None:
    """Check a converted request against the limits, so that they hold alike in every API."""
    _check(_measures(request), limits)


def _check(measures: Iterable[_Measure], limits: RequestLimits) -> None:
    for limit, count, what in measures:
        if count > (most := getattr(limits, limit)):
            raise OverLimitError(400, f"The request has {count:,} {what}", limit, most)


def _list_lengths(body: dict[str, object]) -> Iterator[_Measure]:
    for name, value in body.items():
        if not (isinstance(value, list) and value):
            continue
        if name in _LISTS:
            yield _LISTS[name][0], len(value), _LISTS[name][1]
        elif name == "input" and isinstance(value[0], dict) and "role" in value[0]:
            # The Responses API has several items for one message, such as each call of a tool.
            yield "max_messages", sum(isinstance(item, dict) and "role" in item for item in value), "messages"


def _measures(request: Request) -> Iterator[_Measure]:
    prompts: list[Prompt] = []
    match request:
        case Generate(prompts, options):
            yield "max_prompts", len(prompts) * options.n, "replies to make (prompts times n)"
            yield from _of_options(options)
        case Embed(texts) | Rerank(_, texts):
            yield "max_prompts", len(texts), "texts"
        case Tokenize() | Render():
            prompts = [request.prompt]
        case Transcribe():
            request = replace(request, audio=b"")
    yield "max_images", sum(len(images_in(prompt)) for prompt in prompts), "images"
    yield "max_text", len(ipc.pack_input(map_images(request, lambda _: b""))), "bytes of text"
    for prompt in prompts:
        if isinstance(prompt, Chat):
            yield "max_messages", len(prompt.messages), "messages"
            yield "max_tools", len(prompt.options.tools), "tools"
            for tool in prompt.options.tools:
                yield "max_schema", len(json.dumps(tool.parameters)), "bytes in one tool's parameters"


def _of_options(options: Options) -> Iterator[_Measure]:
    yield "max_stops", len(options.stop), "stop strings"
    yield "max_stop_length", max(map(len, options.stop), default=0), "characters in one stop string"
    for name in ("json_schema", "regex", "choices", "grammar"):
        if constraint := getattr(options, name):
            yield "max_schema", len(json.dumps(constraint)), f"bytes in its {name}"
