"""One request to generate: its checked prompts, as the choices that answer them."""

import secrets
import time
from collections import defaultdict

from corral.core.errors import ContextOverflowError, InvalidRequestError
from corral.core.events import CacheDivergence, Done, Started, Timings, Usage
from corral.core.requests import Generate, MultimodalPrompt, Prompt
from corral.core.vocab import Vocab
from corral.engine.completion import CompletionState
from corral.engine.output.detokenizer import Detokenizer
from corral.engine.output.parser import OutputParser
from corral.engine.prompt import TokenizedPrompt
from corral.engine.sampling import Sampler
from corral.engine.sampling.banned_strings import BannedStrings, Phrases
from corral.engine.sampling.cfg import Guidance, negative_opening
from corral.engine.sampling.logits_processors import Breakers
from corral.engine.sequence import Sequence
from corral.engine.structured_output.constraint import Constraint
from corral.engine.tokens import as_tokens
from corral.engine.truncation import SmartContext, Truncator, opening_length

# MERGED: What a model's requests leave for later ones, beside the cache. One tenant never sees another's.


class SessionState:
    def __init__(self) -> None:
        self.stories: defaultdict[str, SmartContext] = defaultdict(SmartContext)
        self._grammars: dict[str, tuple[str, Constraint | None]] = {}

    def leave_grammar(self, tenant: str, grammar: str, unfinished: Constraint | None) -> None:
        self._grammars[tenant] = grammar, unfinished

    def resume_grammar(self, tenant: str, grammar: str) -> Constraint | None:
        last, unfinished = self._grammars.get(tenant, ("", None))
        return unfinished.copy() if unfinished and last == grammar else None


# MERGED: Times one request's wait, prompt and reply. It is told nothing once the reply has begun.


class RequestTimer:
    def __init__(self) -> None:
        self.replying = False
        self._queued_at = time.perf_counter()
        self._started_at: float | None = None
        self._prompted_at = self._queued_at

    def after_step(self, started_at: float, *, replying: bool) -> None:
        """Of a step that computed some of the request's prompt."""
        self._started_at = self._started_at or started_at
        self._prompted_at, self.replying = time.perf_counter(), replying

    def timings(self) -> Timings:
        started_at = self._started_at or self._queued_at
        return Timings(
            started_at - self._queued_at,
            self._prompted_at - started_at,
            time.perf_counter() - self._prompted_at,
        )


# Each checkpoint ends a step, so a long history gets one only at message ends this far apart.
_MESSAGE_STOP_SPACING_TOKENS = 256
# Any other prompt has a frame, which a cut between tokens would break.
_RAW = (str, list, MultimodalPrompt)


class RequestState:
    """Building one touches nothing that the step loop uses, so it is done on another thread."""

    def __init__(
        self,
        request: Generate,
        prompts: list[TokenizedPrompt],
        vocab: Vocab,
        context: int,
        checkpointed: bool,
        history: SessionState | None = None,
        adapters: tuple[float, ...] = (),
    ) -> None:
        options = self._options = request.options
        self._request, self._vocab, self._checkpointed = request, vocab, checkpointed
        self._tenant = request.tenant
        self._history, self._adapters = history or SessionState(), adapters
        self._apart = "" if request.use_prefix_cache else f"\0{secrets.token_hex(16)}"
        self._context = min(context, options.max_context_length or context)
        vocab.check([*options.logit_bias, *options.custom_token_bans, *options.stop_token_ids])
        self._seed = secrets.randbits(64) if options.seed is None else options.seed
        self._predicted = vocab.encode_continuation(options.prediction) if options.prediction else []
        self._breakers = Breakers(options.dry_sequence_breakers, vocab) if options.dry_multiplier else None
        self._phrases = Phrases(options.banned_strings, vocab) if any(options.banned_strings) else None
        self._negative = negative_opening(options, vocab) if options.guided else []
        self.choices: list[CompletionState] = []
        self.leaders: list[CompletionState] = []
        """The choices that can start at once."""
        for given, tokenised in zip(request.prompts, prompts, strict=True):
            self._check(given, tokenised)
            prompt, warning = self._fit(given, tokenised)
            echo = self._echo(given, prompt)
            for stream in range(options.n):
                choice = self._choice(prompt, stream, echo, warning)
                if stream and options.prompt_logprobs is not None:
                    self.choices[-stream].followers.append(choice)
                else:
                    self.leaders.append(choice)
                self.choices.append(choice)
        self.unfinished = set(self.choices)
        self.timer = RequestTimer()

    def _check(self, given: Prompt, prompt: TokenizedPrompt) -> None:
        options = self._options
        if not prompt.tokens:
            raise InvalidRequestError("The prompt has no tokens, so there is nothing to continue.")
        if prompt.tokens[-1] < 0:
            raise InvalidRequestError("The prompt ends in an image. Put some text after it.")
        if prompt.images and options.prompt_logprobs is not None:
            raise InvalidRequestError("prompt_logprobs cannot score a prompt with images; leave it out.")
        if prompt.images and self._repeats_prompt:
            raise InvalidRequestError("KoboldCpp's negative_prompt cannot go with images; leave one out.")
        if options.guided and options.deterministic:
            raise InvalidRequestError("negative_prompt needs two sequences, so it cannot be deterministic.")
        if options.memory and not isinstance(given, _RAW):
            raise InvalidRequestError("memory is for raw prompts. In a conversation, use a system message.")

    @property
    def _repeats_prompt(self) -> bool:
        """The whole prompt follows the negative one."""
        return bool(self._negative) and self._options.formulas == "koboldcpp"

    def _fit(self, given: Prompt, prompt: TokenizedPrompt) -> tuple[TokenizedPrompt, str | None]:
        options = self._options
        window = self._context - self._repeats_prompt * len(self._negative)
        remembers = options.smart_context and not options.deterministic
        trimmer = Truncator(
            options, self._vocab, window, self._history.stories[self._tenant] if remembers else None
        )
        if isinstance(given, _RAW):
            fitted = trimmer.text(prompt := trimmer.with_memory(prompt))
        else:
            fitted = trimmer.conversation(prompt)
        warning = (
            f"The prompt was cut from {len(prompt.tokens)} to {len(fitted.tokens)} tokens, "
            f"for a context of {self._context}."
        )
        return fitted, warning if len(fitted.tokens) < len(prompt.tokens) else None

    def _echo(self, given: Prompt, prompt: TokenizedPrompt) -> str:
        if not self._options.echo:
            return ""
        vocab, tokens = self._vocab, [token for token in prompt.tokens if token >= 0]
        if isinstance(given, list):
            return vocab.decode(tokens)
        unopened = tokens[opening_length(tokens, vocab) :]
        # Unless a template, memory or a cut changed it: decoding does not always give the very text back.
        if isinstance(given, str) and vocab.encode(given, parse_special=True) in (tokens, unopened):
            return given
        return vocab.decode(unopened)

    def _choice(
        self, prompt: TokenizedPrompt, stream: int, echo: str, warning: str | None
    ) -> CompletionState:
        options, vocab = self._options, self._vocab
        sequence = self._sequence(prompt, _checkpoint_stops(prompt, vocab) if self._checkpointed else set())
        repeated = prompt.tokens[opening_length(prompt.tokens, vocab) :] if self._repeats_prompt else []
        negative = self._negative + repeated
        room = min(self._room_after(prompt.tokens, "prompt"), self._room_after(negative, "negative prompt"))
        parser = self._parser(prompt)
        # A constraint decides for itself where the reply may end.
        endless = options.ignore_eos and not parser.constraint
        banned = vocab.suppressed | vocab.ends if endless else vocab.suppressed
        return CompletionState(
            sequence,
            options,
            vocab,
            max_tokens=room if options.max_tokens is None else min(room, options.max_tokens),
            sampler=Sampler(options, self._seed, stream, banned, self._breakers),
            detokenizer=Detokenizer(len(self.choices), self._request, parser, echo),
            # Behind the prompt's end, so that the reply's very start matches it.
            prediction=as_tokens(prompt.tokens[-4:] + self._predicted if self._predicted else ()),
            guidance=Guidance(self._sequence(TokenizedPrompt(negative), set()), options)
            if negative
            else None,
            bans=BannedStrings(self._phrases, parser.markers) if self._phrases else None,
            prompt_warning=warning,
        )

    def _sequence(self, prompt: TokenizedPrompt, chunk_boundaries: set[int]) -> Sequence:
        request = self._request
        cache_salt = f"{request.cache_salt}\0{self._adapters}" if self._adapters else request.cache_salt
        cache_salt += self._apart
        return Sequence(
            tokens=as_tokens(prompt.tokens),
            cache_salt=cache_salt,
            exclusive=self._options.deterministic,
            offloadable=request.offloadable,
            adapters=self._adapters,
            tenant=self._tenant,
            chunk_boundaries=chunk_boundaries,
            images=prompt.images,
            last_user_boundary=prompt.last_user_boundary,
        )

    def _parser(self, prompt: TokenizedPrompt) -> OutputParser:
        options, parser = self._options, prompt.new_parser()
        resumes = options.grammar if options.grammar_retain_state else None
        if parser.steers and (self._phrases or resumes):
            name = "banned_strings" if self._phrases else "grammar_retain_state"
            raise InvalidRequestError(
                f"{name} cannot go with tools, a reasoning budget, or a constraint that follows thinking. "
                "Leave one out."
            )
        if resumes:
            parser.constraint = self._history.resume_grammar(self._tenant, resumes) or parser.constraint
        return parser

    def _room_after(self, tokens: list[int], name: str) -> int:
        room = self._context - len(tokens)
        if room < (self._options.max_tokens != 0):
            limit = "max_context_length" if self._context == self._options.max_context_length else "--context"
            raise ContextOverflowError(
                f"This model's maximum context length is {self._context} tokens. However, the {name} has "
                f"{len(tokens)} tokens, which leaves no room for a reply. Shorten it, or raise {limit}.",
                len(tokens),
                self._context,
            )
        return room

    def started(self) -> Started:
        firsts = self.choices[:: self._options.n]
        told = firsts if self._request.return_token_ids else []
        prompts = tuple(choice.sequence.tokens[: choice.prompt_length].tolist() for choice in told)
        texts = tuple(self._vocab.decode([token for token in prompt if token >= 0]) for prompt in prompts)
        cuts = {index: cut for index, choice in enumerate(self.choices) if (cut := choice.prompt_warning)}
        return Started(sum(choice.prompt_length for choice in firsts), prompts, texts, cuts)

    def done(self) -> Done:
        firsts, grammar = self.choices[:: self._options.n], self._options.grammar
        if grammar and (last := firsts[0].constraint) and not firsts[0].parser.steers:
            unfinished = firsts[0].finish_reason == "length" or not last.satisfied
            self._history.leave_grammar(self._tenant, grammar, last if unfinished else None)
        return self._summary(cancelled=False)

    def cancelled(self) -> Done:
        """Make the last event of a request that was cancelled, with its usage so far."""
        return self._summary(cancelled=True)

    def _summary(self, *, cancelled: bool) -> Done:
        firsts = self.choices[:: self._options.n]
        usage = Usage(
            prompt_tokens=sum(choice.prompt_length for choice in firsts),
            cached_tokens=sum(
                min(choice.sequence.num_cached_tokens or 0, choice.prompt_length) for choice in firsts
            ),
            completion_tokens=sum(choice.generated for choice in self.choices),
            drafted_tokens=sum(choice.sequence.drafted for choice in self.choices),
            accepted_tokens=sum(choice.sequence.accepted for choice in self.choices),
            forced_tokens=sum(choice.forced for choice in self.choices),
            reasoning_tokens=sum(choice.parser.reasoning_tokens for choice in self.choices),
        )
        return Done(usage, timings=self.timer.timings(), departure=self._departure(), cancelled=cancelled)

    def _departure(self) -> CacheDivergence | None:
        """The first prompt's, unless a tier below the pool took it further."""
        first = self.choices[0]
        fork, prompt = first.sequence.divergence, first.sequence.tokens
        if fork and (first.sequence.num_cached_tokens or 0) <= fork.shared < first.prompt_length:
            return fork.told(prompt[: first.prompt_length], self._vocab)
        return None


def _checkpoint_stops(prompt: TokenizedPrompt, vocab: Vocab) -> set[int]:
    """Where a later request is likely to leave this prompt: after a message, and just before the end."""
    ends = [index + 1 for index, token in enumerate(prompt.tokens[:-1]) if token in vocab.ends]
    stops = ends[:1]
    for end in ends:
        if end - stops[-1] >= _MESSAGE_STOP_SPACING_TOKENS:
            stops.append(end)
    return {
        *stops,
        prompt.last_user_boundary,
        prompt.history_length or max(ends, default=0),
        len(prompt.tokens) - 1,
    }
