"""Compiles a Go `text/template` into a Jinja macro.

Nothing of the file becomes code: text becomes string literals, and variables get names of ours. They all live in
one namespace, since a plain Jinja variable forgets what a loop assigned to it.
"""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import count

from corral.catalog.templates.go_expressions import Pipeline
from corral.catalog.templates.go_functions import as_list, literal
from corral.catalog.templates.go_tokens import Action, GoTemplate, split

_MAX_DEPTH = 16  # Python compiles no more than 20 nested loops.


def macro(name: str, template: GoTemplate, fields: Collection[str], *, until: str | None = None) -> str:
    """The macro takes the template's data, and needs `MACROS`. It writes nothing after the field `until`."""
    compiler = _Compiler(fields, until)
    for part in split(template):
        if isinstance(part, str):
            compiler.write(literal(part))
            continue
        try:
            compiler.act(part)
        except ValueError as error:
            raise template.fault(part.line, str(error)) from None
    if len(compiler.blocks) > 1:
        block = compiler.blocks[-1]
        raise template.fault(block.line, f"has no `end` for its `{block.keyword}`")
    return f"{{% macro {name}(root) %}}{{% set v = namespace() %}}{''.join(compiler.code)}{{% endmacro %}}\n"


@dataclass
class _Block:
    keyword: str
    line: int
    variables: dict[str, str]
    otherwise: dict[str, str] | None
    """The variables that its `else` sees. None once that has begun."""

    @property
    def loops(self) -> bool:
        return self.keyword == "range" and self.otherwise is not None


class _Compiler:
    def __init__(self, fields: Collection[str], until: str | None) -> None:
        self.code: list[str] = []
        self.blocks = [_Block("", 0, {".": "root", "$": "root"}, None)]
        self._fields = fields
        self._until = until
        self._silent = False
        self._numbers = count()

    def write(self, value: str) -> None:
        if value != '""' and not self._silent:
            self.code.append(f"{{{{ {value} }}}}")

    def act(self, action: Action) -> None:
        match action.tokens:
            case ["if" | "with" | "range" as keyword, *tokens]:
                self._open(keyword, tokens, action.line)
            case ["else", *tokens]:
                self._else(tokens)
            case ["end"] if len(self.blocks) > 1:
                self._tags(*["endfor"] * self.blocks.pop().loops, "endif")
            case ["break" | "continue" as keyword] if any(block.loops for block in self.blocks):
                self._tags(keyword)
            case ["end" | "break" | "continue" as keyword]:
                raise ValueError(f"has a stray `{keyword}`")
            case [name, ":=", *tokens] if name[0] == "$":
                self.blocks[-1].variables[name] = self._hold(self._value(tokens))
            case [name, "=", *tokens] if name[0] == "$" and name[1:].isidentifier():
                self._tags(f"set {self._value([name])} = {self._value(tokens)}")
            case tokens:
                self.write(f"text({self._value(tokens)})")
                self._silent |= f".{self._until}" in tokens

    def _open(self, keyword: str, tokens: list[str], line: int) -> None:
        """Every block is an `if`: Jinja's own `else` of a loop also runs after an early `break`."""
        if len(self.blocks) > _MAX_DEPTH:
            raise ValueError(f"nests more than {_MAX_DEPTH} blocks")
        names, tokens = _declared(tokens)
        value = self._value(tokens)
        subject = self._hold(as_list(value) if keyword == "range" else value)
        outer = self.blocks[-1].variables | dict.fromkeys(names, subject)
        self._tags(f"if {subject}")
        if keyword == "range":
            key, item = self._loop(subject)
            inner = outer | {".": item} | dict(zip(reversed(names), (item, key), strict=False))
        else:
            inner = outer | ({".": subject} if keyword == "with" else {})
        self.blocks.append(_Block(keyword, line, inner, outer))

    def _loop(self, subject: str) -> tuple[str, str]:
        """Opens a loop over a map, a count or a list, and returns its key and its item."""
        is_map = f"{subject} is mapping"
        sequence = f"range({subject}) if {subject} is integer else {subject}"
        self._tags(f"for item in ({subject} | dictsort(true) if {is_map} else {sequence})")
        key = self._hold(f"item[0] if {is_map} else loop.index0")
        return key, self._hold(f"item[1] if {is_map} else item")

    def _else(self, tokens: list[str]) -> None:
        block = self.blocks[-1]
        if block.otherwise is None:
            raise ValueError("has a stray `else`")
        block.variables = dict(block.otherwise)
        if not tokens:
            self._tags(*["endfor"] * block.loops, "else")
            block.otherwise = None
        elif tokens[0] == block.keyword == "if":
            self._tags(f"elif {self._value(tokens[1:])}")
        else:
            raise ValueError(f"uses `else {tokens[0]}` after `{block.keyword}`, which is not supported")

    def _value(self, tokens: list[str]) -> str:
        return Pipeline(tokens, self.blocks[-1].variables, self._fields).translate()

    def _hold(self, value: str) -> str:
        name = f"v.n{next(self._numbers)}"
        self._tags(f"set {name} = {value}")
        return name

    def _tags(self, *statements: str) -> None:
        self.code += (f"{{% {statement} %}}" for statement in statements)


def _declared(tokens: list[str]) -> tuple[list[str], list[str]]:
    """The variables that a block declares, and its pipeline."""
    match tokens:
        case [first, ",", second, ":=", *rest] if first[0] == second[0] == "$":
            return [first, second], rest
        case [name, ":=", *rest] if name[0] == "$":
            return [name], rest
    return [], tokens
