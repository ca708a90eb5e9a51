"""A vision projector (mmproj) on llama.cpp's mtmd, which cuts an image into slices and encodes each as embeddings."""

import ctypes
import os
import weakref
from pathlib import Path

import llama_cpp
import numpy as np
from llama_cpp import mtmd_cpp as mtmd
from numpy.typing import NDArray

from corral.core.errors import InvalidRequestError, ModelError
from corral.core.types import Floats, ImageGrid, Positions
from corral.llama import library
from corral.llama.model import Model

Layout = list[list[int] | ImageGrid]
"""An image as it appears in a prompt: its slices, and the tokens that the model expects around them."""


class Slices:
    """An image that is scaled and cut for the encoder (`mtmd_input_chunks`). Each slice holds megabytes."""

    def __init__(self) -> None:
        self.layout: Layout = []
        self.handle = mtmd.mtmd_input_chunks_init()
        weakref.finalize(self, mtmd.mtmd_input_chunks_free, self.handle)


class Projector:
    """A model's image encoder (`mtmd_context`). It lives as long as its model."""

    def __init__(self, path: Path, model: Model) -> None:
        mtmd.mtmd_helper_log_set(library.log_callback, ctypes.c_void_p())
        params = mtmd.mtmd_context_params_default()
        params.n_threads = model.threads
        gpu = model.placement.projector_gpu(model.settings)
        params.use_gpu, params.device = gpu is not None, gpu.handle if gpu else None
        # A warm-up would allocate the memory for a large image, which may never be sent.
        params.print_timings = params.warmup = False
        library.take_error()
        handle = mtmd.mtmd_init_from_file(os.fsencode(path), model.handle, params)
        problem = f"{path} is no projector for {model.path}"
        remedy = "Set mmproj to the file that was published with the model."
        if not handle:
            raise library.error(problem, remedy)
        model.resources.callback(mtmd.mtmd_free, handle)
        if not mtmd.mtmd_support_vision(handle):
            raise ModelError(f"{problem} (it has no vision encoder). {remedy}")
        self._handle, self._model = handle, model

    def preprocess(self, pixels: NDArray[np.uint8]) -> Slices:
        """Preprocess an image, given as rows of RGB pixels, into slices. Safe from any thread."""
        height, width, channels = pixels.shape
        if channels != 3 or not pixels.size or not pixels.flags.c_contiguous:
            raise ValueError(f"mtmd cannot read pixels of shape {pixels.shape}")
        bitmap = mtmd.mtmd_bitmap_init(width, height, pixels.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8)))
        slices, part = Slices(), ctypes.pointer(mtmd.mtmd_input_part(bitmap=bitmap))
        failed = mtmd.mtmd_tokenize_from_parts(self._handle, slices.handle, (type(part) * 1)(part), 1, False)
        mtmd.mtmd_bitmap_free(bitmap)
        if failed:
            raise InvalidRequestError(
                f"The projector cannot take an image of {width}x{height} pixels ({library.take_error()})."
            )
        for index in range(mtmd.mtmd_input_chunks_size(slices.handle)):
            chunk = mtmd.mtmd_input_chunks_get(slices.handle, index)
            is_text = mtmd.mtmd_input_chunk_get_type(chunk) == mtmd.MTMD_INPUT_CHUNK_TYPE_TEXT
            slices.layout.append(_tokens(chunk) if is_text else self._grid(chunk))
        return slices

    def _grid(self, chunk: mtmd.mtmd_input_chunk_p) -> ImageGrid:
        """Describe the positions that a slice's cells take."""
        at_zero = self._positions(chunk, 0)
        grid = ImageGrid(
            at_zero,
            slope=self._positions(chunk, 1) - at_zero,
            span=mtmd.mtmd_input_chunk_get_n_pos(chunk),
            causal=not mtmd.mtmd_decode_use_non_causal(self._handle, chunk),
        )
        # The sliding window is counted in positions, so it could span more cells than its KV cache has.
        if grid.span != grid.cells and self._model.sliding_window:
            raise ModelError("Corral cannot show images to a model with both M-RoPE and a sliding window.")
        return grid

    def _positions(self, chunk: mtmd.mtmd_input_chunk_p, start: int) -> Positions:
        """Return the position of each of a slice's cells, if the slice begins at `start`."""
        cells = mtmd.mtmd_input_chunk_get_n_tokens(chunk)
        if self._model.position_axes == 1:
            return np.arange(start, start + cells, dtype=np.int32)[None]
        image = mtmd.mtmd_input_chunk_get_tokens_image(chunk)
        positions = (mtmd.mtmd_image_tokens_get_decoder_pos(image, start, cell) for cell in range(cells))
        return np.array(
            [(position.t, position.y, position.x, position.z) for position in positions], np.int32
        ).T

    def encode(self, slices: Slices, index: int) -> Floats:
        """Return the embeddings of the slice at `index` in the layout. Call it from one thread at a time."""
        chunk = mtmd.mtmd_input_chunks_get(slices.handle, index)
        if mtmd.mtmd_encode_chunk(self._handle, chunk):
            raise ModelError(f"An image could not be encoded ({library.take_error()}). Try a smaller one.")
        shape = (
            mtmd.mtmd_input_chunk_get_n_tokens(chunk),
            llama_cpp.llama_model_n_embd_inp(self._model.handle),
        )
        return np.ctypeslib.as_array(mtmd.mtmd_get_output_embd(self._handle), shape).copy()


def _tokens(chunk: mtmd.mtmd_input_chunk_p) -> list[int]:
    count = ctypes.c_size_t()
    tokens = mtmd.mtmd_input_chunk_get_tokens_text(chunk, ctypes.pointer(count))
    return list(tokens[: count.value]) if tokens else []
