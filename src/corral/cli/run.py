"""The `corral run` command, which answers one prompt or chats in the terminal, with no server."""

import re
import signal
import sys
import threading
from contextlib import suppress
from functools import partial
from typing import Annotated, Any

import typer
from msgspec.structs import replace

from corral.catalog.progress import progress_on_stderr
from corral.cli.flags import Model, flags_for
from corral.cli.terminal import complain, escape_controls, interrupt_on, print_reasoning, tell
from corral.client import inputs
from corral.client.engine import Engine
from corral.client.streams import Stream
from corral.config.chat import ChatOptions
from corral.config.model import Settings
from corral.config.options import Options
from corral.config.server import Sources
from corral.core.errors import ContextOverflowError, InvalidRequestError, WorkerError
from corral.core.files import lines_of
from corral.core.model_info import ModelFacts
from corral.core.requests import Message

_COMMANDS = "Ctrl-C stops a reply, /clear forgets the conversation, and /bye or Ctrl-D leaves."
# The temperature is lower than the API's, because a question at the terminal wants the likeliest answer.
_DEFAULTS = {"temperature": 0.1}


@flags_for("settings", Settings)
@flags_for(
    "options", Options, "max_tokens", *_DEFAULTS, "top_k", "top_p", "min_p", "seed", "stop", **_DEFAULTS
)
@flags_for("chat_options", ChatOptions, "reasoning_effort", "reasoning_budget")
@flags_for("sources", Sources)
def run(
    model: Model,
    prompt: Annotated[
        list[str] | None, typer.Argument(metavar="PROMPT", help="The prompt to answer.")
    ] = None,
    system: Annotated[
        str | None, typer.Option(help="Start the conversation with this system message.")
    ] = None,
    *,
    sources: dict[str, Any],
    options: dict[str, Any],
    chat_options: dict[str, Any],
    settings: dict[str, Any],
) -> None:
    """Answer one prompt, or chat in the terminal.

    Piped input is put before PROMPT. With neither, an interactive chat starts.
    """
    Options.from_keywords(options)  # A wrong flag should not cost a download.
    ChatOptions.from_keywords(chat_options)
    piped = not (sys.stdin and sys.stdin.isatty())
    text = "\n\n".join(filter(None, [_read_piped() if piped and sys.stdin else "", " ".join(prompt or ())]))
    if not text and (piped or prompt):
        raise InvalidRequestError("There is no prompt. Give one after the model's name, or pipe one in.")
    with Engine(**sources, **settings) as engine:
        conversation = _Conversation(engine, model, system, options, chat_options)
        if text:
            conversation.answer(text)
        else:
            _chat_loop(conversation)


def _read_piped() -> str:
    reminder = threading.Timer(5, tell, ["Waiting for piped input to end. If there is none, add </dev/null."])
    reminder.start()
    try:
        with open(sys.stdin.fileno(), "rb", closefd=False) as piped:
            return lines_of(piped).read().encode().decode().rstrip("\n")
    except UnicodeEncodeError:
        raise InvalidRequestError("The piped input is not text in UTF-8 or UTF-16. Convert it.") from None
    finally:
        reminder.cancel()


def _load(engine: Engine, model: str) -> ModelFacts:
    """Load the model, with a progress bar if standard error is a terminal."""
    if not sys.stderr.isatty():
        return engine.load(model)
    with progress_on_stderr() as progress:
        return engine.load(model, progress=progress)


class _Conversation:
    """A chat with one model, and its history. A model with no chat template completes each text on its own."""

    def __init__(
        self,
        engine: Engine,
        model: str,
        system: str | None,
        options: dict[str, Any],
        chat_options: dict[str, Any],
    ) -> None:
        self._chat_options = chat_options
        self._engine, self._model, self._options = engine, model, options
        self._system_messages: list[Message] = [{"role": "system", "content": system}] if system else []
        self.history: list[Message] = []
        kind = _load(engine, model).kind
        if kind not in ("chat", "completion"):
            raise InvalidRequestError(
                f"{model} is for {kind} and writes no text. Use it through `corral serve`."
            )
        self._is_chat = kind == "chat" or bool(system)

    def answer(self, text: str) -> None:
        """Stream the reply to `text` to the terminal, and add both to the history."""
        question = {"role": "user", "content": text}
        if self._is_chat:
            messages = [*self._system_messages, *self.history, question]
            request = inputs.chat(messages, self._options | self._chat_options)
        else:
            request = inputs.complete(text, Options.from_keywords(self._options))
        request = replace(request, fallback=Options.from_keywords(_DEFAULTS))
        stream = Stream(partial(self._engine.events, self._model, request))
        reply_text, was_reasoning = "", False
        try:
            for delta in stream:
                reply_text += delta.text
                if delta.reasoning:
                    print_reasoning(delta.reasoning)
                elif was_reasoning and delta.text:
                    print_reasoning("\n\n")
                was_reasoning = bool(delta.reasoning)
                print(escape_controls(delta.text) if sys.stdout.isatty() else delta.text, end="", flush=True)
        finally:
            # The text that came before Ctrl-C is part of the conversation too.
            if reply_text:
                self.history += [question, {"role": "assistant", "content": reply_text}]
                print(flush=True)
        if stream.reply.warning:
            complain(stream.reply.warning)


def _chat_loop(conversation: _Conversation) -> None:
    """Read and answer lines until the user leaves."""
    with suppress(ImportError):
        import readline  # noqa: F401 (gives `input` line editing and the arrow keys' history)
    interrupt_on(signal.SIGINT)
    tell(_COMMANDS)
    while True:
        try:
            match line := input(">>> ").strip():
                case "/bye" | "/exit" | "/quit":
                    return
                case "/clear":
                    conversation.history.clear()
                case _ if re.fullmatch(r"/[\w?]*", line):
                    tell(_COMMANDS)
                case _ if line:
                    conversation.answer(line)
        except KeyboardInterrupt:
            print()
        except EOFError:
            print()
            return
        except ContextOverflowError as error:
            complain(f"{error} /clear forgets the conversation.")
        except (InvalidRequestError, WorkerError) as error:
            complain(str(error))
