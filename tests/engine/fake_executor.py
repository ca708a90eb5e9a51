"""A fake `ModelExecutor` with llama.cpp's KV cache rules. It raises where that would abort, refuse or go wrong."""

import math
import pickle
import zlib
from dataclasses import dataclass, field

import numpy as np


def logits_after(tokens, vocab_size):
    """Return the fake model's logits after `tokens`. Any difference in the tokens changes every logit."""
    seed = zlib.crc32(np.array(tokens, np.int32).tobytes())
    return np.random.default_rng(seed).normal(0, 2, vocab_size).astype(np.float32)


def fake_embeddings(tokens, grid):
    """Return, as embeddings, what the fake must know of each cell. With M-RoPE, an image has one position."""
    advances = [1] * grid.cells if grid.span == grid.cells else [0] * (grid.cells - 1) + [grid.span]
    return np.array([tokens, advances, [grid.causal] * grid.cells, range(grid.cells, 0, -1)]).T


@dataclass(eq=False)
class Cell:
    """The KV of one token."""

    history: tuple
    """The tokens that it attended to when it was computed, ending in its own."""
    position: int
    owners: set = field(default_factory=set)
    exact: bool = True
    """False if it attended to text that a context shift has since taken out of its history."""


class FakeKVCache:
    """The cells of the full-attention layers, or of the sliding-window layers."""

    def __init__(self, capacity, position_after, window=0):
        self.capacity, self.position_after, self.window, self.cells = capacity, position_after, window, []

    def of(self, sequence):
        """Return the history of each of a sequence's cells, in order."""
        return sorted((cell.history for cell in self.cells if sequence in cell.owners), key=len)

    def truncate(self, sequence, end):
        for cell in self.cells:
            if cell.position >= end:
                cell.owners.discard(sequence)
        self.cells = [cell for cell in self.cells if cell.owners]

    def share(self, source, target, start, end):
        for cell in self.cells:
            if source in cell.owners and start <= cell.position < end:
                assert cell.exact, "a shifted cell is shared or stored"
                cell.owners.add(target)

    def shift(self, sequence, start, end, replacement):
        prefix = self.of(sequence)[-1][:start]
        for cell in self.cells:
            if start <= cell.position < end:
                cell.owners.discard(sequence)
            elif cell.position >= end and sequence in cell.owners:
                assert cell.owners == {sequence}, "a shift moves the cell for all its owners"
                cell.history = prefix + replacement + cell.history[end:]
                cell.position, cell.exact = len(cell.history) - 1, False
        self.cells = [cell for cell in self.cells if cell.owners]
        self.put(sequence, [prefix + replacement[: count + 1] for count in range(len(replacement))])

    def reclaim(self):
        self.cells = self.unreclaimable()

    def unreclaimable(self):
        """List the cells that llama.cpp's `find_slot` leaves. It may take one that has left its only owner's window."""
        tips = {}
        for cell in self.cells:
            for owner in cell.owners:
                tips[owner] = max(tips.get(owner, 0), len(cell.history))
        return [
            cell
            for cell in self.cells
            if len(cell.owners) > 1 or tips[min(cell.owners)] - len(cell.history) < self.window - 1
        ]

    def put(self, sequence, histories):
        exact = all(cell.exact for cell in self.cells if sequence in cell.owners)
        self.cells += [
            Cell(history, self.position_after(history[:-1]), {sequence}, exact) for history in histories
        ]
        assert len(self.cells) <= self.capacity, "no room in the KV cache"


class FakeExecutor:
    """A `ModelExecutor` whose cells hold their own history, so that any wrong reuse is caught."""

    def __init__(self, config, vocab_size):
        self.config, self.vocab_size = config, vocab_size
        self.full = FakeKVCache(config.cells, self.position_after)
        self.window = FakeKVCache(config.sliding_window_cells, self.position_after, config.sliding_window)
        self.advances = {}
        """How far each cell of an image advances the position."""
        self.recurrent = {}
        self.snapshots = {}
        """The earlier recurrent states to which each sequence of the last pass can be rolled back."""
        self.rolled_back = {}
        """The state before its rollback of each sequence that has not been computed since. seq_cp shares that one."""
        self.passes = 0
        self.copied_tokens = []
        """For each forward pass, how many tokens' cells were saved or restored since the one before."""
        self._copied = 0
        self.queued = []
        self.shifts = 0
        self.steps = []
        """The length of each chunk of each forward pass."""

    @property
    def num_computed_tokens(self):
        return sum(map(sum, self.steps))

    def position_after(self, history):
        return sum(self.advances.get(token, 1) for token in history) if self.advances else len(history)

    def copy_kv(self, source, target, start, end):
        assert 0 <= target < self.config.sequence_ids
        assert all(cell.position < start for cell in self.full.cells if target in cell.owners), (
            "seq_cp clears nothing"
        )
        assert all(cell.position < start for cell in self.window.cells if target in cell.owners)
        end = math.inf if end == -1 else end
        self.full.share(source, target, start, end)
        self.window.share(source, target, start, end)
        if self.config.recurrent:
            # It shares the latest state whatever the range, and a shared state cannot be rolled back.
            self.recurrent[target] = self.rolled_back.get(source, self.recurrent.get(source, ()))
            self.snapshots.pop(source, None)

    def truncate_kv(self, sequence, end):
        if end == 0:
            self.recurrent.pop(sequence, None)
            self.rolled_back.pop(sequence, None)
        if earlier := self.snapshots.pop(sequence, {}).get(end):
            self.rolled_back[sequence], self.recurrent[sequence] = self.recurrent[sequence], earlier
        assert self.position_after(self.recurrent.get(sequence, ())) <= end, (
            "a recurrent state cannot be truncated"
        )
        self.full.truncate(sequence, end)
        self.window.truncate(sequence, end)

    def drop_running_state(self, sequence):
        self.window.truncate(sequence, 0)
        self.window.reclaim()
        assert not self.window.window or len(self.window.cells) < self.window.capacity, (
            "no room for the blank cell"
        )
        for states in (self.recurrent, self.rolled_back, self.snapshots):
            states.pop(sequence, None)

    def shift_kv(self, sequence, start, end, replacement, spare):
        assert not (self.config.checkpointed or self.full.of(spare))
        self.shifts += 1
        self.full.shift(sequence, start, end, tuple(replacement))

    def save_state(self, sequence, *, partial_only):
        window = self.window.of(sequence)[-self.config.sliding_window :]
        state = (None if partial_only else self.full.of(sequence), window, self.recurrent.get(sequence, ()))
        assert partial_only or not (window or state[2]), "a block holds a running state"
        self._copied += len(state[0] or ())
        return np.frombuffer(pickle.dumps(state), np.uint8)

    def restore_state(self, sequence, state, *, partial_only):
        full, window, recurrent = pickle.loads(state)
        assert (full is None) == partial_only
        self._copied += len(full or ())
        if not partial_only:
            self.full.truncate(sequence, 0)
            self.full.put(sequence, full)
        if window:  # A state with no cell of the window leaves the sequence's own.
            self.window.truncate(sequence, 0)
            self.window.reclaim()
            self.window.put(sequence, window)
        if self.config.recurrent:
            self.recurrent[sequence] = recurrent
            self.rolled_back.pop(sequence, None)
            self.snapshots.pop(sequence, None)

    def add(self, sequence, position, tokens, outputs):
        assert 0 <= sequence < self.config.slots
        assert 0 <= outputs <= len(tokens) > 0
        assert min(tokens) >= 0, "an image's cell is no token"
        self.queued.append((sequence, position, list(tokens), outputs))

    def launch(self):
        pass

    def decode(self):
        queued, self.queued = self.queued, []
        self.steps.append([len(tokens) for _, _, tokens, _ in queued])
        assert 0 < sum(len(tokens) for _, _, tokens, _ in queued) <= self.config.token_budget
        assert sum(outputs for *_, outputs in queued) <= self.config.max_outputs
        self.window.reclaim()
        rows, lengths, self.snapshots = [], set(self.steps[-1]), {}
        self.copied_tokens.append(self._copied)
        self._copied = 0
        self.passes += len(lengths) if self.config.recurrent else 1
        for sequence, position, tokens, outputs in queued:
            histories = self._compute(sequence, position, tokens)
            if len(tokens) == max(lengths) <= self.config.rollback_tokens + 1:
                self.snapshots[sequence] = {
                    self.position_after(history): history for history in histories[:-1]
                }
            rows += [logits_after(history, self.vocab_size) for history in histories[len(tokens) - outputs :]]
        return np.array(rows, np.float32).reshape(-1, self.vocab_size)

    def decode_image(self, sequence, embeddings, positions, *, causal):
        assert not self.queued
        assert 0 < len(embeddings) <= self.config.token_budget
        tokens, advances, causals, remaining = embeddings.T.tolist()
        assert set(causals) == {causal}
        assert causal or remaining[0] == len(tokens), "an image that is not causal is computed in parts"
        self.advances |= zip(tokens, advances, strict=True)
        self.steps.append([len(tokens)])
        self.window.reclaim()
        histories = self._compute(sequence, positions[0, 0], tokens)
        assert positions[0].tolist() == [self.position_after(history[:-1]) for history in histories]

    def _compute(self, sequence, position, tokens):
        past = self._past(sequence, position)
        histories = [(*past, *tokens[: count + 1]) for count in range(len(tokens))]
        self.full.put(sequence, histories)
        if self.config.sliding_window:
            self.window.put(sequence, histories)
        if self.config.recurrent:
            self.recurrent[sequence] = histories[-1]
            self.rolled_back.pop(sequence, None)
        return histories

    def _past(self, sequence, position):
        """Return the tokens before `position`, on which the state of every kind of layer must agree."""
        cells = self.full.of(sequence)
        past = cells[-1] if cells else ()
        assert cells == [past[: count + 1] for count in range(len(past))], "a gap, or another history's cell"
        assert position == self.position_after(past), "the position does not follow the last one"
        if self.config.sliding_window:
            reach = self.config.sliding_window - 1
            assert self.window.of(sequence)[-reach:] == cells[-reach:], "the window is gone, or another's"
        if self.config.recurrent:
            assert self.recurrent.get(sequence, ()) == past, "the recurrent state is from another position"
        return past
