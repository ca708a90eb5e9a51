"""What a call returns: its stream of events, collected."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from corral.core.declared import explain
from corral.core.errors import ExtractionError
from corral.core.events import (
    Delta,
    Detokenized,
    Done,
    Event,
    FinishReason,
    Logprob,
    Pooled,
    Tokenized,
    Usage,
)

Kind = TypeVar("Kind")
Instance = TypeVar("Instance", bound=BaseModel)


@dataclass(frozen=True)
class Choice:
    index: int
    text: str
    finish_reason: FinishReason
    logprobs: tuple[Logprob, ...] = ()
    prompt_logprobs: tuple[Logprob, ...] = ()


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

    @classmethod
    def collect(cls, events: Sequence[Event]) -> "Reply":
        by_choice: dict[int, list[Delta]] = {}
        for event in events:
            if isinstance(event, Delta):
                by_choice.setdefault(event.index, []).append(event)
        choices = [
            Choice(
                index,
                "".join(delta.text for delta in deltas),
                next(delta.finish_reason for delta in reversed(deltas) if delta.finish_reason),
                tuple(entry for delta in deltas for entry in delta.logprobs),
                deltas[0].prompt_logprobs,
            )
            for index, deltas in sorted(by_choice.items())
        ]
        warnings = (event.warning for event in events if isinstance(event, Delta | Done) and event.warning)
        return cls(choices, _only(Done, events).usage, next(warnings, None))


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
            [_floats(event) for event in events if isinstance(event, Pooled)], done.usage, done.warning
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
        results = [Ranked(event.index, _floats(event)[0]) for event in events if isinstance(event, Pooled)]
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


def _floats(event: Pooled) -> list[float]:
    return array("f", event.values).tolist()


def _only(kind: type[Kind], events: Iterable[Event]) -> Kind:
    return next(event for event in events if isinstance(event, kind))
