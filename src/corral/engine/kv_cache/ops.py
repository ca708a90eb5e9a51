"""The KV cache operations that the prefix cache queues and the model runner applies, and the state they carry.

An operation's `start` and `end` are the model's positions. With M-RoPE, those after an image lag behind token indices.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from corral.core.types import KVState
from corral.engine.tokens import Tokens


@dataclass(eq=False)
class Checkpoint:
    """A copy of a slot's sliding-window and recurrent state, which is valid at one length only."""

    state: KVState | None = None
    """The saved state, or None until the model runner has applied a `SaveCheckpoint` of it."""
    was_offloaded: bool = False
    """Whether it came from the offload cache, so that the backend may refuse it."""


@dataclass(frozen=True)
class KVBlock:
    """The offloaded KV of consecutive tokens, or a checkpoint, fetched and ready to be loaded into a slot."""

    start: int
    """The index of its first token in the prefix, or the number of tokens that a checkpoint follows."""
    tokens: Tokens
    state: KVState

    @property
    def is_checkpoint(self) -> bool:
        return not self.tokens


@dataclass(frozen=True)
class CopyKV:
    """Share the cells of `source` from `start` to `end` with `target`, which has none there. -1 means no end."""

    source: int
    target: int
    end: int
    start: int = 0


@dataclass(frozen=True)
class TruncateKV:
    """Drop a slot's cells from `end` on."""

    slot: int
    end: int


@dataclass(frozen=True)
class ShiftKV:
    """Put `replacement` in place of a longer range of a slot, and shift all later cells down."""

    slot: int
    start: int
    end: int
    replacement: Tokens


@dataclass(frozen=True)
class SaveCheckpoint:
    """Fill a checkpoint with the current state of a slot, or of the sequence id that holds it on the device."""

    slot: int
    checkpoint: Checkpoint


@dataclass(frozen=True)
class RestoreCheckpoint:
    """Replace a slot's sliding-window and recurrent state with a checkpoint's."""

    slot: int
    checkpoint: Checkpoint


@dataclass(frozen=True)
class DropRunningState:
    """Drop a slot's sliding-window and recurrent state, and keep its cells of full attention."""

    slot: int


@dataclass(frozen=True)
class OffloadKV:
    """Offer a slot's KV to the offload cache, before the slot is emptied or cut to `start`.

    The slot has no running state by then, so that its blocks hold only the cells of full attention.
    """

    slot: int
    cache_salt: str
    tokens: Tokens
    checkpoints: Mapping[int, Checkpoint]
    start: int = 0
    """The index of the first token to offload. The earlier ones stay in the KV cache for now."""


@dataclass(frozen=True)
class LoadKV:
    """Extend a slot that ends at `start` with an offloaded block's cells, up to `end`."""

    slot: int
    block: KVBlock
    start: int
    end: int


KVOp = (
    CopyKV | TruncateKV | ShiftKV | SaveCheckpoint | RestoreCheckpoint | DropRunningState | OffloadKV | LoadKV
)
