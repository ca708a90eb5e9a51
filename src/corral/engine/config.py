"""Everything that can run out while a model serves, in the planner's units."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SchedulerConfig:
    cells: int
    """The pool. A computed token takes one cell, however many sequences share it."""
    slots: int
    """libllama's sequence ids. Each running sequence and each idle prefix holds one."""
    token_budget: int
    max_outputs: int
    max_invariant_batch: int = 63
    """Steps up to this size round alike. From 64 on, the CPU's flash attention uses its tiled kernel."""
    sliding_window: int = 0
    """How far sliding-window layers look back; 0 without such layers."""
    sliding_window_cells: int = 0
    """Those layers' own, smaller pool."""
    recurrent: bool = False
    checkpoints: int = 1
    """The byte budget for checkpoints, divided by the size of the largest."""
    checkpoint_interval: int = 2048
    block_tokens: int = 256
    """With plain attention, a stored prefix is cut into pieces this long."""
    parallel: int | None = None
    """The most replies that are made at once, if that is to be fewer than the lanes allow."""
    context_shift: bool = False
    """A prompt that lacks a span of an idle lane may move the lane's later cells down. Needs plain attention."""
    cache_replies: bool = True
    """The tiers store an evicted lane's reply too, and not only its prompt."""

    @property
    def checkpointed(self) -> bool:
        """Part of the state holds at one position only, so a sequence cannot resume just anywhere."""
        return self.recurrent or self.sliding_window > 0

    @property
    def most_running(self) -> int:
        return min(self.slots, self.parallel or self.slots)

    @property
    def sequence_ids(self) -> int:
        """With plain attention, one id beyond the lanes is spare, for saving and restoring pieces."""
        return self.slots + (not self.checkpointed)
