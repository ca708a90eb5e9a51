"""A sequence knows some tokens and has computed fewer. Closing that gap is all that the engine does."""

import sys
from concurrent.futures import Future
from dataclasses import dataclass, field

from corral.core.types import Floats, Image
from corral.engine.kv_cache.ops import KVBlock
from corral.engine.kv_cache.slot import PrefixDivergence, Slot
from corral.engine.tokens import Tokens, as_tokens, cut_before

# A reply that is further behind than this, after a pause or a long dictated text, takes its turn with the prompts.
_STREAM_GAP_TOKENS = 32


@dataclass(eq=False)
class Sequence:
    """Its owner appends to `tokens` between steps; the planner alone sets `lane` and what follows it."""

    tokens: Tokens
    cache_salt: str = ""
    """Everything but the tokens that shapes its state or says who may reuse it."""
    exclusive: bool = False
    """Runs by itself in an empty pool, so that its rounding depends on nothing else."""
    offloadable: bool = True
    """A later request may come back to it."""
    adapters: tuple[float, ...] = ()
    """The scale of each adapter, unless they are as loaded. Its `cache_salt` says so too."""
    tenant: str = ""
    """Whose share of the model it takes."""
    max_length: int = sys.maxsize
    """The most tokens that it can grow to."""
    yielded_seconds: float = 0
    """How long its prompt has stood back for streams."""
    prefill_done: bool = False
    """Its reply has begun."""
    draft: Tokens = field(default_factory=as_tokens)
    """Guesses at what follows `tokens`, for the next step only."""
    score_from: int | None = None
    """The first token whose logits are wanted although the next token is known."""
    chunk_boundaries: set[int] = field(default_factory=set)
    """Lengths at which a step ends and, where the model needs one, a checkpoint is taken."""
    images: dict[int, Image] = field(default_factory=dict)
    """By the index of each one's first cell."""
    last_user_boundary: int = 0
    """The one of `chunk_boundaries` that a request may come back to after many others have built on this one."""
    slot: Slot | None = None
    """None while it waits or is paused."""
    awaited: int = 0
    """The length of the prefix that it last waited for another sequence to compute."""
    num_cached_tokens: int | None = None
    """The tokens that it found computed when it first ran."""
    divergence: PrefixDivergence | None = None
    """Where it then left the nearest lane, unless it only added to that."""
    recalled: Future[list[KVBlock]] | None = None
    """Stored pieces of its prefix, on their way back to the pool."""
    encoding: Future[Floats] | None = None
    """Of the image that it has come to, while it waits for that."""
    embeddings: Floats | None = None
    """Of the image that it is computing."""
    drafted: int = 0
    accepted: int = 0
    reply_start: int = field(init=False)

    def __post_init__(self) -> None:
        self.reply_start = len(self.tokens)

    @property
    def num_computed_tokens(self) -> int:
        return self.slot.length if self.slot else 0

    @property
    def num_uncomputed_tokens(self) -> int:
        return len(self.tokens) - self.num_computed_tokens

    @property
    def image(self) -> Image | None:
        """The one that its next cell belongs to."""
        return self.images.get(cut_before(self.tokens, self.num_computed_tokens))

    @property
    def next_run(self) -> int:
        """The most that one step may compute: up to a stop, and either text or one image."""
        start, ends = self.num_computed_tokens, self.chunk_boundaries
        if self.encoding:
            return 0
        if self.images:
            ends = ends.union(self.images, (at + image.grid.cells for at, image in self.images.items()))
        return min((end for end in ends if start < end <= len(self.tokens)), default=len(self.tokens)) - start

    @property
    def is_decoding(self) -> bool:
        return self.prefill_done and self.num_uncomputed_tokens <= _STREAM_GAP_TOKENS

    @property
    def first_output(self) -> int:
        """The first token that needs logits. Logits are not cached, so reuse ends here."""
        return len(self.tokens) - 1 if self.score_from is None else self.score_from
