"""Renders Markdown in a terminal while it is being written.

A finished block is printed once, so it scrolls away like any other output. Only the last block is drawn again.
"""

import time
from typing import ClassVar

from markdown_it import MarkdownIt
from rich.console import Console, ConsoleOptions, RenderResult
from rich.live import Live
from rich.markdown import CodeBlock, Heading, Markdown, TableElement
from rich.segment import Segment, SegmentLines
from rich.syntax import Syntax
from rich.table import Table

# Rich would drop HTML, and with it text such as List<String>. A link's definition would vanish too.
_PARSER = (
    MarkdownIt("commonmark", {"html": False})
    .enable(["table", "strikethrough"])
    .disable(["reference", "image"])
)
# Drawing takes its time from the model, so it rests this many times as long as it worked.
_REST_FACTOR, _LEAST_REST_SECONDS = 20, 0.05


class _Code(CodeBlock):
    """A code block with no margin and no background, so that it can be copied."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        code = str(self.text).rstrip("\n")
        lines = Syntax(code, self.lexer_name, theme="ansi_dark").highlight(code)
        lines.rstrip()
        lines.no_wrap, lines.overflow = False, "fold"
        yield lines


class _Heading(Heading):
    """A heading that is never centered."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield self.text


class _Table(TableElement):
    """A table that wraps a long word, where Rich would cut it."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for table in super().__rich_console__(console, options):
            for column in table.columns if isinstance(table, Table) else ():
                column.overflow = "fold"
            yield table


class _Markdown(Markdown):
    elements: ClassVar = Markdown.elements | {
        "fence": _Code,
        "code_block": _Code,
        "heading_open": _Heading,
        "table_open": _Table,
    }

    def __init__(self, text: str) -> None:
        super().__init__("", hyperlinks=False)
        self.parsed = _PARSER.parse(text)
        for token in (child for block in self.parsed for child in block.children or ()):
            if token.type == "softbreak":  # A model means its line breaks, as in a poem.
                token.type = "hardbreak"


class MarkdownStream:
    """Prints a text that arrives in pieces."""

    def __init__(self) -> None:
        self._console = Console(highlight=False, emoji=False)
        self._live = Live(
            console=self._console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._pending = ""
        self._next_draw = 0.0

    def add(self, piece: str) -> None:
        self._pending += piece
        if (started := time.monotonic()) < self._next_draw:
            return
        # The last line may yet turn out to continue the block before it, as `2` does when it becomes `2.`.
        lines = self._pending.split("\n")
        blocks = [
            token.map for token in _PARSER.parse("\n".join(lines[:-1])) if token.level == 0 and token.map
        ]
        if len(blocks) > 1:
            self._live.update("")
            self._pending = "\n".join(lines[blocks[-1][0] :])
            self._console.print(
                SegmentLines([*self._render("\n".join(lines[: blocks[-1][0]])), []], new_lines=True)
            )
        self._live.start()
        # What has scrolled off the screen cannot be drawn again, so a long block shows its end until it is finished.
        visible = self._render(self._pending)[-max(self._console.height - 2, 1) :]
        # The cursor waits on an empty line, where the echo of Ctrl-C cannot wrap and shift what is erased.
        self._live.update(SegmentLines([*visible, []], new_lines=True), refresh=True)
        self._next_draw = started + max((time.monotonic() - started) * _REST_FACTOR, _LEAST_REST_SECONDS)

    def flush(self) -> None:
        """Print all that is left, and give the terminal back."""
        self._live.update("")
        self._live.stop()
        self._console.print(SegmentLines(self._render(self._pending), new_lines=True), end="")
        self._pending = ""

    def _render(self, text: str) -> list[list[Segment]]:
        """Return the lines of some Markdown, without the blank lines and the padding that Rich puts around them."""
        lines = [_stripped(line) for line in self._console.render_lines(_Markdown(text), pad=False)]
        filled = [index for index, line in enumerate(lines) if line]
        return lines[filled[0] : filled[-1] + 1] if filled else []


def _stripped(line: list[Segment]) -> list[Segment]:
    while line and not line[-1].text.strip():
        line = line[:-1]
    return [*line[:-1], Segment(line[-1].text.rstrip(), line[-1].style)] if line else []
