"""How each family of models writes its tool calls. The strings are those of `patterns`."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from corral.core.errors import InvalidRequestError

# MERGED: The fixed text of a format. In it, white space may be left out, `(text)?` is optional and `$id` is any short id.


_PIECES = re.compile(r"(\(.*?\)\?|\$id|\s)")
_OPTIONAL = re.compile(r"\(.*?\)\?")
_FREE = {"$id": "[A-Za-z0-9]{1,9}", " ": " ?", "\n": r"\n{0,2}"}


def plain(pattern: str) -> str:
    """The usual way to write it."""
    return _OPTIONAL.sub("", pattern).replace("$id", "0" * 9)


def words(pattern: str) -> list[str]:
    """What every way to write it holds, in order."""
    return [word for word in _PIECES.split(pattern)[::2] if word]


def translate(pattern: str, literal: Callable[[str], str], regex: Callable[[str], str]) -> str:
    """Write it in a language that has literals, regular expressions, and `(...)?` with the usual meaning."""
    pieces = []
    for piece in filter(None, _PIECES.split(pattern)):
        if _OPTIONAL.fullmatch(piece):
            pieces.append(f"({translate(piece[1:-2], literal, regex)})?")
        else:
            pieces.append(regex(_FREE[piece]) if piece in _FREE else literal(piece))
    return "".join(pieces)


# ruff: noqa: RUF001 (DeepSeek's tokens hold full-width bars)


@dataclass(frozen=True)
class Arguments:
    """`opening pair (between pair)* closing`. Unless `quote` says otherwise, a value is JSON."""

    pair: str
    opening: str = ""
    between: str = ""
    closing: str = ""
    quote: str = ""
    """What stands around a string. Only JSON's own has escapes. With none, the pair's closing tag ends the string."""
    string_pair: str = ""
    """Where a string's pair differs from the others."""

    def around(self, *, string: bool) -> list[str]:
        """The text before the key, between key and value, and after the value."""
        return re.split(r"\$key|\$value", (string and self.string_pair) or self.pair)

    def write(self, arguments: dict[str, Any], fixed: Callable[[str], str] = plain) -> str:
        pairs = []
        for key, value in arguments.items():
            before, middle, after = map(fixed, self.around(string=isinstance(value, str)))
            pairs.append(before + self.write_key(key) + middle + self.write_value(value) + after)
        return self.opening + self.between.join(pairs) + self.closing

    def write_key(self, key: str) -> str:
        if self == JSON:
            return json.dumps(key, ensure_ascii=False)[1:-1]
        return self.write_value(key) if self.nests and ":" in key else key

    def write_value(self, value: Any) -> str:
        if isinstance(value, str) and self != JSON:
            return self.quote + value + self.quote
        if isinstance(value, dict) and self.nests:
            return self.write(value)
        if isinstance(value, list) and self.nests:
            return f"[{self.between.join(map(self.write_value, value))}]"
        return json.dumps(value, ensure_ascii=False)

    @property
    def nests(self) -> bool:
        """Objects and lists within a value are written in this syntax too, and it is not JSON."""
        return self.quote not in ("", '"')


JSON = Arguments('"$key": $value', "{", ", ", "}", quote='"')
# Between tags, several templates print these as Python does, so that is what their models learned.
CONSTANTS = {
    "null": {"null": "null", "None": "null"},
    "boolean": {"true": "true", "false": "false", "True": "true", "False": "false"},
}


@dataclass(frozen=True)
class ToolCallFormat:
    """A reply's calls are `opening call (between call)* closing`."""

    opening: str
    call: str
    closing: str = ""
    between: str | None = None
    """None if a reply holds one call at most."""
    arguments: Arguments = JSON
    history_id: str = "{number:09}"
    """What the template is given as a call's id."""

    @property
    def head(self) -> str:
        return self.call.partition("$name")[0]

    @property
    def middle(self) -> str:
        return self.call.partition("$name")[2].partition("$arguments")[0]

    @property
    def tail(self) -> str:
        return self.call.partition("$arguments")[2]

    @property
    def tag(self) -> str:
        """The text that announces calls; empty if none does. The start of a list is one token with what follows it."""
        return plain(self.opening).rstrip("[ \n")

    @property
    def after_tag(self) -> str:
        return self.opening.rpartition(self.tag)[2] if self.tag else self.opening

    @property
    def first_word(self) -> str:
        """What a call starts with if the tag is left out; empty if that is the name itself."""
        return next(iter(words(self.head)), "")

    @property
    def another(self) -> tuple[str, str]:
        """`between`, as what announces a further call and the white space after that."""
        announcement = (self.between or "").rstrip()
        return announcement, (self.between or "")[len(announcement) :]

    def write(self, calls: list[tuple[str, dict[str, Any]]]) -> str:
        head, middle, tail = map(plain, (self.head, self.middle, self.tail))
        written = (head + name + middle + self.arguments.write(arguments) + tail for name, arguments in calls)
        between = self.closing + self.opening if self.between is None else self.between
        return plain(self.opening) + plain(between).join(written) + self.closing

    def is_in(self, text: str, name: str, key: str, value: str) -> bool:
        """Whether the text holds a call with this one string argument."""
        arguments = self.arguments.write({key: value}, str)
        pattern = self.opening + self.head + name + self.middle + arguments + self.tail
        return bool(re.search(translate(pattern, re.escape, str), text))


def _each_within(opening: str, call: str, closing: str, arguments: Arguments = JSON) -> ToolCallFormat:
    return ToolCallFormat(opening, call, closing, f"{closing}\n{opening}", arguments)


_JSON_CALL = '{"name": "$name", "arguments": $arguments}'
_HERMES = _each_within("<tool_call>", f"\n{_JSON_CALL}\n", "</tool_call>")
_GLM = Arguments("<arg_key>$key</arg_key>\n<arg_value>$value</arg_value>\n")
_DEEPSEEK = ToolCallFormat(
    "<｜tool▁calls▁begin｜>",
    "<｜tool▁call▁begin｜>$name<｜tool▁sep｜>$arguments<｜tool▁call▁end｜>",
    "<｜tool▁calls▁end｜>",
    between="\n",
)
_DSML = ToolCallFormat(
    "<｜DSML｜tool_calls>\n",
    '<｜DSML｜invoke name="$name">\n$arguments</｜DSML｜invoke>\n',
    "</｜DSML｜tool_calls>",
    between="",
    arguments=Arguments(
        '<｜DSML｜parameter name="$key" string="false">$value</｜DSML｜parameter>\n',
        string_pair='<｜DSML｜parameter name="$key" string="true">$value</｜DSML｜parameter>\n',
    ),
)

FORMATS = {
    "hermes": _HERMES,
    "qwen-xml": _each_within(
        "<tool_call>",
        "\n<function=$name>\n$arguments</function>\n",
        "</tool_call>",
        Arguments("<parameter=$key>\n$value\n</parameter>\n"),
    ),
    "llama-3": ToolCallFormat(
        "(<|python_tag|>)?", '{("type": "function", )?"name": "$name", "parameters": $arguments}'
    ),
    "mistral": ToolCallFormat("[TOOL_CALLS]", "$name([CALL_ID]$id)?[ARGS]$arguments", between="[TOOL_CALLS]"),
    "mistral-nemo": ToolCallFormat(
        "[TOOL_CALLS][", '{"name": "$name", "arguments": $arguments(, "id": "$id")?}', "]", between=", "
    ),
    "deepseek-r1": replace(
        _DEEPSEEK,
        call="<｜tool▁call▁begin｜>function<｜tool▁sep｜>$name\n```json\n$arguments\n```<｜tool▁call▁end｜>",
    ),
    "deepseek-v3.1": _DEEPSEEK,
    "deepseek-v3.2": replace(
        _DSML, opening="<｜DSML｜function_calls>\n", closing="</｜DSML｜function_calls>"
    ),
    "deepseek-v4": _DSML,
    "glm": _each_within("<tool_call>", "$name\n$arguments", "</tool_call>", _GLM),
    "kimi": ToolCallFormat(
        "<|tool_calls_section_begin|>",
        "<|tool_call_begin|>functions.$name:$id<|tool_call_argument_begin|>$arguments<|tool_call_end|>",
        "<|tool_calls_section_end|>",
        between="",
        history_id="functions.{name}:{number}",
    ),
    "kimi-k3": ToolCallFormat(
        "(<|open|>response<|sep|><|close|>response<|sep|>)?<|open|>tools<|sep|>",
        '<|open|>call tool="$name" index="$id"<|sep|>$arguments<|close|>call<|sep|>',
        "<|close|>tools<|sep|>",
        between="",
        arguments=Arguments(
            '<|open|>argument key="$key" type="$id"<|sep|>$value<|close|>argument<|sep|>',
        ),
    ),
    "gemma": _each_within(
        "<|tool_call>",
        "call:$name$arguments",
        "<tool_call|>",
        Arguments("$key:$value", "{", ",", "}", '<|"|>'),
    ),
    "gpt-oss": ToolCallFormat(
        "(<|channel|>commentary)? to=functions.",
        "$name(<|channel|>commentary)?(<|channel|>analysis)? (<|constrain|> )?(json)?<|message|>$arguments",
    ),
    "minimax": ToolCallFormat(
        "<minimax:tool_call>\n",
        '<invoke name="$name">\n$arguments</invoke>\n',
        "</minimax:tool_call>",
        between="",
        arguments=Arguments('<parameter name="$key">$value</parameter>\n'),
    ),
    "nemotron": ToolCallFormat("<TOOLCALL>[", _JSON_CALL, "]</TOOLCALL>", between=", "),
    # For a template that writes no calls, or none that is known. Corral then describes the tools itself.
    "generic": _HERMES,
}


def named(name: str) -> ToolCallFormat:
    if name not in FORMATS:
        raise InvalidRequestError(f"There is no tool format {name!r}. Choose one of {', '.join(FORMATS)}.")
    return FORMATS[name]
