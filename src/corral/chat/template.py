"""A model's own Jinja chat template, in a sandbox, with the extras that transformers gives templates."""

import json
import os
from datetime import datetime
from pathlib import Path
from typing import Any, ClassVar, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser

from corral.chat import sandbox
from corral.core.errors import InvalidRequestError, ModelError
from corral.core.requests import Message
from corral.core.textfiles import NOT_TEXT, lines_of


class ChatTemplate:
    def __init__(self, source: str, bos_token: str = "", eos_token: str = "") -> None:
        self.source = source
        environment = sandbox.Sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(
            bos_token=bos_token,
            eos_token=eos_token,
            raise_exception=_refuse,
            strftime_now=lambda form: datetime.now().strftime(form),
        )
        try:
            self._template = environment.bounded(source)
        except TemplateSyntaxError as error:
            raise ModelError(
                f"The model's chat template is not valid Jinja (line {error.lineno}: {error.message}). "
                "Correct it, or use a completion."
            ) from None

    def render(self, messages: list[Message], variables: dict[str, Any]) -> str:
        try:
            return sandbox.render(
                self._template, {"add_generation_prompt": True} | variables | {"messages": messages}
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise InvalidRequestError(f"The model's chat template refused the messages: {error}") from None


def source_of(setting: str) -> str:
    """A setting holds a template, or names a file that does."""
    if "{" in setting and not os.path.isfile(setting):  # noqa: PTH113 (never raises)
        return setting
    try:
        with Path(setting).open("rb") as file:
            source = lines_of(file).read()
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise InvalidRequestError(f"The template {setting} cannot be read: {reason}.") from None
    if NOT_TEXT.search(source):
        raise InvalidRequestError(f"The template {setting} is not UTF-8 text. Save it as UTF-8.")
    if not source.strip():
        raise InvalidRequestError(f"The template {setting} is empty. Save it again.")
    return source


class _GenerationTag(Extension):
    """`{% generation %}` marks text for training. Here it does nothing."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, default=list, **options)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)
