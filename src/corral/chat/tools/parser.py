"""Reads a call's arguments in its format's syntax, and gives them out as JSON as they come.

The call's grammar holds meanwhile, so the text is well formed.
"""

import json

from corral.chat.cursor import Cursor, Reading, Sink
from corral.chat.tools.formats import CONSTANTS, JSON, ToolCallFormat, words
from corral.chat.tools.grammar import ToolGrammar
from corral.engine.structured_output.schemas import Schema

_SPACE = " \n"
_STARTS = {"object": "{", "array": "[", "number": "-0123456789", "integer": "-0123456789"}


class ToolArgsParser:
    def __init__(self, text: Cursor, form: ToolCallFormat, callee: ToolGrammar, sink: Sink) -> None:
        self._text, self._sink = text, sink
        self._form, self._syntax, self._callee = form, form.arguments, callee

    def read(self) -> Reading[None]:
        if not self._syntax.quote:
            return self._tagged()
        return self._json() if self._syntax == JSON else self._nested()

    def _escaped(self, text: str) -> None:
        self._sink(json.dumps(text, ensure_ascii=False)[1:-1])

    def _json(self) -> Reading[None]:
        """An object or a list, as it is."""
        text, sink, depth = self._text, self._sink, 0
        yield from text.skip_any(_SPACE)
        while True:
            sink(marker := (yield from text.through(tuple('{}[]"'), sink)))
            if marker == '"':
                while (yield from text.through(("\\", '"'), sink)) == "\\":
                    yield from text.peek()
                    sink("\\" + text.take(1))
                sink('"')
            depth += (marker in "{[") - (marker in "}]")
            if not depth:
                return

    def _nested(self) -> Reading[None]:
        """JSON but for its bare keys and its own quotation marks."""
        text, sink, quote = self._text, self._sink, self._syntax.quote
        within: list[str] = []
        while True:
            marker = yield from text.through((*"{}[],", quote), sink)
            if marker == quote:
                sink('"')
                yield from text.through((quote,), self._escaped)
                sink('"')
                continue
            sink(marker)
            if marker in "{[":
                within.append(marker)
            elif marker in "}]":
                within.pop()
            if not within:
                return
            if marker in "{," and within[-1] == "{" and (yield from text.peek()) != "}":
                sink('"')
                quoted = yield from text.takes([quote])
                yield from text.through((quoted + ":",), self._escaped)
                sink('":')

    def _tagged(self) -> Reading[None]:
        text = self._text
        before, middle, after = self._syntax.around(string=True)
        ending, joint = (words(self._form.tail) or words(self._form.closing))[0], ""
        self._sink("{")
        while (yield from text.up_to((words(before)[0], ending))) != ending:
            yield from text.skip(words(before))
            key: list[str] = []
            yield from text.through((words(middle)[0],), key.append)
            self._sink(f"{joint}{json.dumps(''.join(key), ensure_ascii=False)}: ")
            shapes = yield from self._shapes("".join(key))
            yield from self._value(shapes, words(after)[0], after.startswith("\n"))
            yield from text.skip(words(after)[1:])
            joint = ", "
        self._sink("}")

    def _shapes(self, key: str) -> Reading[list[Schema]]:
        """Read on from a key to its value, and give the shapes that this may have."""
        text, shapes = self._text, self._callee.shapes.of_argument(key)
        middle, other_middle = (self._syntax.around(string=string)[1] for string in (True, False))
        for word, other_word in zip(words(middle)[1:], words(other_middle)[1:], strict=True):
            found = yield from text.through((word, other_word))
            if word != other_word:
                shapes = [shape for shape in shapes if (shape["type"] == "string") == (found == word)]
        if middle.endswith("\n"):
            yield from text.takes(["\n"])
        return shapes

    def _value(self, shapes: list[Schema], closer: str, ends_with_break: bool) -> Reading[None]:
        """It is a string if it may be one and is none of the other shapes."""
        text, closers = self._text, (f"\n{closer}", closer) if ends_with_break else (closer,)
        others = [shape for shape in shapes if shape["type"] != "string"]
        constants = {
            word + end: value
            for shape in others
            for word, value in CONSTANTS.get(shape["type"], {}).items()
            for end in closers
        }
        first = yield from text.peek()
        if constants and (constant := (yield from text.takes(constants))):
            self._sink(constants[constant])
        elif others == shapes:
            yield from self._json() if first in "{[" else ()
            yield from text.through(closers, self._sink)
        elif any(first in _STARTS.get(shape["type"], "") for shape in others):  # Only its end can tell.
            pieces: list[str] = []
            yield from text.through(closers, pieces.append)
            value = "".join(pieces)
            self._sink(
                value if self._callee.accepts_json(others, value) else json.dumps(value, ensure_ascii=False)
            )
        else:
            self._sink('"')
            yield from text.through(closers, self._escaped)
            self._sink('"')
