"""Completes the names of models in a shell. Typer completes the commands and the flags."""

import os
import re
from contextlib import redirect_stdout, suppress
from io import StringIO

import typer

from corral.cli.naming import open_catalog
from corral.config.server import Sources
from corral.core.errors import CorralError


def complete_model(context: typer.Context, incomplete: str) -> list[str]:
    """Return the listed names that start with the word that a shell is completing."""
    try:
        names = open_catalog({name: context.params.get(name) for name in Sources.model_fields}).names()
    except CorralError:
        return []
    # A name may come from any file, and the shell would interpret what it inserts.
    return [name for name in names if name.startswith(incomplete) and re.fullmatch(r"[\w.:/@+-]+", name)]


def is_bash_asking() -> bool:
    return os.environ.get("_CORRAL_COMPLETE") == "complete_bash"


def answer_bash(app: typer.Typer) -> None:
    """Print the completions for bash, which splits words at colons and so would never complete `qwen3:8b`."""
    typed = os.environ["COMP_WORDS"].split("\n")[: int(os.environ["COMP_CWORD"]) + 1]
    words = re.sub(r"\n:(\n|$)", ":", "\n".join(typed)).split("\n")
    os.environ.update(COMP_WORDS="\n".join(words), COMP_CWORD=str(len(words) - 1))
    with redirect_stdout(StringIO()) as answer, suppress(SystemExit):
        app([], prog_name="corral")
    for candidate in answer.getvalue().split():
        print(candidate[words[-1].rfind(":") + 1 :])
