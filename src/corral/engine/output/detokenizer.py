"""A reply's tokens as the caller gets them: decoded, read, cut at a stop string, and edited."""

import codecs
from collections.abc import Iterable

from msgspec.structs import replace

from corral.core.events import CallDelta, Delta, FinishReason, Logprob
from corral.core.requests import Generate
from corral.engine.output.holdback import HoldbackMatcher
from corral.engine.output.parser import OutputParser, Part, joined
from corral.engine.output.postprocess import PostProcessor


class Detokenizer:
    def __init__(self, index: int, request: Generate, parser: OutputParser, echo: str) -> None:
        options = request.options
        self._index, self.parser = index, parser
        self.prompt_logprobs: list[Logprob] = []
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        """The bytes of a character that the reply ends in stay here, and are dropped."""
        self._stream = StopChecker(options.stop, keep_stop=not options.trim_stop)
        self._edits = PostProcessor(options)
        self._parts: list[Part] = [self._edits.push(echo + options.reply_prefix)]
        self._logprobs: list[Logprob] = []
        self._return_token_ids = request.return_token_ids
        self._tokens: list[int] = []

    @property
    def stop(self) -> str | None:
        return self._stream.stop

    def add(self, piece: bytes, token: int | None = None, logprob: Logprob | None = None) -> None:
        if self._stream.stop:
            return
        if logprob:
            self._logprobs.append(logprob)
        if self._return_token_ids and token is not None:
            self._tokens.append(token)
        if piece:
            self.add_parts(self.parser.push(self._decoder.decode(piece)))

    def close(self) -> None:
        self.add_parts(self.parser.flush())
        self._parts.append(self._edits.push(self._stream.flush(), last=True))

    def add_parts(self, parts: list[Part]) -> None:
        """Stop strings and edits apply to the answer alone, not to a thought or to a call's arguments."""
        for part in parts:
            if self._stream.stop:
                return
            if isinstance(part, str):
                self._parts.append(self._edits.push(self._stream.push(part)))
            else:
                # No answer follows a call, and what the edits hold belongs before it.
                held = self._edits.push(self._stream.flush(), last=isinstance(part, CallDelta))
                self._parts += [held, part]

    def take(
        self, finish_reason: FinishReason | None = None, warning: str | None = None, filled: bool = False
    ) -> list[Delta]:
        """What is new."""
        deltas = [self._delta(part) for part in joined(self._parts)]
        self._parts = []
        if self._logprobs or self.prompt_logprobs:
            first = deltas[0] if deltas else Delta(self._index)
            scores = {"logprobs": tuple(self._logprobs), "prompt_logprobs": tuple(self.prompt_logprobs)}
            deltas[:1] = [replace(first, **scores)]
            self._logprobs, self.prompt_logprobs = [], []
        if finish_reason:
            last = deltas[-1] if deltas else Delta(self._index)
            deltas[-1:] = [
                replace(last, finish_reason=finish_reason, stop=self.stop, warning=warning, filled=filled)
            ]
        if self._tokens and deltas:
            deltas[0], self._tokens = replace(deltas[0], tokens=tuple(self._tokens)), []
        return deltas

    def _delta(self, part: Part) -> Delta:
        if isinstance(part, str):
            return Delta(self._index, part)
        if isinstance(part, CallDelta):
            return Delta(self._index, call=part)
        return Delta(self._index, reasoning=part.text)


class StopChecker:
    """However the text is cut into pieces, the same text comes out."""

    def __init__(self, stops: Iterable[str], *, keep_stop: bool = False) -> None:
        self.stop: str | None = None
        """The stop string that was found."""
        self._stops = [stop for stop in stops if stop]
        self._holdback = HoldbackMatcher(self._stops)
        self._keep_stop = keep_stop
        self._held = ""

    def push(self, piece: str) -> str:
        text = self._held + piece
        # The stop string that is complete first wins, as it would if the text came a character at a time.
        found = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        if found:
            end, start = min(found)
            self.stop, self._held = text[start:end], ""
            return text[: end if self._keep_stop else start]
        safe = self._holdback.partial_start(text)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """What was held back."""
        held, self._held = self._held, ""
        return held
