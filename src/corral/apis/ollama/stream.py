"""A generation's events in Ollama's shapes: one line of JSON for each, or one object for all."""

import time
from abc import abstractmethod
from collections.abc import Callable, Sequence
from datetime import UTC, datetime

from corral.apis.common import encoding
from corral.apis.common.encoding import Json
from corral.apis.common.errors import HttpError
from corral.apis.common.stream import ResponseWriter, scored, warned
from corral.apis.ollama.protocol import GenerateRequest, ReplyRequest
from corral.client.results import Choice, ToolCall
from corral.core.errors import ExtractionError
from corral.core.events import Delta, Done, Event, Started
from corral.core.model_info import ModelFacts

# MERGED: Times as Ollama writes them.


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


def nanoseconds(seconds: float) -> int:
    return max(round(seconds * 1e9), 0)


# MERGED: Errors in Ollama's shape.


def error_body(error: HttpError) -> Json:
    return {"error": str(error)}


Facts = Callable[[], ModelFacts | None]
"""The model's, once it is loaded."""


class OllamaWriter(ResponseWriter):
    """Writes the reply to one request."""

    media_type = encoding.LINES
    tells_context = False

    def __init__(self, model: str, body: ReplyRequest, facts: Facts = lambda: None) -> None:
        self._model, self._body, self._facts = model, body, facts
        self._began = time.monotonic()
        self._deltas: list[Delta] = []
        self._prompt: list[int] = []
        self.warnings = [body.options.unapplied]

    @abstractmethod
    def _content(self, text: str, thinking: Json, calls: Json) -> Json: ...

    def frame(self, event: Event) -> bytes:
        self._take(event)
        if isinstance(event, Done):
            return encoding.line(self._part() | self._totals(event))
        if not isinstance(event, Delta):
            return b""
        # Ollama sends a call only when it is whole.
        calls = self._calls(Choice.collect(self._deltas).tool_calls) if event.finish_reason else []
        has_news = event.text or event.reasoning or event.logprobs or calls
        return encoding.line(self._part(event, calls)) if has_news else b""

    def whole(self, events: Sequence[Event]) -> Json:
        for event in events:
            self._take(event)
        choice, done = Choice.collect(self._deltas), events[-1]
        assert isinstance(done, Done)
        return self._part(choice, self._calls(choice.tool_calls)) | self._totals(done)

    def empty(self, reason: str) -> Json:
        """The reply to a request that only loads or unloads."""
        return self._part() | {"done": True, "done_reason": reason} | warned(*self.warnings)

    def failure(self, error: HttpError) -> bytes:
        return encoding.line(error_body(error))

    def heartbeat(self) -> bytes:
        """Clients parse every line, so it is a piece with no text."""
        return encoding.line(self._part())

    def _take(self, event: Event) -> None:
        if isinstance(event, Delta):
            self._deltas.append(event)
        elif isinstance(event, Started):
            self._prompt = event.prompts[0] if event.prompts else []
            asked = self._body.options.max_context_length
            if asked and (facts := self._facts()) and asked > facts.context:
                self.warnings.append(
                    f"num_ctx was capped at the model's context of {facts.context} tokens. See --context."
                )

    def _part(self, part: Choice | Delta = Delta(0), calls: Sequence[Json] = ()) -> Json:  # noqa: B008 (frozen)
        thinking = {"thinking": part.reasoning} if part.reasoning else {}
        content = self._content(part.text, thinking, {"tool_calls": calls} if calls else {})
        body = {"model": self._model, "created_at": timestamp(time.time()), **content, "done": False}
        if part.logprobs:
            body["logprobs"] = scored(part.logprobs)
        return body

    def _calls(self, calls: Sequence[ToolCall]) -> list[Json]:
        written = []
        for index, call in enumerate(calls):
            try:
                function = {"index": index, "name": call.name, "arguments": call.arguments}
                written.append({"id": call.id, "function": function})
            except ExtractionError:
                self.warnings.append(
                    f"The call of {call.name} was cut short, and is left out. Raise num_predict."
                )
        return written

    def _totals(self, done: Done) -> Json:
        seconds, timings = time.monotonic() - self._began, done.timings
        worked = timings.queue_seconds + timings.prompt_seconds + timings.reply_seconds
        totals: Json = {
            "done": True,
            "done_reason": "length" if self._deltas[-1].finish_reason == "length" else "stop",
            "total_duration": nanoseconds(seconds),
            "load_duration": nanoseconds(seconds - worked),
            "prompt_eval_count": done.usage.prompt_tokens,
            "eval_count": done.usage.completion_tokens,
            # Clients divide by these two.
            "prompt_eval_duration": nanoseconds(timings.prompt_seconds) or 1,
            "eval_duration": nanoseconds(timings.reply_seconds) or 1,
        }
        if self.tells_context:
            tokens = [*self._prompt, *(token for delta in self._deltas for token in delta.tokens)]
            totals["context"] = [token for token in tokens if token >= 0]  # An image's cells have no ids.
        return totals | warned(*self.warnings, *(delta.warning for delta in self._deltas), done.warning)


class ChatWriter(OllamaWriter):
    def _content(self, text: str, thinking: Json, calls: Json) -> Json:
        return {"message": {"role": "assistant", "content": text, **thinking, **calls}}


class GenerateWriter(OllamaWriter):
    def __init__(self, model: str, body: GenerateRequest, facts: Facts = lambda: None) -> None:
        super().__init__(model, body, facts)
        self.tells_context = not body.raw

    def _content(self, text: str, thinking: Json, calls: Json) -> Json:
        return {"response": text, **thinking}
