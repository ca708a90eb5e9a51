"""Splits a step's token budget among the running sequences."""

from collections.abc import Callable

from corral.engine.config import SchedulerConfig
from corral.engine.sched.passes import Counts, merge_passes
from corral.engine.sequence import Sequence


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
        merge_passes(counts, config.device.min_pass_tokens)
    return counts


def _without_logits(sequence: Sequence, uncomputed: int) -> int:
    """Count a sequence's next tokens that need no logits."""
    if sequence.score_from is None:
        return uncomputed - 1
    return max(sequence.score_from - sequence.num_computed_tokens, 0)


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
