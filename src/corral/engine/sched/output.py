"""One step as plain data. A lane's places are libllama's positions here, which fall behind its tokens with M-RoPE."""

from collections.abc import Sequence
from concurrent.futures import Future

from msgspec import Struct

from corral.core.types import Floats, Positions
from corral.engine.kv_cache.ops import KVOp
from corral.engine.tokens import Tokens


class ImageCells(Struct, frozen=True):
    embeddings: Floats
    positions: Positions
    causal: bool


class ScheduledChunk(Struct, frozen=True):
    slot: int
    position: int
    tokens: Tokens
    outputs: int
    """How many of the last tokens give logits."""
    image: ImageCells | None = None
    """What the tokens stand for, if they are an image's."""


class SchedulerOutput(Struct, frozen=True):
    moves: Sequence[KVOp]
    runs: Sequence[ScheduledChunk]
    awaited: Sequence[Future[Floats]] = ()
    """The images that sequences are held up by, while they are encoded."""
    adapters: tuple[float, ...] = ()
