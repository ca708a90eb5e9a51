"""A prompt as a trail of marks. Two prompts share marks for as long as they share text, and nothing is tokenised."""

from collections.abc import Iterator
from hashlib import blake2b

import msgspec

from corral.core.requests import Chat, Generate, Infill, MultimodalPrompt, Prompt, Request
from corral.runtime import ipc

PrefixHashes = list[bytes]
"""Each mark is a hash of the tenant and of all that comes before it."""

# Less is not worth a detour. Later marks lie ever further apart, so that a megabyte has under a hundred.
_FIRST_MARK_BYTES = 256
_GROWTH = 1.125
# Or one chat of thousands of turns would push all others out of a replica's marks.
_MOST_MARKS = 512
_END_OF_TURN = b""


def prefix_hashes(request: Request) -> PrefixHashes:
    """Empty if the request reuses no prefix."""
    if not (isinstance(request, Generate) and request.prompts):
        return []
    digest = blake2b(blake2b(request.tenant.encode()).digest(), digest_size=8)
    trail: PrefixHashes = []
    read, next_mark = 0, _FIRST_MARK_BYTES
    for piece in _pieces(request.prompts[0]):
        if piece == _END_OF_TURN:
            trail.append(digest.digest())
        rest = memoryview(piece)
        while len(rest) >= (missing := next_mark - read):
            digest.update(rest[:missing])
            trail.append(digest.digest())
            rest, read, next_mark = rest[missing:], next_mark, int(next_mark * _GROWTH)
        digest.update(rest)
        read += len(rest)
    return trail[:_MOST_MARKS]


def _pieces(prompt: Prompt) -> Iterator[bytes]:
    match prompt:
        case Chat():
            yield from _leaves([prompt.options.tools, prompt.earlier])
            for message in prompt.messages:
                yield from _leaves(message)
                if message.get("role") != "system":  # A short one is common to many conversations.
                    yield _END_OF_TURN
        case Infill(prefix, suffix, files):
            yield from _leaves([files, prefix, suffix])
        case MultimodalPrompt(parts):
            yield from _leaves(parts)
        case _:
            yield from _leaves(prompt)


def _leaves(value: object) -> Iterator[bytes]:
    """With no lengths before them, which would part two texts that only end differently."""
    match value:
        case dict():
            yield from _leaves([value[key] for key in sorted(value)])
        case [int(), *_]:  # Tokens, which are too many to take one by one.
            yield msgspec.json.encode(value)[:-1]
        case list() | tuple():
            for part in value:
                yield from _leaves(part)
        case str():
            yield value.encode() or b"\0"
        case _:
            yield ipc.pack(value)
