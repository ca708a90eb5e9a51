"""A libllama context: a model's memory of its sequences, and the call that extends them."""

import ctypes
from collections.abc import Sequence

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from corral.core.types import Floats, KVState, Positions
from corral.llama import library, lora
from corral.llama.model import Model
from corral.llama.params import ContextSize

# MERGED: The input of one decode call, in numpy arrays that are filled a run at a time.


class Batch:
    # llama_batch is deprecated, but its successor takes several foreign calls for each token.

    def __init__(self, capacity: int, sequences: int) -> None:
        self.size = 0
        self._capacity = capacity
        self._tokens = np.zeros(capacity, np.int32)
        self._positions = np.zeros(capacity, np.int32)
        self._outputs = np.zeros(capacity, np.int8)
        self._ones = np.ones(capacity, np.int32)
        self._counting = np.arange(max(capacity, sequences), dtype=np.int32)
        self._id_pointers = np.zeros(capacity, np.uintp)
        self._first_id_address = self._counting.ctypes.data
        int_pointer = ctypes.POINTER(ctypes.c_int32)
        self._struct = llama_cpp.llama_batch(
            token=self._tokens.ctypes.data_as(int_pointer),
            pos=self._positions.ctypes.data_as(int_pointer),
            n_seq_id=self._ones.ctypes.data_as(int_pointer),
            seq_id=self._id_pointers.ctypes.data_as(ctypes.POINTER(int_pointer)),
            logits=self._outputs.ctypes.data_as(ctypes.POINTER(ctypes.c_int8)),
        )

    def add(self, sequence: int, position: int, tokens: Sequence[int], outputs: int) -> None:
        """Append `tokens`, of which the last `outputs` give a result."""
        start, end = self.size, self.size + len(tokens)
        if end > self._capacity:
            raise ValueError(f"{end} tokens exceed the batch's {self._capacity}")
        id_address = self._first_id_address + sequence * self._counting.itemsize
        self.size = end
        if len(tokens) == 1:  # Nearly every call, and far quicker without slices.
            self._tokens[start], self._positions[start] = tokens[0], position
            self._id_pointers[start], self._outputs[start] = id_address, outputs
            return
        self._tokens[start:end] = tokens
        self._positions[start:end] = self._counting[: len(tokens)] + position
        self._id_pointers[start:end] = id_address
        self._outputs[start:end] = 0
        self._outputs[end - outputs : end] = 1

    def take(
        self, embeddings: NDArray[np.float32] | None = None, positions: NDArray[np.int32] | None = None
    ) -> llama_cpp.llama_batch:
        """Empty the batch into libllama's struct, valid until the next `add`.

        `embeddings` replace the tokens, and with them `positions` may replace theirs.
        """
        struct = self._struct
        struct.n_tokens, self.size = self.size, 0
        if embeddings is not None:
            struct = llama_cpp.llama_batch.from_buffer_copy(struct)
            struct.token = None  # type: ignore[assignment]
            struct.embd = embeddings.ctypes.data_as(ctypes.POINTER(ctypes.c_float))  # type: ignore[assignment]
            if positions is not None:
                struct.pos = positions.ctypes.data_as(ctypes.POINTER(ctypes.c_int32))  # type: ignore[assignment]
        return struct


class Context:
    """Use from one thread. A `ValueError` or `RuntimeError` is the caller's bug, and leaves the memory unusable."""

    def __init__(self, model: Model, shape: ContextSize) -> None:
        handle = model.new_context(shape)
        self.shape = shape
        self._model = model
        self.handle = handle
        self._memory = llama_cpp.llama_get_memory(handle)
        self._batch = Batch(shape.batch_tokens, shape.sequences)
        self._outputs = 0
        self._logits: Floats
        self._logits_place = (b"", 0)

    def close(self) -> None:
        llama_cpp.llama_free(self.handle)

    @property
    def can_shift(self) -> bool:
        """Whether cells can be moved to other positions, if the model has plain attention."""
        return bool(llama_cpp.llama_memory_can_shift(self._memory)) and not self._model.has_position_table

    def set_adapters(self, scales: Sequence[float]) -> None:
        """Apply the model's adapters at these scales from now on; with none, at those that they were loaded with."""
        lora.apply(self.handle, self._model.adapters, scales)

    def _checked(self, sequence: int) -> int:
        if not 0 <= sequence < self.shape.sequences:
            raise ValueError(f"there is no sequence {sequence}")
        return sequence

    def add(self, sequence: int, position: int, tokens: Sequence[int], outputs: int) -> None:
        """Queue `tokens` for `decode`, which will give logits for the last `outputs` of them."""
        self._outputs += outputs
        if self._outputs > self.shape.outputs:
            raise ValueError(f"{self._outputs} outputs exceed the context's {self.shape.outputs}")
        self._batch.add(self._checked(sequence), position, tokens, outputs)

    def _run(self, embeddings: Floats | None = None, positions: Positions | None = None) -> int:
        outputs, self._outputs = self._outputs, 0
        if status := llama_cpp.llama_decode(self.handle, self._batch.take(embeddings, positions)):
            raise RuntimeError(f"llama_decode returned {status}: {library.take_error()}")
        return outputs

    def decode(self) -> Floats:
        """Compute what was queued. Gives a row for each output, writable and valid until the next call."""
        outputs = self._run()
        if not outputs:
            llama_cpp.llama_synchronize(self.handle)
            return np.empty((0, self._model.vocab.size), np.float32)
        pointer = llama_cpp.llama_get_logits(self.handle)
        # The buffer seldom moves, and a new view of it costs a hundredth of a small model's step.
        if (place := (bytes(pointer), outputs)) != self._logits_place:
            self._logits_place = place
            self._logits = _view(pointer, outputs * self._model.vocab.size).reshape(outputs, -1)
        return self._logits

    def decode_image(self, sequence: int, embeddings: Floats, positions: Positions, *, causal: bool) -> None:
        """Compute cells of an image. No tokens can be in the same call, so none may be queued."""
        model, cells = self._model.handle, len(embeddings)
        if self._batch.size or embeddings.shape[1] != llama_cpp.llama_model_n_embd_inp(model):
            raise ValueError(f"embeddings of shape {embeddings.shape} do not match the batch")
        if positions.shape != (position_axes(self._model), cells):
            raise ValueError(f"positions of shape {positions.shape} do not match the embeddings")
        self.add(sequence, 0, [0] * cells, outputs=0)
        llama_cpp.llama_set_causal_attn(self.handle, causal)
        self._run(np.ascontiguousarray(embeddings, np.float32), np.ascontiguousarray(positions, np.int32))
        llama_cpp.llama_set_causal_attn(self.handle, True)
        llama_cpp.llama_synchronize(self.handle)

    def pool(self, sequences: int, embeddings: Floats | None = None) -> list[Floats]:
        """Compute the queued texts, ids 0 up, and forget them. `embeddings` stand in for their tokens."""
        model = self._model.handle
        if embeddings is not None and embeddings.shape != (
            self._batch.size,
            llama_cpp.llama_model_n_embd(model),
        ):
            raise ValueError(f"embeddings of shape {embeddings.shape} do not match the batch")
        self._run(embeddings)
        size = (llama_cpp.llama_model_n_cls_out if self._model.ranks else llama_cpp.llama_model_n_embd_out)(
            model
        )
        pooled = [
            _view(llama_cpp.llama_get_embeddings_seq(self.handle, self._checked(sequence)), size).copy()
            for sequence in range(sequences)
        ]
        if self._memory:
            llama_cpp.llama_memory_clear(self._memory, False)
        return pooled

    def copy_kv(self, source: int, target: int, start: int, end: int) -> None:
        """Give `target` the cells of `source` from position `start` to `end`, and its *latest* running state."""
        llama_cpp.llama_memory_seq_cp(self._memory, self._checked(source), self._checked(target), start, end)

    def truncate_kv(self, sequence: int, end: int) -> None:
        """Drop everything from position `end` on."""
        if not llama_cpp.llama_memory_seq_rm(self._memory, self._checked(sequence), end, -1):
            raise RuntimeError(f"sequence {sequence} cannot go back to position {end}")

    def shift_kv(self, sequence: int, start: int, end: int, seam: Sequence[int], spare: int) -> None:
        """Compute `seam` in place of the positions from `start` to `end`. Later cells move, for all that share them.

        libllama adds only at a sequence's end, so meanwhile they wait under `spare`, which must be empty.
        """
        if not self.can_shift:
            raise ValueError("libllama aborts on a shift of this model's cells")
        self.copy_kv(sequence, spare, end, -1)
        self.truncate_kv(sequence, start)
        llama_cpp.llama_memory_seq_add(self._memory, spare, end, -1, start + len(seam) - end)
        if seam:
            self.add(sequence, start, seam, outputs=0)
            self.decode()
        self.copy_kv(spare, sequence, 0, -1)
        self.truncate_kv(spare, 0)

    def state_bytes(self, sequence: int, *, running_only: bool) -> int:
        flags = _flags(running_only)
        return int(llama_cpp.llama_state_seq_get_size_ext(self.handle, self._checked(sequence), flags))

    def save_state(self, sequence: int, *, running_only: bool) -> KVState:
        """A copy of the sequence. Its running state is the part valid at one position: window and recurrence."""
        state = np.empty(self.state_bytes(sequence, running_only=running_only), np.uint8)
        flags = _flags(running_only)
        if not llama_cpp.llama_state_seq_get_data_ext(
            self.handle, _pointer(state), state.size, sequence, flags
        ):
            raise RuntimeError(f"sequence {sequence} cannot be saved: {library.take_error()}")
        return state

    def restore_state(self, sequence: int, state: KVState, *, running_only: bool) -> None:
        """Replace what `save` copied. The cells that this takes are new ones, shared with no other sequence."""
        sequence, flags = self._checked(sequence), _flags(running_only)
        if not llama_cpp.llama_state_seq_set_data_ext(
            self.handle, _pointer(state), state.size, sequence, flags
        ):
            raise RuntimeError(f"sequence {sequence} cannot be restored: {library.take_error()}")


def position_axes(model: Model) -> int:
    """How many numbers make up the position of an image's cell."""
    multiple = (llama_cpp.LLAMA_ROPE_TYPE_MROPE, llama_cpp.LLAMA_ROPE_TYPE_IMROPE)
    return 4 if llama_cpp.llama_model_rope_type(model.handle) in multiple else 1


def _flags(running_only: bool) -> int:
    return int(llama_cpp.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY) if running_only else 0


def _pointer(state: KVState) -> "ctypes.Array[ctypes.c_uint8]":
    return (ctypes.c_uint8 * state.size).from_address(state.ctypes.data)


def _view(pointer: "ctypes._Pointer[ctypes.c_float] | ctypes.Array[ctypes.c_float]", size: int) -> Floats:
    address = ctypes.cast(pointer, ctypes.c_void_p).value
    if not address:
        raise RuntimeError(f"llama.cpp gave no output: {library.take_error()}")
    return np.frombuffer(memoryview((ctypes.c_float * size).from_address(address)), np.float32)
