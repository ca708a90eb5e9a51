"""The loop of a chat in a terminal, which reads messages and commands with prompt_toolkit."""

import signal
from collections.abc import Iterator
from contextlib import suppress

from prompt_toolkit import PromptSession
from prompt_toolkit.application import get_app
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.filters import Condition
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output
from prompt_toolkit.search import accept_search
from prompt_toolkit.shortcuts import CompleteStyle

from corral.cli.chat.commands import COMMAND, Commands, unquoted
from corral.cli.chat.conversation import Conversation
from corral.cli.terminal import complain, interrupt_on, tell
from corral.core.errors import CorralError
from corral.core.files import home_folder

_FENCE = '"""'


def chat_loop(conversation: Conversation, commands: Commands, *, keeps_history: bool) -> None:
    """Read and answer messages until the user leaves."""
    session: PromptSession[str] = PromptSession(
        ">>> ",
        multiline=True,
        prompt_continuation="... ",
        key_bindings=_key_bindings(),
        history=_history(keeps_history),
        completer=_CommandCompleter(commands),
        complete_style=CompleteStyle.READLINE_LIKE,
        enable_open_in_editor=True,
        enable_suspend=True,
        output=create_output(always_prefer_tty=True),
    )
    interrupt_on(signal.SIGINT)
    tell("/help lists the commands and keys. Ctrl-C stops a reply, and /bye or Ctrl-D leaves.")
    while True:
        had_images = bool(conversation.images)
        try:
            line = session.prompt().rstrip()
            if command := COMMAND.fullmatch(line):
                commands.run(command[1], command[2] or "")
            elif text := (unquoted(line) if line.startswith(_FENCE) else line).strip("\n"):
                conversation.answer(text)
                print()
        except KeyboardInterrupt:
            print()
        except EOFError:
            return
        except CorralError as error:
            complain(str(error))
            if had_images and not conversation.images:
                tell("The message was dropped with its images. /image attaches one again.")


def _key_bindings() -> KeyBindings:
    keys = KeyBindings()

    @keys.add("enter")
    def send_or_continue(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        command = COMMAND.fullmatch(buffer.text)
        opens_fence = f" {_FENCE}" in buffer.text if command else buffer.text.startswith(_FENCE)
        # A terminal that does not mark a paste sends its keys all at once, and so more of them are waiting.
        is_pasting = not command and any(len(key.data) == 1 for key in event.key_processor.input_queue)
        if event.app.layout.is_searching:
            accept_search()
        elif is_pasting or (opens_fence and buffer.text.count(_FENCE) % 2):
            buffer.insert_text("\n")
        else:
            buffer.validate_and_handle()

    @keys.add("escape", "enter")
    def new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    @keys.add("tab", filter=Condition(lambda: not get_app().current_buffer.text.startswith("/")))
    def indent(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\t")

    return keys


def _history(is_kept: bool) -> History:
    """Return the history of inputs, in a file that only the user can read. A read-only home keeps none."""
    if is_kept:
        with suppress(OSError):
            (path := home_folder() / "history").parent.mkdir(parents=True, exist_ok=True)
            path.touch(0o600)
            return FileHistory(path)
    return InMemoryHistory()


class _CommandCompleter(Completer):
    def __init__(self, commands: Commands) -> None:
        self._commands = commands

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterator[Completion]:
        *words, last = document.text_before_cursor.split(" ")
        if words[:1] == ["/image"]:
            path = Document(document.text_before_cursor.removeprefix("/image "))
            yield from PathCompleter(expanduser=True).get_completions(path, complete_event)
        for word in self._commands.completions(words):
            if word.startswith(last):
                yield Completion(word, -len(last))
