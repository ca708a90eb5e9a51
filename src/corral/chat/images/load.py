"""Gets the bytes of an image that a request holds, or names by a data: or http(s) URL.

A request can never name a file on this machine. Downloads are limited in time, redirects, size and total size.
"""

import asyncio
import base64
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import aclosing, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from corral.config.model import Settings
from corral.core.errors import InvalidRequestError
from corral.core.requests import Generate, Request, Tokenize, images_in

if TYPE_CHECKING:
    import httpx

_FETCH_TIMEOUT_SECONDS = 10
_BASE64_CHARACTERS = 2**18
_MAX_REDIRECTS = 3


@dataclass
class _Downloads:
    """What one conversation downloads. An image counts each time that it is named, as it would in a body."""

    mentions: Counter[str | bytes] = field(default_factory=Counter)
    total_bytes: int = 0

    def fetch(self, url: str, settings: Settings) -> bytes:
        copies = max(self.mentions[url], 1)
        room = (settings.fetch_bytes - self.total_bytes) // copies
        if room > 0:
            content = _fetch(url.strip(), min(settings.image_bytes, room))
            self.total_bytes += copies * len(content)
            if len(content) <= room:
                return content
        raise InvalidRequestError(
            f"The request's images that are given by URL have more than the {settings.fetch_bytes:d} bytes allowed "
            "in all. Send fewer or smaller ones, or raise --fetch-bytes."
        )


_downloads: ContextVar[_Downloads | None] = ContextVar("downloads", default=None)


@contextmanager
def one_download_limit(sources: Iterable[str | bytes]) -> Iterator[None]:
    """Make the images of a conversation share `fetch_bytes`, as they are read on this thread and within the block."""
    token = _downloads.set(_Downloads(Counter(filter(_is_remote, sources))))
    try:
        yield
    finally:
        _downloads.reset(token)


def read(source: str | bytes, settings: Settings) -> bytes:
    """Return an image file's bytes, decoding or downloading `source` if it is a URL."""
    content = source if isinstance(source, bytes) else _read_url(source, settings)
    if len(content) > settings.image_bytes:
        raise InvalidRequestError(
            f"An image is larger than the {settings.image_bytes:d} bytes allowed. Shrink it, or raise --image-bytes."
        )
    return content


def has_remote_images(request: Request) -> bool:
    """Whether the request names an image that must be downloaded."""
    match request:
        case Generate(prompts):
            return any(_is_remote(image) for prompt in prompts for image in images_in(prompt))
        case Tokenize(prompt):
            return any(map(_is_remote, images_in(prompt)))
    return False


def _is_remote(source: str | bytes) -> bool:
    return isinstance(source, str) and source.lstrip()[:8].lower().startswith(("http://", "https://"))


def _read_url(url: str, settings: Settings) -> bytes:
    if url.lstrip()[:5].lower() == "data:":
        return _decode_data_url(url.strip(), settings.image_bytes)
    if not _is_remote(url):
        raise InvalidRequestError(
            "An image must be a data: URL, such as data:image/png;base64,... or an http(s) URL."
        )
    if not settings.fetch_images:
        raise InvalidRequestError(
            "Fetching images is turned off. Send the image as a data: URL, or start with --fetch-images."
        )
    return (_downloads.get() or _Downloads()).fetch(url, settings)


def _decode_data_url(url: str, max_bytes: int) -> bytes:
    """Decode a base64 data: URL, and stop once it has given more than `max_bytes`.

    Its media type is ignored, since clients often get that wrong.
    """
    comma, content, rest = url.find(","), bytearray(), ""
    try:
        if comma < 0 or not url[:comma].lower().endswith(";base64"):
            raise ValueError
        # In one call, a large image would keep the interpreter's lock from the step loop.
        for start in range(comma + 1, len(url), _BASE64_CHARACTERS):
            part = rest + "".join(url[start : start + _BASE64_CHARACTERS].split())
            whole = len(part) - len(part) % 4
            content += base64.b64decode(part[:whole], b"-_", validate=True)
            if len(content) > max_bytes:
                return bytes(content)
            rest = part[whole:]
        return bytes(content + base64.b64decode(rest + "=" * (-len(rest) % 4), b"-_", validate=True))
    except ValueError:
        raise InvalidRequestError(
            "An image's data: URL is not base64. Write data:image/png;base64,..."
        ) from None


def _fetch(url: str, max_bytes: int) -> bytes:
    """Download a URL, and stop reading once more than `max_bytes` have arrived."""
    import httpx  # It is slow to import, and few workers need it.

    # A blocking client has a timeout for each read only, so a slow server could hold it for ever.
    async def download() -> bytes:
        async with httpx.AsyncClient(timeout=None, headers={"Accept-Encoding": "identity"}) as client:
            request = client.build_request("GET", url)
            # httpx can follow redirects itself, but then reads each one's body, however long.
            for _ in range(_MAX_REDIRECTS + 1):
                async with aclosing(await client.send(request, stream=True)) as response:
                    if response.next_request:
                        request = response.next_request
                    elif response.is_success:
                        return await _read_body(response, max_bytes)
                    else:
                        raise httpx.HTTPError(f"its server answered {response.status_code}")
        raise httpx.HTTPError(f"it redirects more than {_MAX_REDIRECTS} times")

    try:
        return asyncio.run(asyncio.wait_for(download(), _FETCH_TIMEOUT_SECONDS))
    except TimeoutError:
        reason = f"it took more than {_FETCH_TIMEOUT_SECONDS} seconds"
    except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
        reason = str(error).rstrip(".") or "the connection failed"
    raise InvalidRequestError(f"An image could not be fetched: {reason}. Send it as a data: URL.")


async def _read_body(response: "httpx.Response", max_bytes: int) -> bytes:
    content = bytearray()
    async for chunk in response.aiter_raw():
        content += chunk
        if len(content) > max_bytes:
            break
    return bytes(content)
