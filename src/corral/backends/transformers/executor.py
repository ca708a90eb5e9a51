"""A transformers model's caches as the engine's memory, so that the same planner and scheduler run it."""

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

# transformers has renamed the argument, and RWKV has a name of its own.
_CACHES = ("cache", "past_key_values", "cache_params", "state")


@dataclass
class _Slot:
    cache: Any = None
    length: int = 0


class TransformersExecutor:
    """Each lane has a whole cache of its own, so a shared prefix saves time but no memory."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._arguments = inspect.signature(model.forward).parameters
        self._cache_name = next((name for name in _CACHES if name in self._arguments), "")
        if not self._cache_name:
            raise ModelError(f"{type(model).__name__} keeps no cache, so Corral cannot run it.")
        self._slots: dict[int, _Slot] = {}
        self._runs: list[tuple[_Slot, Sequence[int], int]] = []
        self._forward(probe := _Slot(), [0], outputs=1)
        layers = set(map(type, getattr(probe.cache, "layers", ())))
        # Given several tokens at once, Mamba's layers start from an empty state. Only attention is known not to.
        self._resumes_singly = bool(layers - {DynamicLayer, DynamicSlidingWindowLayer})
        self.trimmable = layers == {DynamicLayer}
        """Otherwise the planner resumes only at a saved state, which here is the whole cache."""

    def copy_kv(self, source: int, target: int, start: int, end: int) -> None:
        if self.trimmable:  # Otherwise a `restore` follows.
            self._slots[target] = copy.deepcopy(self._slots[source])
            self.truncate_kv(target, end)

    def truncate_kv(self, sequence: int, end: int) -> None:
        if not end:
            self._slots.pop(sequence, None)
        elif end < (slot := self._slots[sequence]).length:
            slot.cache.crop(end - slot.length)
            slot.length = end

    def save_state(self, sequence: int, *, running_only: bool) -> KVState:
        """The state never leaves this process."""
        return np.frombuffer(pickle.dumps(self._slots[sequence]), np.uint8)

    def restore_state(self, sequence: int, state: KVState, *, running_only: bool) -> None:
        self._slots[sequence] = pickle.loads(state.data)

    def add(self, sequence: int, position: int, tokens: Sequence[int], outputs: int) -> None:
        slot = self._slots.setdefault(sequence, _Slot())
        assert slot.length == position
        self._runs.append((slot, tokens, outputs))

    def decode(self) -> Floats:
        runs, self._runs = self._runs, []
        return np.concatenate([self._run(*run) for run in runs])

    def _run(self, slot: _Slot, tokens: Sequence[int], outputs: int) -> Floats:
        if self._resumes_singly and slot.length:
            rows = np.concatenate([self._forward(slot, [token], 1) for token in tokens])
            return rows[len(rows) - outputs :]
        return self._forward(slot, tokens, outputs)

    def _forward(self, slot: _Slot, tokens: Sequence[int], outputs: int) -> Floats:
        arguments = {self._cache_name: slot.cache, "use_cache": True}
        if "logits_to_keep" in self._arguments:
            arguments["logits_to_keep"] = max(outputs, 1)
        with torch.no_grad():
            result = self._model(torch.tensor([list(tokens)], device=self._model.device), **arguments)
        slot.cache, slot.length = result[self._cache_name], slot.length + len(tokens)
        logits = result.logits[0]
        rows: Floats = logits[len(logits) - outputs :].float().cpu().numpy()
        return rows

    def _never(self, *_: object, **__: object) -> NoReturn:
        raise AssertionError("Shifts, adapters and images are refused before they are planned.")

    shift_kv = set_adapters = decode_image = _never
