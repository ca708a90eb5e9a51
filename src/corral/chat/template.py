"""Runs a model's Jinja chat template in a sandbox, with the extras that transformers gives templates.

The sandbox is Jinja's own, plus limits on the time that a template takes and on the size of what it builds.
"""

import json
import math
import os
import threading
import time
from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, ClassVar, NoReturn

from jinja2 import Template, TemplateError, TemplateSyntaxError, nodes, pass_context
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import SandboxedEnvironment

from corral.config.chat import is_template_name
from corral.core.errors import InvalidRequestError, ModelError
from corral.core.files import NOT_TEXT, lines_of
from corral.core.requests import Message

# This counts the rendering thread's own CPU time, so a busy machine does not make a template fail.
_MAX_RENDER_SECONDS = 10
_MAX_CHARACTERS = 128_000_000
_MAX_INTEGER_BITS = 100_000
_STEPS_PER_CLOCK_CHECK = 32

# llama.cpp takes a name where a template belongs. Its other built-in templates are C++ code, which knows no tools.
_BUILT_IN = {
    "chatml": "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
}


class ChatTemplate:
    """A compiled template. Invalid Jinja raises ModelError, and any failure in rendering InvalidRequestError.

    `source` may also be the name of a built-in template, as it is in some GGUF files.
    """

    def __init__(self, source: str, bos_token: str = "", eos_token: str = "") -> None:
        self.source = _built_in_source(source) if is_template_name(source) else source
        environment = _Sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(
            bos_token=bos_token,
            eos_token=eos_token,
            raise_exception=_raise_exception,
            strftime_now=lambda form, days_ago=0: (datetime.now() - timedelta(days_ago)).strftime(form),
        )
        try:
            self._template = environment.compile_with_limits(self.source)
        except TemplateSyntaxError as error:
            raise ModelError(
                f"The model's chat template is not valid Jinja (line {error.lineno}: {error.message}). "
                "Correct it, or use a completion."
            ) from None

    def render(self, messages: list[Message], variables: dict[str, Any]) -> str:
        """Run the template. It adds the generation prompt unless `variables` say otherwise."""
        today = datetime.now()
        # Neither date has a time of day, which would make each prompt miss the prefix cache.
        defaults = {
            "add_generation_prompt": True,
            "date_string": f"{today:%d %b %Y}",
            "datetime": f"{today:%b %d %Y}",
        }
        _time_limit.restart()
        try:
            return self._template.render(defaults | variables | {"messages": messages})
        except Exception as error:  # A template is a program, and can fail in any way.
            raise InvalidRequestError(f"The model's chat template refused the messages: {error}") from None


def load_template_source(setting: str) -> str:
    """Return the Jinja source of a template setting, which holds the source, a file's path or a built-in name."""
    if not os.path.isfile(setting):  # noqa: PTH113 (never raises)
        if "{" in setting:
            return setting
        if is_template_name(setting):
            return _built_in_source(setting)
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


def _built_in_source(name: str) -> str:
    if name not in _BUILT_IN:
        raise InvalidRequestError(
            f"The chat template {name!r} is no file, and of llama.cpp's built-in templates Corral has only "
            f"{', '.join(_BUILT_IN)}. Set chat_template to a Jinja template, or to a file that holds one."
        )
    return _BUILT_IN[name]


class _GenerationTag(Extension):
    """The `{% generation %}` tag, with which transformers marks text for training. Here it does nothing."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """The `tojson` filter. Jinja's own escapes HTML and sorts keys, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, default=list, **options)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


class _TimeLimit(threading.local):
    """The deadline of the rendering that runs on the current thread."""

    steps = 0
    deadline = math.inf

    def restart(self) -> None:
        self.deadline = time.thread_time() + _MAX_RENDER_SECONDS

    def count_step(self) -> None:
        """Count a call or a loop iteration, and raise if the deadline has passed."""
        self.steps += 1
        if self.steps % _STEPS_PER_CLOCK_CHECK == 0 and time.thread_time() > self.deadline:
            raise TemplateError(f"it ran for more than {_MAX_RENDER_SECONDS} seconds. Send fewer messages.")


_time_limit = _TimeLimit()


class _Sandbox(SandboxedEnvironment):
    """Jinja's sandbox, with limits on time and size.

    A template can repeat work only in a loop or a call, and keep a value only by `set` or by passing it on, so the
    limits are checked there. It is not the immutable sandbox, because Kimi's templates append to lists. That is safe,
    since each request has its own data.
    """

    intercepted_binops = frozenset({"*", "**"})

    def compile_with_limits(self, source: str) -> Template:
        """Compile a template, with a time check in each loop and a size check on each assignment."""
        self.filters |= {"_limit_time": _limit_time, "_limit_size": _limit_size}
        tree = self.parse(source)
        for loop in list(tree.find_all(nodes.For)):
            loop.iter = _filter_node("_limit_time", loop.iter)
        for assignment in list(tree.find_all(nodes.Assign)):
            assignment.node = _filter_node("_limit_size", assignment.node)
        tree.set_environment(self)
        return self.from_string(tree)

    def call(self, context: Context, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        _time_limit.count_step()
        for argument in (*arguments, *keywords.values()):
            _check_size(argument)
        return super().call(context, function, *arguments, **keywords)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        """Check the size of a product or a power before it is computed."""
        match left, right:
            case int(), int():
                bits = (
                    left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
                )
                if bits > _MAX_INTEGER_BITS:
                    raise TemplateError("it computed a number that is too large.")
            case int(), str() | list() | tuple():
                _check_length(left * len(right))
            case str() | list() | tuple(), int():
                _check_length(len(left) * right)
        return super().call_binop(context, operator, left, right)

    @staticmethod
    def concat(pieces: Iterable[str]) -> str:
        """Join the pieces of a template's output, and stop as soon as they are too long."""
        collected, length = [], 0
        for piece in pieces:
            length += len(piece)
            _check_length(length)
            collected.append(piece)
        return "".join(collected)


def _filter_node(name: str, value: nodes.Node) -> nodes.Filter:
    """Return the syntax tree of `value | name`."""
    return nodes.Filter(value, name, [], [], None, None, lineno=value.lineno)


@pass_context  # This keeps Jinja from calling the filter while it compiles.
def _limit_time(_: Context, items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _time_limit.count_step()
        yield item


@pass_context
def _limit_size(_: Context, value: object) -> object:
    _check_size(value)
    return value


def _check_size(value: object) -> None:
    if isinstance(value, str | list | tuple):
        _check_length(len(value))


def _check_length(length: int) -> None:
    if length > _MAX_CHARACTERS:
        raise TemplateError(f"it made more than {_MAX_CHARACTERS:,} characters. Send less text.")
