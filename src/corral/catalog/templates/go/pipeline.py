"""Translates a Go pipeline, such as `.Messages | len`, into a Jinja expression."""

from collections import deque
from collections.abc import Collection, Iterable, Mapping

from corral.catalog.templates.go.functions import METHODS, call, is_function, literal
from corral.catalog.templates.go.lexer import unquote

_CONSTANTS = {"true": "true", "false": "false", "nil": "none"}
# A function's Jinja may repeat its arguments, so an expression can grow exponentially with its depth.
_MAX_EXPRESSION_LENGTH = 20_000


class Pipeline:
    """Translates one Go pipeline into a Jinja expression. Mistakes raise `ValueError`.

    `variables` holds the Jinja for `.`, `$` and each `$name`.
    """

    def __init__(self, tokens: Iterable[str], variables: Mapping[str, str], fields: Collection[str]) -> None:
        self._tokens = deque(tokens)
        self._variables = variables
        self._fields = fields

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
        function = self._tokens.popleft() if is_function(first) else None
        operands = []
        while self._has_operand():
            operands.append(self._operand(self._tokens.popleft()))
        if not function and len(operands + piped) > 1:
            raise ValueError(f"gives arguments to `{first}`, which is not a function")
        value = call(function, operands + piped) if function else operands[0]
        if len(value) > _MAX_EXPRESSION_LENGTH:
            raise ValueError("has an expression that is too long")
        return value

    def _has_operand(self) -> bool:
        return bool(self._tokens) and self._tokens[0][0] not in "|)"

    def _operand(self, token: str) -> str:
        if token[0] in '"`':
            return literal(unquote(token))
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
        if is_function(token):
            return call(token, [])
        raise ValueError(f"uses `{token}`, which is not supported")

    def _chain(self, value: str, token: str) -> str:
        """Translate the field accesses in `token`. Fields get JSON's spelling, so a request's data needs no copy."""
        for name in token.split(".")[1:]:
            if name in METHODS:
                value = METHODS[name].format(value)
                continue
            if name[0].isupper() and name not in self._fields:
                raise ValueError(f"uses the field `.{name}`, which is not supported")
            key = name.lower() if name.isupper() else name[0].lower() + name[1:]
            value = f"({value} or {{}}).get({literal(key)})"
        return value
