"""Reads a call's arguments in its format's syntax, and gives them out as JSON as they come.

The call's grammar holds meanwhile, so the text is well formed.
"""

import json
from contextlib import suppress

from corral.chat.calls.formats import JSON, Format
from corral.chat.calls.patterns import words
from corral.chat.calls.shapes import Shapes
from corral.chat.cursor import Cursor, Reading, Sink

_SPACE = " \n"
_CONSTANTS = {
    "null": {"null": "null", "None": "null"},
    "boolean": {"true": "true", "false": "false", "True": "true", "False": "false"},
}
_STARTS = {"object": "{", "array": "[", "number": "-0123456789", "integer": "-0123456789"}


class ArgumentReader:
    def __init__(self, text: Cursor, form: Format, shapes: Shapes, sink: Sink) -> None:
        self._text, self._form, self._syntax, self._shapes, self._sink = (
            text,
            form,
            form.arguments,
            shapes,
            sink,
        )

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
                yield from text.through((":",), self._escaped)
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
            types = yield from self._types("".join(key))
            yield from self._value(types, words(after)[0], after.startswith("\n"))
            yield from text.skip(words(after)[1:])
            joint = ", "
        self._sink("}")

    def _types(self, key: str) -> Reading[set[str]]:
        """Read on from a key to its value, and give the types that this may have."""
        text, types = self._text, self._shapes.types_of(key)
        middle, other_middle = (self._syntax.around(string=string)[1] for string in (True, False))
        for word, other_word in zip(words(middle)[1:], words(other_middle)[1:], strict=True):
            found = yield from text.through((word, other_word))
            if word != other_word:
                types = {"string"} if found == word else types - {"string"}
        if middle.endswith("\n"):
            yield from text.takes(["\n"])
        return types

    def _value(self, types: set[str], closer: str, ends_with_break: bool) -> Reading[None]:
        text, closers = self._text, (f"\n{closer}", closer) if ends_with_break else (closer,)
        first = yield from text.peek()
        if "string" not in types and first in "{[":
            yield from self._json()
            yield from text.through(closers)
            return
        constants = {word: value for kind in types for word, value in _CONSTANTS.get(kind, {}).items()}
        pieces = [(yield from text.takes([word + end for word in constants for end in closers] or [""]))]
        if pieces[0]:
            self._sink(constants[pieces[0].removesuffix(closer).strip()])
        elif "string" in types and not any(first in _STARTS.get(kind, "") for kind in types):
            self._sink('"')
            yield from text.through(closers, self._escaped)
            self._sink('"')
        else:  # Only its end can tell what it is.
            yield from text.through(closers, pieces.append)
            self._sink(_as_json("".join(pieces), types))


def _as_json(text: str, types: set[str]) -> str:
    if "string" not in types:
        return text
    with suppress(ValueError, RecursionError):
        if "number" in types or not isinstance(json.loads(text), float):
            return json.dumps(json.loads(text), ensure_ascii=False, allow_nan=False)
    return json.dumps(text, ensure_ascii=False)
