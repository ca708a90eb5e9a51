"""One reply in the making: it reads logits, and gives back tokens for the planner and text for the caller."""

from dataclasses import dataclass

from corral.config.options import Options
from corral.core.events import Delta, FinishReason, Logprob
from corral.core.types import Floats
from corral.core.vocab import Vocab
from corral.engine.output.detokenizer import Detokenizer
from corral.engine.sampling import Sampler
from corral.engine.sampling.banned_strings import BannedStrings, Pick
from corral.engine.sampling.cfg import Guidance
from corral.engine.sampling.logprobs import score
from corral.engine.sequence import Sequence
from corral.engine.structured_output.constraint import Constraint
from corral.engine.tokens import Tokens


@dataclass(eq=False)
class CompletionState:
    sequence: Sequence
    options: Options
    vocab: Vocab
    max_tokens: int
    sampler: Sampler
    detokenizer: Detokenizer
    prediction: Tokens
    guidance: Guidance | None
    bans: BannedStrings | None
    prompt_warning: str | None

    def __post_init__(self) -> None:
        sequence = self.sequence
        self.sequences = [sequence, self.guidance.sequence] if self.guidance else [sequence]
        self.parser = self.detokenizer.parser
        self.prompt_length = len(sequence.tokens)
        self.generated = 0
        self.forced = 0
        self.last_forced: int | None = None
        """The index of the latest dictated token."""
        self.followers: list[CompletionState] = []
        """Choices of the same prompt that start once this one has scored it."""
        self.finish_reason: FinishReason | None = None
        self.rewound = False
        """Its sequences were cut, and the planner has yet to hear of it."""
        for one in self.sequences:
            one.max_length = len(one.tokens) + self.max_tokens
        if self.options.prompt_logprobs is not None:
            sequence.score_from, first = 0, sequence.tokens[0]
            self.detokenizer.prompt_logprobs.append(Logprob(first, self.vocab.piece(first), None))
        # The dictated opening is computed with the prompt, and told once that is done.
        sequence.tokens.extend(self._dictated()[: max(self.max_tokens - 1, 0)])
        if self.guidance:
            self.guidance.follow(sequence.tokens[self.prompt_length :])

    @property
    def constraint(self) -> Constraint | None:
        return self.parser.constraint

    @property
    def room(self) -> int:
        return self.max_tokens - self.generated

    @property
    def prompt_work(self) -> int:
        """The tokens of its prompt that it has computed, and not found."""
        sequence = self.sequence
        reached = (
            self.prompt_length
            if sequence.prefill_done
            else min(sequence.num_computed_tokens, self.prompt_length)
        )
        return max(reached - (sequence.num_cached_tokens or 0), 0)

    def read(self, sequence: Sequence, rows: Floats) -> list[Delta]:
        """Take the logits of the last tokens that one of its sequences computed. Gives what is new."""
        known = sequence.tokens
        assert sequence.slot
        for index, logits in enumerate(rows, sequence.num_computed_tokens - len(rows)):
            # Past a wrong draft token or a rewind, the logits are another text's.
            if self.finish_reason or index >= len(known) or sequence.slot.tokens[index] != known[index]:
                break
            if sequence.score_from is not None and index + 1 < self.prompt_length:
                alternatives = self.options.prompt_logprobs or 0
                self.detokenizer.prompt_logprobs.append(
                    score(logits, known[index + 1], alternatives, self.vocab)
                )
                sequence.score_from = index + 1
            elif index + 1 == len(known):
                sequence.score_from, sequence.prefill_done = None, True
                if not self.guidance:
                    self._generate(logits, logits)
                elif pair := self.guidance.pair(sequence, logits):
                    self._generate(*pair)
                    self.guidance.follow(self.sequence.tokens[self.prompt_length :])
        if not self.sequence.prefill_done:
            return []
        for follower in self.followers:
            follower.sequence.score_from = None
            follower.detokenizer.prompt_logprobs = self.detokenizer.prompt_logprobs
        if not self.finish_reason:
            return self.detokenizer.take()
        warning = " ".join(filter(None, [self.prompt_warning, self._warning()]))
        return self.detokenizer.take(self.finish_reason, warning or None, self._filled)

    def _generate(self, own: Floats, logits: Floats) -> None:
        """Pick by `logits`, and score by the model's `own`."""
        tokens = self.sequence.tokens
        self._take_dictated()
        if self.finish_reason:
            return
        if not self.room:
            self._finish("length")
            return
        untouched = None if self.options.logprobs is None else own.copy()
        token, logprob = self._pick(logits), None
        if untouched is not None and not self._ends_reply(token):
            logprob = score(untouched, token, self.options.logprobs or 0, self.vocab)
        tokens.append(token)
        self._take(token, logprob)
        # Dictated text may lead the reader on to another constraint, which dictates more.
        while not self.finish_reason and (dictated := self._dictated()):
            tokens.extend(dictated)
            self._take_dictated()

    def _pick(self, logits: Floats) -> int:
        self.parser.mask(logits)
        constraint = self.constraint
        # A constraint decides for itself where the reply may end.
        if self.generated < self.options.min_tokens and not constraint:
            logits[[*self.vocab.ends, *self.options.stop_token_ids]] = float("-inf")
        if self.bans:
            self.bans.mask(logits)
        token = self.sampler.pick(logits, self.sequence.tokens, self.prompt_length)
        # Healing could bring back the token that a ban has just taken away.
        return constraint.heal_token(token) if constraint and not self.bans else token

    def _dictated(self) -> list[int]:
        """Tokens that need no logits. To be scored or screened, they are forced one by one by the mask instead."""
        if self.constraint and self.options.logprobs is None and not self.bans:
            return self.constraint.forced_tokens()
        return []

    def _take_dictated(self) -> None:
        for token in self.sequence.tokens[self.prompt_length + self.generated :]:
            if not self.finish_reason:
                self.forced, self.last_forced = self.forced + 1, self.prompt_length + self.generated
                self._take(token)

    def _ends_reply(self, token: int) -> bool:
        if token in self.options.stop_token_ids and not self.constraint:
            return True
        return token in self.vocab.ends and not (self.options.bypass_eos and not self.constraint)

    def _take(self, token: int, logprob: Logprob | None = None) -> None:
        self.generated += 1
        ends, detokenizer = self._ends_reply(token), self.detokenizer
        if self.constraint and not ends:
            self.constraint.accept(token)
        is_trimmed = ends and self.options.trim_stop and token in self.options.stop_token_ids
        piece = b"" if is_trimmed else self._piece(token)
        if not self.bans:
            detokenizer.add(piece, token, logprob)
        elif count := self.bans.hold(Pick(piece, token, logprob)):
            self._rewind(count, accepted=count - ends)
            return
        else:
            self._add(self.bans.release())
        if ends or detokenizer.stop or (self.constraint and self.constraint.complete):
            self._finish("stop")
        elif not self.room:
            self._finish("length")

    def _piece(self, token: int) -> bytes:
        """What a token adds to the text."""
        vocab, options = self.vocab, self.options
        if options.render_special or not (token in vocab.controls or token in vocab.ends):
            return vocab.piece(token)
        wanted = token in self.parser.markers or vocab.name(token) in options.stop
        return vocab.piece(token) if wanted and (options.bypass_eos or token not in vocab.ends) else b""

    def _add(self, picks: list[Pick]) -> None:
        for pick in picks:
            self.detokenizer.add(*pick)

    def _rewind(self, count: int, accepted: int) -> None:
        del self.sequence.tokens[-count:]
        self.generated -= count
        self.rewound = True
        if self.constraint:
            self.constraint.rollback(accepted)

    def _finish(self, reason: FinishReason) -> None:
        if self.bans:
            self._add(self.bans.release(everything=True))
        self.detokenizer.close()
        if self.detokenizer.stop:
            self.finish_reason = "stop"
        else:
            self.finish_reason = "tool_calls" if reason == "stop" and self.parser.called else reason

    @property
    def _filled(self) -> bool:
        return self.finish_reason == "length" and self.generated != self.options.max_tokens

    def _warning(self) -> str | None:
        if self._filled:
            longest = max(sequence.max_length for sequence in self.sequences)
            return f"The reply was cut: it filled the context of {longest} tokens."
        if self.detokenizer.stop and self.constraint and not self.constraint.satisfied:
            return "The reply was cut: a stop string came before its constraint was satisfied."
        return self.parser.warning
