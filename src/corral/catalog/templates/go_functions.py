"""The functions of Go's templates, and those of Sprig and Ollama that prompts use, as Jinja expressions."""

import json
import re
from collections.abc import Callable

# Go prints a list of strings in brackets. Ollama's tools and arguments print as JSON, which Go writes compactly,
# and with HTML's characters escaped.
MACROS = r"""
{% macro json(value, sort=false) %}
{{ value | tojson(separators=(",", ":"), sort_keys=sort)
   | replace("<", "\\u003c") | replace(">", "\\u003e") | replace("&", "\\u0026") }}
{%- endmacro %}
{% macro text(value) %}
{% if value is string %}{{ value }}
{%- elif value is none %}
{% elif value is sequence and value is not mapping and not value | reject("string") | list %}[{{ value | join(" ") }}]
{%- else %}{{ json(value) }}
{%- endif %}
{% endmacro %}
""".lstrip()

_FIXED = {
    "not": "not {0}",
    "ne": "{0} != {1}",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "gt": "{0} > {1}",
    "ge": "{0} >= {1}",
    "len": "({0}.encode() if {0} is string else {0} or []) | length",
    "json": "json({0})",
    "toJson": "json({0}, true)",
    "currentDate": "strftime_now('%Y-%m-%d')",
    "add1": "{0} + 1",
    "sub": "{0} - {1}",
    "mod": "{0} % {1}",
    "default": "{1} or {0}",
    "empty": "not {0}",
    "join": "({1} or []) | join({0})",
    "trim": "{0}.strip()",
    "upper": "{0}.upper()",
    "lower": "{0}.lower()",
    "contains": "{0} in {1}",
    "hasPrefix": "{1}.startswith({0})",
    "hasSuffix": "{1}.endswith({0})",
    "trimPrefix": "{1}.removeprefix({0})",
    "trimSuffix": "{1}.removesuffix({0})",
    "replace": "{2}.replace({0}, {1})",
}


def literal(text: str | dict[str, str] | list[dict[str, str]]) -> str:
    """The only way in which a file's text enters the Jinja, so that it can never be code."""
    return json.dumps(text, ensure_ascii=False)


def effort(is_used: bool) -> str:
    """Declares `effort`. A worker trusts a template that names `reasoning_effort` to honour it."""
    return '{% set effort = reasoning_effort or "" %}\n' if is_used else '{% set effort = "" %}\n'


def is_function(name: str) -> bool:
    return name in _FIXED or name in _VARIADIC


def call(name: str, arguments: list[str]) -> str:
    """Raises `ValueError` with what is wrong."""
    if name in _VARIADIC:
        if len(arguments) < (2 if name == "eq" else 1):
            raise ValueError(f"gives `{name}` too few arguments")
        return f"({_VARIADIC[name](*arguments)})"
    needed = len(set(re.findall(r"\{\d\}", _FIXED[name])))
    if len(arguments) != needed:
        raise ValueError(f"gives `{name}` {len(arguments)} arguments instead of {needed}")
    return f"({_FIXED[name].format(*map(as_list, arguments) if name == 'len' else arguments)})"


def as_list(value: str) -> str:
    """A schema's `type` is one name or several, but Ollama's templates always see a list."""
    return f"([{value}] if {value} is string else {value})" if value.endswith('.get("type")') else value


def _index(value: str, *keys: str) -> str:
    value = as_list(value)
    for key in keys:
        value = f"({value}.get({key}) if {value} is mapping else {value}[{key}])"
    return value


def _slice(value: str, start: str = "", end: str = "", _capacity: str = "") -> str:
    return f"{value}.encode()[{start}:{end}].decode('utf-8', 'ignore') if {value} is string else {value}[{start}:{end}]"


def _print(first: str, *rest: str) -> str:
    """Go puts a space between two values if neither is a string."""
    pairs = zip((first, *rest), rest, strict=False)
    return f"text({first})" + "".join(
        f" ~ ('' if {a} is string or {b} is string else ' ') ~ text({b})" for a, b in pairs
    )


def _printf(form: str, *values: str) -> str:
    if not form.startswith('"'):
        raise ValueError("gives `printf` a format that is not a constant, which is not supported")
    pieces, left = [], list(values)
    for piece in re.split(r"(%.?)", json.loads(form)):
        if piece in ("%s", "%d", "%v", "%q") and left:
            pieces.append(f"({left.pop(0)} | tojson)" if piece == "%q" else f"text({left.pop(0)})")
        elif piece == "%%" or not piece.startswith("%"):
            pieces.append(literal(piece.removeprefix("%")))
        else:
            raise ValueError(f"uses `{piece}` in `printf`, which lacks its value or is not supported")
    return " ~ ".join(pieces)


_VARIADIC: dict[str, Callable[..., str]] = {
    "and": lambda *values: " and ".join(values),
    "or": lambda *values: " or ".join(values),
    "add": lambda *values: " + ".join(values),
    "mul": lambda *values: " * ".join(values),
    "eq": lambda value, *others: f"{value} in [{', '.join(others)}]",
    "index": _index,
    "slice": lambda *values: _slice(*values[:4]),
    "print": _print,
    "println": lambda *values: " ~ ' ' ~ ".join(f"text({value})" for value in values) + " ~ '\\n'",
    "printf": _printf,
}
