"""One request to generate. The backend's text goes through the same transcript as a local model's."""

import secrets
import time
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any

from corral.backends.external import convert
from corral.backends.external.calls import Calls, UnstreamedError
from corral.backends.external.prompts import PromptConverter
from corral.backends.external.protocol import messages
from corral.core.errors import InvalidRequestError
from corral.core.events import CallDelta, Done, Event, FinishReason, Started, Timings, Usage
from corral.core.requests import Chat, Generate
from corral.engine.output.detokenizer import Detokenizer
from corral.engine.output.parser import OutputParser, Part, Reasoning

_UNCOUNTED = "The backend counts no tokens, so usage is 0, and max_tokens may have cut the reply."
_OWN_WINDOW = "The backend keeps to its own context, and not to max_context_length."
_NO_CALL = "tool_choice demands a call, but the backend reported none."


class Prediction:
    def __init__(self, request: Generate, prompts: PromptConverter, repeated: Any) -> None:
        """`repeated` has the fields that every request carries."""
        self._request, options = request, request.options
        self._echoes = options.echo
        self._messages = [
            _merged(repeated, prompt, convert.sampling(options, stream))
            for prompt in map(prompts.fields, request.prompts)
            for stream in range(options.n)
        ]
        if self._echoes and any(message.UseTokenizerTemplate for message in self._messages):
            raise InvalidRequestError("echo needs a chat_template, since this backend renders the prompt.")
        self._prompt_tokens = [0] * len(request.prompts)
        self._tokens = [0] * len(self._messages)
        self._first_piece_at = 0.0

    def started(self) -> Started:
        """No token of a prompt is known here."""
        texts = tuple(message.Prompt for message in self._messages[:: self._request.options.n])
        return Started(0, tuple([] for _ in texts), texts) if self._request.tells_tokens else Started()

    def __call__(self, calls: Calls) -> Iterator[Event]:
        started_at = time.perf_counter()
        for index, message in enumerate(self._messages):
            yield from self._choice(index, message, calls)
        first_at = self._first_piece_at or started_at
        usage = Usage(prompt_tokens=sum(self._prompt_tokens), completion_tokens=sum(self._tokens))
        yield Done(usage, timings=Timings(0, first_at - started_at, time.perf_counter() - first_at))

    def _choice(self, index: int, message: Any, calls: Calls) -> Iterator[Event]:
        transcript = Detokenizer(index, self._request, OutputParser(), message.Prompt if self._echoes else "")
        called = False
        with closing(self._replies(message, calls)) as replies:
            for reply in replies:
                self._count(index, reply)
                if message.Tools and reply.chat_deltas:
                    transcript.add_parts(parts := _parts(reply.chat_deltas))
                    called = any(isinstance(part, CallDelta) for part in parts)
                else:
                    transcript.add(reply.message)
                if transcript.stop:
                    break
                yield from transcript.take()
        transcript.close()
        reason = self._finish_reason(self._tokens[index], bool(transcript.stop), called)
        warnings = self._warnings(index, bool(transcript.stop), called)
        yield from transcript.take(reason, " ".join(warnings) or None)

    def _replies(self, message: Any, calls: Calls) -> Generator[Any]:
        if self._request.options.max_tokens == 0:  # To a backend, that means no limit.
            return
        # Backends stream calls in different ways, but agree on a whole reply.
        if not message.Tools:
            try:
                yield from calls.stream(message)
                return
            except UnstreamedError:
                pass
        yield calls.unary("Predict", message)

    def _count(self, index: int, reply: Any) -> None:
        """A count is the total so far, and any piece may leave it out."""
        self._first_piece_at = self._first_piece_at or time.perf_counter()
        prompt = index // self._request.options.n
        self._prompt_tokens[prompt] = max(self._prompt_tokens[prompt], reply.prompt_tokens)
        self._tokens[index] = max(self._tokens[index], reply.tokens)

    def _finish_reason(self, tokens: int, stopped: bool, called: bool) -> FinishReason:
        """The protocol has none."""
        limit = self._request.options.max_tokens
        if called:
            return "tool_calls"
        return "stop" if stopped or limit is None or tokens < limit else "length"

    def _warnings(self, index: int, stopped: bool, called: bool) -> Iterator[str]:
        options = self._request.options
        prompt = self._request.prompts[index // options.n]
        if options.max_tokens and not (self._tokens[index] or stopped or called):
            yield _UNCOUNTED
        if options.max_context_length:
            yield _OWN_WINDOW
        if isinstance(prompt, Chat) and prompt.options.must_call and not called:
            yield _NO_CALL


def _merged(*parts: Any) -> Any:
    whole = messages.PredictOptions()
    for part in parts:
        whole.MergeFrom(part)
    return whole


def _parts(deltas: Any) -> list[Part]:
    """The backend's own reading of its reply, with each call's pieces joined."""
    pieces: dict[int, list[Any]] = {}
    for call in (call for delta in deltas for call in delta.tool_calls):
        pieces.setdefault(call.index, []).append(call)
    thought = "".join(delta.reasoning_content for delta in deltas)
    parts: list[Part] = [Reasoning(thought)] if thought else []
    parts.append("".join(delta.content for delta in deltas))
    for index, call in enumerate(pieces.values()):
        arguments = "".join(piece.arguments for piece in call) or "{}"
        parts.append(CallDelta(index, arguments, call[0].id or f"call_{secrets.token_hex(12)}", call[0].name))
    return parts
