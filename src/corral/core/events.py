"""The events that answer a request: its results as they are produced, and then `Done` or `Failed`.

Every API and every method of `Engine` is a translation of these events. Events cross from the worker process as arrays,
so the order of their fields is part of that format.
"""

from typing import Literal

from msgspec import Struct

from corral.core.errors import ContextOverflowError, ExtractionError

FinishReason = Literal["stop", "length", "tool_calls"]


class Logprob(Struct, frozen=True):
    """A token's log-probability under the model's own distribution, before any sampling option is applied."""

    token: int
    """The token's id."""
    piece: bytes
    """The token's bytes, which may be only part of a UTF-8 character."""
    logprob: float | None
    """The natural logarithm of the probability. It is None for a prompt's first token, which nothing predicts."""
    rank: int | None = None
    """The token's place among all tokens by probability, where 1 is the likeliest. It is None if unknown."""
    top: tuple["Logprob", ...] = ()
    """The likeliest tokens at this position, best first, as many as the request asked for."""

    @property
    def text(self) -> str:
        """The token's bytes as text, with U+FFFD in place of an incomplete character."""
        return self.piece.decode(errors="replace")

    @property
    def characters(self) -> int:
        """The number of characters that start in this token."""
        return sum(byte & 0xC0 != 0x80 for byte in self.piece)


class Usage(Struct, frozen=True):
    """The token counts of one request, summed over its prompts and choices."""

    prompt_tokens: int = 0
    """The tokens of the input, cached or not. A prompt counts once, however many choices it has."""
    cached_tokens: int = 0
    """The prompt tokens that were reused from the prefix cache instead of being computed."""
    completion_tokens: int = 0
    """The tokens that were generated, including reasoning and tool calls."""
    drafted_tokens: int = 0
    """The draft tokens that speculative decoding proposed."""
    accepted_tokens: int = 0
    """The draft tokens that the sampler picked too, and that therefore took no step of their own."""
    forced_tokens: int = 0
    """The generated tokens that the request's constraint forced, and that were therefore not sampled."""
    reasoning_tokens: int = 0
    """The part of `completion_tokens` that was reasoning."""

    @property
    def total_tokens(self) -> int:
        """The sum of `prompt_tokens` and `completion_tokens`."""
        return self.prompt_tokens + self.completion_tokens


class Timings(Struct, frozen=True):
    """The durations of a request's three consecutive phases, as the worker measured them."""

    queue_seconds: float = 0
    """The wait for the request's first step."""
    prompt_seconds: float = 0
    """The prefill, up to the first token."""
    reply_seconds: float = 0
    """The decode, from the first token to the last."""


class CacheDivergence(Struct, frozen=True):
    """Where a prompt diverged from the closest prefix in the KV cache. All that follows had to be computed."""

    token: int
    """The index of the first token that differs."""
    before: str
    """The end of the text that the prompt and the prefix share."""
    cached: str
    """The text with which the cached prefix went on."""
    sent: str
    """The text with which the prompt went on."""


class CallDelta(Struct, frozen=True, array_like=True):
    """The next piece of a tool call in a streamed reply."""

    index: int
    """The call's place among the tool calls of its choice, counted from 0."""
    arguments: str = ""
    """The next piece of the JSON text of the call's arguments."""
    id: str | None = None
    """The call's id. Only a call's first delta has it."""
    name: str | None = None
    """The tool's name. Only a call's first delta has it."""


class Dropped(Struct, frozen=True, omit_defaults=True):
    """The part of a prompt that truncation has dropped."""

    messages: int = 0
    """The number of messages that a conversation has lost. They are its oldest, apart from those that always stay."""
    characters: tuple[int, int] | None = None
    """Where the span that a text has lost starts and ends, in code points."""


class _Event(Struct, frozen=True, tag=True, array_like=True):
    pass


class Started(_Event, frozen=True):
    """The first event of a generation, which says that the request is valid and queued.

    Until it arrives, an API can still answer with an error status instead of starting a stream.
    """

    prompt_tokens: int = 0
    prompts: tuple[list[int], ...] = ()
    """The token ids of each prompt, if the request has `return_token_ids`."""
    texts: tuple[str, ...] = ()
    """The same prompts, detokenized."""
    cuts: dict[int, str] = {}
    """The warning of each choice whose prompt was truncated, by its index. The choice's last delta has it too."""
    dropped: dict[int, Dropped] = {}
    """What each choice's text or conversation has lost to truncation, by the choice's index."""


class Delta(_Event, frozen=True):
    """The next piece of one choice in a streamed reply. It has at most one of `text`, `reasoning` and `call`."""

    index: int
    """The index of the choice that this piece belongs to."""
    text: str = ""
    """The next piece of the answer."""
    reasoning: str = ""
    """The next piece of the model's reasoning."""
    call: CallDelta | None = None
    """The next piece of a tool call."""
    logprobs: tuple[Logprob, ...] = ()
    """The log-probabilities of the tokens since the previous delta, if the `logprobs` option is set."""
    prompt_logprobs: tuple[Logprob, ...] = ()
    """The log-probabilities of the prompt's tokens, in a choice's first delta, if `prompt_logprobs` is set."""
    finish_reason: FinishReason | None = None
    """Why the choice ended. Only a choice's last delta has it."""
    stop: str | None = None
    """The stop string that ended the choice, if one did."""
    warning: str | None = None
    """A note that something was cut or left out, such as the start of too long a prompt."""
    tokens: tuple[int, ...] = ()
    """The ids of the tokens since the previous delta. Only HTTP APIs that return token ids ask for them."""
    filled: bool = False
    """Whether the choice ended because it filled the context length, and not because of `max_tokens`."""


class PoolingOutput(_Event, frozen=True):
    """The embedding or the rerank score of the input at `index`, as packed float32 values."""

    index: int
    values: bytes


class Tokenized(_Event, frozen=True):
    """The answer to `Tokenize`."""

    tokens: list[int]
    pieces: tuple[bytes, ...] = ()
    """The bytes of each token, if the request has `with_pieces`."""


class Detokenized(_Event, frozen=True):
    """The answer to `Detokenize` and to `Render`."""

    text: str


class SpeechOutput(_Event, frozen=True):
    """The answer to `Speak`."""

    wav: bytes


class Segment(Struct, frozen=True):
    """A stretch of a transcription, with its place in the audio."""

    start_seconds: float
    """The time in the audio at which the segment starts."""
    end_seconds: float
    """The time in the audio at which the segment ends."""
    text: str
    """What was said in the segment."""


class Transcription(_Event, frozen=True):
    """The text of an audio file, which `transcribe` returns."""

    text: str
    """All that was said."""
    segments: tuple[Segment, ...] = ()
    """The text in timed segments. It is empty if the backend gives none."""
    language: str = ""
    """The language of the audio. It is empty if the backend does not say."""
    seconds: float = 0
    """The length of the audio. It is 0 if the backend does not say."""


class Done(_Event, frozen=True):
    """The last event of a request that did not fail."""

    usage: Usage = Usage()
    warning: str | None = None
    timings: Timings = Timings()
    departure: CacheDivergence | None = None
    """Where the first prompt diverged from the closest cached prefix, if that is what ended the reuse."""
    cancelled: bool = False
    """Whether the request was cancelled. Its open choices then get no last delta.

    `usage` counts the whole prompt and the reply so far, or nothing if the worker could not tell.
    """
    scores: tuple[float, ...] = ()
    """With `score_endings`, the log-probability of each prompt's ending, given the start that they all share."""


class Failed(_Event, frozen=True):
    """The last event of a request that failed. It carries an exception from the worker process."""

    error: str
    """The name of the exception's class, which `corral.core.errors.by_name` turns back into a class."""
    message: str
    sizes: tuple[int, ...] = ()
    """The `tokens` and `context` of a `ContextOverflowError`."""
    text: str = ""
    """The `text` of an `ExtractionError`."""

    @classmethod
    def of(cls, error: Exception) -> "Failed":
        sizes = (error.tokens, error.context) if isinstance(error, ContextOverflowError) else ()
        return cls(
            type(error).__name__, str(error), sizes, error.text if isinstance(error, ExtractionError) else ""
        )


Event = (
    Started | Delta | PoolingOutput | Tokenized | Detokenized | SpeechOutput | Transcription | Done | Failed
)


def join_warnings(*warnings: str | None) -> str | None:
    """Join the distinct warnings into the one that an event or a reply carries. Return None if there is none."""
    return " ".join(dict.fromkeys(filter(None, warnings))) or None
