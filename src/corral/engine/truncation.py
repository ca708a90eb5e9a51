"""Makes a prompt fit its window, if the request asks for that, in a way that lets the next turn reuse it."""

from bisect import bisect_left
from dataclasses import replace

from corral.core.options import Options
from corral.core.vocab import Vocab
from corral.engine.prompt import TokenizedPrompt
from corral.engine.prompts.stories import SmartContext
from corral.engine.tokens import as_tokens, cut_after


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
