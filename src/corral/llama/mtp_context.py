"""A context that keeps a head for multi-token prediction (MTP) in step with its own KV cache, so that it can draft.

The head's input at a position is the token there, and the model's hidden state at the position before. Its output
is the logits of the next token, and a hidden state with which it can go on alone. Most heads have a KV cache of their
own, which gets every copy, truncation, save and restore that the model's gets. Gemma's reads the model's.

- Nothing here changes the model's KV cache or its logits. What the head lacks can only make its drafts worse.
- The head's cells are a subset of the model's, and shared alike, so they fit in a KV cache of the same size.
- A sequence's backlog, if it has one, ends where the model's cells of that sequence do.

The model keeps no hidden states. So where a sequence resumes in the middle of a cached prefix, with no checkpoint,
one token gets zeros for its state, as the first token of every sequence does.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count

import llama_cpp
import numpy as np

from corral.core.types import Floats, KVState, Positions
from corral.llama.context import Context, view
from corral.llama.model import Model
from corral.llama.mtp_head import MAX_BACKLOG_TOKENS, shares_kv
from corral.llama.params import ContextSize


@dataclass(frozen=True)
class _Backlog:
    """A sequence's latest tokens, which the model has computed and the head has not."""

    start: int
    """The position of the first token."""
    tokens: list[int]
    states: Floats
    """The model's hidden state before each token, and then that after the last."""

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    def until(self, end: int) -> "_Backlog":
        length = end - self.start
        return _Backlog(self.start, self.tokens[:length], self.states[: length + 1])

    def emptied(self) -> "_Backlog":
        return _Backlog(self.end, [], self.states[-1:].copy())


class _HeadContext(Context):
    """The head's own libllama context."""

    def __init__(self, head: Model, target: Context) -> None:
        super().__init__(head, target.size.for_mtp_head(), head_of=target)
        llama_cpp.llama_set_embeddings_nextn(self.handle, True, True)

    def end(self, sequence: int) -> int:
        """Return the position after a sequence's last cell, or 0 if it has none."""
        return int(llama_cpp.llama_memory_seq_pos_max(self._memory, sequence)) + 1

    def run(self, states: Floats) -> bool:
        """Run the batch, with a hidden state for each of its tokens. Return whether that succeeded."""
        states, self._outputs = np.ascontiguousarray(states, np.float32), 0
        if states.shape != (self._batch.size, self._model.embedding_size):
            raise ValueError(f"hidden states of shape {states.shape} do not match the batch")
        batch = llama_cpp.llama_batch.from_buffer_copy(self._batch.take())
        batch.embd = np.ctypeslib.as_ctypes(states.ravel())
        return not llama_cpp.llama_decode(self.handle, batch)

    def logits(self, rows: int) -> Floats:
        return view(llama_cpp.llama_get_logits(self.handle), rows * self._model.vocab.size).reshape(rows, -1)


class MTPContext(Context):
    """A `Context` with an MTP head. It is the `Head` of `corral.engine.spec_decode.mtp`."""

    def __init__(self, model: Model, size: ContextSize, head: Model) -> None:
        """`head` is the model itself, if the head is in its file."""
        super().__init__(model, size)
        self._head, self._shares_kv = _HeadContext(head, self), shares_kv(head)
        self._resources.callback(self._head.close)
        self._backlogs: dict[int, _Backlog] = {}
        self._chunks: list[tuple[int, int, list[int], int]] = []
        """The arguments of each `add` for the current batch."""
        self.steps = 0
        """The number of forward passes so far that gave logits."""
        self.follow(True)

    def follow(self, on: bool) -> None:
        """Start or stop giving the head the model's hidden states. Each change has libllama plan its graph anew."""
        self.is_following = on
        llama_cpp.llama_set_embeddings_nextn(self.handle, on, on and self._shares_kv)
        if not on:
            self._backlogs.clear()

    def draft(self, last_tokens: Mapping[int, int], sample: Callable[[int, Floats], int | None]) -> None:
        """Draft for some sequences, given the token that follows the last computed one in each.

        `sample` is called with a sequence and the head's logits, and returns the token to go on from, or None to
        stop. It is not called for a sequence whose last hidden state is unknown, nor if the head has no room.
        """
        self.catch_up(last_tokens)
        head = self._head
        backlogs = {one: self._backlogs[one] for one in last_tokens if one in self._backlogs}
        inputs = {one: (last_tokens[one], backlog.states[-1]) for one, backlog in backlogs.items()}
        for depth in count():
            for sequence, (token, _) in inputs.items():
                # A head that shares the model's cells adds none, and drafts every token at the same position.
                position = backlogs[sequence].end + (0 if self._shares_kv else depth)
                self._add_to_head(sequence, position, [token], outputs=1)
            if not (inputs and head.run(np.stack([state for _, state in inputs.values()]))):
                break
            rows = zip(inputs, head.logits(len(inputs)), self._hidden_states(head, len(inputs)), strict=True)
            sampled = ((one, sample(one, logits), state) for one, logits, state in rows)
            inputs = {one: (token, state) for one, token, state in sampled if token is not None}
        for sequence, backlog in backlogs.items():
            head.truncate_kv(sequence, backlog.end)

    def catch_up(self, sequences: Iterable[int]) -> None:
        """Have the head compute the backlogs of these sequences, in as few batches as hold them."""
        batch: list[Floats] = []
        room = self._head.size.batch_tokens
        for sequence in sequences:
            if not (backlog := self._backlogs.get(sequence)) or self._shares_kv:
                continue
            self._backlogs[sequence], done = backlog.emptied(), 0
            while tokens := backlog.tokens[done : done + room]:
                self._add_to_head(sequence, backlog.start + done, tokens, outputs=0)
                batch.append(backlog.states[done : done + len(tokens)])
                done, room = done + len(tokens), room - len(tokens)
                if not room:
                    self._head.run(np.concatenate(batch))
                    batch, room = [], self._head.size.batch_tokens
        if batch:
            self._head.run(np.concatenate(batch))

    def _add_to_head(self, sequence: int, position: int, tokens: list[int], outputs: int) -> None:
        """Add to the head's batch. libllama allows a gap only with M-RoPE, so other heads forget all before one."""
        if self._model.position_axes == 1 and self._head.end(sequence) < position:
            self._head.truncate_kv(sequence, 0)
        self._head.add(sequence, position, tokens, outputs)

    def _hidden_states(self, context: Context, rows: int) -> Floats:
        pointer = llama_cpp.llama_get_embeddings_nextn(context.handle)
        return view(pointer, rows * self._model.embedding_size).reshape(rows, -1)

    def _extend_backlogs(self, chunks: list[tuple[int, int, list[int], int]]) -> None:
        """Add the tokens of the pass that has just run to the backlogs, with their hidden states."""
        # The new tokens stay in the backlog for a step, since some may be drafts that are about to be rejected.
        if sum(len(backlog.tokens) for backlog in self._backlogs.values()) >= MAX_BACKLOG_TOKENS:
            self.catch_up([*self._backlogs])
        # A head that shares the model's cells needs the states of the outputs only, and gets no others.
        counts = [outputs if self._shares_kv else len(tokens) for _, _, tokens, outputs in chunks]
        rows = self._hidden_states(self, sum(counts)) if any(counts) else np.empty((0, 0), np.float32)
        for (sequence, position, tokens, _), row_count in zip(chunks, counts, strict=True):
            states, rows = rows[:row_count], rows[row_count:]
            backlog = self._backlogs.pop(sequence, None)
            if not self._shares_kv:
                backlog = backlog or _Backlog(position, [], np.zeros_like(states[:1]))
                states = np.concatenate((backlog.states, states))
                self._backlogs[sequence] = _Backlog(backlog.start, backlog.tokens + tokens, states)
            elif row_count:
                skipped = len(tokens) - row_count + 1
                self._backlogs[sequence] = _Backlog(position + skipped, tokens[skipped:], states.copy())

    def _rewind_head(self, sequence: int, end: int) -> None:
        """Drop what the head and the backlog hold of a sequence from position `end` on."""
        backlog = self._backlogs.pop(sequence, None)
        if end and backlog and backlog.start <= end:
            self._backlogs[sequence] = backlog.until(end)
        else:
            self._head.truncate_kv(sequence, end)

    # The operations of `Context`.

    def set_threads(self, threads: int) -> None:
        super().set_threads(threads)
        self._head.set_threads(threads)

    def add(self, sequence: int, position: int, tokens: Sequence[int], outputs: int) -> None:
        super().add(sequence, position, tokens, outputs)
        if self.is_following:
            self._chunks.append((sequence, position, list(tokens), outputs))

    def decode(self) -> Floats:
        chunks, self._chunks = self._chunks, []
        logits = super().decode()
        if len(logits):
            self.steps += 1
        if chunks:
            self._extend_backlogs(chunks)
        return logits

    def decode_image(self, sequence: int, embeddings: Floats, positions: Positions, *, causal: bool) -> None:
        """Prefill an image's embeddings, which the head skips."""
        super().decode_image(sequence, embeddings, positions, causal=causal)
        self._chunks.clear()
        self.catch_up([sequence])
        self._backlogs.pop(sequence, None)

    def copy_kv(self, source: int, target: int, start: int, end: int) -> None:
        super().copy_kv(source, target, start, end)
        self.catch_up([source, target])
        self._head.copy_kv(source, target, start, end)
        self._backlogs.pop(target, None)
        if (backlog := self._backlogs.get(source)) and end in (-1, backlog.end):
            self._backlogs[target] = backlog

    def truncate_kv(self, sequence: int, end: int) -> None:
        super().truncate_kv(sequence, end)
        self._rewind_head(sequence, end)

    def shift_kv(self, sequence: int, start: int, end: int, replacement: Sequence[int], spare: int) -> None:
        """Shift the model's cells. The head forgets those that move."""
        self._rewind_head(sequence, start)
        self.catch_up([sequence])
        self._backlogs.pop(sequence, None)
        super().shift_kv(sequence, start, end, replacement, spare)

    def save_state(self, sequence: int, *, partial_only: bool) -> KVState:
        """Copy out the model's state, and after it the head's cells, the last hidden state and three sizes."""
        state = super().save_state(sequence, partial_only=partial_only)
        cells = hidden = np.empty(0, np.uint8)
        if not (partial_only or self._shares_kv):
            self.catch_up([sequence])
            cells = self._head.save_state(sequence, partial_only=False)
        if backlog := self._backlogs.get(sequence):
            hidden = backlog.states[-1].view(np.uint8)
        end = llama_cpp.llama_memory_seq_pos_max(self._memory, sequence) + 1
        sizes = np.array([state.size, cells.size, end], np.int64)
        return np.concatenate((state, cells, hidden, sizes.view(np.uint8)))

    def restore_state(self, sequence: int, state: KVState, *, partial_only: bool) -> None:
        sizes_at = state.size - 3 * np.int64().itemsize
        own_bytes, cell_bytes, end = state[sizes_at:].view(np.int64).tolist()
        own, cells, hidden = np.split(state[:sizes_at], [own_bytes, own_bytes + cell_bytes])
        super().restore_state(sequence, own, partial_only=partial_only)
        self._rewind_head(sequence, end if partial_only else 0)
        if cells.size:
            self._head.restore_state(sequence, cells, partial_only=False)
        if hidden.size and self.is_following:
            self._backlogs.setdefault(sequence, _Backlog(end, [], hidden.copy().view(np.float32)[None]))
