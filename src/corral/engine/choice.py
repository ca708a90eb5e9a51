"""One reply in the making: it reads logits, and gives back tokens for the planner and text for the caller."""

import codecs

from msgspec.structs import replace

from corral.core.events import CallDelta, Delta, FinishReason, Logprob
from corral.core.options import Options
from corral.engine.constraint import Constraint
from corral.engine.logprobs import score
from corral.engine.reader import Part, Reader, joined
from corral.engine.sampling import Sampler
from corral.engine.sequence import Sequence
from corral.engine.text import TextStream
from corral.engine.tokens import Tokens
from corral.llama.context import Floats
from corral.llama.vocab import Vocab


class Choice:
    def __init__(
        self,
        index: int,
        sequence: Sequence,
        options: Options,
        *,
        max_tokens: int,
        sampler: Sampler,
        reader: Reader,
        vocab: Vocab,
        echo: str,
        prediction: Tokens,
    ) -> None:
        self.sequence = sequence
        self.options = options
        self.sampler = sampler
        self.reader = reader
        self.prediction = prediction
        self.prompt_length = len(sequence.tokens)
        self.generated = 0
        self.forced = 0
        self.last_forced: int | None = None
        """The index of the latest dictated token."""
        self.followers: list[Choice] = []
        """Choices of the same prompt that start once this one has scored it."""
        self.finish_reason: FinishReason | None = None
        self._index = index
        self._max_tokens = max_tokens
        sequence.max_length = self.prompt_length + max_tokens
        self._vocab = vocab
        self._stream = TextStream(options.stop)
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        """The bytes of a character that the reply ends in stay here, and are dropped."""
        self._parts: list[Part] = [echo]
        self._logprobs: list[Logprob] = []
        self._prompt_logprobs: list[Logprob] = []
        if options.prompt_logprobs is not None:
            sequence.score_from = 0
            self._prompt_logprobs.append(Logprob(sequence.tokens[0], vocab.piece(sequence.tokens[0]), None))
        # The dictated opening is computed with the prompt, and told once that is done.
        sequence.tokens.extend(self._dictated()[: max(max_tokens - 1, 0)])

    @property
    def constraint(self) -> Constraint | None:
        return self.reader.constraint

    @property
    def room(self) -> int:
        return self._max_tokens - self.generated

    def read(self, rows: Floats) -> list[Delta]:
        """Take the logits of the last tokens that the sequence computed. Gives what is new."""
        sequence, known = self.sequence, self.sequence.tokens
        assert sequence.lane
        for index, logits in enumerate(rows, sequence.computed - len(rows)):
            # Past a wrong draft token, the logits are another text's.
            if self.finish_reason or sequence.lane.tokens[index] != known[index]:
                break
            if index + 1 < self.prompt_length:
                alternatives = self.options.prompt_logprobs or 0
                self._prompt_logprobs.append(score(logits, known[index + 1], alternatives, self._vocab))
                sequence.score_from = index + 1
            elif index + 1 == len(known):
                sequence.score_from, sequence.streaming = None, True
                self._generate(logits)
        if not sequence.streaming:
            return []
        for follower in self.followers:
            follower.sequence.score_from, follower._prompt_logprobs = None, self._prompt_logprobs
        return self._take_deltas()

    def _generate(self, logits: Floats) -> None:
        tokens = self.sequence.tokens
        self._tell_dictated()
        if self.finish_reason:
            return
        if not self.room:
            self._finish("length")
            return
        untouched = None if self.options.logprobs is None else logits.copy()
        self.reader.mask(logits)
        token = self.sampler.pick(logits, tokens, self.prompt_length)
        token = self.constraint.healed(token) if self.constraint else token
        if untouched is not None and token not in self._vocab.ends:
            self._logprobs.append(score(untouched, token, self.options.logprobs or 0, self._vocab))
        tokens.append(token)
        self._tell(token)
        # Dictated text may lead the reader on to another constraint, which dictates more.
        while not self.finish_reason and (dictated := self._dictated()):
            tokens.extend(dictated)
            self._tell_dictated()

    def _dictated(self) -> list[int]:
        """Tokens that need no logits. Where log-probabilities are wanted, the mask forces them one by one."""
        return self.constraint.dictated() if self.constraint and self.options.logprobs is None else []

    def _tell_dictated(self) -> None:
        for token in self.sequence.tokens[self.prompt_length + self.generated :]:
            if not self.finish_reason:
                self.forced, self.last_forced = self.forced + 1, self.prompt_length + self.generated
                self._tell(token)

    def _tell(self, token: int) -> None:
        self.generated += 1
        if token in self._vocab.ends:
            self._finish("stop")
            return
        if self.constraint:
            self.constraint.accept(token)
        vocab = self._vocab
        if (
            token not in vocab.controls
            or token in self.reader.markers
            or vocab.name(token) in self.options.stop
        ):
            self._add(self.reader.push(self._decoder.decode(vocab.piece(token))))
        if self._stream.stop or (self.constraint and self.constraint.complete):
            self._finish("stop")
        elif not self.room:
            self._finish("length")

    def _add(self, parts: list[Part]) -> None:
        """Stop strings apply to the answer alone: one in a thought or in a call's arguments ends nothing."""
        for part in parts:
            if self._stream.stop:
                return
            self._parts += (
                [self._stream.push(part)] if isinstance(part, str) else [self._stream.flush(), part]
            )

    def _finish(self, reason: FinishReason) -> None:
        self._add(self.reader.flush())
        self._parts.append(self._stream.flush())
        called = reason == "stop" and self.reader.called and not self._stream.stop
        self.finish_reason = "tool_calls" if called else reason

    def _take_deltas(self) -> list[Delta]:
        deltas = [self._delta(part) for part in joined(self._parts)]
        self._parts = []
        if self._logprobs or self._prompt_logprobs:
            first = deltas[0] if deltas else Delta(self._index)
            scores = {"logprobs": tuple(self._logprobs), "prompt_logprobs": tuple(self._prompt_logprobs)}
            deltas[:1] = [replace(first, **scores)]
            self._logprobs, self._prompt_logprobs = [], []
        if self.finish_reason:
            last = deltas[-1] if deltas else Delta(self._index)
            deltas[-1:] = [
                replace(
                    last, finish_reason=self.finish_reason, stop=self._stream.stop, warning=self._warning()
                )
            ]
        return deltas

    def _delta(self, part: Part) -> Delta:
        if isinstance(part, str):
            return Delta(self._index, part)
        if isinstance(part, CallDelta):
            return Delta(self._index, call=part)
        return Delta(self._index, reasoning=part.text)

    def _warning(self) -> str | None:
        if self.finish_reason == "length" and self.generated != self.options.max_tokens:
            return (
                f"The reply was cut: it filled the context of {self.prompt_length + self.generated} tokens."
            )
        if self._stream.stop and self.constraint and not self.constraint.satisfied:
            return "The reply was cut: a stop string came before its constraint was satisfied."
        return self.reader.warning
