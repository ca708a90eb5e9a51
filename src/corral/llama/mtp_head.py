"""Opens a model's head for multi-token prediction (MTP) without its weights, to check it and to measure it.

libllama asserts, and so aborts the process, when it builds the graph of a head that it cannot run. A head is
therefore used only if its architecture is listed here, and its file has what that graph takes for granted.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from corral.core.errors import ModelError
from corral.core.types import FLOAT_BYTES
from corral.llama.memory_breakdown import MemoryUse
from corral.llama.model import ModelBase, UnallocatedModel
from corral.llama.params import ContextSize, Placement

_GEMMA_ASSISTANT = "gemma4-assistant"
# The architectures whose head is one more block. These tensors of it are optional to the loader, but not to the graph.
_BLOCK_TENSORS = {
    "qwen35": (),
    "qwen35moe": (),
    "qwen3next": (),
    "nemotron_h_moe": (),
    "glm4moe": ("ffn_gate_inp",),
    "deepseek2": ("ffn_gate_inp", "attn_q_a", "attn_k_b"),
    "glm-dsa": ("ffn_gate_inp",),
}
# Gemma's assistant attends to the model's own KV cache, so these must be the same in both.
_SHARED_KV_KEYS = ("key_length", "value_length", "key_length_swa", "value_length_swa")

MAX_BACKLOG_TOKENS = 64
"""The head computes the model's tokens once this many have gathered, or when it is to draft."""


def shares_kv(head: ModelBase) -> bool:
    """Whether a head reads its model's KV cache, and so has none of its own."""
    return head.architecture == _GEMMA_ASSISTANT


class UnallocatedHead:
    """An MTP head that suits a model, either in the model's own files or in files beside them."""

    def __init__(self, model: UnallocatedModel, side_parts: Sequence[Path] = ()) -> None:
        """Raise `ModelError` with the reason, if the head cannot be used."""
        # In ggml's meta backend, the passes of Gemma's head corrupt those of its model, with which it shares tensors.
        # A head in the model's file shares tensors too.
        if model.settings.split_mode == "tensor":
            raise ModelError("llama.cpp can give wrong replies with one when split_mode is tensor.")
        self.is_built_in = not side_parts
        if side_parts:
            self.file = UnallocatedModel(side_parts, model.settings.for_mtp_head(), load_mtp=True)
        else:
            self.file = model.with_mtp_layers()
        if side_parts and not _belongs_to(self.file, model):
            raise ModelError("It was made for another model.")
        if not shares_kv(self.file):
            _check_block(self.file)
        self._placed = cache(self.file.placed)

    def placement(self, placement: Placement) -> Placement:
        """Place the head with its model's output layer. Its experts stay in RAM if any of the model's do."""
        if not placement.cpu_expert_layers:
            return placement
        return replace(placement, cpu_expert_layers=(*placement.cpu_expert_layers, self.file.layers))

    def memory_use(self, model: UnallocatedModel, size: ContextSize) -> MemoryUse:
        """Return the memory that the head adds to a placed model with a context of this size."""
        use = self._placed(self.placement(model.placement)).memory_use(size, head_of=model)
        if self.is_built_in:
            use = replace(use, weights=use.weights - model.memory_use(size).weights)
        # RAM holds a batch of hidden states in the model's output buffer, in the backlog, and as the head's input.
        hidden_states = np.zeros_like(use.compute)
        hidden_states[0] = 3 * (size.batch_tokens + MAX_BACKLOG_TOKENS) * model.embedding_size * FLOAT_BYTES
        return replace(use, compute=use.compute + hidden_states)


def _belongs_to(head: UnallocatedModel, model: UnallocatedModel) -> bool:
    if (head.vocab_size, head.embedding_size) != (model.vocab_size, model.embedding_size):
        return False
    if not shares_kv(head):
        return head.architecture == model.architecture
    return model.architecture == "gemma4" and all(
        head.metadata(f"{_GEMMA_ASSISTANT}.attention.{key}") == model.metadata(f"gemma4.attention.{key}")
        for key in _SHARED_KV_KEYS
    )


def _check_block(head: UnallocatedModel) -> None:
    """Raise `ModelError` unless libllama can build the graph of a head that is a block after its model's last."""
    architecture = head.architecture
    if architecture not in _BLOCK_TENSORS:
        raise ModelError(f"Corral cannot run the heads of {architecture}.")
    if (blocks := head.metadata(f"{architecture}.nextn_predict_layers")) != "1":
        raise ModelError(f"It has {blocks or 0} blocks, and Corral runs only heads of one.")
    if float(head.metadata(f"{architecture}.attention.temperature_scale") or 0):
        raise ModelError("llama.cpp cannot run it with a scaled attention temperature.")
    for name in ("nextn.eh_proj", *_BLOCK_TENSORS[architecture]):
        if not head.has_tensor(tensor := f"blk.{head.layers}.{name}.weight"):
            raise ModelError(f"It lacks the tensor {tensor}.")
