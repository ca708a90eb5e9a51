"""The functions of Go, Sprig and Ollama that templates call, as Jinja expressions."""

import json
import re
from collections.abc import Callable

# The Jinja macros that compiled templates call, which print values as Go does.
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
{% macro typescript(property) %}
{% set names = {"string": "string", "number": "number", "integer": "number", "boolean": "boolean", "null": "null",
                "array": "any[]", "object": "Record<string, any>"} %}
{% if property is not mapping or not (property.anyOf or property.type) %}any
{%- elif property.anyOf %}{% for one in property.anyOf %}{{ typescript(one) }}{{ " | " if not loop.last }}{% endfor %}
{% else %}{% for type in ([property.type] if property.type is string else property.type) %}
{{ names.get(type, "any") }}{{ " | " if not loop.last }}{% endfor %}
{% endif %}
{% endmacro %}
""".lstrip()

# The functions of Go, and those of Sprig and Ollama that prompts use, as Jinja expressions. The functions that
# take any number of arguments are in `_VARIADIC`.
_FIXED_ARITY = {
    "not": "not {0}",
    "ne": "{0} != {1}",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "gt": "{0} > {1}",
    "ge": "{0} >= {1}",
    "len": "({0}.encode() if {0} is string else {0} or []) | length",
    "json": "json({0})",
    "toJson": "json({0}, true)",
    "toTypeScriptType": "typescript({0})",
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

_FEWEST_ARGUMENTS = {"eq": 2, "currentDate": 0, "yesterdayDate": 0}
# The methods of Ollama's types, which a template calls as it would read a field.
METHODS = {"ToTypeScriptType": "typescript({0})", "String": "text({0})", "ToMap": "{0}", "All": "{0}"}


def literal(text: str | dict[str, str] | list[dict[str, str]]) -> str:
    """Return a Jinja literal. A file's text enters the Jinja only in this way, so that it can never be code."""
    return json.dumps(text, ensure_ascii=False)


def is_function(name: str) -> bool:
    return name in _FIXED_ARITY or name in _VARIADIC


def call(name: str, arguments: list[str]) -> str:
    """Return the Jinja for a call of a Go function. Raises `ValueError` if the arguments do not suit it."""
    if name in _VARIADIC:
        if len(arguments) < _FEWEST_ARGUMENTS.get(name, 1):
            raise ValueError(f"gives `{name}` too few arguments")
        return f"({_VARIADIC[name](*arguments)})"
    needed = len(set(re.findall(r"\{\d\}", _FIXED_ARITY[name])))
    if len(arguments) != needed:
        raise ValueError(f"gives `{name}` {len(arguments)} arguments instead of {needed}")
    if name == "len":
        arguments = [type_as_list(argument) for argument in arguments]
    return f"({_FIXED_ARITY[name].format(*arguments)})"


def type_as_list(value: str) -> str:
    """Wrap a JSON schema's `type` in a list if it is one name, since Ollama's templates always see a list."""
    return f"([{value}] if {value} is string else {value})" if value.endswith('.get("type")') else value


def _index(value: str, *keys: str) -> str:
    value = type_as_list(value)
    for key in keys:
        value = f"({value}.get({key}) if {value} is mapping else {value}[{key}])"
    return value


def _slice(value: str, start: str = "", end: str = "", _capacity: str = "") -> str:
    """Translate `slice`, which counts the bytes of a string."""
    return f"{value}.encode()[{start}:{end}].decode('utf-8', 'ignore') if {value} is string else {value}[{start}:{end}]"


def _print(first: str, *rest: str) -> str:
    """Translate `print`, which puts a space between two values if neither is a string."""
    pairs = zip((first, *rest), rest, strict=False)
    return f"text({first})" + "".join(
        f" ~ ('' if {a} is string or {b} is string else ' ') ~ text({b})" for a, b in pairs
    )


def _printf(form: str, *values: str) -> str:
    """Translate `printf`, for a constant format with only %s, %d, %f, %t, %v, %q and %%."""
    if not form.startswith('"'):
        raise ValueError("gives `printf` a format that is not a constant, which is not supported")
    pieces, left = [], list(values)
    for piece in re.split(r"(%[-+0]?\d{0,2}(?:\.\d\d?)?.?)", json.loads(form)):
        if piece in ("%s", "%d", "%t", "%v", "%q") and left:
            pieces.append(f"({left.pop(0)} | tojson)" if piece == "%q" else f"text({left.pop(0)})")
        elif piece.startswith("%") and piece[-1] in "sdf" and left:
            pieces.append(f"({literal(piece)} % ({left.pop(0)},))")
        elif piece == "%%" or not piece.startswith("%"):
            pieces.append(literal(piece.removeprefix("%")))
        else:
            raise ValueError(f"uses `{piece}` in `printf`, which lacks its value or is not supported")
    return " ~ ".join(pieces)


# This table comes after the functions that it refers to.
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
    # Ollama takes a format for these, and ignores it.
    "currentDate": lambda *_: "strftime_now('%Y-%m-%d')",
    "yesterdayDate": lambda *_: "strftime_now('%Y-%m-%d', days_ago=1)",
}
