"""Decodes an image file and runs it through a model's multimodal projector (mmproj).

Each stage is cached by the file's content. A client sends every image again with each turn, so a known image is not
even decoded, unless its tokens are missing from the KV cache and the engine asks for its embeddings.

This is the only module of `corral.chat` that imports `corral.llama`. `processor` imports it only for a model that has
a projector.
"""

import hashlib
import io
import math
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from threading import Lock
from typing import TypeAlias

import numpy as np
from cachetools import LRUCache, cached
from PIL import Image, ImageOps, UnidentifiedImageError

from corral.core.errors import InvalidRequestError
from corral.core.files import persistent_stamp
from corral.core.types import KEPT_EMBEDDINGS_BYTES, Floats, ImageGrid
from corral.llama.model import Model
from corral.llama.mtmd import Layout, Projector, Slices

TextModel: TypeAlias = Model
"""The language model whose embeddings a projector makes. It must run on llama.cpp."""

_CACHED_LAYOUTS = 1024
# This is usually enough to last from a request's arrival to its encoding. If not, the image is sliced again.
_CACHED_SLICES = 2
# Pillow knows many more formats, some through outside programs, and each is a parser that strangers could feed.
_ACCEPTED_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
# Projectors pad to a square or scale the short side up, either of which would take gigabytes beyond this ratio.
_MAX_ASPECT_RATIO = 200


@dataclass(frozen=True)
class ImageFile:
    """An image file's bytes, with the key under which they are cached."""

    content: bytes
    digest: bytes
    """A hash of the content, the projector and the cache salt, which says who may reuse the embeddings."""


class ImageEncoder:
    """Computes the token layout and the embeddings of images. Every method is safe from any thread."""

    def __init__(self, model: TextModel, projector_path: Path, max_pixels: int) -> None:
        self._projector = Projector(projector_path, model)
        self._projector_stamp = persistent_stamp(projector_path)
        self._max_pixels, self._token_budget = max_pixels, model.token_budget
        self._executor = ThreadPoolExecutor(1)
        self.layout = cached(LRUCache(_CACHED_LAYOUTS), _cache_key, Lock())(self._compute_layout)
        """Gives an image's slices and the text tokens between them, in prompt order."""
        self._slices = cached(LRUCache(_CACHED_SLICES), _cache_key, Lock())(self._compute_slices)
        embeddings = LRUCache[object, Floats](KEPT_EMBEDDINGS_BYTES, getsizeof=lambda rows: rows.nbytes)
        self._embeddings = cached(embeddings, _cache_key)(self._compute_embeddings)

    def identify(self, content: bytes, cache_salt: str) -> ImageFile:
        """Hash an image file for the caches."""
        digest = hashlib.sha256(ascii((self._projector_stamp, cache_salt)).encode())
        digest.update(content)
        return ImageFile(content, digest.digest())

    def encode(self, file: ImageFile, index: int) -> Future[Floats]:
        """Start computing, on the encoder's own thread, the embeddings of the slice at `index` in the layout."""
        return self._executor.submit(self._embeddings, file, index)

    def _compute_embeddings(self, file: ImageFile, index: int) -> Floats:
        return self._projector.encode(self._slices(file), index)

    def _compute_layout(self, file: ImageFile) -> Layout:
        return self._slices(file).layout

    def _compute_slices(self, file: ImageFile) -> Slices:
        """Decode an image, and cut it into the slices that the projector takes.

        A non-causal slice cannot be chunked, so it must stay within one step's token budget. Where a slice's size
        follows the image's, the image is scaled down until it does.
        """
        image, previous_cells = decode_image(file.content, self._max_pixels), math.inf
        while True:
            slices = self._projector.preprocess(np.asarray(image))
            non_causal = [part for part in slices.layout if isinstance(part, ImageGrid) and not part.causal]
            cells = max((part.cells for part in non_causal), default=0)
            if cells <= self._token_budget:
                return slices
            if min(image.size) == 1:
                raise InvalidRequestError(
                    f"This model computes an image's {cells} tokens at once, but a step has only "
                    f"{self._token_budget}. Raise --batch-tokens."
                )
            # A projector that scaled the image down itself gives the same number of cells again.
            image = _scale(image, 0.5 if cells == previous_cells else math.sqrt(self._token_budget / cells))
            previous_cells = cells


def _cache_key(file: ImageFile, index: int = 0) -> tuple[bytes, int]:
    return file.digest, index


def decode_image(content: bytes, max_pixels: int) -> Image.Image:
    """Decode an image file as a person would see it: upright, in RGB, and on white where it is transparent.

    An animation gives its first frame.
    """
    try:
        image = Image.open(io.BytesIO(content), formats=_ACCEPTED_FORMATS)
        _check_size(*image.size, max_pixels)
        return _to_rgb(ImageOps.exif_transpose(image))
    except InvalidRequestError:
        raise
    except UnidentifiedImageError:
        raise InvalidRequestError("An image is not a PNG, JPEG, WebP, GIF or BMP file. Convert it.") from None
    except Image.DecompressionBombError:
        raise InvalidRequestError("An image has too many pixels to be opened. Scale it down.") from None
    except Exception as error:  # Pillow's parsers raise whatever they run into.
        raise InvalidRequestError(f"An image is damaged ({error}). Send it again.") from None


def _check_size(width: int, height: int, max_pixels: int) -> None:
    if width * height > max_pixels:
        raise InvalidRequestError(
            f"An image has {width}x{height} pixels, more than the {max_pixels} allowed. "
            "Scale it down, or raise --image-pixels."
        )
    if max(width, height) > _MAX_ASPECT_RATIO * min(width, height):
        raise InvalidRequestError(
            f"An image of {width}x{height} pixels is over {_MAX_ASPECT_RATIO} times as long as it is wide. Crop it."
        )


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(
        "I"
    ):  # These modes have 16 bits of gray, which a conversion would clip to white.
        image = image.point(lambda value: value / 256)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _scale(image: Image.Image, factor: float) -> Image.Image:
    return image.resize((max(int(image.width * factor), 1), max(int(image.height * factor), 1)))
