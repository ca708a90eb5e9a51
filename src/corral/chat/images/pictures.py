"""From an image file to the picture that a person would see."""

import io

from PIL import Image, ImageOps, UnidentifiedImageError

from corral.core.errors import InvalidRequestError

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
