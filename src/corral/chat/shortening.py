"""The shorter versions of a conversation, among which truncation chooses."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from itertools import pairwise

from msgspec.structs import replace

from corral.chat.render import RenderedChat
from corral.core.cancellation import check_cancelled
from corral.core.requests import Chat
from corral.core.vocab import Vocab
from corral.engine import long_texts

Version = Callable[[], Chat]
"""Makes a shorter version of a chat. There are about as many as messages, so each is made only when it is needed."""


def shorter_versions(chat: Chat, vocab: Vocab) -> list[Version]:
    """List ever shorter versions: without `earlier` messages, then turns, and then the last turn's tool rounds."""
    earlier, turn_starts = chat.earlier, _turn_starts(chat)
    message_ends = [at for at, token in enumerate(earlier, 1) if token in vocab.ends or at == len(earlier)]
    last_turn = max(turn_starts, default=0)
    return [
        *(partial(_from_token, chat, at) for at in message_ends),
        *(partial(_from_message, chat, at) for at in turn_starts[1:]),
        *(partial(_from_round, chat, last_turn, at) for at in _round_starts(chat, last_turn)),
    ]


def recent_part(
    whole: RenderedChat,
    shorter: list[Version],
    render: Callable[[Chat], RenderedChat],
    vocab: Vocab,
    context_length: int,
) -> Chat | None:
    """Choose a version of a chat that is far past the context by its characters, so that the rest is never tokenized.

    No longer version would fit. For a chat that is not so long, the result is None.
    """

    def text_of(version: Version) -> str:
        check_cancelled()
        return render(version()).text

    for dropped in long_texts.droppable_lengths(len(whole.text), context_length):
        index = bisect_left(shorter, dropped, key=lambda version: len(whole.text) - len(text_of(version)))
        index = min(index, len(shorter) - 1)
        # Without its escapes the text has fewer tokens, if anything.
        longer = (text_of(shorter[index - 1]) if index else whole.text).replace(whole.escape_char, "")
        if long_texts.head_length(longer, vocab, context_length) < len(longer):
            return shorter[index]()
    return None


def _from_token(chat: Chat, start: int) -> Chat:
    """Drop the first `start` tokens of the chat's earlier turns."""
    return replace(chat, earlier=chat.earlier[start:])


def _from_message(chat: Chat, start: int) -> Chat:
    """Keep the chat from the message at `start` on. Of what comes before, only system messages stay."""
    system = [message for message in chat.messages[:start] if message["role"] == "system"]
    return replace(chat, messages=system + chat.messages[start:], earlier=[])


def _from_round(chat: Chat, turn: int, start: int) -> Chat:
    """Keep the turn at `turn` without the tool rounds before `start`. What the user said in it stays."""
    kept = [
        message
        for at, message in enumerate(chat.messages)
        if at >= start or message["role"] == "system" or (at >= turn and message["role"] == "user")
    ]
    return replace(chat, messages=kept, earlier=[])


def _turn_starts(chat: Chat) -> list[int]:
    """Return the index of each user message that starts a turn: one that follows no user message or tool result."""
    roles = pairwise(["", *(message["role"] for message in chat.messages)])
    return [
        at for at, (before, role) in enumerate(roles) if role == "user" and before not in ("user", "tool")
    ]


def _round_starts(chat: Chat, turn: int) -> list[int]:
    """Return the index of each round of tool calls after the first, in the turn that starts at `turn`."""
    return [at for at, message in enumerate(chat.messages) if at > turn and message.get("tool_calls")][1:]
