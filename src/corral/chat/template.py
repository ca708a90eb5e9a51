"""A model's own Jinja chat template, in a sandbox, with the extras that transformers gives templates."""

import json
import math
import os
import threading
import time
from collections.abc import Iterable, Iterator
from datetime import datetime
from pathlib import Path
from typing import Any, ClassVar, NoReturn

from jinja2 import Template, TemplateError, TemplateSyntaxError, nodes, pass_context
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import SandboxedEnvironment

from corral.core.errors import InvalidRequestError, ModelError
from corral.core.files import NOT_TEXT, lines_of
from corral.core.requests import Message

# MERGED: Jinja's sandbox, with bounds on the time that a template takes and on the size of what it builds.


MOST_SECONDS = 10
"""Of the rendering thread's own processor time, so a busy machine refuses nothing more."""
MOST_CHARACTERS = 128_000_000
_MOST_BITS = 100_000
_STEPS_BETWEEN_CLOCKS = 32


class _Budget(threading.local):
    steps = 0
    ends = math.inf

    def step(self) -> None:
        self.steps += 1
        if not self.steps % _STEPS_BETWEEN_CLOCKS and time.thread_time() > self.ends:
            raise TemplateError(f"it ran for more than {MOST_SECONDS} seconds. Send fewer messages.")


_budget = _Budget()


class Sandbox(SandboxedEnvironment):
    """A template can repeat work only in a loop or a call, and keep a value only by `set` or by passing it on.

    It is not the immutable sandbox: Kimi's templates append to lists, and each request's data is its own.
    """

    intercepted_binops = frozenset({"*", "**"})

    def bounded(self, source: str) -> Template:
        self.filters |= {"_timed": _timed, "_kept": _kept}
        tree = self.parse(source)
        for loop in list(tree.find_all(nodes.For)):
            loop.iter = _through("_timed", loop.iter)
        for assignment in list(tree.find_all(nodes.Assign)):
            assignment.node = _through("_kept", assignment.node)
        tree.set_environment(self)
        return self.from_string(tree)

    def call(self, context: Context, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        _budget.step()
        for argument in (*arguments, *keywords.values()):
            _check_size(argument)
        return super().call(context, function, *arguments, **keywords)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        match left, right:
            case int(), int():
                bits = (
                    left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
                )
                if bits > _MOST_BITS:
                    raise TemplateError("it computed a number that is too large.")
            case (int(times), str() | list() | tuple() as part) | (
                str() | list() | tuple() as part,
                int(times),
            ):
                _check_length(len(part) * times)
        return super().call_binop(context, operator, left, right)

    @staticmethod
    def concat(pieces: Iterable[str]) -> str:
        kept, length = [], 0
        for piece in pieces:
            _check_length(length := length + len(piece))
            kept.append(piece)
        return "".join(kept)


def render(template: Template, variables: dict[str, Any]) -> str:
    _budget.ends = time.thread_time() + MOST_SECONDS
    return template.render(variables)


def _through(name: str, value: nodes.Node) -> nodes.Filter:
    return nodes.Filter(value, name, [], [], None, None, lineno=value.lineno)


@pass_context  # Which keeps Jinja from calling it while it compiles.
def _timed(_: Context, items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _budget.step()
        yield item


@pass_context
def _kept(_: Context, value: object) -> object:
    _check_size(value)
    return value


def _check_size(value: object) -> None:
    if isinstance(value, str | list | tuple):
        _check_length(len(value))


def _check_length(length: int) -> None:
    if length > MOST_CHARACTERS:
        raise TemplateError(f"it made more than {MOST_CHARACTERS:,} characters. Send less text.")


class ChatTemplate:
    def __init__(self, source: str, bos_token: str = "", eos_token: str = "") -> None:
        self.source = source
        environment = Sandbox(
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
            return render(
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
