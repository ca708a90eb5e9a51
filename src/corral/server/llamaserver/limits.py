"""`n_indent` and `t_max_predict_ms`, with which an editor keeps a suggestion short."""

from collections import defaultdict
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial

from msgspec.structs import replace

from corral.apis.llamaserver.protocol import NativeRequest
from corral.core.events import Delta, Done, Event
from corral.core.requests import Generate
from corral.server.watches import Start, Tally, Watch


class Lines:
    """Finds where one reply ends. However its text is cut into pieces, that is the same place."""

    def __init__(self, least_indent: int) -> None:
        self._least_indent = least_indent
        self._indent: int | None = None
        """Of the latest line, for as long as it has nothing else."""

    def end_in(self, text: str, *, is_late: bool) -> int | None:
        for at, character in enumerate(text):
            if self._indent is not None and character in " \t":
                self._indent += 1
            elif self._indent is not None and self._indent < self._least_indent:
                return at
            elif character == "\n" and is_late:
                return at + 1
            else:
                self._indent = 0 if character == "\n" else None
        return None


def watch(body: NativeRequest) -> Watch | None:
    return partial(_limited, body) if body.n_indent or body.t_max_predict_ms > 0 else None


async def _limited(body: NativeRequest, start: Start, request: Generate) -> AsyncGenerator[Event]:
    tally, is_cut = Tally(request), False
    lines: defaultdict[int, Lines] = defaultdict(partial(Lines, body.n_indent))
    async with aclosing(start(request, None)) as events:
        async for event in events:
            if isinstance(event, Delta):
                if event.index not in tally.unfinished:
                    continue
                is_late = 0 < body.t_max_predict_ms < 1000 * tally.reply_seconds
                if (end := lines[event.index].end_in(event.text, is_late=is_late)) is not None:
                    is_cut |= not event.finish_reason
                    event = tally.cut(replace(event, text=event.text[:end]))
            tally.add(event)
            yield event
            if isinstance(event, Done):
                return
            if is_cut and not tally.unfinished:
                break
    for event in tally.ending():
        yield event
