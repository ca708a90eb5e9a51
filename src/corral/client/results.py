"""What a call returns: its stream of events, collected."""

import json
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import to_json

from corral.config.base import explain
from corral.core.errors import ExtractionError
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
)
from corral.core.requests import Message

Kind = TypeVar("Kind")
Instance = TypeVar("Instance", bound=BaseModel)


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments_json: str
    """Unfinished if the reply's `finish_reason` is "length"."""

    @property
    def arguments(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self.arguments_json))
        except ValueError:
            message = f"The call of {self.name} was cut short. Raise max_tokens or the context."
            raise ExtractionError(message, self.arguments_json) from None

    @property
    def as_openai(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "type": "function",
            "function": {"name": self.name, "arguments": self.arguments_json},
        }

    def result(self, value: object) -> Message:
        """The message that answers this call. A value that is not text is written as JSON."""
        content = value if isinstance(value, str) else to_json(value, fallback=str).decode()
        return {"role": "tool", "tool_call_id": self.id, "content": content}


@dataclass(frozen=True)
class Choice:
    index: int
    text: str
    finish_reason: FinishReason
    logprobs: tuple[Logprob, ...] = ()
    prompt_logprobs: tuple[Logprob, ...] = ()
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    stop: str | None = None
    """The stop string that ended it, if one did."""

    @property
    def message(self) -> Message:
        """The choice as a turn of the history."""
        extras = {
            "reasoning_content": self.reasoning,
            "tool_calls": [call.as_openai for call in self.tool_calls],
        }
        return {"role": "assistant", "content": self.text} | {
            key: value for key, value in extras.items() if value
        }

    @classmethod
    def collect(cls, deltas: Sequence[Delta]) -> "Choice":
        last = deltas[-1]
        assert last.finish_reason
        by_call = groupby((delta.call for delta in deltas if delta.call), key=lambda call: call.index)
        return cls(
            last.index,
            "".join(delta.text for delta in deltas),
            last.finish_reason,
            tuple(entry for delta in deltas for entry in delta.logprobs),
            deltas[0].prompt_logprobs,
            "".join(delta.reasoning for delta in deltas),
            tuple(_whole_call(*parts) for _, parts in by_call),
            last.stop,
        )


def _whole_call(first: CallDelta, *rest: CallDelta) -> ToolCall:
    assert first.id and first.name
    return ToolCall(first.id, first.name, "".join(part.arguments for part in (first, *rest)))


@dataclass(frozen=True)
class Reply:
    choices: list[Choice]
    usage: Usage
    warning: str | None = None

    @property
    def text(self) -> str:
        """Of the first choice."""
        return self.choices[0].text

    @property
    def finish_reason(self) -> FinishReason:
        """Of the first choice."""
        return self.choices[0].finish_reason

    @property
    def reasoning(self) -> str:
        """Of the first choice."""
        return self.choices[0].reasoning

    @property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        """Of the first choice."""
        return self.choices[0].tool_calls

    @property
    def message(self) -> Message:
        """The first choice as a turn of the history."""
        return self.choices[0].message

    @classmethod
    def collect(cls, events: Sequence[Event]) -> "Reply":
        by_choice: dict[int, list[Delta]] = {}
        for event in events:
            if isinstance(event, Delta):
                by_choice.setdefault(event.index, []).append(event)
        choices = [Choice.collect(deltas) for _, deltas in sorted(by_choice.items())]
        warnings = (event.warning for event in events if isinstance(event, Delta | Done) and event.warning)
        return cls(choices, _only(Done, events).usage, " ".join(dict.fromkeys(warnings)) or None)


@dataclass(frozen=True)
class Embeddings:
    vectors: list[list[float]]
    """One for each text, of length 1."""
    usage: Usage
    warning: str | None = None

    @classmethod
    def collect(cls, events: Sequence[Event]) -> "Embeddings":
        done = _only(Done, events)
        return cls(
            [_floats(event) for event in events if isinstance(event, PoolingOutput)], done.usage, done.warning
        )


@dataclass(frozen=True)
class Ranked:
    index: int
    """The document's place in the request."""
    score: float
    """The model's raw output. Higher is more relevant."""


@dataclass(frozen=True)
class Ranking:
    results: list[Ranked]
    """Best first."""
    usage: Usage
    warning: str | None = None

    @classmethod
    def collect(cls, events: Sequence[Event]) -> "Ranking":
        results = [
            Ranked(event.index, _floats(event)[0]) for event in events if isinstance(event, PoolingOutput)
        ]
        done = _only(Done, events)
        return cls(sorted(results, key=lambda result: -result.score), done.usage, done.warning)


def collect_instance(events: Sequence[Event], kind: type[Instance]) -> Instance:
    reply = Reply.collect(events)
    try:
        return kind.model_validate_json(reply.text)
    except ValidationError as error:
        cause = explain(error.errors())
        if reply.finish_reason == "length":
            cause = "it ran out of tokens. Raise max_tokens or the context, or bound its strings and lists"
        raise ExtractionError(f"The reply is no {kind.__name__}: {cause}.", reply.text) from None


def collect_tokens(events: Sequence[Event]) -> list[int]:
    return _only(Tokenized, events).tokens


def collect_text(events: Sequence[Event]) -> str:
    return _only(Detokenized, events).text


def collect_speech(events: Sequence[Event]) -> bytes:
    return _only(SpeechOutput, events).wav


def collect_transcription(events: Sequence[Event]) -> Transcription:
    return _only(Transcription, events)


def _floats(event: PoolingOutput) -> list[float]:
    return array("f", event.values).tolist()


def _only(kind: type[Kind], events: Iterable[Event]) -> Kind:
    return next(event for event in events if isinstance(event, kind))
