"""The unit of scheduling: a list of known tokens, of which a prefix has been computed into the KV cache.

All that the scheduler does is to compute known tokens. Prefill, decode, cache hits, forced tokens and resuming
after a preemption therefore need no modes of their own.
"""

import sys
from dataclasses import KW_ONLY, dataclass, field

from corral.core.types import Image
from corral.engine.kv_cache.divergence import PrefixDivergence
from corral.engine.kv_cache.slot import Slot
from corral.engine.tokens import Tokens, as_tokens, cut_before

# A reply with more uncomputed tokens than this, after a preemption or many forced tokens, is scheduled as a prefill.
_MAX_DECODE_TOKENS = 32


@dataclass(eq=False)
class Sequence:
    """A prompt and its reply so far.

    After construction, each field has at most one writer:

    - The sequence's completion writes `tokens`, `max_length`, `prefill_done` and `score_from`, between steps.
      `Guidance` and `DraftModel` do that for the sequences that they own, and a leader for its waiting followers.
    - The `Scheduler` writes `chunk_boundaries` and all the fields below it.
    - The other fields never change.

    State that only one module reads, such as an image that is being encoded, is in a table of that module.
    """

    tokens: Tokens
    """The prompt, followed by the tokens generated so far."""
    _: KW_ONLY

    # Constant.
    cache_salt: str = ""
    """The prefix cache's namespace: all besides the tokens that shapes the KV or says who may reuse it."""
    exclusive: bool = False
    """Whether it runs alone in an empty KV cache, so that its logits depend on no other request."""
    offloadable: bool = True
    """Whether its KV is worth offloading when it is evicted, because a later request may reuse it."""
    adapters: tuple[float, ...] = ()
    """The scale of each LoRA adapter, or empty for the scales as loaded. `cache_salt` must include them."""
    tenant: str = ""
    """The tenant whose fair share of the model it counts against."""
    images: dict[int, Image] = field(default_factory=dict)
    """The prompt's images, by the index of each one's first cell."""
    last_user_boundary: int = 0
    """The end of the last user message, which is one of `chunk_boundaries`, or 0 if the model needs no checkpoints.

    Its checkpoint outlasts those around it, because the next user turn resumes there after a tool loop.
    """
    reply_start: int = field(init=False)
    """The index of the first generated token."""

    # Written by the completion.
    max_length: int = sys.maxsize
    """The most tokens that it can grow to."""
    prefill_done: bool = False
    """Whether the whole prompt has been computed once. A preemption does not reset this."""
    score_from: int | None = None
    """For prompt logprobs, the index of the first token whose logits are still wanted."""

    # Written by the scheduler.
    chunk_boundaries: set[int] = field(default_factory=set)
    """The lengths at which a chunk must end. A model that needs checkpoints takes one at each."""
    slot: Slot | None = field(default=None, init=False)
    """The slot that holds its KV, or None while it is queued or preempted."""
    num_cached_tokens: int | None = field(default=None, init=False)
    """The number of tokens that the prefix cache supplied when it first ran, or None until then."""
    divergence: PrefixDivergence | None = field(default=None, init=False)
    """Where its prompt differed from the nearest cached prefix, or None if it only extended that prefix."""
    draft: Tokens = field(default_factory=as_tokens, init=False)
    """The draft tokens that follow `tokens` in the current step."""
    drafted: int = field(default=0, init=False)
    """The number of draft tokens computed for it so far."""
    accepted: int = field(default=0, init=False)
    """The number of its draft tokens that the sampler accepted."""

    def __post_init__(self) -> None:
        self.reply_start = len(self.tokens)
        self.chunk_boundaries = set(self.chunk_boundaries)  # The caller may give one set to many sequences.

    @property
    def num_computed_tokens(self) -> int:
        return len(self.slot.tokens) if self.slot else 0

    @property
    def num_uncomputed_tokens(self) -> int:
        return len(self.tokens) - len(self.slot.tokens) if self.slot else len(self.tokens)

    @property
    def is_decoding(self) -> bool:
        """Whether it is scheduled as a decode: its reply has begun, and few of its tokens are uncomputed."""
        return self.prefill_done and self.num_uncomputed_tokens <= _MAX_DECODE_TOKENS

    @property
    def logits_start(self) -> int:
        """The index of the first token that needs logits. Logits are not cached, so prefix reuse ends here."""
        return len(self.tokens) - 1 if self.score_from is None else self.score_from

    @property
    def current_image(self) -> Image | None:
        """The image that the next uncomputed token belongs to, if any."""
        return self.images.get(cut_before(self.tokens, self.num_computed_tokens))
