"""The `corral run` command, which answers one prompt or chats in the terminal."""

import sys
import threading
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import typer

from corral.cli.chat.conversation import DEFAULTS, Conversation, read_image
from corral.cli.chat.options import parse_options
from corral.cli.connection import Connector
from corral.cli.flags import Model, flags_for
from corral.cli.naming import Yes
from corral.cli.remote import DEFAULT_PLACE, Host, Key, Port, Server
from corral.cli.terminal import tell
from corral.config.chat import ChatOptions
from corral.config.model import Settings
from corral.config.options import Options
from corral.config.server import Sources
from corral.core.errors import InvalidRequestError
from corral.core.files import lines_of

_COMMON_OPTIONS = ("max_tokens", "temperature", "top_k", "top_p", "min_p", "seed", "stop")
_COMMON_CHAT_OPTIONS = ("reasoning_effort", "reasoning_budget")


def _rare(declared: type[Options | ChatOptions]) -> list[str]:
    common = (*_COMMON_OPTIONS, *_COMMON_CHAT_OPTIONS, "json_schema")
    return [name for name in declared.model_fields if name not in common]


@flags_for("settings", Settings)
@flags_for("options", Options, *_COMMON_OPTIONS, own_defaults=DEFAULTS)
@flags_for("options", ChatOptions, *_COMMON_CHAT_OPTIONS)
@flags_for("options", Options, *_rare(Options), rare=True)
@flags_for("options", ChatOptions, *_rare(ChatOptions), rare=True)
@flags_for("sources", Sources)
def run(
    model: Model,
    prompt: Annotated[
        list[str] | None, typer.Argument(metavar="PROMPT", help="The prompt to answer.")
    ] = None,
    system: Annotated[
        str | None, typer.Option(help="Start the conversation with this system message.")
    ] = None,
    image: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="Show the model this image. May be repeated.")
    ] = None,
    json_schema: Annotated[
        str | None, typer.Option(metavar="FILE", help="Make the reply obey the JSON schema in this file.")
    ] = None,
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Show the speeds after each reply.")
    ] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the whole reply as an object in OpenAI's format.")
    ] = False,
    markdown: Annotated[
        bool, typer.Option(envvar="CORRAL_MARKDOWN", help="Render Markdown in a terminal.")
    ] = True,
    history: Annotated[
        bool, typer.Option(envvar="CORRAL_HISTORY", help="Keep what you type in a chat, for Up and Ctrl-R.")
    ] = True,
    local: Annotated[
        bool,
        typer.Option(
            "--local", envvar="CORRAL_LOCAL", help="Load the model here, even if a server is running."
        ),
    ] = False,
    host: Host = DEFAULT_PLACE.host,
    port: Port = DEFAULT_PLACE.port,
    key: Key = None,
    yes: Yes = False,
    *,
    sources: dict[str, Any],
    options: dict[str, Any],
    settings: dict[str, Any],
) -> None:
    """Answer one prompt, or chat in the terminal.

    Piped input is put before PROMPT. With neither, an interactive chat starts. A running server is used if it has
    the model and no setting is given. Every request option is a flag; --help-all lists them.
    """
    # A wrong flag should not cost a download.
    options = parse_options(options | ({"json_schema": json_schema} if json_schema is not None else {}))
    images = [read_image(path) for path in image or ()]
    piped = not (sys.stdin and sys.stdin.isatty())
    text = "\n\n".join(filter(None, [_read_piped() if piped and sys.stdin else "", " ".join(prompt or ())]))
    if not text and (piped or prompt):
        raise InvalidRequestError("There is no prompt. Give one after the model's name, or pipe one in.")
    connector = Connector(None if local else Server(host, port, key), sources, settings, yes)
    with ExitStack() as connection:
        conversation = Conversation(
            connection.enter_context(connector.connect(*connector.locate(model))),
            options,
            system,
            keep_alive=settings.get("keep_alive"),
            truncates=not text,
            verbose=verbose,
            markdown=markdown,
            as_json=as_json,
        )
        conversation.attach(images)
        if text:
            conversation.answer(text)
            return
        from corral.cli.chat.commands import Commands
        from corral.cli.chat.prompt import chat_loop  # It imports prompt_toolkit, which is slow.

        chat_loop(conversation, Commands(conversation, connector, connection), keeps_history=history)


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
