"""The bytes of an image that a request gives or names. A request can never name a file on this machine."""

import base64

from corral.core.errors import InvalidRequestError
from corral.core.requests import Generate, Request, Tokenize, images_in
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
            return any(_is_remote(image) for prompt in prompts for image in images_in(prompt))
        case Tokenize(prompt):
            return any(map(_is_remote, images_in(prompt)))
    return False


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
    from corral.chat.images.fetching import fetch  # An HTTP client is slow to import.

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
