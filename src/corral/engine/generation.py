"""One request to generate: its checked prompts, as the choices that answer them."""

import secrets

from corral.core.errors import ContextOverflowError, InvalidRequestError
from corral.core.events import Done, Started, Usage
from corral.core.requests import Generate
from corral.engine.choice import Choice
from corral.engine.prompt import Tokenised
from corral.engine.sampling import Sampler
from corral.engine.sequence import Sequence
from corral.engine.tokens import as_tokens
from corral.llama.vocab import Vocab

# Each checkpoint ends a step, so a long history gets one only at message ends this far apart.
_MESSAGE_STOP_SPACING_TOKENS = 256


class Generation:
    """Building one touches nothing that the step loop uses, so it is done on another thread."""

    def __init__(
        self, request: Generate, prompts: list[Tokenised], vocab: Vocab, context: int, checkpointed: bool
    ) -> None:
        options = self._options = request.options
        self._context = context
        vocab.check(options.logit_bias)
        seed = secrets.randbits(64) if options.seed is None else options.seed
        predicted = vocab.encode_continuation(options.prediction) if options.prediction else []
        self.choices: list[Choice] = []
        self.leaders: list[Choice] = []
        """The choices that can start at once."""
        for given, tokenised in zip(request.prompts, prompts, strict=True):
            prompt = tokenised.tokens
            room = self._room_after(prompt)
            stops = _checkpoint_stops(tokenised, vocab) if checkpointed else set()
            echo = (given if isinstance(given, str) else vocab.decode(prompt)) if request.echo else ""
            for stream in range(options.n):
                sequence = Sequence(as_tokens(prompt), request.tenant, options.deterministic, request.lasting)
                sequence.stops |= stops
                sequence.images, sequence.anchor = tokenised.images, tokenised.anchor
                reader = tokenised.new_reader()
                # A constraint decides for itself where the reply may end.
                endless = options.ignore_eos and not reader.constraint
                banned = vocab.suppressed | vocab.ends if endless else vocab.suppressed
                choice = Choice(
                    len(self.choices),
                    sequence,
                    options,
                    max_tokens=room if options.max_tokens is None else min(room, options.max_tokens),
                    sampler=Sampler(options, seed, stream, banned),
                    reader=reader,
                    vocab=vocab,
                    echo=echo,
                    # Behind the prompt's end, so that the reply's very start matches it.
                    prediction=as_tokens(prompt[-4:] + predicted if predicted else ()),
                )
                if stream and options.prompt_logprobs is not None:
                    self.choices[-stream].followers.append(choice)
                else:
                    self.leaders.append(choice)
                self.choices.append(choice)
        self.unfinished = set(self.choices)

    def _room_after(self, prompt: list[int]) -> int:
        if not prompt:
            raise InvalidRequestError("The prompt has no tokens, so there is nothing to continue.")
        room = self._context - len(prompt)
        if room < (self._options.max_tokens != 0):
            raise ContextOverflowError(
                f"This model's maximum context length is {self._context} tokens. However, the prompt has "
                f"{len(prompt)} tokens, which leaves no room for a reply. Shorten it, or raise --context."
            )
        return room

    def started(self) -> Started:
        return Started(sum(choice.prompt_length for choice in self.choices[:: self._options.n]))

    def done(self) -> Done:
        firsts = self.choices[:: self._options.n]
        usage = Usage(
            prompt_tokens=self.started().prompt_tokens,
            cached_tokens=sum(min(choice.sequence.reused or 0, choice.prompt_length) for choice in firsts),
            completion_tokens=sum(choice.generated for choice in self.choices),
            drafted_tokens=sum(choice.sequence.drafted for choice in self.choices),
            accepted_tokens=sum(choice.sequence.accepted for choice in self.choices),
            forced_tokens=sum(choice.forced for choice in self.choices),
            reasoning_tokens=sum(choice.reader.reasoning_tokens for choice in self.choices),
        )
        return Done(usage)


def _checkpoint_stops(prompt: Tokenised, vocab: Vocab) -> set[int]:
    """Where a later request is likely to leave this prompt: after a message, and just before the end."""
    ends = [index + 1 for index, token in enumerate(prompt.tokens[:-1]) if token in vocab.ends]
    stops = ends[:1]
    for end in ends:
        if end - stops[-1] >= _MESSAGE_STOP_SPACING_TOKENS:
            stops.append(end)
    return {*stops, prompt.anchor, prompt.history_length or max(ends, default=0), len(prompt.tokens) - 1}
