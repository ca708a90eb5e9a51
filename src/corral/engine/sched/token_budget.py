"""Splits a step's token budget among the running sequences, and shapes the batch of a recurrent model.

libllama gives each sequence of a recurrent model equally many tokens in one pass over the weights: as many as the
shortest chunk has. It passes again for what is left, so each different length of chunk costs a pass.
"""

from bisect import bisect_right
from collections.abc import Callable

from corral.engine.config import SchedulerConfig
from corral.engine.sequence import Sequence

Counts = dict[Sequence, int]
"""How many tokens each sequence computes in a step, in the order of the batch."""


def split_budget(
    running: list[Sequence], max_chunk: Callable[[Sequence], int], budget: int, config: SchedulerConfig
) -> Counts:
    """Split a token budget among the running sequences, those with fewest uncomputed tokens first.

    So decodes come before prefills, and a short prefill overtakes a long one.
    """
    uncomputed = {sequence: sequence.num_uncomputed_tokens for sequence in running}
    prefills = [
        one
        for one, count in uncomputed.items()
        if not (one.prefill_done and count == 1) and not one.is_decoding
    ]
    # Half of what the decodes leave is reserved for the oldest prefill, so that overtaking cannot starve it.
    oldest, reserved = next(filter(max_chunk, prefills), None), 0
    if oldest:
        decode_tokens = sum(uncomputed.values()) - sum(uncomputed[one] for one in prefills)
        reserved = min(uncomputed[oldest], max(budget - decode_tokens, 0) // 2)
    outputs, counts = config.max_outputs, {}
    for sequence in sorted(running, key=uncomputed.__getitem__):
        if sequence is oldest:
            reserved = 0
        most, without_logits = max_chunk(sequence), _without_logits(sequence, uncomputed[sequence])
        if (count := min(most, budget - reserved, without_logits + outputs)) > 0:
            # A non-causal image cannot be chunked, so it may exceed the token budget. It is decoded in a
            # separate call, so the excess takes no batch space from the other sequences.
            indivisible = sequence.images and (image := sequence.current_image) and not image.grid.causal
            counts[sequence] = most if indivisible else count
            budget -= count
            if count > without_logits:
                outputs -= count - without_logits
    if config.recurrent:
        _merge_passes(counts, config.device.min_pass_tokens)
    return counts


def _without_logits(sequence: Sequence, uncomputed: int) -> int:
    """Count a sequence's next tokens that need no logits."""
    if sequence.score_from is None:
        return uncomputed - 1
    return max(sequence.score_from - sequence.num_computed_tokens, 0)


def _merge_passes(counts: Counts, min_pass_tokens: int) -> None:
    """Shorten the chunks that would take another pass for only a few tokens."""
    text = [one for one in counts if not (one.images and one.current_image)]
    lengths = sorted(counts[one] for one in text)
    if not lengths or lengths[0] == lengths[-1]:
        return
    kept, extra_tokens = lengths[:1], {}
    for index, length in enumerate(lengths):
        if length not in extra_tokens:
            extra_tokens[length] = (length - kept[-1]) * (len(lengths) - index)
            if extra_tokens[length] >= min_pass_tokens:
                kept.append(length)
    if kept == [1]:  # A short prefill does not creep along with the decodes.
        kept.append(max(extra_tokens, key=extra_tokens.__getitem__))
    for sequence in text:
        counts[sequence] = kept[bisect_right(kept, counts[sequence]) - 1]


def add_drafts(counts: Counts, drafting: list[Sequence], most_tokens: int, max_outputs: int) -> None:
    """Add as much of the sequences' drafts as the step has room for. A draft follows all of its sequence's tokens."""
    if not drafting:
        return
    outputs = sum(
        max(count - _without_logits(one, one.num_uncomputed_tokens), 0) for one, count in counts.items()
    )
    room = max(min(most_tokens - sum(counts.values()), max_outputs - outputs), 0)
    for sequence in drafting:
        if counts.get(sequence) == sequence.num_uncomputed_tokens:
            counts[sequence] += (drafted := min(len(sequence.draft), room))
            room -= drafted


def in_pass_order(counts: Counts) -> Counts:
    """Sort a recurrent model's chunks by length. One without attention joins only consecutive slots in a pass."""
    return {
        one: counts[one] for one in sorted(counts, key=lambda one: (counts[one], one.slot and one.slot.id))
    }


def can_roll_back(counts: Counts, rollback_tokens: int) -> bool:
    """Whether a recurrent model can take back a step's drafts: they are short, and so alike that one pass has all."""
    lengths = {count for one, count in counts.items() if one.draft}
    return len(lengths) == 1 and max(lengths) <= rollback_tokens + 1


def longer_than_drafts(counts: Counts) -> Counts:
    """Return the chunks that must be computed in a batch before the drafts', since only a last pass rolls back.

    That takes no more passes than one batch would, in which libllama would finish the shorter chunks first.
    """
    length = max(count for one, count in counts.items() if one.draft)
    return {one: count for one, count in counts.items() if count > length}
