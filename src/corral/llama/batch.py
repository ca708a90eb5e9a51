"""The input of one decode call, in numpy arrays that are filled a run at a time."""

import ctypes
from collections.abc import Sequence

import llama_cpp
import numpy as np
from numpy.typing import NDArray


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
