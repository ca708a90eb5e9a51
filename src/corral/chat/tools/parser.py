"""Parses a tool call's arguments in its format's syntax, and streams them out as JSON while they are generated."""

import json

from corral.chat.cursor import Cursor, Resumable, Sink
from corral.chat.tools.formats import CONSTANT_SPELLINGS, JSON_SYNTAX, ToolCallFormat, required_words
from corral.chat.tools.grammar import ToolGrammar
from corral.engine.structured_output.schemas import Schema

_JSON_MARKERS = tuple('{}[]"')
_FIRST_CHARS_BY_TYPE = {"object": "{", "array": "[", "number": "-0123456789", "integer": "-0123456789"}


class ToolArgsParser:
    """Reads one call's arguments from a cursor, and passes their JSON to `sink` in pieces.

    The tool's grammar constrains the text meanwhile, so the parser takes it to be well formed.
    """

    def __init__(self, cursor: Cursor, tool_format: ToolCallFormat, tool: ToolGrammar, sink: Sink) -> None:
        self._cursor, self._sink = cursor, sink
        self._format, self._syntax, self._tool = tool_format, tool_format.arguments, tool

    def parse(self) -> Resumable[None]:
        """Parse up to the end of the arguments."""
        if self._syntax.is_tagged:
            return self._parse_tagged()
        return self._parse_json() if self._syntax == JSON_SYNTAX else self._parse_json_like()

    def _parse_json(self) -> Resumable[None]:
        """Pass a JSON object or array on unchanged."""
        cursor, sink, depth = self._cursor, self._sink, 0
        yield from cursor.skip_chars(" \n")
        while True:
            marker = yield from cursor.read_through(_JSON_MARKERS, sink)
            sink(marker)
            if marker == '"':
                while (yield from cursor.read_through(("\\", '"'), sink)) == "\\":
                    yield from cursor.peek()  # Wait for the escaped character.
                    sink("\\" + cursor.take(1))
                sink('"')
            elif marker in "{[":
                depth += 1
            else:
                depth -= 1
            if depth == 0:
                return

    def _parse_json_like(self) -> Resumable[None]:
        """Parse a syntax that is JSON, except for its unquoted keys and its own quotation marks."""
        cursor, sink, quote = self._cursor, self._sink, self._syntax.quote
        open_brackets: list[str] = []
        while True:
            marker = yield from cursor.read_through((*"{}[],", quote), sink)
            if marker == quote:
                yield from self._parse_raw_string((quote,))
                continue
            sink(marker)
            if marker in "{[":
                open_brackets.append(marker)
            elif marker in "}]":
                open_brackets.pop()
            if not open_brackets:
                return
            if marker in "{," and open_brackets[-1] == "{" and (yield from cursor.peek()) != "}":
                sink('"')
                key_quote = yield from cursor.read_longest([quote])
                yield from cursor.read_through((key_quote + ":",), self._sink_escaped)
                sink('":')

    def _parse_tagged(self) -> Resumable[None]:
        """Parse arguments that each stand between tags."""
        cursor = self._cursor
        before, middle, after = self._syntax.split_pair(is_string=True)
        before_key, after_key, after_value = map(required_words, (before, middle, after))
        end_of_call = (required_words(self._format.after_arguments) or required_words(self._format.closing))[
            0
        ]
        comma = ""
        self._sink("{")
        while (yield from cursor.read_until((before_key[0], end_of_call))) != end_of_call:
            yield from cursor.skip_past(before_key)
            key = yield from self._read_whole((after_key[0],))
            self._sink(f"{comma}{json.dumps(key, ensure_ascii=False)}: ")
            variants = yield from self._skip_to_value(key)
            closing_tag = after_value[0]
            closers = (f"\n{closing_tag}", closing_tag) if after.startswith("\n") else (closing_tag,)
            yield from self._parse_tagged_value(variants, closers)
            yield from cursor.skip_past(after_value[1:])
            comma = ", "
        self._sink("}")

    def _skip_to_value(self, key: str) -> Resumable[list[Schema]]:
        """Read on from a key to its value, and return the variants that the value may have.

        Some formats say on the way whether the value is a string, which rules the other variants out.
        """
        cursor, variants = self._cursor, self._tool.schema.argument_variants(key)
        for_string = self._syntax.split_pair(is_string=True)[1]
        for_others = self._syntax.split_pair(is_string=False)[1]
        for string_word, other_word in zip(
            required_words(for_string)[1:], required_words(for_others)[1:], strict=True
        ):
            is_string = (yield from cursor.read_through((string_word, other_word))) == string_word
            if string_word != other_word:
                variants = [variant for variant in variants if (variant["type"] == "string") == is_string]
        if for_string.endswith("\n"):
            yield from cursor.read_longest(["\n"])
        return variants

    def _parse_tagged_value(self, variants: list[Schema], closers: tuple[str, ...]) -> Resumable[None]:
        """Parse a value through one of `closers`. It is a string if it may be one and matches no other variant."""
        cursor = self._cursor
        non_strings = [variant for variant in variants if variant["type"] != "string"]
        constants = {
            spelling + closer: value
            for variant in non_strings
            for spelling, value in CONSTANT_SPELLINGS.get(variant["type"], {}).items()
            for closer in closers
        }
        first = yield from cursor.peek()
        if constants and (constant := (yield from cursor.read_longest(constants))):
            self._sink(constants[constant])
        elif non_strings == variants:
            if first in "{[":
                yield from self._parse_json()
            yield from cursor.read_through(closers, self._sink)
        elif any(first in _FIRST_CHARS_BY_TYPE.get(variant["type"], "") for variant in non_strings):
            # Only the whole value shows whether it is a string, so it cannot be streamed.
            value = yield from self._read_whole(closers)
            is_json = self._tool.accepts_json(non_strings, value)
            self._sink(value if is_json else json.dumps(value, ensure_ascii=False))
        else:
            yield from self._parse_raw_string(closers)

    def _parse_raw_string(self, closers: tuple[str, ...]) -> Resumable[None]:
        """Pass on, as a JSON string, the text before one of `closers`."""
        self._sink('"')
        yield from self._cursor.read_through(closers, self._sink_escaped)
        self._sink('"')

    def _read_whole(self, closers: tuple[str, ...]) -> Resumable[str]:
        """Read through one of `closers`, and return the text before it."""
        pieces: list[str] = []
        yield from self._cursor.read_through(closers, pieces.append)
        return "".join(pieces)

    def _sink_escaped(self, text: str) -> None:
        self._sink(json.dumps(text, ensure_ascii=False)[1:-1])
