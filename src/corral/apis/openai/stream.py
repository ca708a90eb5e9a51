"""A generation's events in OpenAI's shapes, streamed or whole."""

import secrets
import time
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence

from corral.apis.common import encoding
from corral.apis.common.encoding import Json
from corral.apis.common.errors import HttpError
from corral.apis.common.stream import ResponseWriter, scored, timings, warned
from corral.apis.openai.protocol import ChatCompletionRequest, ChoicesRequest
from corral.client.results import Choice, Reply
from corral.core.events import CallDelta, Delta, Done, Event, Logprob, Usage

# MERGED: Errors in OpenAI's shape.


def error_body(error: HttpError) -> Json:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    return {"error": {"message": str(error), "type": kind, "param": None, "code": error.code}}


_END = b"data: [DONE]\n\n"


class OpenAIWriter(ResponseWriter):
    """Writes the reply to one request."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, model: str, body: ChoicesRequest) -> None:
        self._body = body
        self._head = {
            "id": self.id_prefix + secrets.token_hex(12),
            "object": self.chunk_object,
            "created": int(time.time()),
            "model": model,
        }
        self._closing: list[Json] = []
        """The chunk that ended a choice. It waits for the next event, since the very last has the timings."""

    @abstractmethod
    def _whole_choice(self, choice: Choice) -> Json: ...

    @abstractmethod
    def _chunk_choices(self, delta: Delta) -> Iterator[Json]: ...

    def whole(self, events: Sequence[Event]) -> Json:
        reply = Reply.collect(events)
        choices = [self._whole_choice(choice) | self._prompt_logprobs(choice) for choice in reply.choices]
        body = {**self._head, "object": self.whole_object, "choices": choices, "usage": _usage(reply.usage)}
        done = events[-1]
        assert isinstance(done, Done)
        return body | {"timings": timings(done)} | warned(reply.warning)

    def chunks(self, delta: Delta) -> list[Json]:
        choices = list(self._chunk_choices(delta))
        if choices:
            choices[0] |= self._prompt_logprobs(delta)
        head = self._head | warned(delta.warning) if delta.warning else self._head
        return [{**head, "choices": [choice]} for choice in choices]

    def frame(self, event: Event) -> bytes:
        chunks, self._closing = self._closing, []
        if isinstance(event, Delta):
            chunks += self.chunks(event)
            if event.finish_reason:
                self._closing.append(chunks.pop())
        elif isinstance(event, Done):
            if self._body.stream_options.include_usage:
                chunks.append({**self._head, "choices": [], "usage": _usage(event.usage)})
            chunks[-1] |= {"timings": timings(event)}
        return b"".join(map(encoding.event, chunks)) + _END * isinstance(event, Done)

    def failure(self, error: HttpError) -> bytes:
        return b"".join(map(encoding.event, [*self._closing, error_body(error)])) + _END

    def _prompt_logprobs(self, part: Choice | Delta) -> Json:
        """In vLLM's shape, since OpenAI has none."""
        if self._body.prompt_logprobs is None or not part.prompt_logprobs:
            return {}
        rows = [
            {
                one.token: {"logprob": one.logprob, "rank": one.rank, "decoded_token": one.text}
                for one in (e, *e.top)
            }
            for e in part.prompt_logprobs[1:]
        ]
        return {"prompt_logprobs": [None, *rows]}


class ChatWriter(OpenAIWriter):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, model: str, body: ChatCompletionRequest) -> None:
        super().__init__(model, body)
        self._scored = body.logprobs or body.top_logprobs > 0
        self._older_form = bool(body.functions)
        self._opened: set[int] = set()

    def _whole_choice(self, choice: Choice) -> Json:
        message = choice.message
        if choice.tool_calls:
            message["content"] = choice.text or None
            if self._older_form:
                message["function_call"] = message.pop("tool_calls")[0]["function"]
        return {
            "index": choice.index,
            "message": message,
            "logprobs": self._logprobs(choice),
            "finish_reason": self._finish_reason(choice),
        }

    def _chunk_choices(self, delta: Delta) -> Iterator[Json]:
        choice = {"index": delta.index, "logprobs": None, "finish_reason": None}
        if delta.index not in self._opened:
            self._opened.add(delta.index)
            yield {**choice, "delta": {"role": "assistant", "content": ""}}
        if delta.text or delta.reasoning or delta.call or delta.logprobs:
            yield {**choice, "delta": self._change(delta), "logprobs": self._logprobs(delta)}
        if delta.finish_reason:
            yield {**choice, "delta": {}, "finish_reason": self._finish_reason(delta)}

    def _change(self, delta: Delta) -> Json:
        if delta.call:
            call = _call(delta.call)
            return {"function_call": call["function"]} if self._older_form else {"tool_calls": [call]}
        return {"reasoning_content": delta.reasoning} if delta.reasoning else {"content": delta.text}

    def _finish_reason(self, part: Choice | Delta) -> str | None:
        return (
            "function_call" if self._older_form and part.finish_reason == "tool_calls" else part.finish_reason
        )

    def _logprobs(self, part: Choice | Delta) -> Json | None:
        return {"content": scored(part.logprobs)} if self._scored else None


class CompletionWriter(OpenAIWriter):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def __init__(self, model: str, body: ChoicesRequest) -> None:
        super().__init__(model, body)
        self._offsets: Counter[int] = Counter()

    def _whole_choice(self, choice: Choice | Delta) -> Json:
        return {
            "index": choice.index,
            "text": choice.text,
            "logprobs": None if self._body.logprobs is None else self._logprobs(choice),
            "finish_reason": choice.finish_reason,
        }

    def _chunk_choices(self, delta: Delta) -> Iterator[Json]:
        yield self._whole_choice(delta)

    def _logprobs(self, part: Choice | Delta) -> Json:
        entries = (part.prompt_logprobs if self._body.echo else ()) + part.logprobs
        offsets = []
        for entry in entries:
            offsets.append(self._offsets[part.index])
            self._offsets[part.index] += entry.characters
        return {
            "tokens": [entry.text for entry in entries],
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": [None if entry.logprob is None else _by_text(entry) for entry in entries],
            "text_offset": offsets,
        }


def _call(call: CallDelta) -> Json:
    if not call.id:
        return {"index": call.index, "function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return {"index": call.index, "id": call.id, "type": "function", "function": function}


def _by_text(entry: Logprob) -> Json:
    """The alternatives and the token itself. Of two that print alike, the likelier."""
    logprobs: Json = {}
    for one in (*entry.top, entry):
        logprobs.setdefault(one.text, one.logprob)
    return logprobs


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.total_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {
            "reasoning_tokens": usage.reasoning_tokens,
            "accepted_prediction_tokens": usage.accepted_tokens,
            "rejected_prediction_tokens": usage.drafted_tokens - usage.accepted_tokens,
            "forced_tokens": usage.forced_tokens,
        },
    }
