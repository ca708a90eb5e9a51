"""The state of one generation request: it checks and truncates the prompts, and builds a choice for each reply.

The engine core steps the choices. The request's first and last events, with its usage and timings, are made here.
"""

import secrets
from collections import defaultdict

from msgspec.structs import replace

from corral.config.options import Options
from corral.core.cancellation import check_cancelled
from corral.core.errors import ContextOverflowError, InvalidRequestError
from corral.core.events import CacheDivergence, Done, Dropped, Started, Usage, join_warnings
from corral.core.requests import RAW_PROMPTS, Generate, Prompt
from corral.core.sampling import SamplingKernel
from corral.core.vocab import Vocab
from corral.engine import long_texts
from corral.engine.completion import CompletionState
from corral.engine.output.detokenizer import Detokenizer
from corral.engine.output.parser import OutputParser
from corral.engine.prompt import TokenizedPrompt
from corral.engine.sampling.banned_strings import BannedPhrases, BannedStrings
from corral.engine.sampling.cfg import Guidance, tokenize_negative_prompt
from corral.engine.sampling.logits_processors import SequenceBreakers
from corral.engine.sampling.sampler import ReplyMasks, Sampler
from corral.engine.scoring import EndingScorer
from corral.engine.sequence import Sequence
from corral.engine.structured_output.constraint import Constraint
from corral.engine.timer import RequestTimer
from corral.engine.tokens import Tokens, as_tokens
from corral.engine.truncation import SmartContext, Truncator, bos_length, dropped_part

# Each checkpoint ends a step, so a long conversation gets one only at message ends that are this far apart.
_CHECKPOINT_SPACING_TOKENS = 256
# This many of the prompt's last tokens go before a prediction, so that the reply's very start finds a match in it.
_PREDICTION_LEAD_TOKENS = 4
# Each choice holds its own copy of its prompt and of some options. This allows 128 choices of 256K tokens.
_MOST_COPIED_TOKENS = 2**25


class SessionState:
    """What a model's requests leave for later requests, apart from the KV cache. Each tenant sees only its own."""

    def __init__(self) -> None:
        self.smart_contexts: defaultdict[str, SmartContext] = defaultdict(SmartContext)
        """Each tenant's recent truncations, for `smart_context`."""
        self._grammars: dict[str, tuple[str, Constraint | None]] = {}

    def save_grammar(self, tenant: str, grammar: str, unfinished: Constraint | None) -> None:
        """Record the tenant's last grammar, with its state if the reply was cut short."""
        self._grammars[tenant] = grammar, unfinished

    def resume_grammar(self, tenant: str, grammar: str) -> Constraint | None:
        """Return the saved state for `grammar_retain_state`, if the tenant's last grammar was this one."""
        last, unfinished = self._grammars.get(tenant, ("", None))
        return unfinished.copy() if unfinished and last == grammar else None


class RequestState:
    """One generation request, with `n` choices for each of its prompts.

    The constructor runs beside the step loop, on another thread, and shares only `session` with it. It raises if the
    request is invalid or too long for `context_length`.
    """

    def __init__(
        self,
        request: Generate,
        prompts: list[TokenizedPrompt],
        vocab: Vocab,
        *,
        context_length: int,
        checkpointed: bool,
        session: SessionState | None = None,
        adapters: tuple[float, ...] = (),
        kernel: SamplingKernel | None = None,
    ) -> None:
        self._scorer = EndingScorer(prompts) if request.score_endings else None
        if self._scorer:
            prompts = self._scorer.branches
            request = replace(request, prompts=request.prompts[: len(prompts)], options=Options(max_tokens=0))
        options = self._options = request.options.with_token_ids(vocab.encode)
        self._request, self._vocab, self._checkpointed = request, vocab, checkpointed
        self._session, self._adapters = session or SessionState(), adapters
        self._kernel = kernel
        self._cache_salt = _cache_salt(request, adapters)
        self._context_length = min(context_length, options.max_context_length or context_length)
        vocab.check([*map(int, options.logit_bias), *options.custom_token_bans, *options.stop_token_ids])
        self._seed = secrets.randbits(64) if options.seed is None else options.seed
        self._prediction = _prediction_tokens(options.prediction, prompts, vocab, self._context_length)
        self._copied_tokens, self._option_tokens = 0, _size_in_tokens(options)
        self._breakers = (
            SequenceBreakers(options.dry_sequence_breakers, vocab) if options.dry_multiplier else None
        )
        self._phrases = BannedPhrases(options.banned_strings, vocab) if any(options.banned_strings) else None
        self._negative = tokenize_negative_prompt(options, vocab) if options.guided else []
        self._negative_repeats_prompt = (
            bool(self._negative) and options.formula_rules.negative_prompt_repeats_prompt
        )
        self.completions: list[CompletionState] = []
        self.leaders: list[CompletionState] = []
        """The choices that can start at once. The others wait for a leader to compute their prompt's logprobs."""
        self._dropped: dict[int, Dropped] = {}
        for given, tokenized in zip(request.prompts, prompts, strict=True):
            self._check(given, tokenized)
            prompt, warning = self._truncate(given, tokenized)
            warning = join_warnings(tokenized.warning, warning)
            if dropped := dropped_part(given, prompt, vocab):
                self._dropped |= {len(self.completions) + index: dropped for index in range(options.n)}
            echo = self._echo_text(given, prompt, is_cut=bool(dropped))
            group = [self._add_choice(prompt, index, echo, warning) for index in range(options.n)]
            if options.prompt_logprobs is None:
                self.leaders += group
            else:
                self.leaders.append(group[0])
                group[0].followers = group[1:]
        if self._scorer:
            self._score_branches(self._scorer)
        self.unfinished = set(self.completions)
        self.timer = RequestTimer()

    def started(self) -> Started:
        """Make the request's first event."""
        firsts = self._first_choices
        reported = firsts if self._request.return_token_ids else []
        prompts = tuple(choice.sequence.tokens[: choice.prompt_length].tolist() for choice in reported)
        texts = tuple(self._vocab.decode([token for token in prompt if token >= 0]) for prompt in prompts)
        cuts = {index: cut for index, choice in enumerate(self.completions) if (cut := choice.prompt_warning)}
        return Started(sum(choice.prompt_length for choice in firsts), prompts, texts, cuts, self._dropped)

    def done(self) -> Done:
        """Make the last event of a request that finished, and save its grammar's state for a later request."""
        first, grammar = self.completions[0], self._options.grammar
        if grammar and (constraint := first.constraint) and not first.parser.steers:
            unfinished = first.finish_reason == "length" or not constraint.satisfied
            self._session.save_grammar(self._request.tenant, grammar, constraint if unfinished else None)
        return replace(self._summary(cancelled=False), scores=self._scorer.scores() if self._scorer else ())

    def cancelled(self) -> Done:
        """Make the last event of a request that was cancelled, with its usage so far."""
        return self._summary(cancelled=True)

    def _score_branches(self, scorer: EndingScorer) -> None:
        """Send each choice's logits to the scorer. The first choice computes the stem, and the others fork from it."""
        for choice in self.completions:
            choice.scorer, choice.sequence.score_from = scorer, scorer.stem_length
            choice.sequence.chunk_boundaries.clear()  # No conversation will come back to these messages.
        first = self.completions[0].sequence
        first.score_from = scorer.stem_length - 1
        if self._checkpointed and len(self.completions) > 1:
            first.chunk_boundaries.add(scorer.stem_length)

    def _check(self, given: Prompt, prompt: TokenizedPrompt) -> None:
        options = self._options
        if not prompt.tokens:
            raise InvalidRequestError("The prompt has no tokens, so there is nothing to continue.")
        if prompt.tokens[-1] < 0:
            raise InvalidRequestError("The prompt ends in an image. Put some text after it.")
        if prompt.images and options.prompt_logprobs is not None:
            raise InvalidRequestError("prompt_logprobs cannot score a prompt with images; leave it out.")
        if prompt.images and self._negative_repeats_prompt:
            raise InvalidRequestError("KoboldCpp's negative_prompt cannot go with images; leave one out.")
        if options.guided and options.deterministic:
            raise InvalidRequestError("negative_prompt needs two sequences, so it cannot be deterministic.")
        if options.memory and not isinstance(given, RAW_PROMPTS):
            raise InvalidRequestError("memory is for raw prompts. In a conversation, use a system message.")

    def _truncate(self, given: Prompt, prompt: TokenizedPrompt) -> tuple[TokenizedPrompt, str | None]:
        """Return the prompt as the model gets it, and a warning if it lost tokens."""
        options, context_length, smart_context = self._options, self._context_length, None
        if self._negative_repeats_prompt:
            context_length -= len(self._negative)
        if options.smart_context and not options.deterministic:
            smart_context = self._session.smart_contexts[self._request.tenant]
        truncator = Truncator(options, self._vocab, context_length, smart_context)
        if isinstance(given, RAW_PROMPTS):
            prompt = truncator.add_memory(prompt)
            truncated = truncator.truncate_raw(prompt)
        else:
            truncated = truncator.truncate_conversation(prompt)
        if len(truncated.tokens) >= len(prompt.tokens):
            return truncated, None
        return truncated, (
            f"The prompt was cut from {len(prompt.tokens)} to {len(truncated.tokens)} tokens, "
            f"for a context of {self._context_length}."
        )

    def _echo_text(self, given: Prompt, prompt: TokenizedPrompt, *, is_cut: bool) -> str:
        """Return the text that `echo` puts before the reply."""
        if not self._options.echo:
            return ""
        vocab, tokens = self._vocab, [token for token in prompt.tokens if token >= 0]
        if isinstance(given, list):
            return vocab.decode(tokens)
        without_bos = tokens[bos_length(tokens, vocab) :]
        # Decoding does not always give the exact text back. So the caller's own text is echoed, unless a template,
        # `memory` or truncation has changed the prompt.
        if (
            isinstance(given, str)
            and not is_cut
            and vocab.encode(given, parse_special=True) in (tokens, without_bos)
        ):
            return given
        return vocab.decode(without_bos)

    def _add_choice(
        self, prompt: TokenizedPrompt, index: int, echo: str, warning: str | None
    ) -> CompletionState:
        """Build the `index`-th of a prompt's `n` choices, and append it to `completions`."""
        check_cancelled()
        options, vocab = self._options, self._vocab
        negative = self._negative
        if self._negative_repeats_prompt:
            negative = negative + prompt.tokens[bos_length(prompt.tokens, vocab) :]
        room = min(self._room_after(prompt.tokens, "prompt"), self._room_after(negative, "negative prompt"))
        self._count_copy(self._option_tokens + len(negative) + (len(prompt.tokens) if index else 0))
        parser = self._new_parser(prompt)
        # A constraint decides for itself where the reply may end.
        bans_eos = options.ignore_eos and not parser.constraint
        banned_strings = BannedStrings(self._phrases, parser.markers) if self._phrases else None
        sampler = Sampler(
            options,
            self._seed,
            choice_index=index,
            banned=vocab.suppressed | vocab.ends if bans_eos else vocab.suppressed,
            breakers=self._breakers,
            masks=ReplyMasks(parser, vocab.ends, banned_strings),
            kernel=self._kernel,
        )
        boundaries = _checkpoint_boundaries(prompt, vocab) if self._checkpointed else set()
        guidance = (
            Guidance(self._new_sequence(TokenizedPrompt(negative), set()), options) if negative else None
        )
        choice = CompletionState(
            sequence=self._new_sequence(prompt, boundaries),
            options=options,
            vocab=vocab,
            max_tokens=room if options.max_tokens is None else min(room, options.max_tokens),
            sampler=sampler,
            detokenizer=Detokenizer(len(self.completions), self._request, parser, echo),
            prediction=self._prediction,
            guidance=guidance,
            banned_strings=banned_strings,
            prompt_warning=warning,
        )
        self.completions.append(choice)
        return choice

    def _count_copy(self, tokens: int) -> None:
        self._copied_tokens += tokens
        if self._copied_tokens > _MOST_COPIED_TOKENS:
            raise InvalidRequestError(
                "The request is too large for so many choices, each of which needs its own copy of the prompt, "
                "the biases and the constraint. Lower n, or send fewer prompts at once."
            )

    def _new_sequence(self, prompt: TokenizedPrompt, chunk_boundaries: set[int]) -> Sequence:
        return Sequence(
            tokens=as_tokens(prompt.tokens),
            cache_salt=self._cache_salt,
            exclusive=self._options.deterministic,
            offloadable=self._request.offloadable,
            adapters=self._adapters,
            tenant=self._request.tenant,
            chunk_boundaries=chunk_boundaries,
            images=prompt.images,
            last_user_boundary=prompt.last_user_boundary,
        )

    def _new_parser(self, prompt: TokenizedPrompt) -> OutputParser:
        options, parser = self._options, prompt.new_parser()
        retained = options.grammar if options.grammar_retain_state else None
        if parser.steers and (self._phrases or retained):
            name = "banned_strings" if self._phrases else "grammar_retain_state"
            raise InvalidRequestError(
                f"{name} cannot go with tools, a reasoning budget, or a constraint that follows thinking. "
                "Leave one out."
            )
        if retained:
            parser.constraint = (
                self._session.resume_grammar(self._request.tenant, retained) or parser.constraint
            )
        return parser

    def _room_after(self, tokens: list[int], name: str) -> int:
        """Return how many reply tokens the context has room for after `tokens`. Raise if that is too few."""
        context_length = self._context_length
        room, needed = context_length - len(tokens), 0 if self._options.max_tokens == 0 else 1
        if room < needed:
            limit = (
                "max_context_length" if context_length == self._options.max_context_length else "--context"
            )
            raise ContextOverflowError(
                f"This model's maximum context length is {context_length} tokens. However, the {name} has "
                f"{len(tokens)} tokens, which leaves no room for a reply. Shorten it, or raise {limit}.",
                len(tokens),
                context_length,
            )
        return room

    @property
    def _first_choices(self) -> list[CompletionState]:
        """The first choice of each prompt. Usage counts a prompt once, however many choices it has."""
        return self.completions[:: self._options.n]

    def _summary(self, *, cancelled: bool) -> Done:
        firsts = self._first_choices
        usage = Usage(
            prompt_tokens=sum(choice.prompt_length for choice in firsts),
            cached_tokens=sum(
                min(choice.sequence.num_cached_tokens or 0, choice.prompt_length) for choice in firsts
            ),
            completion_tokens=sum(choice.generated for choice in self.completions),
            drafted_tokens=sum(choice.sequence.drafted for choice in self.completions),
            accepted_tokens=sum(choice.sequence.accepted for choice in self.completions),
            forced_tokens=sum(choice.forced for choice in self.completions),
            reasoning_tokens=sum(choice.parser.reasoning_tokens for choice in self.completions),
        )
        return Done(usage, timings=self.timer.timings(), departure=self._divergence(), cancelled=cancelled)

    def _divergence(self) -> CacheDivergence | None:
        """Return where the first prompt left the nearest cached prefix, unless offloaded KV covered more of it."""
        first = self.completions[0]
        divergence, tokens = first.sequence.divergence, first.sequence.tokens
        if divergence and (first.sequence.num_cached_tokens or 0) <= divergence.shared < first.prompt_length:
            return divergence.describe(tokens[: first.prompt_length], self._vocab)
        return None


def _size_in_tokens(options: Options) -> int:
    """Return how many tokens take about as much memory as one choice's copy of the biases and the constraint."""
    constraint = options.json_schema or options.grammar or options.regex or options.choices or ""
    return 3 * (len(options.logit_bias) + len(options.custom_token_bans)) + len(str(constraint)) // 4


def _prediction_tokens(
    text: str | None, prompts: list[TokenizedPrompt], vocab: Vocab, context_length: int
) -> Tokens:
    """Tokenize a prediction, once for all the choices of a request. No reply can reach its part past the context."""
    if not text:
        return as_tokens()
    text = long_texts.head(text, vocab, context_length)
    return as_tokens(prompts[0].tokens[-_PREDICTION_LEAD_TOKENS:] + vocab.encode_continuation(text))


def _cache_salt(request: Generate, adapters: tuple[float, ...]) -> str:
    """Return the request's salt, extended by its adapter scales, and made unique if it must not share any KV."""
    salt = f"{request.cache_salt}\0{adapters}" if adapters else request.cache_salt
    return salt if request.use_prefix_cache else f"{salt}\0{secrets.token_hex(16)}"


def _checkpoint_boundaries(prompt: TokenizedPrompt, vocab: Vocab) -> set[int]:
    """Return where a later request is likely to diverge: after a message, and just before the prompt's end."""
    message_ends = [index + 1 for index, token in enumerate(prompt.tokens[:-1]) if token in vocab.ends]
    spaced = message_ends[:1]
    for end in message_ends:
        if end - spaced[-1] >= _CHECKPOINT_SPACING_TOKENS:
            spaced.append(end)
    return {
        *spaced,
        prompt.last_user_boundary,
        prompt.history_length or max(message_ends, default=0),
        len(prompt.tokens) - 1,
    }
