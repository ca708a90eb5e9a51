"""The engine's `ModelExecutor` on a transformers model, so that the same scheduler runs it as runs llama.cpp."""

import copy
import inspect
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import torch
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from corral.core.errors import ModelError
from corral.core.types import Floats, KVState

# These name the cache in `forward`. transformers has renamed the argument, and RWKV has a name of its own.
_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params", "state")


@dataclass
class _Slot:
    """One sequence's cache object, and the number of tokens in it."""

    cache: Any = None
    length: int = 0


class TransformersExecutor:
    """Runs the forward pass one sequence at a time.

    Each slot has a whole KV cache of its own, so a shared prefix saves time but no memory.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        self._arguments = inspect.signature(model.forward).parameters
        self._cache_name = next((name for name in _CACHE_ARGUMENTS if name in self._arguments), "")
        if not self._cache_name:
            raise ModelError(f"{type(model).__name__} keeps no cache, so Corral cannot run it.")
        self._slots: dict[int, _Slot] = {}
        self._chunks: list[tuple[_Slot, Sequence[int], int]] = []
        self._forward(probe := _Slot(), [0], outputs=1)
        layers = set(map(type, getattr(probe.cache, "layers", ())))
        # Given several tokens at once, Mamba's layers start from an empty state. Only attention is known not to.
        self._continues_by_token = bool(layers - {DynamicLayer, DynamicSlidingWindowLayer})
        self.can_truncate = layers == {DynamicLayer}
        """Whether a cache can be cut at any position. If not, the scheduler resumes only from checkpoints."""

    def copy_kv(self, source: int, target: int, start: int, end: int) -> None:
        self._slots[target] = copy.deepcopy(self._slots[source])
        if end >= 0:
            self.truncate_kv(target, end)

    def truncate_kv(self, sequence: int, end: int) -> None:
        if not end:
            self._slots.pop(sequence, None)
        elif end < (slot := self._slots[sequence]).length:
            slot.cache.crop(end - slot.length)
            slot.length = end

    def save_state(self, sequence: int, *, partial_only: bool) -> KVState:
        """Save the slot's whole cache, even for a checkpoint. Pickle is safe, since the state stays in this process."""
        return np.frombuffer(pickle.dumps(self._slots[sequence]), np.uint8)

    def restore_state(self, sequence: int, state: KVState, *, partial_only: bool) -> None:
        self._slots[sequence] = pickle.loads(state.data)

    def add(self, sequence: int, position: int, tokens: Sequence[int], outputs: int) -> None:
        slot = self._slots.setdefault(sequence, _Slot())
        assert slot.length == position
        self._chunks.append((slot, tokens, outputs))

    def launch(self) -> None:
        """Do nothing, since each chunk is a forward pass of its own, which `decode` runs."""

    def decode(self) -> Floats:
        chunks, self._chunks = self._chunks, []
        return np.concatenate([self._run(*chunk) for chunk in chunks])

    def _run(self, slot: _Slot, tokens: Sequence[int], outputs: int) -> Floats:
        if self._continues_by_token and slot.length:
            rows = np.concatenate([self._forward(slot, [token], 1) for token in tokens])
            return rows[len(rows) - outputs :]
        return self._forward(slot, tokens, outputs)

    def _forward(self, slot: _Slot, tokens: Sequence[int], outputs: int) -> Floats:
        """Append `tokens` to the slot's cache, and return the logits of the last `outputs` of them."""
        arguments = {self._cache_name: slot.cache, "use_cache": True}
        if "logits_to_keep" in self._arguments:
            arguments["logits_to_keep"] = max(outputs, 1)
        with torch.no_grad():
            result = self._model(torch.tensor([list(tokens)], device=self._model.device), **arguments)
        slot.cache, slot.length = result[self._cache_name], slot.length + len(tokens)
        logits = result.logits[0]
        rows: Floats = logits[len(logits) - outputs :].float().cpu().numpy()
        return rows

    def _unsupported(self, *_: object, **__: object) -> NoReturn:
        raise AssertionError("Shifts, adapters, images and offloading are never scheduled.")

    shift_kv = set_adapters = decode_image = drop_running_state = _unsupported
