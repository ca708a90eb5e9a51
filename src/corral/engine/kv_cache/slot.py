"""A slot: one sequence id of the KV cache, with the tokens and checkpoints that it holds."""

import sys
from dataclasses import dataclass, field

from corral.engine.kv_cache.ops import Checkpoint
from corral.engine.tokens import Tokens, as_tokens, count_stacked


@dataclass(eq=False)
class Slot:
    """What the KV cache holds under one sequence id. It outlives its sequence, as an idle prefix to reuse.

    Only the `PrefixCache` and its `CheckpointStore` write to it.
    """

    id: int
    cache_salt: str
    offloadable: bool = False
    """Whether it is offloaded when it is evicted, which it is once any offloadable sequence has held it."""
    prompt_length: int = 0
    """The number of tokens that the last sequence in this slot had when it claimed the slot."""
    reply_start: int = 0
    """The index of the first generated token of the last sequence in this slot."""
    last_user_boundary: int = 0
    """The end of the last user message of the last sequence in this slot."""
    resumed_at: int = 0
    """The length of the cached prefix from which the last sequence in this slot resumed."""
    exact_length: int = sys.maxsize
    """Where a context shift removed text. Later cells have attended to it, so they are never shared or offloaded."""
    rolled_back: bool = False
    """Whether its recurrent state was cut back since it was last extended. Such a state cannot be shared."""
    has_running_state: bool = True
    """Whether it can go on from its end. While it is offloaded or loaded, it may have only full attention's cells."""
    borrowed: range = range(0)
    """The positions of the sliding-window cells that it took from a checkpoint on the device, and so may share."""
    tokens: Tokens = field(default_factory=as_tokens)
    """The tokens whose KV it holds."""
    stacked: int = 0
    """How many of its tokens are cells of an image that do not advance the position."""
    checkpoints: dict[int, Checkpoint] = field(default_factory=dict)
    """Its checkpoints, by the number of tokens that each follows."""

    @property
    def length(self) -> int:
        return len(self.tokens)

    def position(self, length: int) -> int:
        """Return the model's position after the first `length` tokens."""
        return length - self.stacked + count_stacked(self.tokens[length:]) if self.stacked else length

    @property
    def preferred_checkpoints(self) -> set[int]:
        """The lengths of the checkpoints from which a conversation is likely to resume.

        The first checkpoint follows the system prompt. The next turn resumes at one of the prompt's last two, or
        in the reply. After a tool loop, the next user message may resume at `last_user_boundary`.
        """
        lengths = sorted(self.checkpoints)
        in_prompt = [length for length in lengths if length <= self.reply_start]
        return {
            *lengths[:1],
            *in_prompt[-2:],
            *lengths[-1:],
            *{self.last_user_boundary}.intersection(lengths),
        }
