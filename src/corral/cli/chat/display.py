"""Prints a reply as it comes. A terminal gets dimmed reasoning and Markdown, and a pipe only the answer's own text."""

import sys
from collections.abc import Mapping

from corral.cli.terminal import escape_controls


class ReplyDisplay:
    """The printing of one reply, which `close` ends."""

    def __init__(self, *, markdown: bool) -> None:
        self.text = ""
        """The answer so far."""
        self._is_reasoning = False
        self._markdown = None
        if markdown and sys.stdout.isatty():
            from corral.cli.chat.markdown import MarkdownStream  # It imports Rich, which is slow.

            self._markdown = MarkdownStream()

    def add_reasoning(self, piece: str) -> None:
        if piece and sys.stderr.isatty():
            if self._markdown:
                self._markdown.flush()
            self._is_reasoning = True
            print(f"\x1b[2m{escape_controls(piece)}\x1b[0m", end="", file=sys.stderr, flush=True)

    def add_text(self, piece: str) -> None:
        if not piece:
            return
        self._end_reasoning("\n\n")
        self.text += piece
        if self._markdown:
            self._markdown.add(escape_controls(piece))
        else:
            print(escape_controls(piece) if sys.stdout.isatty() else piece, end="", flush=True)

    def close(self) -> None:
        self._end_reasoning("\n")
        if self._markdown:
            self._markdown.flush()
        elif self.text:
            print(flush=True)

    def _end_reasoning(self, ending: str) -> None:
        if self._is_reasoning:
            self._is_reasoning = False
            print(end=ending, file=sys.stderr, flush=True)


def describe_speeds(timings: Mapping[str, float]) -> str:
    """Say how long a request took, from the `timings` of its reply."""
    drafts = (
        f", {timings['draft_n_accepted']} of {timings['draft_n']} drafts accepted"
        if "draft_n" in timings
        else ""
    )
    return (
        f"Prompt: {timings['cache_n']} tokens cached, {timings['prompt_n']} computed in "
        f"{timings['prompt_ms'] / 1000:.2f} s ({timings['prompt_per_second']:.1f} tokens/s). "
        f"Reply: {timings['predicted_n']} tokens in {timings['predicted_ms'] / 1000:.2f} s "
        f"({timings['predicted_per_second']:.1f} tokens/s{drafts})."
    )
