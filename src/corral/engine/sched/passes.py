"""Shapes the batch of a recurrent model, for few passes over the weights and for drafts that can be rolled back.

libllama gives each sequence of a recurrent model equally many tokens in one pass over the weights: as many as the
shortest chunk has. It passes again for what is left, so each different length of chunk costs a pass.

It also moves the recurrent states of a pass next to each other, and a state that makes way for them loses its earlier
copies. So only the last pass can be rolled back.
"""

from bisect import bisect_right

from corral.engine.sequence import Sequence

Counts = dict[Sequence, int]
"""How many tokens each sequence computes in a step, in the order of the batch."""


def merge_passes(counts: Counts, min_pass_tokens: int) -> None:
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
    """Return the chunks that must be computed in a batch before the drafts', so that theirs is the last pass.

    That takes no more passes than one batch would, in which libllama would finish the shorter chunks first.
    """
    length = max(count for one, count in counts.items() if one.draft)
    return {one: count for one, count in counts.items() if count > length}
