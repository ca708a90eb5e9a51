"""Compiles a Go `text/template` into a Jinja macro.

`macro` is the entry point. `_split` cuts the template into text and actions, `_Compiler` translates blocks
and variables, and `_Pipeline` translates each expression.

Nothing in the template becomes code: its text becomes string literals, and its variables get generated names.
Those all live in one Jinja namespace, since a plain Jinja variable forgets what a loop assigned to it.
"""

import json
import re
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import count

from corral.core.errors import ModelError

_SPACE = " \t\r\n"
_OPENING = re.compile(r"\{\{(?P<trim>-[ \t\r\n])?(?:/\*.*?\*/)?", re.DOTALL)
_CLOSING = re.compile(r"\s*?(?P<trim>[ \t\r\n]-)?\}\}")
_TOKEN = re.compile(
    r"""\s*(
        "(?:[^"\\\n]|\\[abfnrtv\\"]|\\x[0-7][0-9a-fA-F]|\\u[0-9a-fA-F]{4})*" | `[^`]*`
        | -?(?:0|[1-9][0-9]{0,18})(?:\.[0-9]+)?(?![\w.])
        | (?:\$\w*|\))(?:\.\w+)* | (?:\.\w+)+ | [A-Za-z_]\w* | := | [.(|,=]
    )""",
    re.VERBOSE,
)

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
_METHODS = {"ToTypeScriptType": "typescript({0})", "String": "text({0})", "ToMap": "{0}", "All": "{0}"}

_CONSTANTS = {"true": "true", "false": "false", "nil": "none"}
# A function's Jinja may repeat its arguments, so an expression can grow exponentially with its depth.
_MAX_EXPRESSION_LENGTH = 20_000
_MAX_ACTION_TOKENS = 100
_MAX_DEPTH = 16  # Python compiles no more than 20 nested loops.


@dataclass(frozen=True)
class GoTemplate:
    """The source of a Go template, and where it came from. Two are equal if their texts are."""

    text: str
    file: str = field(compare=False)
    """The file that holds the template, as errors name it."""
    first_line: int = field(default=1, compare=False)

    def error(self, line: int, cause: str) -> ModelError:
        """Return the error for a mistake on `line`, counted from 0 at the template's first line."""
        return ModelError(f"{self.file}, line {self.first_line + line}: the Go template {cause}.")

    def mentions(self, name: str) -> bool:
        """Return whether any action uses the field `name`, as in `.Messages` or `$.Messages`."""
        return name in _mentioned_fields(self)


def macro(name: str, template: GoTemplate, fields: Collection[str], *, until: str | None = None) -> str:
    """Compile a template into a Jinja macro called `name`, which takes the template's data and needs `MACROS`.

    `fields` are the capitalized fields that the template may use. The macro writes nothing after the action
    that prints the field `until`. Raises `ModelError`, with the line, for anything that is not supported.
    """
    compiler = _Compiler(fields, until)
    for part in _split(template):
        if isinstance(part, str):
            compiler.write(literal(part))
            continue
        try:
            compiler.compile_action(part)
        except ValueError as error:
            raise template.error(part.line, str(error)) from None
    if len(compiler.blocks) > 1:
        block = compiler.blocks[-1]
        raise template.error(block.line, f"has no `end` for its `{block.keyword}`")
    return f"{{% macro {name}(root) %}}{{% set v = namespace() %}}{''.join(compiler.code)}{{% endmacro %}}\n"


def literal(text: str | dict[str, str] | list[dict[str, str]]) -> str:
    """Return a Jinja literal. A file's text enters the Jinja only in this way, so that it can never be code."""
    return json.dumps(text, ensure_ascii=False)


def failing(error: ModelError) -> str:
    """Return the Jinja that stands for a template with a mistake. Only a request that runs it fails."""
    return f"{{{{ raise_exception({literal(str(error))}) }}}}"


@dataclass(frozen=True)
class _Action:
    """The tokens between one `{{` and its `}}`."""

    tokens: list[str]
    line: int


def _split(template: GoTemplate) -> Iterator[str | _Action]:
    """Yield a template's text and actions in order, without comments or the white space that `{{-` and `-}}` trim."""
    text, at, line, trims = template.text, 0, 0, False
    while opening := _OPENING.search(text, at):
        before = text[at : opening.start()]
        line += before.count("\n")
        before = before.lstrip(_SPACE) if trims else before
        yield before.rstrip(_SPACE) if opening["trim"] else before

        tokens, closing = _read_action(template, opening.end(), line)
        if tokens:
            yield _Action(tokens, line)
        at, trims = closing.end(), bool(closing["trim"])
        line += text.count("\n", opening.start(), at)
    yield text[at:].lstrip(_SPACE) if trims else text[at:]


def _read_action(template: GoTemplate, at: int, line: int) -> tuple[list[str], re.Match[str]]:
    """Tokenize the action that starts at `at`, and return its tokens and the match of its `}}`."""
    tokens: list[str] = []
    while not (closing := _CLOSING.match(template.text, at)):
        token = _TOKEN.match(template.text, at)
        if not token:
            rest = template.text[at:].lstrip()[:20]
            raise template.error(line, f"cannot be read at {rest!r}" if rest else "has a `{{` with no `}}`")
        if len(tokens) == _MAX_ACTION_TOKENS:
            raise template.error(line, f"has an action of more than {_MAX_ACTION_TOKENS} words")
        tokens.append(token[1])
        at = token.end()
    return tokens, closing


def _unquote(token: str) -> str:
    """Return the text of a Go string literal."""
    if token.startswith("`"):
        return token[1:-1]
    text = token[1:-1].encode("latin-1", "backslashreplace").decode("unicode_escape")
    if re.search("[\ud800-\udfff]", text):
        raise ValueError("spells half of a surrogate pair")
    return text


@lru_cache(maxsize=1024)
def _mentioned_fields(template: GoTemplate) -> set[str]:
    tokens = (token for part in _split(template) if isinstance(part, _Action) for token in part.tokens)
    return {name for token in tokens if token[0] in ".$)" for name in token.split(".")[1:]}


@dataclass
class _Block:
    """An open `if`, `with` or `range`, or the template's top level."""

    keyword: str
    line: int
    variables: dict[str, str]
    """The Jinja expression for `.`, `$` and each `$name` that is in scope."""
    otherwise: dict[str, str] | None
    """The variables that the block's `else` will see, or None once the `else` has begun."""

    @property
    def is_looping(self) -> bool:
        """Whether this is a `range` whose Jinja `for` is still open."""
        return self.keyword == "range" and self.otherwise is not None


class _Compiler:
    """Translates a template's text and actions, in order, into Jinja `code`. Mistakes raise `ValueError`."""

    def __init__(self, fields: Collection[str], until: str | None) -> None:
        self.code: list[str] = []
        self.blocks = [_Block("", 0, {".": "root", "$": "root"}, None)]
        self._mentioned_fields = fields
        self._until = until
        self._silent = False
        self._numbers = count()

    def write(self, value: str) -> None:
        """Emit the Jinja that prints an expression."""
        if value != '""' and not self._silent:
            self.code.append(f"{{{{ {value} }}}}")

    def compile_action(self, action: _Action) -> None:
        match action.tokens:
            case ["if" | "with" | "range" as keyword, *tokens]:
                self._open(keyword, tokens, action.line)
            case ["else", *tokens]:
                self._else(tokens)
            case ["end"] if len(self.blocks) > 1:
                self._end_loop(self.blocks.pop())
                self._tags("endif")
            case ["break" | "continue" as keyword] if any(block.is_looping for block in self.blocks):
                self._tags(keyword)
            case ["end" | "break" | "continue" as keyword]:
                raise ValueError(f"has a stray `{keyword}`")
            case [name, ":=", *tokens] if name[0] == "$":
                self.blocks[-1].variables[name] = self._store(self._value(tokens))
            case [name, "=", *tokens] if name[0] == "$" and name[1:].isidentifier():
                self._tags(f"set {self._value([name])} = {self._value(tokens)}")
            case tokens:
                self.write(f"text({self._value(tokens)})")
                if f".{self._until}" in tokens:
                    self._silent = True

    def _open(self, keyword: str, tokens: list[str], line: int) -> None:
        """Open a block. Each one is a Jinja `if`, since the `else` of a Jinja loop also runs after an early `break`."""
        if len(self.blocks) > _MAX_DEPTH:
            raise ValueError(f"nests more than {_MAX_DEPTH} blocks")
        names, tokens = _split_declaration(tokens)
        value = self._value(tokens)
        subject = self._store(_type_as_list(value) if keyword == "range" else value)
        outer = self.blocks[-1].variables | dict.fromkeys(names, subject)
        self._tags(f"if {subject}")
        if keyword == "range":
            key, item = self._loop(subject)
            inner = outer | {".": item} | dict(zip(reversed(names), (item, key), strict=False))
        else:
            inner = outer | ({".": subject} if keyword == "with" else {})
        self.blocks.append(_Block(keyword, line, inner, outer))

    def _loop(self, subject: str) -> tuple[str, str]:
        """Open a loop over a map, a count or a list, and return the variables that hold its key and its item."""
        is_map = f"{subject} is mapping"
        sequence = f"range({subject}) if {subject} is integer else {subject}"
        self._tags(f"for item in ({subject} | dictsort(true) if {is_map} else {sequence})")
        key = self._store(f"item[0] if {is_map} else loop.index0")
        return key, self._store(f"item[1] if {is_map} else item")

    def _end_loop(self, block: _Block) -> None:
        if block.is_looping:
            self._tags("endfor")

    def _else(self, tokens: list[str]) -> None:
        block = self.blocks[-1]
        if block.otherwise is None:
            raise ValueError("has a stray `else`")
        block.variables = dict(block.otherwise)
        if not tokens:
            self._end_loop(block)
            self._tags("else")
            block.otherwise = None
        elif tokens[0] == block.keyword == "if":
            self._tags(f"elif {self._value(tokens[1:])}")
        else:
            raise ValueError(f"uses `else {tokens[0]}` after `{block.keyword}`, which is not supported")

    def _value(self, tokens: list[str]) -> str:
        return _Pipeline(tokens, self.blocks[-1].variables, self._mentioned_fields).translate()

    def _store(self, value: str) -> str:
        """Assign an expression to a new variable, and return the variable's name."""
        name = f"v.n{next(self._numbers)}"
        self._tags(f"set {name} = {value}")
        return name

    def _tags(self, *statements: str) -> None:
        self.code += (f"{{% {statement} %}}" for statement in statements)


def _split_declaration(tokens: list[str]) -> tuple[list[str], list[str]]:
    """Split a block's tokens into the variables that it declares and its pipeline."""
    match tokens:
        case [first, ",", second, ":=", *rest] if first[0] == second[0] == "$":
            return [first, second], rest
        case [name, ":=", *rest] if name[0] == "$":
            return [name], rest
    return [], tokens


class _Pipeline:
    """Translates one Go pipeline into a Jinja expression. Mistakes raise `ValueError`.

    `variables` holds the Jinja for `.`, `$` and each `$name`.
    """

    def __init__(self, tokens: Iterable[str], variables: Mapping[str, str], fields: Collection[str]) -> None:
        self._tokens = deque(tokens)
        self._variables = variables
        self._mentioned_fields = fields

    def translate(self) -> str:
        value = self._pipeline()
        if self._tokens:
            raise ValueError("has a `)` too many")
        return value

    def _pipeline(self) -> str:
        value = self._command([])
        while self._tokens and self._tokens[0] == "|":
            self._tokens.popleft()
            value = self._command([value])
        return value

    def _command(self, piped: list[str]) -> str:
        """Translate one stage of the pipeline. The previous stage's value, in `piped`, is its last argument."""
        if not self._has_operand():
            raise ValueError("lacks a value")
        first = self._tokens[0]
        function = self._tokens.popleft() if _is_function(first) else None
        operands = []
        while self._has_operand():
            operands.append(self._operand(self._tokens.popleft()))
        if not function and len(operands + piped) > 1:
            raise ValueError(f"gives arguments to `{first}`, which is not a function")
        value = _call(function, operands + piped) if function else operands[0]
        if len(value) > _MAX_EXPRESSION_LENGTH:
            raise ValueError("has an expression that is too long")
        return value

    def _has_operand(self) -> bool:
        return bool(self._tokens) and self._tokens[0][0] not in "|)"

    def _operand(self, token: str) -> str:
        if token[0] in '"`':
            return literal(_unquote(token))
        if token[0] in "-0123456789":
            return f"({token})"
        if token in _CONSTANTS:
            return _CONSTANTS[token]
        if token == "(":
            value = self._pipeline()
            if not self._tokens:
                raise ValueError("lacks a `)`")
            return self._chain(value, self._tokens.popleft())
        if token[0] in ".$":
            name = token.partition(".")[0] or "."
            if name not in self._variables:
                raise ValueError(f"uses `{name}` before it is declared")
            return self._chain(self._variables[name], token.rstrip("."))
        if _is_function(token):
            return _call(token, [])
        raise ValueError(f"uses `{token}`, which is not supported")

    def _chain(self, value: str, token: str) -> str:
        """Translate the field accesses in `token`. Fields get JSON's spelling, so a request's data needs no copy."""
        for name in token.split(".")[1:]:
            if name in _METHODS:
                value = _METHODS[name].format(value)
                continue
            if name[0].isupper() and name not in self._mentioned_fields:
                raise ValueError(f"uses the field `.{name}`, which is not supported")
            key = name.lower() if name.isupper() else name[0].lower() + name[1:]
            value = f"({value} or {{}}).get({literal(key)})"
        return value


def _is_function(name: str) -> bool:
    return name in _FIXED_ARITY or name in _VARIADIC


def _call(name: str, arguments: list[str]) -> str:
    """Return the Jinja for a call of a Go function. Raises `ValueError` if the arguments do not suit it."""
    if name in _VARIADIC:
        if len(arguments) < _FEWEST_ARGUMENTS.get(name, 1):
            raise ValueError(f"gives `{name}` too few arguments")
        return f"({_VARIADIC[name](*arguments)})"
    needed = len(set(re.findall(r"\{\d\}", _FIXED_ARITY[name])))
    if len(arguments) != needed:
        raise ValueError(f"gives `{name}` {len(arguments)} arguments instead of {needed}")
    if name == "len":
        arguments = [_type_as_list(argument) for argument in arguments]
    return f"({_FIXED_ARITY[name].format(*arguments)})"


def _type_as_list(value: str) -> str:
    """Wrap a JSON schema's `type` in a list if it is one name, since Ollama's templates always see a list."""
    return f"([{value}] if {value} is string else {value})" if value.endswith('.get("type")') else value


def _index(value: str, *keys: str) -> str:
    value = _type_as_list(value)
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
    """Translate `printf`, for a constant format with only %s, %d, %v, %q and %%."""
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
