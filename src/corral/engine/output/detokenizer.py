"""Turns a reply's tokens into deltas: incremental UTF-8 decoding, parsing, stop strings and post-processing."""

import codecs
from collections.abc import Iterable
from functools import lru_cache

from msgspec.structs import replace

from corral.core.events import CallDelta, Delta, FinishReason, Logprob
from corral.core.requests import Generate
from corral.engine.output.holdback import HoldbackMatcher
from corral.engine.output.parser import OutputParser, Part, merge_parts
from corral.engine.output.postprocess import PostProcessor


class Detokenizer:
    """Collects one reply's output between steps. `add` takes each token, and `take` returns the new deltas.

    Unless a token's text can stop the reply or change its constraint, that text is made only when it is taken.
    """

    def __init__(self, index: int, request: Generate, parser: OutputParser, echo: str) -> None:
        options = request.options
        self._index, self.parser = index, parser
        self.prompt_logprobs: list[Logprob] = []
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        """If the reply ends inside a character, that character's bytes stay in the decoder and are dropped."""
        self._stop_checker = StopChecker(options.stop, keep_stop=not options.trim_stop)
        self._postprocessor = PostProcessor(options)
        self._parts: list[Part] = [self._postprocessor.push(echo + options.reply_prefix)]
        self._logprobs: list[Logprob] = []
        self._return_token_ids = request.return_token_ids
        self._tokens: list[int] = []
        self._unparsed: list[bytes] = []
        self._parses_at_once = bool(options.stop) or parser.steers

    @property
    def stop(self) -> str | None:
        """The stop string that has ended the reply, if one has."""
        return self._stop_checker.stop

    def add(self, piece: bytes, token: int | None = None, logprob: Logprob | None = None) -> None:
        """Add the bytes of one token. Everything after a stop string is ignored."""
        if self._stop_checker.stop:
            return
        if logprob:
            self._logprobs.append(logprob)
        if self._return_token_ids and token is not None:
            self._tokens.append(token)
        if piece:
            self._unparsed.append(piece)
            if self._parses_at_once:
                self._parse()

    def _parse(self) -> None:
        pieces, self._unparsed = self._unparsed, []
        for piece in pieces:
            self.add_parts(self.parser.push(self._decoder.decode(piece)))

    def close(self) -> None:
        """End the reply, and release all text that was held back."""
        self._parse()
        self.add_parts(self.parser.flush())
        self._parts.append(self._postprocessor.push(self._stop_checker.flush(), last=True))

    def add_parts(self, parts: list[Part]) -> None:
        """Add parsed output. Stop strings and post-processing apply to the answer, not to reasoning or tool calls."""
        for part in parts:
            if self._stop_checker.stop:
                return
            if isinstance(part, str):
                self._parts.append(self._postprocessor.push(self._stop_checker.push(part)))
            else:
                # Text that is held back belongs before this part. No answer follows a tool call.
                held = self._postprocessor.push(self._stop_checker.flush(), last=isinstance(part, CallDelta))
                self._parts += [held, part]

    def take(
        self, finish_reason: FinishReason | None = None, warning: str | None = None, filled: bool = False
    ) -> list[Delta]:
        """Return the deltas since the last call. With a `finish_reason`, the last one ends the choice.

        `filled` says that the reply ended because it filled the context.
        """
        self._parse()
        deltas = [self._delta(part) for part in merge_parts(self._parts)]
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


@lru_cache(maxsize=4)  # The choices of a request share these.
def _stops_and_matcher(stops: tuple[str, ...]) -> tuple[list[str], HoldbackMatcher]:
    return [stop for stop in stops if stop], HoldbackMatcher(stops)


class StopChecker:
    """Ends a text at its first stop string, and holds back any end of it that may begin one.

    However the text is split into pieces, the same text comes out.
    """

    def __init__(self, stops: Iterable[str], *, keep_stop: bool = False) -> None:
        self.stop: str | None = None
        """The stop string that was found."""
        self._stops, self._holdback = _stops_and_matcher(tuple(stops))
        self._keep_stop = keep_stop
        self._held = ""

    def push(self, piece: str) -> str:
        """Add a piece, and return the text that is now safe to send."""
        if not self._stops:
            return piece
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
        """Release and return the text that was held back."""
        held, self._held = self._held, ""
        return held
