"""The limits within which the scheduler and the KV cache of one model work."""

from dataclasses import dataclass

from corral.engine.device_profile import CPU, DeviceProfile


@dataclass(frozen=True)
class SchedulerConfig:
    """The capacity of everything that can run out while a model serves, and the kind of state that it keeps."""

    cells: int
    """The size of the KV cache. A computed token takes one cell, however many sequences share it."""
    slots: int
    """The number of slots, which are llama.cpp's sequence ids. Each running sequence and idle prefix holds one."""
    token_budget: int
    """The most tokens that one step computes."""
    max_outputs: int
    """The most rows of logits that one step returns."""
    device: DeviceProfile = CPU
    sliding_window: int = 0
    """How many tokens the sliding-window layers look back, or 0 if the model has no such layers."""
    sliding_window_cells: int = 0
    """The size of the separate, smaller KV cache of the sliding-window layers."""
    recurrent: bool = False
    """Whether the model has recurrent layers, whose state cannot be truncated."""
    rollback_tokens: int = 0
    """The longest draft that a recurrent model can take back without a checkpoint (libllama's `n_rs_seq`)."""
    checkpoints: int = 1
    """The most checkpoints that are kept: their budget in bytes, divided by the size of the largest."""
    device_checkpoints: int = 0
    """How many of the checkpoints stay on the device, each under a sequence id.

    A model that is both recurrent and has a sliding window can have none.
    """
    checkpoint_interval: int = 2048
    """The number of tokens after its last checkpoint at which a running sequence gets another."""
    block_tokens: int = 256
    """The length of the blocks in which a prefix is offloaded."""
    parallel: int | None = None
    """The most sequences that run at once, if that is to be fewer than there are slots."""
    context_shift: bool = False
    """Whether a prompt that lacks a span of an idle slot may shift the slot's later cells down and reuse them.

    A `checkpointed` model cannot do this.
    """
    can_offload: bool = True
    """Whether the backend can save a prefix's KV in blocks and restore it exactly."""
    cache_replies: bool = True
    """Whether an evicted slot's reply is offloaded along with its prompt."""

    @property
    def checkpointed(self) -> bool:
        """Whether the model needs checkpoints to resume a sequence before its end.

        Recurrent and sliding-window state is valid at one position only. Full attention can resume anywhere.
        """
        return self.recurrent or self.sliding_window > 0

    @property
    def max_running(self) -> int:
        """The most sequences that run at once."""
        return min(self.slots, self.parallel or self.slots)

    @property
    def spare_id(self) -> int:
        """The sequence id through which blocks are saved and restored, and cells are moved, if `can_offload`."""
        return self.slots + self.device_checkpoints

    @property
    def sequence_ids(self) -> int:
        """The number of sequence ids that the backend must provide: the slots, the checkpoints' and the spare."""
        return self.spare_id + (1 if self.can_offload else 0)
