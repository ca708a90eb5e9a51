"""One reply in the making: it reads logits, and gives back tokens for the planner and text for the caller."""

from corral.core.events import Delta, FinishReason, Logprob
from corral.core.options import Options
from corral.engine.constraint import Constraint
from corral.engine.logprobs import score
from corral.engine.sampling import Sampler
from corral.engine.sequence import Sequence
from corral.engine.text import TextStream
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
        constraint: Constraint | None,
        vocab: Vocab,
        echo: str,
    ) -> None:
        self.sequence = sequence
        self.prompt_length = len(sequence.tokens)
        self.finish_reason: FinishReason | None = None
        self._index = index
        self._options = options
        self._max_tokens = max_tokens
        self._sampler = sampler
        self._constraint = constraint
        self._vocab = vocab
        self._stream = TextStream(options.stop)
        self._text = echo
        self._logprobs: list[Logprob] = []
        self._prompt_logprobs: list[Logprob] = []
        if options.prompt_logprobs is not None:
            sequence.score_from = 0
            self._prompt_logprobs.append(Logprob(sequence.tokens[0], vocab.piece(sequence.tokens[0]), None))

    @property
    def generated(self) -> int:
        return len(self.sequence.tokens) - self.prompt_length

    def read(self, rows: Floats) -> Delta | None:
        """Take the logits of the last tokens that the sequence computed. Gives what is new, if anything is."""
        sequence = self.sequence
        for following, logits in enumerate(rows, sequence.computed - len(rows) + 1):
            if following < self.prompt_length:
                self._prompt_logprobs.append(self._score(logits, following, self._options.prompt_logprobs))
                sequence.score_from = following
            else:
                sequence.score_from = None
                self._generate(logits)
        return self._take_delta() if sequence.score_from is None and len(rows) else None

    def _score(self, logits: Floats, index: int, alternatives: int | None) -> Logprob:
        return score(logits, self.sequence.tokens[index], alternatives or 0, self._vocab)

    def _generate(self, logits: Floats) -> None:
        if self._max_tokens == 0:
            self._finish("length")
            return
        untouched = None if self._options.logprobs is None else logits.copy()
        if self._constraint:
            self._constraint.mask(logits)
        token = self._sampler.pick(logits, self.sequence.tokens, self.prompt_length)
        self._append(token)
        if untouched is not None and token not in self._vocab.ends:
            self._logprobs.append(self._score(untouched, -1, self._options.logprobs))

    def _append(self, token: int) -> None:
        self.sequence.tokens.append(token)
        if token in self._vocab.ends:
            self._finish("stop")
            return
        if self._constraint:
            self._constraint.accept(token)
        if token not in self._vocab.controls or self._vocab.name(token) in self._options.stop:
            self._text += self._stream.push(self._vocab.piece(token))
        if self._stream.stopped or (self._constraint and self._constraint.complete):
            self._finish("stop")
        elif self.generated == self._max_tokens:
            self._finish("length")

    def _finish(self, reason: FinishReason) -> None:
        self._text += self._stream.flush()
        self.finish_reason = reason

    def _take_delta(self) -> Delta | None:
        if not (self._text or self._logprobs or self._prompt_logprobs or self.finish_reason):
            return None
        warning = None
        if self.finish_reason == "length" and self.generated != self._options.max_tokens:
            warning = f"The reply was cut: it filled the context of {len(self.sequence.tokens)} tokens."
        logprobs, prompt_logprobs = tuple(self._logprobs), tuple(self._prompt_logprobs)
        delta = Delta(self._index, self._text, logprobs, prompt_logprobs, self.finish_reason, warning)
        self._text, self._logprobs, self._prompt_logprobs = "", [], []
        return delta
