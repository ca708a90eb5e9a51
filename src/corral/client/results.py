"""The results that the methods of `Engine` return, and how each is collected from a request's events.

docs/results.md is generated from the docstrings of these classes and their fields.
"""

import json
import math
from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import wraps
from itertools import groupby
from typing import Any, NamedTuple, TypeVar

from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_json

from corral.config.base import explain, plain
from corral.core.errors import ExtractionError, InvalidRequestError
from corral.core.events import (
    CallDelta,
    Delta,
    Detokenized,
    Done,
    Event,
    FinishReason,
    Logprob,
    PoolingOutput,
    SpeechOutput,
    Tokenized,
    Transcription,
    Usage,
    join_warnings,
)
from corral.core.requests import Message

_EventType = TypeVar("_EventType")
Instance = TypeVar("Instance")


@dataclass(frozen=True)
class ToolCall:
    """A call of a tool that the model made. Run the tool, and send `result(value)` as the next message."""

    id: str
    """The id that ties the tool's result to this call."""
    name: str
    """The name of the tool."""
    arguments_json: str
    """The arguments as JSON text, which may be unfinished if the choice's `finish_reason` is "length"."""

    @property
    def arguments(self) -> dict[str, Any]:
        """The arguments, parsed. Reading them raises `ExtractionError` if the call was cut short."""
        try:
            return dict(json.loads(self.arguments_json))
        except ValueError:
            message = f"The call of {self.name} was cut short. Raise max_tokens or the context."
            raise ExtractionError(message, self.arguments_json) from None

    def arguments_for(self, function: Callable[..., Any]) -> dict[str, Any]:
        """Return the arguments, validated against a function's annotations and converted to their types.

        A date arrives as a `date`, and a pydantic class as an instance. Wrong arguments raise `ExtractionError`.
        """

        @wraps(function, updated=())
        def keep(**arguments: Any) -> dict[str, Any]:
            return arguments

        text = json.dumps(self.arguments)
        try:
            if isinstance(function, type):
                return dict(vars(TypeAdapter(function).validate_json(text)))
            adapter: TypeAdapter[dict[str, Any]] = TypeAdapter(keep)  # type: ignore[arg-type]
            return adapter.validate_json(text)
        except ValidationError as error:
            message = f"The arguments of {self.name} are wrong: {explain(error.errors())}."
            raise ExtractionError(message, self.arguments_json) from None

    @property
    def as_openai(self) -> dict[str, Any]:
        """The call as an entry of `tool_calls` in OpenAI's format."""
        return {
            "id": self.id,
            "type": "function",
            "function": {"name": self.name, "arguments": self.arguments_json},
        }

    def result(self, value: object) -> Message:
        """Make the tool message that answers this call. A value that is not a string is written as JSON.

        messages += [reply.message, call.result(weather(**call.arguments))]
        """
        # As a list, pandas' data would lose its index, and as text its middle rows.
        if hasattr(value, "iloc") and hasattr(value, "to_dict"):
            value = value.to_dict()
        content = value if isinstance(value, str) else to_json(plain(value), fallback=str).decode()
        return {"role": "tool", "tool_call_id": self.id, "content": content}


@dataclass(frozen=True)
class Choice:
    """One generated reply to one prompt."""

    index: int
    """The choice's place in `Reply.choices`. Choice `i * n + j` is the j-th reply to the i-th prompt."""
    text: str
    """The answer, without reasoning and tool calls."""
    finish_reason: FinishReason
    """Why the choice ended.

    It is "stop" for an end token or a stop string, "length" for `max_tokens` or the context length, and "tool_calls" if
    the model called tools.
    """
    logprobs: tuple[Logprob, ...] = ()
    """The log-probability of each generated token, if the `logprobs` option is set."""
    prompt_logprobs: tuple[Logprob, ...] = ()
    """The log-probability of each prompt token, if the `prompt_logprobs` option is set."""
    reasoning: str = ""
    """The reasoning that the model wrote before its answer."""
    tool_calls: tuple[ToolCall, ...] = ()
    """The tool calls that the model made, in order."""
    stop: str | None = None
    """The stop string that ended the choice, if one did."""

    @property
    def message(self) -> Message:
        """The choice as an assistant message, to append to the conversation."""
        extras = {
            "reasoning_content": self.reasoning,
            "tool_calls": [call.as_openai for call in self.tool_calls],
        }
        return {"role": "assistant", "content": self.text} | {
            key: value for key, value in extras.items() if value
        }

    @classmethod
    def collect(cls, deltas: Sequence[Delta]) -> "Choice":
        """Join all the deltas of one finished choice."""
        last = deltas[-1]
        assert last.finish_reason
        by_call = groupby((delta.call for delta in deltas if delta.call), key=lambda call: call.index)
        return cls(
            index=last.index,
            text="".join(delta.text for delta in deltas),
            finish_reason=last.finish_reason,
            logprobs=tuple(entry for delta in deltas for entry in delta.logprobs),
            prompt_logprobs=deltas[0].prompt_logprobs,
            reasoning="".join(delta.reasoning for delta in deltas),
            tool_calls=tuple(_whole_call(*parts) for _, parts in by_call),
            stop=last.stop,
        )


def _whole_call(first: CallDelta, *rest: CallDelta) -> ToolCall:
    assert first.id and first.name
    return ToolCall(first.id, first.name, "".join(part.arguments for part in (first, *rest)))


@dataclass(frozen=True)
class Reply:
    """The result of `chat` and `complete`, and of a stream that has been read to its end.

    With one prompt and the default `n`, there is one choice, and `reply.text` is the answer.
    """

    choices: list[Choice]
    """The `n` choices of each prompt, in the order of the prompts."""
    usage: Usage
    """The token counts of the whole request."""
    warning: str | None = None
    """A note that something was cut or left out, such as the start of too long a prompt. It is usually None."""

    @property
    def text(self) -> str:
        """The answer of the first choice."""
        return self.choices[0].text

    @property
    def finish_reason(self) -> FinishReason:
        """Why the first choice ended."""
        return self.choices[0].finish_reason

    @property
    def reasoning(self) -> str:
        """The reasoning of the first choice."""
        return self.choices[0].reasoning

    @property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        """The tool calls of the first choice."""
        return self.choices[0].tool_calls

    @property
    def message(self) -> Message:
        """The first choice as an assistant message, to append to the conversation."""
        return self.choices[0].message

    @classmethod
    def collect(cls, events: Sequence[Event]) -> "Reply":
        """Make a reply from all the events of a finished generation, as `Engine.run` returns them."""
        by_choice: dict[int, list[Delta]] = {}
        for event in events:
            if isinstance(event, Delta):
                by_choice.setdefault(event.index, []).append(event)
        choices = [Choice.collect(deltas) for _, deltas in sorted(by_choice.items())]
        warnings = (event.warning for event in events if isinstance(event, Delta | Done))
        return cls(choices, _only(Done, events).usage, join_warnings(*warnings))


@dataclass(frozen=True)
class Embeddings:
    """The result of `embed`."""

    vectors: list[list[float]]
    """One vector for each text, in order. Each has unit length, unless `normalize` was off."""
    usage: Usage
    """The token counts, of which `prompt_tokens` is the length of all texts together."""
    warning: str | None = None
    """A note that texts were truncated, or that the model has no prompt for the `input_type`."""

    @classmethod
    def collect(cls, events: Sequence[Event]) -> "Embeddings":
        """Make the result from all the events of a finished embedding request."""
        done = _only(Done, events)
        return cls(
            [_floats(event) for event in events if isinstance(event, PoolingOutput)], done.usage, done.warning
        )


@dataclass(frozen=True)
class Ranked:
    """The relevance of one document to the query."""

    index: int
    """The document's place in the request, counted from 0."""
    score: float
    """The model's raw output. A higher score means a more relevant document."""


@dataclass(frozen=True)
class Ranking:
    """The result of `rerank`."""

    results: list[Ranked]
    """One entry for each document, the most relevant first."""
    usage: Usage
    """The token counts, in which the query counts once for each document."""
    warning: str | None = None
    """A note that says how many documents were truncated, if any were."""

    @classmethod
    def collect(cls, events: Sequence[Event]) -> "Ranking":
        """Make the result from all the events of a finished rerank request."""
        results = [
            Ranked(event.index, _floats(event)[0]) for event in events if isinstance(event, PoolingOutput)
        ]
        done = _only(Done, events)
        return cls(sorted(results, key=lambda result: -result.score), done.usage, done.warning)


@dataclass(frozen=True)
class Classification:
    """The result of `classify` for one text."""

    label: str
    """The likeliest label."""
    probabilities: dict[str, float]
    """The probability of each label, in the order in which they were given. They sum to 1."""
    usage: Usage
    """The token counts. `prompt_tokens` less `cached_tokens` is how many were computed."""

    @property
    def probability(self) -> float:
        """The probability of `label`."""
        return self.probabilities[self.label]

    @classmethod
    def collect(cls, events: Sequence[Event], labels: Sequence[str]) -> "Classification":
        """Make the result from all the events of a request that scored each label as a prompt's ending."""
        done = _only(Done, events)
        if not done.scores:
            raise InvalidRequestError("This model's backend cannot score labels. Use chat with choices.")
        highest = max(done.scores)
        weights = [math.exp(score - highest) for score in done.scores]
        total = sum(weights)
        probabilities = {label: weight / total for label, weight in zip(labels, weights, strict=True)}
        return cls(labels[done.scores.index(highest)], probabilities, done.usage)


class Transcript(NamedTuple):
    """The result of `act`, which unpacks as `reply, messages`."""

    reply: Reply
    """The model's last reply. Its `warning` says if `max_rounds` ended the loop."""
    messages: list[Message]
    """The whole conversation: the given messages, each reply and each tool's result. It can be sent again."""


def collect_tokens(events: Sequence[Event]) -> list[int]:
    return _only(Tokenized, events).tokens


def collect_text(events: Sequence[Event]) -> str:
    """Return the text that answers a `Detokenize` or `Render` request."""
    return _only(Detokenized, events).text


def collect_speech(events: Sequence[Event]) -> bytes:
    """Return the WAV file that answers a `Speak` request."""
    return _only(SpeechOutput, events).wav


def collect_transcription(events: Sequence[Event]) -> Transcription:
    return _only(Transcription, events)


def _floats(event: PoolingOutput) -> list[float]:
    return array("f", event.values).tolist()


def _only(kind: type[_EventType], events: Iterable[Event]) -> _EventType:
    return next(event for event in events if isinstance(event, kind))
