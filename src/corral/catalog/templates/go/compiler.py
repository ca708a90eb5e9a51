"""Translates a Go template's blocks, variables and named templates into Jinja macros.

Nothing in the template becomes code: its text becomes string literals, and its variables and named templates get
generated names. A macro's variables all live in one Jinja namespace, since a plain Jinja variable forgets what a loop
assigned to it.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import count

from corral.catalog.templates.go.functions import literal, type_as_list
from corral.catalog.templates.go.lexer import Action, GoTemplate, split, unquote
from corral.catalog.templates.go.pipeline import Pipeline
from corral.core.errors import ModelError

_MAX_DEPTH = 16  # Python compiles no more than 20 nested loops.


def macro(name: str, template: GoTemplate, fields: Collection[str], *, until: str | None = None) -> str:
    """Compile a template into a Jinja macro called `name`, which takes the template's data and needs `MACROS`.

    `fields` are the capitalized fields that the template may use. The macro writes nothing after the action
    that prints the field `until`. Raises `ModelError`, with the line, for anything that is not supported.
    """
    templates = _TemplateSet(name, template, fields, until)
    main = templates.compile_body(_Block.outermost("", 0), depth=0)
    return templates.macros() + _as_macro(name, main.code)


def failing(error: ModelError) -> str:
    """Return the Jinja that stands for a template with a mistake. Only a request that runs it fails."""
    return f"{{{{ raise_exception({literal(str(error))}) }}}}"


def _as_macro(name: str, code: list[str]) -> str:
    return f"{{% macro {name}(root) %}}{{% set v = namespace() %}}{''.join(code)}{{% endmacro %}}\n"


@dataclass
class _Block:
    """An open `if`, `with` or `range`, or the whole body of a template."""

    keyword: str
    line: int
    variables: dict[str, str]
    """The Jinja expression for `.`, `$` and each `$name` that is in scope."""
    otherwise: dict[str, str] | None
    """The variables that the block's `else` will see, or None once the `else` has begun."""
    chained: bool = False
    """Whether an `else` opened this block, so that its `end` is also that of the block around it."""

    @staticmethod
    def outermost(keyword: str, line: int) -> "_Block":
        """Make the body of a template, which sees only its own data. The main template has no keyword."""
        return _Block(keyword, line, {".": "root", "$": "root"}, None)

    @property
    def is_looping(self) -> bool:
        """Whether this is a `range` whose Jinja `for` is still open."""
        return self.keyword == "range" and self.otherwise is not None


class _TemplateSet:
    """Reads a main template and those that it names with `define` or `block`, each of which becomes a macro."""

    def __init__(self, name: str, source: GoTemplate, fields: Collection[str], until: str | None) -> None:
        self.fields, self.until = fields, until
        self._name, self._source = name, source
        self._parts: Iterator[str | Action] = split(source)
        self._defined: dict[str, _Body] = {}
        self._called: dict[str, tuple[str, int]] = {}
        """The macro of each template that is called, and the line of its first call."""

    def compile_body(self, outermost: _Block, depth: int) -> "_Body":
        """Compile the parts that come next, through the `end` of a named template or to the end of the main one."""
        body = _Body(self, outermost, depth)
        for part in self._parts:
            if isinstance(part, str):
                body.write_text(part)
                continue
            try:
                body.compile_action(part)
            except ValueError as error:
                raise self._source.error(part.line, str(error)) from None
            if not body.blocks:
                return body
        if (block := body.blocks[-1]).keyword:
            raise self._source.error(block.line, f"has no `end` for its `{block.keyword}`")
        return body

    def define(self, name: str, body: "_Body") -> None:
        """Add a named template. As in Go, a blank one gives way to another of the same name."""
        if body.silent:
            raise ValueError(f"prints `.{self.until}` inside a named template, which is not supported")
        if name not in self._defined or self._defined[name].is_blank:
            self._defined[name] = body
        elif not body.is_blank:
            raise ValueError(f"defines the template {name!r} twice")

    def macro_for(self, name: str, line: int) -> str:
        """Return the name of the macro for a template, which may be defined later."""
        return self._called.setdefault(name, (f"{self._name}_{len(self._called)}", line))[0]

    def macros(self) -> str:
        """Return the macros of the templates that are called. As in Go, a missing one fails only when it is run."""
        macros = []
        for name, (macro_name, line) in self._called.items():
            missing = self._source.error(line, f"calls the template {name!r}, which it does not define")
            body = self._defined.get(name)
            macros.append(_as_macro(macro_name, body.code if body else [failing(missing)]))
        return "".join(macros)


class _Body:
    """Translates one template's text and actions, in order, into Jinja `code`. Mistakes raise `ValueError`."""

    def __init__(self, templates: _TemplateSet, outermost: _Block, depth: int) -> None:
        self.code: list[str] = []
        self.blocks = [outermost]
        """The blocks that are open. A named template has none once its `end` is read."""
        self.silent = False
        """Whether the field has been printed after which nothing is written."""
        self.is_blank = True
        """Whether the template has had nothing but white space and comments."""
        self._templates, self._depth = templates, depth
        self._numbers = count()

    def write_text(self, text: str) -> None:
        self.is_blank = self.is_blank and not text.strip()
        if text:
            self._write(literal(text))

    def compile_action(self, action: Action) -> None:
        self.is_blank = self.is_blank and action.tokens == ["end"]
        match action.tokens:
            case ["if" | "with" | "range" as keyword, *tokens]:
                self._open(keyword, tokens, action.line)
            case ["else", *tokens]:
                self._else(tokens, action.line)
            case ["end"] if self.blocks[-1].keyword:
                self._end()
            case ["break" | "continue" as keyword] if any(block.is_looping for block in self.blocks):
                self._tags(keyword)
            case ["end" | "break" | "continue" as keyword]:
                raise ValueError(f"has a stray `{keyword}`")
            case ["define", name] if not self.blocks[-1].keyword:
                self._define("define", name, action.line)
            case ["define", _]:
                raise ValueError(f"has a `define` inside its `{self.blocks[-1].keyword}`")
            case ["template", name, *tokens]:
                self._call(name, self._value(tokens) if tokens else "none", action.line)
            case ["block", name, *tokens]:
                self._call(name, self._value(tokens), action.line)
                self._define("block", name, action.line)
            case [name, ":=" | "=" as operator, *tokens] if name[0] == "$":
                value, target = self._value(tokens), self._target(name, operator)
                self._tags(f"set {target} = {value}")
                self.blocks[-1].variables[name] = target
            case tokens:
                self._write(f"text({self._value(tokens)})")
                if f".{self._templates.until}" in tokens:
                    self.silent = True

    def _define(self, keyword: str, name: str, line: int) -> None:
        """Compile the body of a named template, through its `end`."""
        self._check_depth()
        body = self._templates.compile_body(_Block.outermost(keyword, line), self._depth + len(self.blocks))
        self._templates.define(_template_name(name), body)

    def _call(self, name: str, data: str, line: int) -> None:
        self._write(f"{self._templates.macro_for(_template_name(name), line)}({data})")

    def _open(self, keyword: str, tokens: list[str], line: int, *, chained: bool = False) -> None:
        """Open a block. Each one is a Jinja `if`, since the `else` of a Jinja loop also runs after an early `break`."""
        self._check_depth()
        names, operator, tokens = _split_declaration(tokens)
        value = self._value(tokens)
        subject = self._store(type_as_list(value) if keyword == "range" else value)
        declared = {name: self._target(name, operator) for name in names}
        self._tags(*(f"set {target} = {subject}" for target in declared.values()), f"if {subject}")
        outer = self.blocks[-1].variables | declared
        dot = subject if keyword == "with" else outer["."]
        if keyword == "range":
            key, dot = self._loop(subject)
            for name, each in zip(reversed(names), (dot, key), strict=False):
                self._tags(f"set {declared[name]} = {each}")
        self.blocks.append(_Block(keyword, line, outer | {".": dot}, outer, chained))

    def _loop(self, subject: str) -> tuple[str, str]:
        """Open a loop over a map, a count or a list, and return the expressions for its key and its item."""
        is_map = f"{subject} is mapping"
        sequence = f"range({subject}) if {subject} is integer else {subject}"
        self._tags(f"for item in ({subject} | dictsort(true) if {is_map} else {sequence})")
        return f"item[0] if {is_map} else loop.index0", self._store(f"item[1] if {is_map} else item")

    def _else(self, tokens: list[str], line: int) -> None:
        block = self.blocks[-1]
        if block.otherwise is None:
            raise ValueError("has a stray `else`")
        if tokens and (tokens[0] != block.keyword or block.is_looping):
            raise ValueError(f"uses `else {tokens[0]}` after `{block.keyword}`")
        block.variables = dict(block.otherwise)
        # This common case opens no further block, so that a chain of it may be of any length.
        if tokens[:1] == ["if"] and not {":=", "="}.intersection(tokens):
            self._tags(f"elif {self._value(tokens[1:])}")
            return
        self._end_loop(block)
        self._tags("else")
        block.otherwise = None
        if tokens:
            self._open(block.keyword, tokens[1:], line, chained=True)

    def _end(self) -> None:
        block = self.blocks.pop()
        if self.blocks:
            self._end_loop(block)
            self._tags("endif")
        if block.chained:
            self._end()

    def _end_loop(self, block: _Block) -> None:
        if block.is_looping:
            self._tags("endfor")

    def _check_depth(self) -> None:
        if self._depth + len(self.blocks) > _MAX_DEPTH:
            raise ValueError(f"nests more than {_MAX_DEPTH} blocks")

    def _value(self, tokens: list[str]) -> str:
        return Pipeline(tokens, self.blocks[-1].variables, self._templates.fields).translate()

    def _write(self, value: str) -> None:
        """Emit the Jinja that prints an expression."""
        if not self.silent:
            self.code.append(f"{{{{ {value} }}}}")

    def _target(self, name: str, operator: str) -> str:
        """Return the Jinja variable that `$name :=` declares, or that `$name =` assigns to."""
        if name == "$" or "." in name:
            raise ValueError(f"assigns to `{name}`, which is not supported")
        return self._new_variable() if operator == ":=" else self._value([name])

    def _store(self, value: str) -> str:
        """Assign an expression to a new variable, and return the variable's name."""
        self._tags(f"set {(name := self._new_variable())} = {value}")
        return name

    def _new_variable(self) -> str:
        return f"v.n{next(self._numbers)}"

    def _tags(self, *statements: str) -> None:
        self.code += (f"{{% {statement} %}}" for statement in statements)


def _split_declaration(tokens: list[str]) -> tuple[list[str], str, list[str]]:
    """Split a block's tokens into the variables that it sets, their `:=` or `=`, and its pipeline."""
    match tokens:
        case [first, ",", second, ":=" | "=" as operator, *rest] if first[0] == second[0] == "$":
            return [first, second], operator, rest
        case [name, ":=" | "=" as operator, *rest] if name[0] == "$":
            return [name], operator, rest
    return [], "", tokens


def _template_name(token: str) -> str:
    if token[0] not in '"`':
        raise ValueError(f"names a template `{token}`, without quotation marks")
    return unquote(token)
