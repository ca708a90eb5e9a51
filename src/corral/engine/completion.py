"""The state of one reply while it is generated: logits go in, and tokens and deltas come out.

Invariants between steps:
- `sequence.tokens` is the prompt followed by the reply. The reply's first `generated` tokens have been processed;
  any after them are forced tokens that are computed with the prompt, and processed when the prefill ends.
- With guidance, the negative sequence ends in the same reply tokens as the main one.
- Of a `Sequence`, this module writes only `tokens`, `prefill_done`, `score_from` and `max_length`.
"""

from collections.abc import Generator, Iterable
from dataclasses import dataclass
from typing import Any

from corral.config.options import Options
from corral.core.events import Delta, FinishReason, Logprob, join_warnings
from corral.core.sampling import Pick, RowParams, SamplingKernel
from corral.core.types import Floats
from corral.core.vocab import Vocab
from corral.engine.output.detokenizer import Detokenizer
from corral.engine.sampling.banned_strings import BannedStrings, SampledToken
from corral.engine.sampling.cfg import Guidance
from corral.engine.sampling.logprobs import as_logprob, compute_logprob
from corral.engine.sampling.sampler import Sampler
from corral.engine.scoring import EndingScorer
from corral.engine.sequence import Sequence
from corral.engine.structured_output.constraint import Constraint
from corral.engine.tokens import Tokens

Sampling = Generator[tuple[SamplingKernel, RowParams, Floats], Pick, None]
"""Work that pauses for each token that it wants from the kernel, so that many completions' rows share one call."""


@dataclass(eq=False, kw_only=True)
class CompletionState:
    """One choice of a request. It samples each token, appends it to its sequence, and decides when to finish."""

    sequence: Sequence
    options: Options
    vocab: Vocab
    max_tokens: int
    """The request's `max_tokens`, or less if the context has no room for that many."""
    sampler: Sampler
    detokenizer: Detokenizer
    prediction: Tokens
    """The tokens of the `prediction` option, in which speculative decoding looks for drafts."""
    guidance: Guidance | None
    banned_strings: BannedStrings | None
    prompt_warning: str | None
    """The warning that the prompt was truncated."""
    scorer: EndingScorer | None = None

    def __post_init__(self) -> None:
        sequence = self.sequence
        self.sequences = [sequence, self.guidance.sequence] if self.guidance else [sequence]
        self.parser = self.detokenizer.parser
        self.prompt_length = len(sequence.tokens)
        self.generated = 0
        """The number of tokens in the reply so far."""
        self.forced = 0
        """How many of the reply's tokens were forced by a constraint."""
        self.last_forced: int | None = None
        """The index in the sequence of the latest forced token."""
        self.followers: list[CompletionState] = []
        """The choices of the same prompt that start once this one has computed the prompt's logprobs."""
        self.finish_reason: FinishReason | None = None
        self.rewound = False
        """Whether a banned string has shortened the sequences, and the scheduler has yet to be told."""
        self.failure: Exception | None = None
        """An error from the middle of a step, when no request can be dropped. It fails the request after the step."""
        self._prepared: RowParams | None = None
        # A token needs logits to be scored, and a ban must be able to resample it. The mask then forces each one.
        self._jumps_forward = self.options.logprobs is None and not self.banned_strings
        for one in self.sequences:
            one.max_length = len(one.tokens) + self.max_tokens
        if self.options.prompt_logprobs is not None:
            sequence.score_from, first = 0, sequence.tokens[0]
            self.detokenizer.prompt_logprobs.append(Logprob(first, self.vocab.piece(first), None))
        # Forced tokens at the start of the reply are computed with the prompt, and sent after the prefill.
        sequence.tokens.extend(self._forced_tokens()[: max(self.max_tokens - 1, 0)])
        if self.guidance:
            self.guidance.follow(sequence.tokens[self.prompt_length :])

    @property
    def constraint(self) -> Constraint | None:
        """The constraint on the next token. A chat's parser changes it from one part of the reply to the next."""
        return self.parser.constraint

    @property
    def remaining_tokens(self) -> int:
        """The number of tokens that the reply may still add."""
        return self.max_tokens - self.generated

    @property
    def is_midway(self) -> bool:
        """Whether the reply has begun and goes on, so that neither its caller nor a follower waits for a delta."""
        return self.generated > 1 and not (self.finish_reason or self.followers)

    @property
    def num_prefilled_tokens(self) -> int:
        """The number of prompt tokens that were computed so far, and not taken from the prefix cache."""
        sequence, reached = self.sequence, self.prompt_length
        if not sequence.prefill_done:
            reached = min(sequence.num_computed_tokens, reached)
        return max(reached - (sequence.num_cached_tokens or 0), 0)

    def prepare(self) -> None:
        """Begin to sample the next token, if the step that is being computed gives its logits."""
        tokens = self.sequence.tokens
        is_due = self.sequence.num_computed_tokens >= len(tokens) == self.prompt_length + self.generated
        if is_due and self.remaining_tokens and not self.guidance:
            try:
                self._prepared = self.sampler.prepare(tokens, self.prompt_length)
            except Exception as error:
                self.failure = error

    def process_logits(self, sequence: Sequence, rows: Floats) -> Sampling:
        """Process the logits of the last tokens that one of the sequences computed. `process_step` runs this.

        Several rows come from a prompt that is being scored, or from draft tokens that are being verified.
        """
        tokens = sequence.tokens
        assert sequence.slot
        for index, logits in enumerate(rows, sequence.num_computed_tokens - len(rows)):
            # After a rejected draft token or a rewind, the remaining rows belong to another text.
            if self.finish_reason or index >= len(tokens) or sequence.slot.tokens[index] != tokens[index]:
                break
            if self.scorer:
                self.scorer.read(tokens, index, logits)
            wants_logprobs = sequence.score_from is not None and self.options.prompt_logprobs is not None
            if wants_logprobs and index + 1 < self.prompt_length:
                logprob = compute_logprob(
                    logits, tokens[index + 1], self.options.prompt_logprobs or 0, self.vocab
                )
                self.detokenizer.prompt_logprobs.append(logprob)
                sequence.score_from = index + 1
            elif index + 1 == len(tokens):
                sequence.score_from, sequence.prefill_done = None, True
                if not self.guidance:
                    yield from self._generate(logits, logits)
                elif pair := self.guidance.pair(sequence, logits):
                    yield from self._generate(*pair)
                    self.guidance.follow(self.sequence.tokens[self.prompt_length :])

    def take_deltas(self) -> list[Delta]:
        """Return the deltas since the last call."""
        if not self.sequence.prefill_done:
            return []
        for follower in self.followers:
            follower.sequence.score_from = None
            follower.detokenizer.prompt_logprobs = self.detokenizer.prompt_logprobs
        if not self.finish_reason:
            return self.detokenizer.take()
        warning = join_warnings(self.prompt_warning, self._reply_warning())
        return self.detokenizer.take(self.finish_reason, warning, self._filled_context)

    def take_late_deltas(self) -> list[Delta]:
        """Return the deltas of an earlier step. An error becomes the `failure`."""
        try:
            return self.take_deltas()
        except Exception as error:
            self.failure = error
            return []

    def _generate(self, model_logits: Floats, logits: Floats) -> Sampling:
        """Sample a token from `logits`, and append it and the forced tokens that follow it.

        Logprobs come from `model_logits`, which differ from `logits` only under guidance.
        """
        tokens = self.sequence.tokens
        if len(tokens) > self.prompt_length + self.generated:
            self._process_forced_tokens()
        if self.finish_reason:
            return
        if not self.remaining_tokens:
            self._finish("length")
            return
        params, self._prepared = self._prepared or self.sampler.prepare(tokens, self.prompt_length), None
        # With guidance there is no pause, in which the other sequence's logits would find the reply a token behind.
        if self.sampler.kernel and not self.guidance:
            pick = yield self.sampler.kernel, params, logits
        else:
            pick = self.sampler.pick(params, logits, tokens, self.prompt_length)
        token, logprob = self.sampler.token_of(pick), None
        # Token healing could bring back the token that a ban has just taken away.
        if (constraint := self.constraint) and not self.banned_strings:
            token = constraint.heal_token(token)
        if self.options.logprobs is not None and not self._ends_reply(token):
            if pick.scores and token == pick.token and logits is model_logits:
                logprob = as_logprob(token, pick.scores, self.vocab)
            else:
                logprob = compute_logprob(model_logits, token, self.options.logprobs, self.vocab)
        tokens.append(token)
        self._process_token(token, logprob)
        # Forced text may lead the parser on to another constraint, which forces more.
        while not self.finish_reason and (forced := self._forced_tokens()):
            tokens.extend(forced)
            self._process_forced_tokens()

    def _forced_tokens(self) -> list[int]:
        """Return the tokens that the constraint forces next, which need no logits (jump-forward decoding)."""
        constraint = self.constraint
        return constraint.forced_tokens() if constraint and self._jumps_forward else []

    def _process_forced_tokens(self) -> None:
        for token in self.sequence.tokens[self.prompt_length + self.generated :]:
            if not self.finish_reason:
                self.forced, self.last_forced = self.forced + 1, self.prompt_length + self.generated
                self._process_token(token)

    def _process_token(self, token: int, logprob: Logprob | None = None) -> None:
        """Pass the reply's next token to the constraint and the detokenizer, and check the stop conditions."""
        self.generated += 1
        ends, detokenizer = self._ends_reply(token), self.detokenizer
        if self.constraint and not ends:
            self.constraint.accept(token)
        is_trimmed = ends and self.options.trim_stop and token in self.options.stop_token_ids
        piece = b"" if is_trimmed else self._piece(token)
        if not self.banned_strings:
            detokenizer.add(piece, token, logprob)
        elif count := self.banned_strings.hold(SampledToken(piece, token, logprob)):
            self._rewind(count, accepted=count - 1 if ends else count)
            return
        else:
            self._detokenize(self.banned_strings.release())
        if ends or detokenizer.stop or (self.constraint and self.constraint.complete):
            self._finish("stop")
        elif not self.remaining_tokens:
            self._finish("length")

    def _ends_reply(self, token: int) -> bool:
        is_end = token in self.vocab.ends
        # A constraint decides for itself where the reply may end.
        if self.constraint:
            return is_end
        return token in self.options.stop_token_ids or (is_end and not self.options.bypass_eos)

    def _piece(self, token: int) -> bytes:
        """Return the bytes that a token adds to the text.

        Without `render_special`, a control token adds its name only if the parser or a stop string looks for it.
        """
        vocab, options = self.vocab, self.options
        if options.render_special or not (token in vocab.controls or token in vocab.ends):
            return vocab.piece(token)
        wanted = token in self.parser.markers or vocab.name(token) in options.stop
        return vocab.piece(token) if wanted and (options.bypass_eos or token not in vocab.ends) else b""

    def _detokenize(self, released: list[SampledToken]) -> None:
        for piece, token, logprob in released:
            self.detokenizer.add(piece, token, logprob)

    def _rewind(self, count: int, accepted: int) -> None:
        """Remove the reply's last `count` tokens, of which the constraint has accepted `accepted`."""
        del self.sequence.tokens[-count:]
        self.generated -= count
        self.rewound = True
        if self.constraint:
            self.constraint.rollback(accepted)

    def _finish(self, reason: FinishReason) -> None:
        if self.banned_strings:
            self._detokenize(self.banned_strings.release(everything=True))
        self.detokenizer.close()
        if self.detokenizer.stop:
            self.finish_reason = "stop"
        else:
            self.finish_reason = "tool_calls" if reason == "stop" and self.parser.called else reason

    @property
    def _filled_context(self) -> bool:
        """Whether the context length, and not `max_tokens`, ended the reply."""
        return self.finish_reason == "length" and self.generated != self.options.max_tokens

    def _reply_warning(self) -> str | None:
        if self._filled_context:
            longest = max(sequence.max_length for sequence in self.sequences)
            return f"The reply was cut: it filled the context of {longest} tokens."
        if self.detokenizer.stop and self.constraint and not self.constraint.satisfied:
            return "The reply was cut: a stop string came before its constraint was satisfied."
        trims_json = self.options.json_schema is not None and self.options.trim_stop
        if trims_json and (self.detokenizer.stop or "").strip():
            return "The reply was cut: a stop string took the end of its JSON."
        return self.parser.warning


def process_step(batch: Iterable[tuple[CompletionState, Sequence, Floats]]) -> None:
    """Process each sequence's rows of a step's logits. An error becomes its completion's `failure`.

    One call of the kernel picks every completion's first token, the next call those after an accepted draft token,
    and so on. No row after a rejected draft token is sampled.
    """
    paused = [(one, one.process_logits(sequence, rows)) for one, sequence, rows in batch if not one.failure]
    picks: list[Any] = [None] * len(paused)
    while paused:
        resumed, paused, wanted = zip(paused, picks, strict=True), [], []
        for (completion, work), pick in resumed:
            try:
                wanted.append(work.send(pick))
                paused.append((completion, work))
            except StopIteration:
                pass
            except Exception as error:
                completion.failure = error
        if wanted:
            kernels, params, logits = zip(*wanted, strict=True)
            picks = kernels[0](params, logits)
