"""Writes OpenAI's replies, whole or streamed, and its errors."""

import secrets
import time
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from importlib.metadata import version

import msgspec

from corral.apis.common import encoding
from corral.apis.common.encoding import Json
from corral.apis.common.errors import HttpError
from corral.apis.common.stream import ResponseWriter, format_logprobs, timings, warned
from corral.apis.openai.protocol import ChatCompletionRequest, ChoicesRequest
from corral.client.results import Choice, Reply
from corral.core.events import CallDelta, Delta, Done, Dropped, Event, Logprob, Started, Usage

_END = b"data: [DONE]\n\n"


class OpenAIWriter(ResponseWriter):
    """The base of the writers whose reply is a list of choices."""

    id_prefix: str
    whole_object: str
    """The `object` field of a whole reply."""
    chunk_object: str
    """The `object` field of a chunk."""

    def __init__(self, model: str, body: ChoicesRequest) -> None:
        self._body = body
        self._common_fields = {
            "id": self.id_prefix + secrets.token_hex(12),
            "object": self.chunk_object,
            "created": int(time.time()),
            "system_fingerprint": _system_fingerprint(),
            "model": model,
        }
        self._held_back: list[Json] = []
        """The chunk that ended a choice. It waits for the next event, since the last chunk gets the timings."""
        self._dropped: dict[int, Dropped] = {}
        """What each choice's prompt has lost to truncation, until that is reported."""

    @abstractmethod
    def whole_choice(self, choice: Choice) -> Json:
        """Return the entry of `choices` for one choice of a whole reply."""

    @abstractmethod
    def chunk_choices(self, delta: Delta) -> Iterator[Json]:
        """Yield the entries of `choices` for a delta. Each is sent in a chunk of its own."""

    def whole(self, events: Sequence[Event]) -> Json:
        reply = Reply.collect(events)
        self._note_dropped(events[0])
        choices = [self.whole_choice(choice) | self._prompt_fields(choice) for choice in reply.choices]
        body = {
            **self._common_fields,
            "object": self.whole_object,
            "choices": choices,
            "usage": _usage(reply.usage),
        }
        done = events[-1]
        assert isinstance(done, Done)
        return body | {"timings": timings(done)} | warned(reply.warning)

    def chunks(self, delta: Delta) -> list[Json]:
        """Return the chunks for a delta, before they are encoded."""
        choices = list(self.chunk_choices(delta))
        if choices:
            choices[0] |= self._prompt_fields(delta)
        common = self._common_fields | warned(delta.warning) if delta.warning else self._common_fields
        return [{**common, "choices": [choice]} for choice in choices]

    def frame(self, event: Event) -> bytes:
        chunks, self._held_back = self._held_back, []
        self._note_dropped(event)
        if isinstance(event, Delta):
            chunks += self.chunks(event)
            if event.finish_reason:
                self._held_back.append(chunks.pop())
        elif isinstance(event, Done):
            if self._body.stream_options.include_usage:
                chunks.append({**self._common_fields, "choices": [], "usage": _usage(event.usage)})
            chunks[-1] |= {"timings": timings(event)}
            return b"".join(map(encoding.event, chunks)) + _END
        return b"".join(map(encoding.event, chunks))

    def failure(self, error: HttpError) -> bytes:
        return b"".join(map(encoding.event, [*self._held_back, error_body(error)])) + _END

    def _note_dropped(self, event: Event) -> None:
        if isinstance(event, Started):
            self._dropped = dict(event.dropped)

    def _prompt_fields(self, part: Choice | Delta) -> Json:
        """Return the fields about a choice's prompt. In a stream, they are in the choice's first chunk."""
        dropped = self._dropped.pop(part.index, None)
        return self._prompt_logprobs(part) | ({"dropped": msgspec.to_builtins(dropped)} if dropped else {})

    def _prompt_logprobs(self, part: Choice | Delta) -> Json:
        """Return the `prompt_logprobs` field in vLLM's format, since OpenAI has none."""
        if self._body.prompt_logprobs is None or not part.prompt_logprobs:
            return {}
        rows = [
            {
                one.token: {"logprob": one.logprob, "rank": one.rank, "decoded_token": one.text}
                for one in (entry, *entry.top)
            }
            for entry in part.prompt_logprobs[1:]
        ]
        return {"prompt_logprobs": [None, *rows]}


class ChatWriter(OpenAIWriter):
    """Writes a chat completion."""

    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, model: str, body: ChatCompletionRequest) -> None:
        super().__init__(model, body)
        self._wants_logprobs = body.logprobs or body.top_logprobs > 0
        self._uses_functions = bool(body.functions)
        """The request has the older `functions`, so the reply has a `function_call` in place of `tool_calls`."""
        self._role_sent: set[int] = set()
        """The indices of the choices whose opening chunk has been sent."""

    def whole_choice(self, choice: Choice) -> Json:
        message = choice.message
        if choice.tool_calls:
            message["content"] = choice.text or None
            if self._uses_functions:
                message["function_call"] = message.pop("tool_calls")[0]["function"]
        return {
            "index": choice.index,
            "message": message,
            "logprobs": self._logprobs(choice),
            "finish_reason": self._finish_reason(choice),
        }

    def chunk_choices(self, delta: Delta) -> Iterator[Json]:
        choice = {"index": delta.index, "logprobs": None, "finish_reason": None}
        if delta.index not in self._role_sent:
            self._role_sent.add(delta.index)
            yield {**choice, "delta": {"role": "assistant", "content": ""}}
        if delta.text or delta.reasoning or delta.call or delta.logprobs:
            yield {**choice, "delta": self._delta_object(delta), "logprobs": self._logprobs(delta)}
        if delta.finish_reason:
            yield {**choice, "delta": {}, "finish_reason": self._finish_reason(delta)}

    def _delta_object(self, delta: Delta) -> Json:
        if delta.call:
            call = _tool_call_delta(delta.call)
            return {"function_call": call["function"]} if self._uses_functions else {"tool_calls": [call]}
        return {"reasoning_content": delta.reasoning} if delta.reasoning else {"content": delta.text}

    def _finish_reason(self, part: Choice | Delta) -> str | None:
        return (
            "function_call"
            if self._uses_functions and part.finish_reason == "tool_calls"
            else part.finish_reason
        )

    def _logprobs(self, part: Choice | Delta) -> Json | None:
        return {"content": format_logprobs(part.logprobs)} if self._wants_logprobs else None


class CompletionWriter(OpenAIWriter):
    """Writes a text completion."""

    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def __init__(self, model: str, body: ChoicesRequest) -> None:
        super().__init__(model, body)
        self._text_offsets: Counter[int] = Counter()
        """For each choice, the number of characters that its logprobs have covered so far."""

    def whole_choice(self, choice: Choice | Delta) -> Json:
        return {
            "index": choice.index,
            "text": choice.text,
            "logprobs": None if self._body.logprobs is None else self._logprobs(choice),
            "finish_reason": choice.finish_reason,
        }

    def chunk_choices(self, delta: Delta) -> Iterator[Json]:
        yield self.whole_choice(delta)

    def _logprobs(self, part: Choice | Delta) -> Json:
        entries = (part.prompt_logprobs if self._body.echo else ()) + part.logprobs
        offsets = []
        for entry in entries:
            offsets.append(self._text_offsets[part.index])
            self._text_offsets[part.index] += entry.characters
        return {
            "tokens": [entry.text for entry in entries],
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": [
                None if entry.logprob is None else _logprobs_by_text(entry) for entry in entries
            ],
            "text_offset": offsets,
        }


def error_body(error: HttpError) -> Json:
    """Format an error as OpenAI does, with llama-server's fields for the sizes of too long a prompt."""
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    sizes = (
        {"n_prompt_tokens": error.overflow.tokens, "n_ctx": error.overflow.context} if error.overflow else {}
    )
    return {"error": {"message": str(error), "type": kind, "param": None, "code": error.code, **sizes}}


@cache
def _system_fingerprint() -> str:
    """Name the versions that a seed's reply depends on. Like llama-server's, it starts with `b` and the build."""
    return f"b{version('llama-cpp-python')}-corral-{version('corral')}"


def _tool_call_delta(call: CallDelta) -> Json:
    if not call.id:
        return {"index": call.index, "function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return {"index": call.index, "id": call.id, "type": "function", "function": function}


def _logprobs_by_text(entry: Logprob) -> Json:
    """Map the text of a token and of its alternatives to logprobs. Of two with the same text, the likelier stays."""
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
