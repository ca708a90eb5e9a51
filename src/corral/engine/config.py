"""Everything that can run out while a model serves, in the planner's units."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SchedulerConfig:
    cells: int
    """The pool. A computed token takes one cell, however many sequences share it."""
    lanes: int
    """libllama's sequence ids. Each running sequence and each idle prefix holds one."""
    step_tokens: int
    step_outputs: int
    alike_tokens: int = 63
    """Steps up to this size round alike. From 64 on, the CPU's flash attention uses its tiled kernel."""
    window: int = 0
    """How far sliding-window layers look back; 0 without such layers."""
    window_cells: int = 0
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
        return self.recurrent or self.window > 0

    @property
    def most_running(self) -> int:
        return min(self.lanes, self.parallel or self.lanes)

    @property
    def sequence_ids(self) -> int:
        """With plain attention, one id beyond the lanes is spare, for saving and restoring pieces."""
        return self.lanes + (not self.checkpointed)
