"""Writes Ollama's replies, as one JSON object or as a stream of JSON lines, and its errors."""

import time
from abc import abstractmethod
from collections.abc import Callable, Sequence
from datetime import UTC, datetime

from corral.apis.common import encoding
from corral.apis.common.encoding import Json
from corral.apis.common.errors import HttpError
from corral.apis.common.stream import ResponseWriter, format_logprobs, warned
from corral.apis.ollama.protocol import GenerateRequest, ReplyRequest
from corral.client.results import Choice, ToolCall
from corral.core.errors import ExtractionError
from corral.core.events import Delta, Done, Event, Started
from corral.core.model_info import ModelFacts

_NO_DELTA = Delta(0)

GetFacts = Callable[[], ModelFacts | None]
"""Returns the model's facts, or None until the model is loaded."""


class OllamaWriter(ResponseWriter):
    """The base of the writers for /api/chat and /api/generate, which differ in where the content goes."""

    media_type = encoding.LINES
    returns_context = False
    """Whether the reply ends with `context`, the tokens of the prompt and the reply."""

    def __init__(self, model: str, body: ReplyRequest, get_facts: GetFacts = lambda: None) -> None:
        self._model, self._body, self._get_facts = model, body, get_facts
        self._start_time = time.monotonic()
        self._deltas: list[Delta] = []
        self._prompt_tokens: list[int] = []
        self.warnings = [body.options.warning]

    @abstractmethod
    def content_fields(self, text: str, reasoning: Json, calls: Json) -> Json:
        """Return the fields that hold the content. `reasoning` and `calls` are fields already, or empty."""

    def frame(self, event: Event) -> bytes:
        self._record(event)
        if isinstance(event, Done):
            return encoding.line(self._chunk() | self._final_fields(event))
        if not isinstance(event, Delta):
            return b""
        # Ollama sends a tool call only when it is complete.
        calls = self._tool_calls(Choice.collect(self._deltas).tool_calls) if event.finish_reason else []
        has_content = event.text or event.reasoning or event.logprobs or calls
        return encoding.line(self._chunk(event, calls)) if has_content else b""

    def whole(self, events: Sequence[Event]) -> Json:
        for event in events:
            self._record(event)
        choice, done = Choice.collect(self._deltas), events[-1]
        assert isinstance(done, Done)
        return self._chunk(choice, self._tool_calls(choice.tool_calls)) | self._final_fields(done)

    def empty(self, reason: str) -> Json:
        """Return the reply to a request that only loads or unloads the model."""
        return self._chunk() | {"done": True, "done_reason": reason} | warned(*self.warnings)

    def failure(self, error: HttpError) -> bytes:
        return encoding.line(error_body(error))

    def heartbeat(self) -> bytes:
        """Return a chunk with no text, since clients parse every line as JSON."""
        return encoding.line(self._chunk())

    def _record(self, event: Event) -> None:
        if isinstance(event, Delta):
            self._deltas.append(event)
        elif isinstance(event, Started):
            self._prompt_tokens = event.prompts[0] if event.prompts else []
            asked = self._body.options.max_context_length
            if asked and (facts := self._get_facts()) and asked > facts.context:
                self.warnings.append(
                    f"num_ctx was capped at the model's context of {facts.context} tokens. See --context."
                )

    def _chunk(self, part: Choice | Delta = _NO_DELTA, calls: Sequence[Json] = ()) -> Json:
        reasoning = {"thinking": part.reasoning} if part.reasoning else {}
        content = self.content_fields(part.text, reasoning, {"tool_calls": calls} if calls else {})
        body = {"model": self._model, "created_at": timestamp(time.time()), **content, "done": False}
        if part.logprobs:
            body["logprobs"] = format_logprobs(part.logprobs)
        return body

    def _tool_calls(self, calls: Sequence[ToolCall]) -> list[Json]:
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

    def _final_fields(self, done: Done) -> Json:
        """Return the fields that only the last chunk has: the finish reason, counts, durations and warnings."""
        seconds, timings = time.monotonic() - self._start_time, done.timings
        in_worker = timings.queue_seconds + timings.prompt_seconds + timings.reply_seconds
        totals: Json = {
            "done": True,
            "done_reason": "length" if self._deltas[-1].finish_reason == "length" else "stop",
            "total_duration": nanoseconds(seconds),
            "load_duration": nanoseconds(seconds - in_worker),
            "prompt_eval_count": done.usage.prompt_tokens,
            "eval_count": done.usage.completion_tokens,
            # Clients divide by these two, so neither may be zero.
            "prompt_eval_duration": nanoseconds(timings.prompt_seconds) or 1,
            "eval_duration": nanoseconds(timings.reply_seconds) or 1,
        }
        if self.returns_context:
            tokens = [*self._prompt_tokens, *(token for delta in self._deltas for token in delta.tokens)]
            totals["context"] = [token for token in tokens if token >= 0]  # An image's cells have no ids.
        return totals | warned(*self.warnings, *(delta.warning for delta in self._deltas), done.warning)


class ChatWriter(OllamaWriter):
    """Writes the reply of /api/chat."""

    def content_fields(self, text: str, reasoning: Json, calls: Json) -> Json:
        return {"message": {"role": "assistant", "content": text, **reasoning, **calls}}


class GenerateWriter(OllamaWriter):
    """Writes the reply of /api/generate."""

    def __init__(self, model: str, body: GenerateRequest, get_facts: GetFacts = lambda: None) -> None:
        super().__init__(model, body, get_facts)
        self.returns_context = not body.raw

    def content_fields(self, text: str, reasoning: Json, calls: Json) -> Json:
        return {"response": text, **reasoning}


def timestamp(seconds: float) -> str:
    """Format a Unix time as Ollama does, in RFC 3339."""
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


def nanoseconds(seconds: float) -> int:
    """Convert a duration to Ollama's unit. The result is never negative."""
    return max(round(seconds * 1e9), 0)


def error_body(error: HttpError) -> Json:
    """Format an error as Ollama does."""
    return {"error": str(error)}
