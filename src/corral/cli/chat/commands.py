"""The slash commands of a chat. Each is a method of `Commands`, whose docstring is its line in `/help`."""

import json
import os
import re
import shlex
from collections.abc import Callable
from contextlib import ExitStack
from difflib import get_close_matches
from pathlib import Path

from corral.cli.chat import saved
from corral.cli.chat.conversation import Conversation, read_image
from corral.cli.chat.options import FIELDS, is_list, option_named, parse_options
from corral.cli.connection import Connector
from corral.cli.naming import open_catalog
from corral.cli.remote import Server
from corral.cli.terminal import confirm, escape_controls, print_columns, tell
from corral.client import inputs
from corral.config.base import format_default
from corral.core.errors import CorralError, InvalidRequestError
from corral.core.model_info import describe_layers

COMMAND = re.compile(r"/([\w?-]*)(?:\s+(.*))?", re.DOTALL)
"""Matches a command and its argument. A message that starts with a path, such as /etc/hosts, is none."""

_ARGUMENTS = {
    "set": "OPTION [VALUE]",
    "show": "[TOPIC]",
    "system": "[TEXT]",
    "image": "FILE",
    "save": "NAME",
    "load": "NAME",
    "clear": "",
    "bye": "",
    "help": "",
}
_ALIASES = {"exit": "bye", "quit": "bye", "?": "help", "": "help"}
_TOPICS = ("info", "parameters", "system", "template", "messages")
# The words after `/set` that are a whole setting, as in Ollama.
_SWITCHES = {
    "verbose": ("verbose", True),
    "quiet": ("verbose", False),
    "markdown": ("markdown", True),
    "nomarkdown": ("markdown", False),
}
_SHORTHANDS = {
    "think": "reasoning_effort",
    "think true": "reasoning_effort",
    "think false": "reasoning_effort none",
    "nothink": "reasoning_effort none",
    "format json": 'json_schema {"type": "object"}',
    "noformat": "json_schema",
}
_KEYS = """
Enter sends. Alt-Enter starts a new line, and so does Enter between \"\"\" and \"\"\". A paste stays one message.
Tab completes, Up and Ctrl-R recall, and Ctrl-C stops a reply. A space before / sends it to the model."""


class Commands:
    """Runs the commands of one conversation. `/bye` raises `EOFError`, as Ctrl-D does."""

    def __init__(self, chat: Conversation, connector: Connector, connection: ExitStack) -> None:
        """`connection` holds the conversation's model, which `/load` may replace."""
        self._chat, self._connector, self._connection = chat, connector, connection
        self._saved_here: set[Path] = set()

    def run(self, name: str, argument: str) -> None:
        name = _ALIASES.get(name, name.lower())
        if name not in _ARGUMENTS:
            hint = "".join(f" Did you mean /{match}?" for match in get_close_matches(name, _ARGUMENTS, n=1))
            raise InvalidRequestError(f"There is no command /{name}.{hint} /help lists them.")
        usage = _ARGUMENTS[name]
        if (argument and not usage) or (usage[:1].isalpha() and not argument):
            raise InvalidRequestError(f"Write `{f'/{name} {usage}'.strip()}`. {self._method(name).__doc__}")
        self._method(name)(argument)

    def completions(self, words: list[str]) -> list[str]:
        """Return what may follow these whole words of a command."""
        match words:
            case []:
                return [f"/{name}" for name in _ARGUMENTS]
            case ["/set"]:
                return [*FIELDS, *_SWITCHES, "think", "nothink", "system"]
            case ["/set", "parameter"]:
                return [*FIELDS]
            case ["/show"]:
                return [*_TOPICS, *FIELDS]
            case ["/save"]:
                return saved.saved_names()
            case ["/load"]:
                return [*saved.saved_names(), *open_catalog(self._connector.sources).names()]
        return []

    def _method(self, name: str) -> Callable[[str], None]:
        method: Callable[[str], None] = getattr(self, f"_{name}")
        return method

    def _set(self, argument: str) -> None:
        """Set an option, as in /set temperature 0.7, or unset it. Also: verbose, quiet, think, nothink."""
        argument = _SHORTHANDS.get(argument, re.sub(r"^think\s", "reasoning_effort ", argument))
        spelling, text = _first_word(re.sub(r"^parameter\s+", "", argument))
        if spelling == "system":
            self._system(text)
        elif argument in _SWITCHES:
            setattr(self._chat, *_SWITCHES[argument])
            tell(f"Set {argument}.")
        elif text:
            name = option_named(spelling)
            self._chat.options = parse_options({name: _value(name, text)}, self._chat.options)
            tell(f"Set {name} to {_shown(self._chat.options[name])}.")
            if (
                name == "max_context_length"
                and (self._chat.options[name] or 0) > self._chat.model.facts.context
            ):
                tell(
                    f"The model was loaded with {self._chat.model.facts.context}. For more, start again with --context."
                )
        else:
            self._chat.options.pop(name := option_named(spelling), None)
            tell(f"Unset {name}.")

    def _show(self, argument: str) -> None:
        """Show the model and the options, or one of: system, template, messages, an option's name."""
        chat, facts = self._chat, self._chat.model.facts
        options = [(name, _shown(value)) for name, value in chat.effective_options.items()]
        match argument:
            case "" | "info":
                print_columns([*self._summary(), *options])
            case "parameters" | "options":
                print_columns(options)
            case "system":
                print(
                    escape_controls(
                        chat.system or "None is set here, so the model's own applies, if it has one."
                    )
                )
            case "template":
                print(escape_controls(facts.chat_template or "The model has no chat template."))
            case "messages":
                for message in inputs.conversation(chat.history) if chat.history else ():
                    print(escape_controls(f"{message['role']}: {_text_of(message['content'])}"), end="\n\n")
            case _:
                name = option_named(argument)
                value = dict(options).get(name) or format_default(FIELDS[name].default) or "not set"
                print(escape_controls(f"{name}: {value}\n{FIELDS[name].description}"))

    def _summary(self) -> list[tuple[str, str]]:
        chat, model = self._chat, self._chat.model
        rows = {
            "model": model.name,
            "runs in": f"the server at {model.api.url}" if isinstance(model.api, Server) else "this process",
            "layers": describe_layers(model.facts),
            "context": str(model.facts.context),
            "messages": str(len(chat.history)),
            "system": chat.system,
        }
        return [(label, value) for label, value in rows.items() if value]

    def _system(self, argument: str) -> None:
        """Set the system message, or remove it."""
        self._chat.system = unquoted(argument) or None
        tell("Set the system message." if self._chat.system else "Removed the system message.")

    def _image(self, argument: str) -> None:
        """Attach an image to the next message."""
        # A terminal quotes the path of a file that is dropped on it.
        path = argument if os.path.lexists(argument) else unquoted(argument).replace("\\ ", " ")
        self._chat.attach([read_image(Path(path))])
        tell("The image goes with your next message.")

    def _save(self, argument: str) -> None:
        """Save the chat with its options, under a name or as a .json file."""
        chat, path = self._chat, saved.path_of(unquoted(argument))
        is_another = os.path.lexists(path) and path not in self._saved_here
        if is_another and not confirm(
            f"Replace the chat with {saved.load(path).model} in {path}?", default=False
        ):
            return
        saved.save(
            path,
            saved.SavedChat(
                version=saved.VERSION,
                model=chat.model.name,
                system=chat.system,
                options=chat.options,
                messages=chat.history,
            ),
        )
        self._saved_here.add(path)
        tell(f"Saved {len(chat.history)} messages in {path}.")

    def _load(self, argument: str) -> None:
        """Go on with a saved chat, or change to another model."""
        chat, name = self._chat, unquoted(argument)
        path = saved.path_of(name)
        if not (name.endswith(".json") or os.path.lexists(path)):
            self._change_model(name)
            return
        found = saved.load(path)
        chat.options = parse_options(found.options)
        chat.system, chat.history = found.system, found.messages
        self._saved_here.add(path)
        other = f" They were written with {found.model}." if found.model != chat.model.name else ""
        tell(f"Loaded {len(chat.history)} messages, which `/show messages` prints.{other}")

    def _change_model(self, typed: str) -> None:
        """Unload the model before the next one loads. If that fails, go back to the first."""
        earlier, located = self._chat.model, self._connector.locate(typed)
        self._connection.close()
        try:
            self._chat.model = self._connection.enter_context(self._connector.connect(*located))
        except (CorralError, KeyboardInterrupt):
            self._chat.model = self._connection.enter_context(
                self._connector.connect(earlier.name, earlier.served)
            )
            raise
        tell(f"The chat goes on with {self._chat.model.name}.")

    def _clear(self, _: str) -> None:
        """Forget the messages. The system message and the options stay."""
        self._chat.history, self._chat.images = [], []
        self._saved_here.clear()
        tell("Forgot the messages.")

    def _bye(self, _: str) -> None:
        """Leave, as Ctrl-D does."""
        raise EOFError

    def _help(self, _: str) -> None:
        """Show this list."""
        print_columns(
            [(f"/{name} {usage}", self._method(name).__doc__ or "") for name, usage in _ARGUMENTS.items()]
        )
        print(_KEYS)


def unquoted(text: str) -> str:
    """Return a text without the quotes around it, if it has any."""
    match = re.fullmatch(r'"""(.*)"""|"([^"]*)"|\'([^\']*)\'', text, re.DOTALL)
    return match[match.lastindex or 0].strip("\n") if match else text


def _first_word(text: str) -> tuple[str, str]:
    """Split off an option's name, which a space or = follows."""
    name, *rest = re.split(r"\s*=\s*|\s+", text, maxsplit=1)
    return name, "".join(rest)


def _value(name: str, text: str) -> str | list[str]:
    """Split the text of an option that takes several values into words, as a shell would."""
    if not is_list(name):
        return unquoted(text)
    if name in ("tools", "adapters"):
        return [text]
    try:
        return [word.replace("\\n", "\n") for word in map(unquoted, shlex.split(text, posix=False))]
    except ValueError as error:
        raise InvalidRequestError(f"{name}: {error}.") from None


def _shown(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _text_of(content: str | list[object]) -> str:
    parts = [content] if isinstance(content, str) else content
    return " ".join(part if isinstance(part, str) else "[image]" for part in parts)
