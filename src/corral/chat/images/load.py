"""The bytes of an image that a request gives or names. A request can never name a file on this machine."""

import asyncio
import base64
import io
from contextlib import aclosing

import httpx
from PIL import Image, ImageOps, UnidentifiedImageError

from corral.config.model import Settings
from corral.core.errors import InvalidRequestError
from corral.core.requests import Generate, Request, Tokenize, images_in

# MERGED: Downloads an image, within limits on time, size and redirects.


_SECONDS = 10
_REDIRECTS = 3


def fetch(url: str, most_bytes: int) -> bytes:
    """Stops reading once it has more than `most_bytes`."""
    try:
        # A blocking client has a timeout for each read only, so a slow server could hold it for ever.
        return asyncio.run(asyncio.wait_for(_download(url, most_bytes), _SECONDS))
    except TimeoutError:
        reason = f"it took more than {_SECONDS} seconds"
    except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
        reason = str(error).rstrip(".") or "the connection failed"
    raise InvalidRequestError(f"An image could not be fetched: {reason}. Send it as a data: URL.")


async def _download(url: str, most_bytes: int) -> bytes:
    async with httpx.AsyncClient(timeout=None, headers={"Accept-Encoding": "identity"}) as client:
        request = client.build_request("GET", url)
        # httpx can follow redirects itself, but then reads each one's body, however long.
        for _ in range(_REDIRECTS + 1):
            async with aclosing(await client.send(request, stream=True)) as response:
                if not response.next_request:
                    return await _body(response, most_bytes)
                request = response.next_request
    raise httpx.HTTPError(f"it redirects more than {_REDIRECTS} times")


async def _body(response: httpx.Response, most_bytes: int) -> bytes:
    if not response.is_success:
        raise httpx.HTTPError(f"its server answered {response.status_code}")
    content = bytearray()
    async for chunk in response.aiter_raw():
        content += chunk
        if len(content) > most_bytes:
            break
    return bytes(content)


# MERGED: From an image file to the picture that a person would see.


# Pillow knows many more, some through outside programs, and each is a parser that strangers could feed.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
# Projectors pad to a square or scale the short side up, either of which would take gigabytes beyond this.
_LONGEST_ASPECT = 200


def decode(content: bytes, most_pixels: int) -> Image.Image:
    """Upright, in RGB, and on white where it is transparent. Of an animation, the first frame."""
    try:
        picture = Image.open(io.BytesIO(content), formats=_FORMATS)
        _check_size(*picture.size, most_pixels)
        return _opaque(ImageOps.exif_transpose(picture))
    except InvalidRequestError:
        raise
    except UnidentifiedImageError:
        raise InvalidRequestError("An image is not a PNG, JPEG, WebP, GIF or BMP file. Convert it.") from None
    except Image.DecompressionBombError:
        raise InvalidRequestError("An image has too many pixels to be opened. Scale it down.") from None
    except Exception as error:  # Pillow's parsers raise whatever they run into.
        raise InvalidRequestError(f"An image is damaged ({error}). Send it again.") from None


def _check_size(width: int, height: int, most_pixels: int) -> None:
    if width * height > most_pixels:
        raise InvalidRequestError(
            f"An image has {width}x{height} pixels, more than the {most_pixels} allowed. "
            "Scale it down, or raise --image-pixels."
        )
    if max(width, height) > _LONGEST_ASPECT * min(width, height):
        raise InvalidRequestError(
            f"An image of {width}x{height} pixels is over {_LONGEST_ASPECT} times as long as it is wide. Crop it."
        )


def _opaque(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith("I"):  # 16 bits of grey, which a conversion would clip to white.
        picture = picture.point(lambda value: value / 256)
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")


def scaled(picture: Image.Image, factor: float) -> Image.Image:
    return picture.resize((max(int(picture.width * factor), 1), max(int(picture.height * factor), 1)))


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
    # An HTTP client is slow to import.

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
