"""What comes back from a request: its results as they are made, then `Done` or `Failed`."""

from typing import Literal

from msgspec import Struct

from corral.core.errors import ContextOverflowError

FinishReason = Literal["stop", "length", "tool_calls"]


class Logprob(Struct, frozen=True):
    """One token under the model's own distribution, before any sampling option."""

    token: int
    piece: bytes
    logprob: float | None
    """None for a prompt's first token, which nothing predicts."""
    rank: int | None = None
    top: tuple["Logprob", ...] = ()

    @property
    def text(self) -> str:
        return self.piece.decode(errors="replace")

    @property
    def characters(self) -> int:
        """How many characters start in this token."""
        return sum(byte & 0xC0 != 0x80 for byte in self.piece)


class Usage(Struct, frozen=True):
    prompt_tokens: int = 0
    cached_tokens: int = 0
    """The prompt tokens that were reused instead of computed."""
    completion_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    """The drafted tokens that the sampler picked, and that so took no step of their own."""
    forced_tokens: int = 0
    """The reply's tokens that its constraint dictated."""
    reasoning_tokens: int = 0
    """Those of `completion_tokens` that were thinking."""

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


class Timings(Struct, frozen=True):
    """As the worker saw them, one after the other."""

    queue_seconds: float = 0
    prompt_seconds: float = 0
    """Up to the first token."""
    reply_seconds: float = 0


class CacheDivergence(Struct, frozen=True):
    """Where a prompt left the nearest prefix in the pool. All that follows had to be computed."""

    token: int
    before: str
    """The end of what they share."""
    cached: str
    sent: str
    """How each went on."""


class CallDelta(Struct, frozen=True, array_like=True):
    """More of the JSON arguments of a reply's call `index`. Only a call's first delta has its `id` and `name`."""

    index: int
    arguments: str = ""
    id: str | None = None
    name: str | None = None


class _Event(Struct, frozen=True, tag=True, array_like=True):
    pass


class Started(_Event, frozen=True):
    """Opens a generation: it is valid and queued. Until now a door can still refuse it outright."""

    prompt_tokens: int = 0
    prompts: tuple[list[int], ...] = ()
    texts: tuple[str, ...] = ()
    """The same prompts, decoded."""
    cuts: dict[int, str] = {}
    """By a choice's index, the warning that its prompt was cut to fit. Its last delta says so too."""


class Delta(_Event, frozen=True):
    """More of the choice `index`: `text`, `reasoning` or a `call`, never two. Its last has a `finish_reason`."""

    index: int
    text: str = ""
    reasoning: str = ""
    call: CallDelta | None = None
    logprobs: tuple[Logprob, ...] = ()
    prompt_logprobs: tuple[Logprob, ...] = ()
    finish_reason: FinishReason | None = None
    stop: str | None = None
    """The stop string that ended the choice, if one did."""
    warning: str | None = None
    tokens: tuple[int, ...] = ()
    """Those picked since the last delta, if the request asks for them."""
    filled: bool = False
    """It was the window that ended the choice, not `max_tokens`."""


class PoolingOutput(_Event, frozen=True):
    """The embedding or the rerank score of input `index`, as packed float32."""

    index: int
    values: bytes


class Tokenized(_Event, frozen=True):
    tokens: list[int]
    pieces: tuple[bytes, ...] = ()


class Detokenized(_Event, frozen=True):
    text: str


class SpeechOutput(_Event, frozen=True):
    wav: bytes


class Segment(Struct, frozen=True):
    start_seconds: float
    end_seconds: float
    text: str


class Transcription(_Event, frozen=True):
    text: str
    segments: tuple[Segment, ...] = ()
    language: str = ""
    seconds: float = 0
    """The last three are empty if the backend does not give them."""


class Done(_Event, frozen=True):
    usage: Usage = Usage()
    warning: str | None = None
    timings: Timings = Timings()
    departure: CacheDivergence | None = None
    cancelled: bool = False
    """The request was cancelled, so this counts the work done until then. Its open choices get no last delta."""


class Failed(_Event, frozen=True):
    error: str
    """The name of a class in `corral.core.errors`."""
    message: str
    sizes: tuple[int, ...] = ()
    """Those of a `ContextOverflowError`."""

    @classmethod
    def of(cls, error: Exception) -> "Failed":
        sizes = (error.tokens, error.context) if isinstance(error, ContextOverflowError) else ()
        return cls(type(error).__name__, str(error), sizes)


Event = (
    Started | Delta | PoolingOutput | Tokenized | Detokenized | SpeechOutput | Transcription | Done | Failed
)
