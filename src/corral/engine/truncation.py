"""Truncates a prompt to the context length, if the request asks for that.

All that follows a cut must be prefilled again. So a cut is placed where it can stay for many turns, and those turns
reuse the KV cache.
"""

import threading
from bisect import bisect_left
from collections import deque
from dataclasses import dataclass, replace

from corral.config.options import Options
from corral.core.events import Dropped
from corral.core.requests import Chat, Prompt
from corral.core.vocab import Vocab
from corral.engine.prompt import TokenizedPrompt
from corral.engine.tokens import Tokens, as_tokens, cut_after, shared_length

# The share of the context that is freed for a reply that has no `max_tokens`.
_DEFAULT_REPLY_PERCENT = 25
_REMEMBERED_PROMPTS = 16
# Clients count tokens roughly, so one that drops text itself may fill no more of the budget than this.
_NEARLY_FULL = 0.8
# If two turns share a longer start than this share of the budget, a cut after it gains too little.
_LONGEST_SHARED_START = 0.4


class Truncator:
    """Truncates a request's prompts to a budget: the context length, less the room for the reply."""

    def __init__(
        self, options: Options, vocab: Vocab, context_length: int, smart_context: "SmartContext | None"
    ) -> None:
        """With a `smart_context`, a raw prompt is cut where an earlier turn of the same text was cut."""
        self._options, self._vocab, self._smart_context = options, vocab, smart_context
        self._memory: list[int] = []
        if options.max_tokens is None:
            reply_tokens = context_length * _DEFAULT_REPLY_PERCENT // 100
        else:
            reply_tokens = min(
                options.max_tokens, context_length * options.formula_rules.max_reply_percent // 100
            )
        self._budget = context_length - max(reply_tokens, 1)

    def truncate_conversation(self, prompt: TokenizedPrompt) -> TokenizedPrompt:
        """Drop the oldest turns of a conversation that exceeds the budget."""
        length, shorter = len(prompt.tokens), prompt.shorter
        if not (self._options.trims and shorter and length > self._budget):
            return prompt
        # The step must not depend on the last turn, or the cut would move with it.
        wanted = length - _round_up(length - self._budget, self._budget // 2)
        index = bisect_left(shorter, True, key=lambda render: len(render().tokens) <= wanted)
        return shorter[min(index, len(shorter) - 1)]()

    def add_memory(self, prompt: TokenizedPrompt) -> TokenizedPrompt:
        """Insert the `memory` option's tokens at the start of a raw prompt, after its BOS token."""
        if text := self._options.memory[prompt.memory_start :]:
            memory = self._vocab.encode(text, parse_special=True)
            self._memory = memory[bos_length(memory, self._vocab) :]
        bos = bos_length(prompt.tokens, self._vocab)
        return _replace_span(prompt, bos, bos, self._memory) if self._memory else prompt

    def truncate_raw(self, prompt: TokenizedPrompt) -> TokenizedPrompt:
        """Drop the oldest tokens that follow the memory or `n_keep`. The prompt must come from `add_memory`."""
        options, budget, bos = self._options, self._budget, bos_length(prompt.tokens, self._vocab)
        if not options.trims or options.n_keep < 0:
            return prompt
        tokens, memory = as_tokens(prompt.tokens), len(self._memory)
        if len(tokens) > budget and bos + memory >= budget > bos:
            # The memory alone is too long. It loses its own start, and only the prompt's last token follows it.
            prompt = _replace_span(prompt, bos + memory, len(tokens) - 1, [])
            prompt = _replace_span(prompt, bos, bos + len(prompt.tokens) - budget, [])
            return replace(prompt, kept_ends=([], prompt.tokens[-1:]))
        start = cut_after(tokens, min(bos + max(memory, options.n_keep), len(tokens)))
        if start >= budget:
            return prompt
        if self._smart_context:
            start, end = self._smart_context.cut(tokens, start, budget)
        else:
            # An exact cut keeps the most text, but then only `context_shift` can keep the KV cache.
            exact = options.formula_rules.truncates_exactly and not (options.n_keep or options.smart_context)
            end = start + _round_up(len(tokens) - budget, 1 if exact else (budget - start) // 2)
        start, end = cut_after(tokens, start), cut_after(tokens, end)
        kept_ends = (prompt.tokens[bos + memory : start], prompt.tokens[end:]) if start < end else None
        return replace(_replace_span(prompt, start, end, []), kept_ends=kept_ends)


def dropped_part(given: Prompt, truncated: TokenizedPrompt, vocab: Vocab) -> Dropped | None:
    """Say what a text or a conversation has lost to truncation, in the caller's own units, if it has lost anything."""
    if isinstance(given, Chat) and truncated.num_messages < len(given.messages):
        return Dropped(messages=len(given.messages) - truncated.num_messages)
    if isinstance(given, str) and truncated.kept_ends:
        head, tail = truncated.kept_ends
        # A character that the cut has split counts as dropped.
        end = len(given) - len(b"".join(map(vocab.piece, tail)).decode(errors="ignore"))
        start = len(vocab.decode(head).rstrip("\ufffd"))
        return Dropped(characters=(start, end)) if start < end else None
    return None


def bos_length(tokens: list[int], vocab: Vocab) -> int:
    """Return 1 if the first token is a BOS token that was put before the prompt, and otherwise 0.

    Some models that need no BOS token use the same token to open a turn. It is then part of the text.
    """
    return 1 if tokens[:1] == [vocab.bos] and (vocab.adds_bos or len(tokens) == 1) else 0


def _round_up(excess: int, step: int) -> int:
    """Round up to a multiple of `step`, so that the cut stays the same while a prompt grows by that many tokens."""
    return max(excess + -excess % max(step, 1), 0)


def _replace_span(prompt: TokenizedPrompt, start: int, end: int, inserted: list[int]) -> TokenizedPrompt:
    """Put `inserted` in place of the tokens from `start` to `end`, and drop or move the images to match."""
    shift = len(inserted) - (end - start)
    images = {at: image for at, image in prompt.images.items() if at < start}
    images |= {at + shift: image for at, image in prompt.images.items() if at >= end}
    return replace(prompt, tokens=prompt.tokens[:start] + inserted + prompt.tokens[end:], images=images)


@dataclass(frozen=True, eq=False)
class _Cut:
    """An earlier prompt, and the span of it that was left out."""

    tokens: Tokens
    start: int
    end: int


class SmartContext:
    """Cuts each turn of a growing text where the last turn was cut, even if the client has dropped the start.

    It remembers one tenant's latest prompts, and is safe to use from any thread.
    """

    def __init__(self) -> None:
        self._cuts: deque[_Cut] = deque(maxlen=_REMEMBERED_PROMPTS)
        self._lock = threading.Lock()

    def cut(self, tokens: Tokens, kept: int, budget: int) -> tuple[int, int]:
        """Return the span to leave out. It starts after at least `kept` tokens, and at most `budget` remain."""
        if len(tokens) < _NEARLY_FULL * budget:
            return kept, kept
        # This many tokens in a row identify one place in one text.
        probe = min(32, budget // 8) + budget // 20 + 1
        with self._lock:
            earlier = next((cut for cut in self._cuts if _shift(cut, tokens, probe) is not None), None)
            same = None
            if earlier:
                self._cuts.remove(earlier)
                same = _same_span(earlier, tokens, kept=kept, budget=budget, probe=probe)
            start, end = same or _new_span(earlier, tokens, kept=kept, budget=budget, probe=probe)
            self._cuts.appendleft(_Cut(tokens, start, end))
        return start, end


def _shift(earlier: _Cut, tokens: Tokens, probe: int) -> int | None:
    """Return how far the earlier prompt's text has moved toward the start, or None if `tokens` are another text."""
    # The probe is not taken from the very end, where clients put notes that change.
    late = len(earlier.tokens) * 3 // 4
    found = _find(tokens, earlier.tokens[late : late + probe], 0)
    return None if found is None else late - found


def _same_span(
    earlier: _Cut, tokens: Tokens, *, kept: int, budget: int, probe: int
) -> tuple[int, int] | None:
    """Return the span that joins the same two places in the text as the earlier cut did, if that is enough."""
    if earlier.start == earlier.end or not kept <= earlier.start <= shared_length(earlier.tokens, tokens):
        return None
    earliest = earlier.start + max(len(tokens) - budget, 0)
    end = _find(tokens, earlier.tokens[earlier.end : earlier.end + probe], earliest)
    return None if end is None else (earlier.start, end)


def _new_span(earlier: _Cut | None, tokens: Tokens, *, kept: int, budget: int, probe: int) -> tuple[int, int]:
    """Return a span that frees half of the budget, if the prompt is too long or the client has dropped text."""
    start, needed = kept, len(tokens) > budget
    if earlier and _shift(earlier, tokens, probe):
        # What the client keeps in front, such as its own memory, stays.
        shared = shared_length(earlier.tokens, tokens)
        if shared <= _LONGEST_SHARED_START * budget:
            start, needed = max(kept, shared), True
    return start, max(len(tokens) - (budget - start + 1) // 2, start) if needed else start


def _find(tokens: Tokens, wanted: Tokens, start: int) -> int | None:
    """Return the first index from `start` on at which `wanted` occurs. The search runs on bytes, for speed."""
    data, needle, size = tokens.tobytes(), wanted.tobytes(), tokens.itemsize
    found = data.find(needle, start * size)
    while found > 0 and found % size:
        found = data.find(needle, found + 1)
    return None if found < 0 else found // size
