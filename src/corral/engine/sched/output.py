"""One scheduled step as plain data, which the scheduler passes to the model runner."""

from collections.abc import Sequence
from concurrent.futures import Future

from msgspec import Struct

from corral.core.types import Floats
from corral.engine.kv_cache.ops import KVOp
from corral.engine.multimodal import ImageCells
from corral.engine.tokens import Tokens


class ScheduledChunk(Struct, frozen=True):
    """The tokens that one sequence computes in a step: part of a prefill, or a decode with its draft tokens."""

    slot: int
    position: int
    """The model's position of the first token. With M-RoPE, positions after an image lag behind token indices."""
    tokens: Tokens
    outputs: int
    """How many of the last tokens get logits."""
    image: ImageCells | None = None
    """The embeddings that the tokens stand for, if they are cells of an image."""


class SchedulerOutput(Struct, frozen=True):
    """All that the model runner does in one step."""

    kv_ops: Sequence[KVOp]
    """The KV cache operations to apply, in order, before the forward pass."""
    chunks: Sequence[ScheduledChunk]
    pending_images: Sequence[Future[Floats]] = ()
    """The image encodings that running sequences are waiting for."""
    adapters: tuple[float, ...] = ()
    """The LoRA scales of the whole batch, or empty for the scales as loaded."""
    num_early_chunks: int = 0
    """How many of the first chunks are a batch of their own, so that a recurrent model's drafts are its last pass."""
