"""Smart context: cuts each turn of a story where the last one was cut, even if its client has dropped the start."""

import threading
from collections import deque
from dataclasses import dataclass

from corral.engine.tokens import Tokens, shared_length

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
