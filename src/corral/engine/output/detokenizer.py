"""A reply's tokens as the caller gets them: decoded, read, cut at a stop string, and edited."""

import codecs

from msgspec.structs import replace

from corral.core.events import CallDelta, Delta, FinishReason, Logprob
from corral.core.requests import Generate
from corral.engine.output.parser import OutputParser, Part, joined
from corral.engine.output.postprocess import PostProcessor
from corral.engine.output.stop_strings import StopChecker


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
