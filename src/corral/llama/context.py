"""A libllama context: the KV cache of a model's sequences, and the forward pass that extends them.

`Context` is the engine's `ModelExecutor` for GGUF models. Its methods are these calls of libllama:

    add, launch     llama_batch, llama_decode
    decode          llama_get_logits, which waits for the device
    copy_kv         llama_memory_seq_cp
    truncate_kv     llama_memory_seq_rm
    shift_kv        llama_memory_seq_add, with seq_cp and seq_rm around it
    save_state      llama_state_seq_get_data_ext
    restore_state   llama_state_seq_set_data_ext, which also serves `drop_running_state`

A `sequence` here is libllama's `seq_id`, which the engine calls a slot. A sequence's *running state* is the part
that is valid at one position only: its sliding-window cache and its recurrent state. `partial_only` selects
that part (`LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY`), which is what a checkpoint holds.
"""

import ctypes
from collections.abc import Sequence
from contextlib import ExitStack, closing

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from corral.core.types import Floats, KVState, Positions
from corral.llama import hooks, library, lora, thread_pool
from corral.llama.model import Model
from corral.llama.params import ContextSize

_FAILED_ALLOCATION = -2


class Context:
    """A `llama_context`, with arguments checked before they can abort the process.

    Use it from one thread. A `ValueError` or `RuntimeError` is the caller's bug, and leaves the KV cache unusable.
    """

    def __init__(self, model: Model, size: ContextSize, *, head_of: "Context | None" = None) -> None:
        """With `head_of`, this is the context of the MTP head that drafts for that one."""
        self._resources = model.resources.enter_context(ExitStack())
        self.hook = self._resources.enter_context(closing(hooks.Hook())) if model.uses_own_kernels else None
        handle = model.new_context(size, head_of.handle if head_of else None, self.hook)
        self._resources.callback(llama_cpp.llama_free, handle)
        thread_pool.attach(handle, max(size.threads, model.settings.batch_threads or 0))
        self.size = size
        self._model = model
        self.handle: llama_cpp.llama_context_p = handle
        self._memory = llama_cpp.llama_get_memory(handle)
        self._batch = _Batch(size.batch_tokens, size.sequences)
        self._outputs = 0
        self._launched_outputs: int | None = None
        self._logits: Floats
        self._logits_key = (b"", 0)
        self._blank_states = (
            [] if head_of or size.embeddings or size.sequences == 1 else self._save_blank_states()
        )

    def _save_blank_states(self) -> list[KVState]:
        """Return the running states that `drop_running_state` restores. The KV cache must be empty.

        Restoring an empty state clears a recurrent one, but leaves a sliding window as it is. That takes a state
        with a cell in it, so there is one with a single cell, at a position that no sequence reaches.
        """
        states = [self._save(0, partial_only=True)] if self._model.is_recurrent else []
        if self._model.sliding_window:
            self._batch.add(0, self.size.cells, [0], outputs=0)
            self._run()
            states.insert(0, self._save(0, partial_only=True))
            self._remove(0, 0)
        return states

    def close(self) -> None:
        self._resources.close()

    @property
    def can_shift(self) -> bool:
        """Whether `shift_kv` may move cells to other positions. The caller must also check for plain attention."""
        return bool(llama_cpp.llama_memory_can_shift(self._memory)) and not self._model.has_position_table

    def set_threads(self, threads: int) -> None:
        """Change the number of CPU threads. The `batch_threads` setting, if given, still holds for prefill."""
        llama_cpp.llama_set_n_threads(self.handle, threads, self._model.settings.batch_threads or threads)

    def set_adapters(self, scales: Sequence[float]) -> None:
        """Apply the model's LoRA adapters at these scales from now on. Empty means the scales given at load."""
        lora.apply(self.handle, self._model.adapters, scales)

    def _checked(self, sequence: int) -> int:
        if not 0 <= sequence < self.size.sequences:
            raise ValueError(f"there is no sequence {sequence}")
        return sequence

    def add(self, sequence: int, position: int, tokens: Sequence[int], outputs: int) -> None:
        """Add `tokens` to the next batch, starting at `position`. The last `outputs` of them will get logits."""
        self._outputs += outputs
        if self._outputs > self.size.outputs:
            raise ValueError(f"{self._outputs} outputs exceed the context's {self.size.outputs}")
        self._batch.add(self._checked(sequence), position, tokens, outputs)

    def _run(self, embeddings: Floats | None = None, positions: Positions | None = None) -> int:
        """Call `llama_decode` on the batch, and return its number of outputs."""
        outputs, self._outputs = self._outputs, 0
        if status := llama_cpp.llama_decode(self.handle, self._batch.take(embeddings, positions)):
            if status == _FAILED_ALLOCATION:
                raise library.AllocationError(library.take_error(), in_ram=not self._model.placement.gpus)
            raise RuntimeError(f"llama_decode returned {status}: {library.take_error()}")
        return outputs

    def launch(self) -> None:
        """Start the forward pass on the batch. This returns once the CPU's part is done and a GPU's is queued."""
        self._launched_outputs = self._run()

    def decode(self) -> Floats:
        """Finish the forward pass, launching it if need be, and return a row of logits for each output.

        The rows are a writable view of libllama's buffer, valid until the next call.
        """
        if self._launched_outputs is None:
            self.launch()
        outputs, self._launched_outputs = self._launched_outputs, None
        if not outputs:
            llama_cpp.llama_synchronize(self.handle)
            return np.empty((0, self._model.vocab.size), np.float32)
        pointer = llama_cpp.llama_get_logits(self.handle)
        # Reuse the view, since the buffer seldom moves and a new view costs 1% of a small model's step.
        if (key := (bytes(pointer), outputs)) != self._logits_key:
            self._logits_key = key
            self._logits = view(pointer, outputs * self._model.vocab.size).reshape(outputs, -1)
        return self._logits

    def decode_image(self, sequence: int, embeddings: Floats, positions: Positions, *, causal: bool) -> None:
        """Prefill an image's embeddings. The batch must be empty, since one call cannot mix them with tokens."""
        model, cells = self._model.handle, len(embeddings)
        if self._batch.size or embeddings.shape[1] != llama_cpp.llama_model_n_embd_inp(model):
            raise ValueError(f"embeddings of shape {embeddings.shape} do not match the batch")
        if positions.shape != (self._model.position_axes, cells):
            raise ValueError(f"positions of shape {positions.shape} do not match the embeddings")
        self.add(sequence, 0, [0] * cells, outputs=0)
        llama_cpp.llama_set_causal_attn(self.handle, causal)
        self._run(np.ascontiguousarray(embeddings, np.float32), np.ascontiguousarray(positions, np.int32))
        llama_cpp.llama_set_causal_attn(self.handle, True)
        llama_cpp.llama_synchronize(self.handle)

    def pool(self, sequences: int, embeddings: Floats | None = None) -> list[Floats]:
        """Run the batch, return the pooled output of each sequence from 0 up, and clear the KV cache.

        An output is an embedding, or a reranker's scores. If given, `embeddings` replace the batch's tokens.
        """
        model = self._model.handle
        expected_shape = (self._batch.size, llama_cpp.llama_model_n_embd(model))
        if embeddings is not None and embeddings.shape != expected_shape:
            raise ValueError(f"embeddings of shape {embeddings.shape} do not match the batch")
        self._run(embeddings)
        if self._model.is_reranker:
            size = llama_cpp.llama_model_n_cls_out(model)
        else:
            size = llama_cpp.llama_model_n_embd_out(model)
        pooled = [
            view(llama_cpp.llama_get_embeddings_seq(self.handle, self._checked(sequence)), size).copy()
            for sequence in range(sequences)
        ]
        if self._memory:
            llama_cpp.llama_memory_clear(self._memory, False)
        return pooled

    def copy_kv(self, source: int, target: int, start: int, end: int) -> None:
        """Share the cells of `source` from position `start` to `end` with `target` (`seq_cp`).

        An `end` of -1 means all the rest. `target` gets the *latest* running state of `source`, whatever `end` is.
        """
        llama_cpp.llama_memory_seq_cp(self._memory, self._checked(source), self._checked(target), start, end)

    def truncate_kv(self, sequence: int, end: int) -> None:
        """Remove the sequence's cells from position `end` on (`seq_rm`).

        A recurrent state can be cut only within `rollback_tokens`, once, and into a chunk of the last pass that had
        at most one token more than that. libllama does not check that it was the last pass, and the state is then
        another sequence's. Until the sequence is next decoded, `copy_kv` would share its uncut state.
        """
        self._remove(sequence, end)

    def drop_running_state(self, sequence: int) -> None:
        """Drop a sequence's sliding window and recurrent state, and keep its cells of full attention.

        The sequence can then be cut anywhere, but not decoded until it has a running state again. libllama has no
        call for this, so it restores blank states, for which one cell of the sliding window's cache must be free.
        """
        for state in self._blank_states:
            self._restore(sequence, state, partial_only=True)
        self._remove(sequence, self.size.cells)

    def _remove(self, sequence: int, end: int) -> None:
        if not llama_cpp.llama_memory_seq_rm(self._memory, self._checked(sequence), end, -1):
            raise RuntimeError(f"sequence {sequence} cannot go back to position {end}")

    def shift_kv(self, sequence: int, start: int, end: int, replacement: Sequence[int], spare: int) -> None:
        """Replace the positions from `start` to `end` with the tokens of `replacement`, and shift the rest (`seq_add`).

        The later cells move for every sequence that shares them. libllama can only append to a sequence, so while
        `replacement` is prefilled they are parked in the sequence `spare`, which must be empty.
        """
        if not self.can_shift:
            raise ValueError("libllama aborts on a shift of this model's cells")
        self.copy_kv(sequence, spare, end, -1)
        self.truncate_kv(sequence, start)
        llama_cpp.llama_memory_seq_add(self._memory, spare, end, -1, start + len(replacement) - end)
        if replacement:
            self.add(sequence, start, replacement, outputs=0)
            self.decode()
        self.copy_kv(spare, sequence, 0, -1)
        self.truncate_kv(spare, 0)

    def state_bytes(self, sequence: int, *, partial_only: bool) -> int:
        """Return the size that `save_state` would have (`state_seq_get_size`)."""
        flags = _state_flags(partial_only)
        return int(llama_cpp.llama_state_seq_get_size_ext(self.handle, self._checked(sequence), flags))

    def save_state(self, sequence: int, *, partial_only: bool) -> KVState:
        """Copy a sequence's KV cache, or only its running state, out of the context (`state_seq_get_data`)."""
        return self._save(sequence, partial_only=partial_only)

    def _save(self, sequence: int, *, partial_only: bool) -> KVState:
        state = np.empty(self.state_bytes(sequence, partial_only=partial_only), np.uint8)
        flags = _state_flags(partial_only)
        if not llama_cpp.llama_state_seq_get_data_ext(
            self.handle, _pointer(state), state.size, sequence, flags
        ):
            raise RuntimeError(f"sequence {sequence} cannot be saved: {library.take_error()}")
        return state

    def restore_state(self, sequence: int, state: KVState, *, partial_only: bool) -> None:
        """Replace a sequence's KV cache, or its running state, with a saved one (`state_seq_set_data`).

        The restored cells are newly allocated, and shared with no other sequence.
        """
        self._restore(sequence, state, partial_only=partial_only)

    def _restore(self, sequence: int, state: KVState, *, partial_only: bool) -> None:
        sequence, flags = self._checked(sequence), _state_flags(partial_only)
        if not llama_cpp.llama_state_seq_set_data_ext(
            self.handle, _pointer(state), state.size, sequence, flags
        ):
            raise RuntimeError(f"sequence {sequence} cannot be restored: {library.take_error()}")


class _Batch:
    """The input of one `llama_decode` call, in NumPy arrays that are filled a chunk at a time.

    `llama_batch` is deprecated, but its successor takes several foreign calls for each token.
    """

    def __init__(self, capacity: int, sequences: int) -> None:
        self.size = 0
        self._capacity = capacity
        self._tokens = np.zeros(capacity, np.int32)
        self._positions = np.zeros(capacity, np.int32)
        self._outputs = np.zeros(capacity, np.int8)
        self._ones = np.ones(capacity, np.int32)
        self._range = np.arange(max(capacity, sequences), dtype=np.int32)
        # llama_batch wants a pointer to each token's sequence id. These point into `_range`.
        self._id_pointers = np.zeros(capacity, np.uintp)
        self._first_id_address = self._range.ctypes.data
        int_pointer = ctypes.POINTER(ctypes.c_int32)
        self._struct = llama_cpp.llama_batch(
            token=self._tokens.ctypes.data_as(int_pointer),
            pos=self._positions.ctypes.data_as(int_pointer),
            n_seq_id=self._ones.ctypes.data_as(int_pointer),
            seq_id=self._id_pointers.ctypes.data_as(ctypes.POINTER(int_pointer)),
            logits=self._outputs.ctypes.data_as(ctypes.POINTER(ctypes.c_int8)),
        )

    def add(self, sequence: int, position: int, tokens: Sequence[int], outputs: int) -> None:
        """Append `tokens`, of which the last `outputs` are flagged for output."""
        start, end = self.size, self.size + len(tokens)
        if end > self._capacity:
            raise ValueError(f"{end} tokens exceed the batch's {self._capacity}")
        id_address = self._first_id_address + sequence * self._range.itemsize
        self.size = end
        if len(tokens) == 1:  # A decode adds one token, which is far quicker without slices.
            self._tokens[start], self._positions[start] = tokens[0], position
            self._id_pointers[start], self._outputs[start] = id_address, outputs
            return
        self._tokens[start:end] = tokens
        self._positions[start:end] = self._range[: len(tokens)] + position
        self._id_pointers[start:end] = id_address
        self._outputs[start:end] = 0
        self._outputs[end - outputs : end] = 1

    def take(
        self, embeddings: NDArray[np.float32] | None = None, positions: NDArray[np.int32] | None = None
    ) -> llama_cpp.llama_batch:
        """Empty the batch and return its contents as libllama's struct, which is valid until the next `add`.

        If given, `embeddings` replace the tokens, and `positions` then replace the tokens' positions.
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


def _state_flags(partial_only: bool) -> int:
    return int(llama_cpp.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY) if partial_only else 0


def _pointer(state: KVState) -> "ctypes.Array[ctypes.c_uint8]":
    return (ctypes.c_uint8 * state.size).from_address(state.ctypes.data)


def view(pointer: "ctypes._Pointer[ctypes.c_float] | ctypes.Array[ctypes.c_float]", size: int) -> Floats:
    """Wrap one of libllama's output buffers as an array, without copying it."""
    address = ctypes.cast(pointer, ctypes.c_void_p).value
    if not address:
        raise RuntimeError(f"llama.cpp gave no output: {library.take_error()}")
    return np.frombuffer(memoryview((ctypes.c_float * size).from_address(address)), np.float32)
