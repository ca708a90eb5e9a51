"""Makes a prompt fit its window, if the request asks for that, in a way that lets the next turn reuse it."""

import threading
from bisect import bisect_left
from collections import deque
from dataclasses import dataclass, replace

from corral.config.options import Options
from corral.core.vocab import Vocab
from corral.engine.prompt import TokenizedPrompt
from corral.engine.tokens import Tokens, as_tokens, cut_after, shared_length

# MERGED: Smart context: cuts each turn of a story where the last one was cut, even if its client has dropped the start.


_REMEMBERED_STORIES = 16
# Clients count tokens roughly, so one that drops text itself may fill no more of the window than this.
_FULL = 0.8
# A longer shared start leaves too little to gain by cutting what follows it.
_LONGEST_HEAD = 0.4


@dataclass(frozen=True, eq=False)
class _Turn:
    tokens: Tokens
    start: int
    end: int


class SmartContext:
    """One tenant's latest prompts, and what was cut from each. Safe from any thread."""

    def __init__(self) -> None:
        self._turns: deque[_Turn] = deque(maxlen=_REMEMBERED_STORIES)
        self._lock = threading.Lock()

    def cut(self, tokens: Tokens, kept: int, budget: int) -> tuple[int, int]:
        """The span to leave out, after at least `kept` tokens. At most `budget` remain."""
        if len(tokens) < _FULL * budget:
            return kept, kept
        # This many tokens in a row tell one place in one story.
        span = min(32, budget // 8) + budget // 20 + 1
        with self._lock:
            earlier = next((turn for turn in self._turns if _moved(turn, tokens, span) is not None), None)
            same = None
            if earlier:
                self._turns.remove(earlier)
                same = _same_cut(earlier, tokens, kept, budget, span)
            start, end = same or _new_cut(earlier, tokens, kept, budget, span)
            self._turns.appendleft(_Turn(tokens, start, end))
        return start, end


def _moved(turn: _Turn, tokens: Tokens, span: int) -> int | None:
    """How much nearer to the start the turn's text now is; None if `tokens` are another story."""
    # Not its very end, where clients put notes that change.
    late = len(turn.tokens) * 3 // 4
    found = _find(tokens, turn.tokens[late : late + span], 0)
    return None if found is None else late - found


def _same_cut(turn: _Turn, tokens: Tokens, kept: int, budget: int, span: int) -> tuple[int, int] | None:
    if turn.start == turn.end or not kept <= turn.start <= shared_length(turn.tokens, tokens):
        return None
    earliest = turn.start + max(len(tokens) - budget, 0)
    end = _find(tokens, turn.tokens[turn.end : turn.end + span], earliest)
    return None if end is None else (turn.start, end)


def _new_cut(turn: _Turn | None, tokens: Tokens, kept: int, budget: int, span: int) -> tuple[int, int]:
    start, needed = kept, len(tokens) > budget
    if turn and _moved(turn, tokens, span):
        # What the client keeps in front, such as its own memory, stays.
        head = shared_length(turn.tokens, tokens)
        if head <= _LONGEST_HEAD * budget:
            start, needed = max(kept, head), True
    return start, max(len(tokens) - (budget - start + 1) // 2, start) if needed else start


def _find(tokens: Tokens, wanted: Tokens, start: int) -> int | None:
    data, needle, size = tokens.tobytes(), wanted.tobytes(), tokens.itemsize
    found = data.find(needle, start * size)
    while found > 0 and found % size:
        found = data.find(needle, found + 1)
    return None if found < 0 else found // size


class Truncator:
    def __init__(self, options: Options, vocab: Vocab, window: int, stories: SmartContext | None) -> None:
        """With `stories`, a prompt is cut where an earlier turn of its story was."""
        self._options, self._vocab, self._stories = options, vocab, stories
        memory = vocab.encode(options.memory, parse_special=True) if options.memory else []
        self._memory = memory[opening_length(memory, vocab) :]
        self._kobold = options.formulas != "llama.cpp"
        # Many clients ask for far more tokens than a reply will have. Kobold's mean it.
        most = window * 4 // 5 if self._kobold and options.max_tokens is not None else window // 4
        self._budget = window - max(most if options.max_tokens is None else min(options.max_tokens, most), 1)

    def conversation(self, prompt: TokenizedPrompt) -> TokenizedPrompt:
        """Without its oldest turns."""
        length, shorter = len(prompt.tokens), prompt.shorter
        if not (self._options.trims and shorter and length > self._budget):
            return prompt
        # The step must not depend on the last turn, or the cut would move with it.
        wanted = length - _in_steps(length - self._budget, self._budget // 2)
        index = bisect_left(shorter, True, key=lambda render: len(render().tokens) <= wanted)
        return shorter[min(index, len(shorter) - 1)]()

    def with_memory(self, prompt: TokenizedPrompt) -> TokenizedPrompt:
        bos = opening_length(prompt.tokens, self._vocab)
        return _spliced(prompt, bos, bos, self._memory) if self._memory else prompt

    def text(self, prompt: TokenizedPrompt) -> TokenizedPrompt:
        """Takes the prompt with its memory."""
        options, budget, bos = self._options, self._budget, opening_length(prompt.tokens, self._vocab)
        if not options.trims or options.n_keep < 0:
            return prompt
        tokens, memory = as_tokens(prompt.tokens), len(self._memory)
        if len(tokens) > budget and bos + memory >= budget > bos:
            # Too long even alone, so it loses its own start, and only the prompt's last token follows it.
            prompt = _spliced(prompt, bos + memory, len(tokens) - 1, [])
            return _spliced(prompt, bos, bos + len(prompt.tokens) - budget, [])
        start = cut_after(tokens, min(bos + max(memory, options.n_keep), len(tokens)))
        if start >= budget:
            return prompt
        if self._stories:
            start, end = self._stories.cut(tokens, start, budget)
        else:
            # Kobold's exact cut keeps the most text, and only `context_shift` can then keep the cache.
            exact = self._kobold and not (options.n_keep or options.smart_context)
            end = start + _in_steps(len(tokens) - budget, 1 if exact else (budget - start) // 2)
        return _spliced(prompt, cut_after(tokens, start), cut_after(tokens, end), [])


def opening_length(tokens: list[int], vocab: Vocab) -> int:
    """1 if the first is the token that is put before a prompt. Some models that need none use it to open a turn."""
    return int(tokens[:1] == [vocab.bos] and (vocab.adds_bos or len(tokens) == 1))


def _in_steps(excess: int, step: int) -> int:
    """Rounded up, so that it stays the same while a story grows by `step` tokens."""
    return max(excess + -excess % max(step, 1), 0)


def _spliced(prompt: TokenizedPrompt, start: int, end: int, inserted: list[int]) -> TokenizedPrompt:
    moved = len(inserted) - (end - start)
    images = {at + moved * (at >= end): image for at, image in prompt.images.items() if not start <= at < end}
    return replace(prompt, tokens=prompt.tokens[:start] + inserted + prompt.tokens[end:], images=images)
