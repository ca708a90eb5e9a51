"""The syntax in which each model family writes its tool calls.

A format is only data. The grammar (`grammar.py`), the streaming parser (`parser.py` and `chat/output_parser.py`) and
the detection from a chat template (`chat/template_caps.py`) are all derived from it.

To add a format:

1. Add a `ToolCallFormat` to `FORMATS`, with an `ArgumentSyntax` unless its arguments are JSON. Templates that write
   this syntax are then detected, and `--tool-format` takes its name. If two formats match, the earlier one wins.
2. Add a row to the table in docs/tools.md. tests/chat/test_real_templates.py checks that table against llama.cpp's
   templates, and tests/chat/test_tool_calls.py tests every entry of `FORMATS`. To have it test the format's tags as
   control tokens too, add them to `TAGS` in tests/chat/replies.py.
3. If the family also has its own tags for reasoning, add a `ReasoningFormat` in `chat/reasoning.py`.

A format's strings are *patterns*: literal text, with these exceptions.

- A space may be left out, and a line break may be left out or doubled.
- `(text)?` is optional.
- `$id` is any short id.
- `$name` and `$arguments` in a call, and `$key` and `$value` in an argument, are where those go.
"""

# ruff: noqa: RUF001 (DeepSeek's tokens hold full-width bars)

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from corral.core.errors import InvalidRequestError

CONSTANT_SPELLINGS = {
    "null": {"null": "null", "None": "null"},
    "boolean": {"true": "true", "false": "false", "True": "true", "False": "false"},
}
"""For each JSON type, the ways to write its constants between tags, and the JSON that each one means.

Several templates print these values as Python does, so that is what their models learned.
"""

_VARIABLE_PART = re.compile(r"(\(.*?\)\?|\$id|\s)")
_OPTIONAL_PART = re.compile(r"\(.*?\)\?")
_REGEX_FOR_PART = {"$id": "[A-Za-z0-9]{1,10}", " ": " ?", "\n": r"\n{0,2}"}


def canonical_text(pattern: str) -> str:
    """Return the usual way to write a pattern: with all its white space, and without its optional parts."""
    return _OPTIONAL_PART.sub("", pattern).replace("$id", "0" * 9)


def required_words(pattern: str) -> list[str]:
    """Return, in order, the runs of literal text that every match of a pattern holds."""
    return [word for word in _VARIABLE_PART.split(pattern)[::2] if word]


def translate_pattern(pattern: str, literal: Callable[[str], str], regex: Callable[[str], str]) -> str:
    """Translate a pattern to a language in which `(...)?` is optional, such as Lark or a regular expression.

    `literal` and `regex` write a literal text and a regular expression in that language.
    """
    pieces = []
    for piece in filter(None, _VARIABLE_PART.split(pattern)):
        if _OPTIONAL_PART.fullmatch(piece):
            pieces.append(f"({translate_pattern(piece[1:-2], literal, regex)})?")
        else:
            pieces.append(regex(_REGEX_FOR_PART[piece]) if piece in _REGEX_FOR_PART else literal(piece))
    return "".join(pieces)


@dataclass(frozen=True)
class ArgumentSyntax:
    """How a call's arguments are written: `opening pair (separator pair)* closing`.

    There are three kinds, which `quote` tells apart: JSON itself, a JSON-like syntax with its own quotation marks, and
    a tagged syntax with none. In a tagged syntax, a string runs to the pair's closing tag, and other values are JSON.
    """

    pair: str
    """The pattern of one argument, with `$key` and `$value`."""
    opening: str = ""
    separator: str = ""
    closing: str = ""
    quote: str = ""
    """The quotation mark around a string. Only JSON's own allows escapes."""
    string_pair: str = ""
    """The pattern of an argument whose value is a string, if it differs from `pair`."""

    @property
    def is_tagged(self) -> bool:
        """Whether values stand between tags, and strings have no quotation marks."""
        return not self.quote

    @property
    def is_json_like(self) -> bool:
        """Whether this syntax is not JSON, but also applies to the objects and lists inside a value."""
        return self.quote not in ("", '"')

    def split_pair(self, *, is_string: bool) -> list[str]:
        """Return the patterns before the key, between the key and the value, and after the value."""
        return re.split(r"\$key|\$value", self.string_pair if is_string and self.string_pair else self.pair)

    def write(self, arguments: dict[str, Any], write_pattern: Callable[[str], str] = canonical_text) -> str:
        """Write arguments in this syntax. `write_pattern` gives the text for each pattern around a key or a value."""
        pairs = []
        for key, value in arguments.items():
            before, middle, after = map(write_pattern, self.split_pair(is_string=isinstance(value, str)))
            pairs.append(before + self.write_key(key) + middle + self.write_value(value) + after)
        return self.opening + self.separator.join(pairs) + self.closing

    def write_key(self, key: str) -> str:
        """Write what goes in place of `$key`. A JSON-like syntax quotes only a key that holds a colon."""
        if self == JSON_SYNTAX:
            return json.dumps(key, ensure_ascii=False)[1:-1]
        return self.write_value(key) if self.is_json_like and ":" in key else key

    def write_value(self, value: Any) -> str:
        """Write what goes in place of `$value`."""
        if isinstance(value, str) and self != JSON_SYNTAX:
            return self.quote + value + self.quote
        if isinstance(value, dict) and self.is_json_like:
            return self.write(value)
        if isinstance(value, list) and self.is_json_like:
            return f"[{self.separator.join(map(self.write_value, value))}]"
        return json.dumps(value, ensure_ascii=False)


JSON_SYNTAX = ArgumentSyntax('"$key": $value', opening="{", separator=", ", closing="}", quote='"')


@dataclass(frozen=True)
class ToolCallFormat:
    """How a reply's tool calls are written: `opening call (separator call)* closing`."""

    opening: str
    call: str
    """The pattern of one call, with `$name` and `$arguments`."""
    closing: str = ""
    separator: str | None = None
    """The pattern between two calls, or None if a reply holds at most one."""
    arguments: ArgumentSyntax = JSON_SYNTAX
    call_id_template: str = "{number:09}"
    """The id that the chat template is given for an earlier call, made from its `name` and `number`."""

    @property
    def before_name(self) -> str:
        return self.call.partition("$name")[0]

    @property
    def after_name(self) -> str:
        """The pattern between a call's name and its arguments."""
        return self.call.partition("$name")[2].partition("$arguments")[0]

    @property
    def after_arguments(self) -> str:
        return self.call.partition("$arguments")[2]

    @property
    def tag(self) -> str:
        """The text that announces tool calls, or an empty string if the format has none.

        A trailing `[` is left out, since it is usually one token with what follows it.
        """
        return canonical_text(self.opening).rstrip("[ \n")

    @property
    def after_tag(self) -> str:
        """The rest of the pattern `opening`, after the tag."""
        return self.opening.rpartition(self.tag)[2] if self.tag else self.opening

    @property
    def first_word(self) -> str:
        """The text that a call starts with if the model leaves the tag out. It is empty if the name comes first."""
        return next(iter(required_words(self.before_name)), "")

    def split_separator(self) -> tuple[str, str]:
        """Split `separator` into the part that announces another call, and the white space after that."""
        separator = self.separator or ""
        announcement = separator.rstrip()
        return announcement, separator[len(announcement) :]

    def write(self, calls: list[tuple[str, dict[str, Any]]]) -> str:
        """Write calls, each given as a name and arguments, as the model would."""
        head, middle, tail = map(canonical_text, (self.before_name, self.after_name, self.after_arguments))
        texts = (head + name + middle + self.arguments.write(arguments) + tail for name, arguments in calls)
        separator = self.closing + self.opening if self.separator is None else self.separator
        return canonical_text(self.opening) + canonical_text(separator).join(texts) + self.closing

    def occurs_in(self, text: str, *, name: str, key: str, value: str) -> bool:
        """Whether the text holds, in this format, a call to `name` with just this one string argument."""
        arguments = self.arguments.write({key: value}, write_pattern=str)
        pattern = self.opening + self.before_name + name + self.after_name + arguments + self.after_arguments
        return bool(re.search(translate_pattern(pattern, re.escape, str), text))


def _tags_around_each_call(
    opening: str, call: str, closing: str, arguments: ArgumentSyntax = JSON_SYNTAX
) -> ToolCallFormat:
    """Return a format that repeats `opening` and `closing` around every call."""
    return ToolCallFormat(opening, call, closing, separator=f"{closing}\n{opening}", arguments=arguments)


def _key_value_tags(prefix: str = "", suffix: str = "") -> ArgumentSyntax:
    """Return GLM's syntax of arguments. Other families add a prefix or a suffix to the names of its tags."""
    key, value = f"{prefix}arg_key{suffix}", f"{prefix}arg_value{suffix}"
    return ArgumentSyntax(f"<{key}>$key</{key}>\n<{value}>$value</{value}>\n")


_JSON_CALL = '{"name": "$name", "arguments": $arguments}'
_HERMES = _tags_around_each_call("<tool_call>", f"\n{_JSON_CALL}\n", "</tool_call>")
_JSON_CALL_WITH_ID = '{"name": "$name", "arguments": $arguments(, "id": "$id")?}'
_DEEPSEEK = ToolCallFormat(
    "<｜tool▁calls▁begin｜>",
    "<｜tool▁call▁begin｜>$name<｜tool▁sep｜>$arguments<｜tool▁call▁end｜>",
    "<｜tool▁calls▁end｜>",
    separator="\n",
)
_DSML = ToolCallFormat(
    "<｜DSML｜tool_calls>\n",
    '<｜DSML｜invoke name="$name">\n$arguments</｜DSML｜invoke>\n',
    "</｜DSML｜tool_calls>",
    separator="",
    arguments=ArgumentSyntax(
        '<｜DSML｜parameter name="$key" string="false">$value</｜DSML｜parameter>\n',
        string_pair='<｜DSML｜parameter name="$key" string="true">$value</｜DSML｜parameter>\n',
    ),
)

FORMATS = {
    "hermes": _HERMES,
    "qwen-xml": _tags_around_each_call(
        "<tool_call>",
        "\n<function=$name>\n$arguments</function>\n",
        "</tool_call>",
        ArgumentSyntax("<parameter=$key>\n$value\n</parameter>\n"),
    ),
    "llama-3": ToolCallFormat(
        "(<|python_tag|>)?", '{("type": "function", )?"name": "$name", "parameters": $arguments}'
    ),
    "mistral": ToolCallFormat(
        "[TOOL_CALLS]", "$name([CALL_ID]$id)?[ARGS]$arguments", separator="[TOOL_CALLS]"
    ),
    "mistral-nemo": ToolCallFormat("[TOOL_CALLS][", _JSON_CALL_WITH_ID, "]", separator=", "),
    "deepseek-r1": replace(
        _DEEPSEEK,
        call="<｜tool▁call▁begin｜>function<｜tool▁sep｜>$name\n```json\n$arguments\n```<｜tool▁call▁end｜>",
    ),
    "deepseek-v3.1": _DEEPSEEK,
    "deepseek-v3.2": replace(
        _DSML, opening="<｜DSML｜function_calls>\n", closing="</｜DSML｜function_calls>"
    ),
    "deepseek-v4": _DSML,
    "glm": _tags_around_each_call("<tool_call>", "$name\n$arguments", "</tool_call>", _key_value_tags()),
    "kimi": ToolCallFormat(
        "<|tool_calls_section_begin|>",
        "<|tool_call_begin|>functions.$name:$id<|tool_call_argument_begin|>$arguments<|tool_call_end|>",
        "<|tool_calls_section_end|>",
        separator="",
        call_id_template="functions.{name}:{number}",
    ),
    "kimi-k3": ToolCallFormat(
        "(<|open|>response<|sep|><|close|>response<|sep|>)?<|open|>tools<|sep|>",
        '<|open|>call tool="$name" index="$id"<|sep|>$arguments<|close|>call<|sep|>',
        "<|close|>tools<|sep|>",
        separator="",
        arguments=ArgumentSyntax(
            '<|open|>argument key="$key" type="$id"<|sep|>$value<|close|>argument<|sep|>',
        ),
    ),
    "gemma": _tags_around_each_call(
        "<|tool_call>",
        "call:$name$arguments",
        "<tool_call|>",
        ArgumentSyntax("$key:$value", opening="{", separator=",", closing="}", quote='<|"|>'),
    ),
    "gpt-oss": ToolCallFormat(
        "(<|channel|>commentary)? to=functions.",
        "$name(<|channel|>commentary)?(<|channel|>analysis)? (<|constrain|> )?(json)?<|message|>$arguments",
    ),
    "minimax": ToolCallFormat(
        "<minimax:tool_call>\n",
        '<invoke name="$name">\n$arguments</invoke>\n',
        "</minimax:tool_call>",
        separator="",
        arguments=ArgumentSyntax('<parameter name="$key">$value</parameter>\n'),
    ),
    "nemotron": ToolCallFormat("<TOOLCALL>[", _JSON_CALL, "]</TOOLCALL>", separator=", "),
    "minimax-m1": ToolCallFormat("<tool_calls>\n", f"{_JSON_CALL}\n", "</tool_calls>", separator=""),
    "apriel": ToolCallFormat("<tool_calls>[", _JSON_CALL_WITH_ID, "]</tool_calls>", separator=", "),
    "firefunction": ToolCallFormat("functools[", _JSON_CALL, "]", separator=", "),
    "gigachat": ToolCallFormat("<|function_call|>", _JSON_CALL),
    # The brace belongs to the opening, or an answer in JSON whose first key is a tool's name would be a call.
    "apertus": ToolCallFormat(
        '<|tools_prefix|>[{"', '$name": $arguments}', "]<|tools_suffix|>", separator=', {"'
    ),
    "cohere": ToolCallFormat(
        "<|START_ACTION|>[\n    ",
        '{"tool_call_id": "$id", "tool_name": "$name", "parameters": $arguments}',
        "\n]<|END_ACTION|>",
        separator=",\n    ",
    ),
    "solar": ToolCallFormat(
        "<|tool_calls|>",
        "<|tool_call:begin|>$id<|tool_call:name|>$name<|tool_call:args|>$arguments<|tool_call:end|>",
        separator="",
    ),
    "seed": _tags_around_each_call(
        "<seed:tool_call>",
        "\n<function=$name>\n$arguments</function>\n",
        "</seed:tool_call>",
        ArgumentSyntax("<parameter=$key>$value</parameter>\n"),
    ),
    "hy3": ToolCallFormat(
        "<tool_calls:opensource>\n",
        "<tool_call:opensource>$name<tool_sep:opensource>\n$arguments</tool_call:opensource>\n",
        "</tool_calls:opensource>",
        separator="",
        arguments=_key_value_tags(suffix=":opensource"),
    ),
    "k2-horizon": ToolCallFormat(
        "<ifm|tool_calls>\n",
        "<ifm|tool_call>$name\n$arguments</ifm|tool_call>\n",
        "</ifm|tool_calls>",
        separator="",
        arguments=_key_value_tags(prefix="ifm|"),
    ),
    # This serves a template that writes no calls, or none in a known format. Corral then describes the tools itself.
    "generic": _HERMES,
}


def get_format(name: str) -> ToolCallFormat:
    """Return the format with this name, or raise an error that lists the names."""
    if name not in FORMATS:
        raise InvalidRequestError(f"There is no tool format {name!r}. Choose one of {', '.join(FORMATS)}.")
    return FORMATS[name]
