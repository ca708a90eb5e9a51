"""Hoperator's line protocol, which `corral pipe` speaks.

A line is a command, `$`, and a payload up to the line feed, with no escaping. `.app$` appends text to the prompt,
`.appn$` appends a whole line, and `.gen$` asks for the completion. The reply comes in `.app$` and `.appn$` lines.

The client drops as many characters from a reply as its prompt had, and waits for `.done$` for ever. So every reply
echoes the prompt and ends with `.done$`, whatever goes wrong.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from io import IncrementalNewlineDecoder
from typing import BinaryIO

from msgspec.structs import replace

from corral.client import inputs
from corral.client.engine import Engine
from corral.config.options import Options
from corral.core.errors import CorralError, InvalidRequestError
from corral.core.events import Delta

# Bytes that are not UTF-8 are echoed as they came, so the client's count holds in any encoding.
_ENCODING = ("utf-8", "surrogateescape")


@dataclass(frozen=True)
class Pipe:
    """Completes the prompts of one client with one model, and writes the replies to `output`."""

    engine: Engine
    model: str
    options: Options
    output: BinaryIO
    note: Callable[[str], None]
    """Receives errors, warnings and `.echo$` text, none of which may go to `output`."""
    fallback: Options | None = None
    """Defaults for the options that neither `options` nor the model's file sets."""

    def serve(self, lines: Iterable[bytes]) -> None:
        """Answer each prompt in `lines`, until they end or the client sends `.quit`."""
        for prompt in self._read_prompts(lines):
            try:
                # The client would take a carriage return for the end of a line, and so not count it.
                self._write_text(prompt.replace("\r", "\n"))
                if any("\udc80" <= character <= "\udcff" for character in prompt):
                    raise InvalidRequestError("The prompt is not valid Unicode. Send it as UTF-8.")
                self._complete(prompt)
            except CorralError as error:
                self.note(str(error))
            finally:
                self._write(".done$\n")

    def _read_prompts(self, lines: Iterable[bytes]) -> Iterator[str]:
        pending: list[str] = []
        for line in (raw.decode(*_ENCODING).removesuffix("\n") for raw in lines):
            match line.partition("$"):
                case ".app", "$", text:
                    pending.append(text)
                case ".appn", "$", text:
                    pending.append(text + "\n")
                case ".gen", "$", _:
                    yield "".join(pending)
                    pending.clear()
                case ".echo", "$", text:
                    self.note(text)
                case ".quit", _, _:
                    return
                case _:
                    self.note(
                        f"Skipped {line[:80]!r}: the commands are .app$, .appn$, .gen$, .echo$ and .quit."
                    )

    def _complete(self, prompt: str) -> None:
        newlines = IncrementalNewlineDecoder(None, translate=True)
        request = replace(inputs.complete(prompt, self.options), fallback=self.fallback)
        for event in self.engine.events(self.model, request):
            if isinstance(event, Delta):
                self._write_text(newlines.decode(event.text, final=bool(event.finish_reason)))
                if event.warning:
                    self.note(event.warning)

    def _write_text(self, text: str) -> None:
        *lines, rest = text.split("\n")
        self._write("".join(f".appn${line}\n" for line in lines) + (f".app${rest}\n" if rest else ""))

    def _write(self, lines: str) -> None:
        self.output.write(lines.encode(*_ENCODING))
        self.output.flush()
