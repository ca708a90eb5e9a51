"""The bytes of an image that a request gives or names. A request can never name a file on this machine."""

import base64
from typing import Any

from corral.core.errors import InvalidRequestError
from corral.core.requests import Chat, Generate, Mixed, Prompt, Request, Tokenize
from corral.core.settings import Settings


def read(source: str | bytes, settings: Settings) -> bytes:
    content = source if isinstance(source, bytes) else _follow(source.strip(), settings)
    if len(content) > settings.image_bytes:
        raise InvalidRequestError(
            f"An image is larger than the {settings.image_bytes:d} bytes allowed. Shrink it, or raise --image-bytes."
        )
    return content


def any_remote(request: Request) -> bool:
    """Whether it names an image that another server has."""
    match request:
        case Generate(prompts):
            parts = [part for prompt in prompts for part in _parts(prompt)]
        case Tokenize(prompt):
            parts = _parts(prompt)
        case _:
            return False
    return any(isinstance(part, dict) and _is_remote(part["image"]) for part in parts)


def _parts(prompt: Prompt) -> list[Any]:
    if isinstance(prompt, Chat):
        contents = (message["content"] for message in prompt.messages)
        return [part for content in contents if isinstance(content, list) for part in content]
    return prompt.parts if isinstance(prompt, Mixed) else []


def _is_remote(source: str | bytes) -> bool:
    return isinstance(source, str) and source.lstrip()[:8].lower().startswith(("http://", "https://"))


def _follow(url: str, settings: Settings) -> bytes:
    if url[:5].lower() == "data:":
        return _unpack(url)
    if not _is_remote(url):
        raise InvalidRequestError(
            "An image must be a data: URL, such as data:image/png;base64,... or an http(s) URL."
        )
    if not settings.fetch_images:
        raise InvalidRequestError(
            "Fetching images is turned off. Send the image as a data: URL, or start with --fetch-images."
        )
    from corral.chat.image_fetching import fetch  # An HTTP client is slow to import.

    return fetch(url, settings.image_bytes)


def _unpack(url: str) -> bytes:
    """The declared type is ignored, since clients often get it wrong."""
    header, _, data = url.partition(",")
    try:
        if not header.lower().endswith(";base64"):
            raise ValueError
        data = "".join(data.split())
        return base64.b64decode(data + "=" * (-len(data) % 4), altchars=b"-_", validate=True)
    except ValueError:
        raise InvalidRequestError(
            "An image's data: URL is not base64. Write data:image/png;base64,..."
        ) from None
