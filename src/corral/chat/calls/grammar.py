"""Writes a format's calls in llguidance's Lark."""

import json
import re
from collections.abc import Iterable
from typing import Any

from llguidance import regex_to_lark

from corral.chat.calls import patterns
from corral.chat.calls.formats import JSON, Format
from corral.chat.calls.shapes import ASSERTIONS, Shapes, schema_of
from corral.engine.gbnf import lark_literal
from corral.engine.schemas import Schema
from corral.llama.vocab import Vocab

_ANY = "/(?s:.*)/"
_ANY_KEY = r"/[\w.-]+/"
_SPACING = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# Several templates print values as Python does, so that is what their models learned.
_PYTHONIC = {"boolean": '"True" | "False"', "null": '"None"'}
# llguidance gives a rule this many bits of state.
_TRACKED_KEYS = 64


class Grammar:
    """Each method gives an expression, and keeps the rules that it needs for `finish`."""

    def __init__(self, vocab: Vocab) -> None:
        self._vocab = vocab
        self._rules: dict[str, str] = {}

    def finish(self, start: str) -> str:
        return "\n".join(f"{name}: {body}" for name, body in {"start": start, **self._rules}.items())

    def define(self, kind: str, body: str = "") -> str:
        """The name of a new rule, or of a terminal if `kind` is in capitals."""
        name = f"{kind}_{len(self._rules)}"
        self._rules[name] = body
        return name

    def literal(self, text: str) -> str:
        """Control tokens are no text to llguidance, and go by their ids."""
        pieces = self._vocab.split_at_controls(text)
        return "".join(
            f"<[{piece}]> " if isinstance(piece, int) else f"{lark_literal(piece)} " for piece in pieces
        )

    def pattern(self, pattern: str) -> str:
        return patterns.translate(pattern, self.literal, lambda regex: f"/{regex}/ ")


class CallGrammar(Grammar):
    def __init__(self, vocab: Vocab, form: Format) -> None:
        super().__init__(vocab)
        self._form, self._syntax = form, form.arguments
        self._shapes: Shapes
        self._values: dict[str, str] = {}

    def after_name(self, shapes: Shapes, *, parallel: bool) -> str:
        """The rest of a call, and then the end of all calls or the start of another."""
        form, self._shapes, self._values = self._form, shapes, {}
        arguments = either(map(self._object, shapes.objects))
        endings = [self.pattern(form.closing)]
        if parallel and form.between is not None:
            # Some models break the line before they stop, which must not commit them to another call.
            endings += [self.pattern(form.closing + "\n"), self.pattern(form.between + form.head)]
        return f"{self.pattern(form.middle)} {arguments} {self.pattern(form.tail)} {either(endings)}"

    def _object(self, shape: Schema) -> str:
        """Its keys come in any order, each at most once, since a model that had to skip one could not go back."""
        syntax, required = self._syntax, list(dict.fromkeys(shape.get("required", [])))
        is_open = shape.get("additionalProperties", not shape.get("properties")) is not False
        if syntax == JSON and (
            is_open or shape.keys() & {*ASSERTIONS, "const"} or len(required) > _TRACKED_KEYS
        ):
            return self._json(shape)
        _refuse_beyond(shape)
        if "const" in shape:
            return self.literal(syntax.write(shape["const"]))
        if len(required) > _TRACKED_KEYS:
            raise ValueError(f"it requires more than {_TRACKED_KEYS} keys")
        keys = [
            key
            for key in dict.fromkeys([*required, *shape.get("properties", {})])
            if schema_of(shape, key) is not False
        ]
        pairs = [self._pair(lark_literal(self._written(key)), schema_of(shape, key)) for key in keys]
        if is_open:
            other = self.define(
                "KEY", f"{_ANY_KEY} & ~({either(map(lark_literal, keys))})" if keys else _ANY_KEY
            )
            pairs.append(self._pair(other, shape.get("additionalProperties", True)))
        ending = self.pattern(syntax.closing) or '""'
        ending += f" %if is_ones([0:{len(required)}])" if required else ""
        first, rest = self.define("keys"), self.define("keys")
        for name, joint in ((first, ""), (rest, self.pattern(syntax.between))):
            steps = [
                f"{joint}{pair} {rest}::set_bit({bit}) %if bit_clear({bit})"
                if bit < min(len(keys), _TRACKED_KEYS)
                else f"{joint}{pair} {rest}::_"
                for bit, pair in enumerate(pairs)
            ]
            del self._rules[name]
            self._rules[f"{name}::_" if pairs else name] = "\n  | ".join([ending, *steps])
        return f"{self.pattern(syntax.opening)}{first}{'::0x0' * bool(pairs)}"

    def _written(self, key: str) -> str:
        return json.dumps(key, ensure_ascii=False)[1:-1] if self._syntax == JSON else key

    def _pair(self, key: str, schema: Any) -> str:
        if not self._syntax.quote:
            return self.define("pair", either(self._tagged(key, shape) for shape in self._shapes.of(schema)))
        before, middle, _ = map(self.pattern, self._syntax.around(string=False))
        return self.define("pair", f"{before}{key} {middle}{self._value(schema)}")

    def _tagged(self, key: str, shape: Schema) -> str:
        """Line breaks next to a value would be taken for part of a string, so here they are exactly the format's."""
        kind = shape["type"]
        before, middle, after = self._syntax.around(string=kind == "string")
        opening, closer = middle.rstrip("\n"), patterns.words(after)[0]
        breaks, _, rest = after.partition(closer)
        if kind == "string":
            value = self._string(shape, closer, breaks)
        else:
            pythonic = [_PYTHONIC[kind]] if kind in _PYTHONIC and "const" not in shape else []
            value = f"{either([self._json(shape), *pythonic])} {self.literal(breaks + closer)}"
        start = self.pattern(opening) + self.literal(middle[len(opening) :])
        return f"{self.pattern(before)}{key} {start}{value} {self.pattern(rest)}"

    def _value(self, schema: Any) -> str:
        if self._syntax == JSON:
            return self._json(schema)
        if (written := json.dumps(schema)) not in self._values:  # Also what ends a recursion.
            name = self._values[written] = self.define("value")
            self._rules[name] = either(map(self._nested, self._shapes.of(schema)))
        return self._values[written]

    def _nested(self, shape: Schema) -> str:
        syntax = self._syntax
        match shape:
            case {"const": value}:
                return self.literal(syntax.write_value(value))
            case {"type": "string"}:
                return self.literal(syntax.quote) + self._string(shape, syntax.quote)
            case {"type": "object"}:
                return self._object(shape)
            case {"type": "array", "maxItems": 0}:
                return '"[]"'
            case {"type": "array"}:
                _refuse_beyond(shape, "minItems", "maxItems")
                item, least, most = (
                    self._value(shape.get("items", True)),
                    shape.get("minItems", 0),
                    shape.get("maxItems"),
                )
                more = f"{{{max(least - 1, 0)},{most - 1 if most else ''}}}"
                items = item if most == 1 else f"{item} ({self.pattern(syntax.between)}{item}){more}"
                return f'"[" ({items}){"?" * (not least)} "]"'
        return self._json(shape)

    def _string(self, shape: Schema, closer: str, breaks: str = "") -> str:
        """Text without escapes, and its closer. They are one terminal, or the text would swallow the closer's start."""
        if "const" in shape:
            return lark_literal(shape["const"]) + " " + self.literal(breaks + closer)
        _refuse_beyond(shape, "pattern", "minLength", "maxLength")
        rules = [f"~({_ANY} {lark_literal(closer)} {_ANY})"]
        if shape.keys() & {"minLength", "maxLength"}:
            rules.append(f"/(?s:.{{{shape.get('minLength', 0)},{shape.get('maxLength', '')}}})/")
        if "pattern" in shape:
            rules.append(f"/{regex_to_lark(_whole_match(shape['pattern']), 'dw')}/")
        # Free text can hold the line breaks itself, and so may also end without them.
        text = f"({' & '.join([_ANY, *rules])}) {lark_literal(breaks if len(rules) > 1 else '')}"
        first = self._vocab.split_at_controls(closer)[0]
        if isinstance(first, int):
            return f"{self.define('TEXT', text)} {self.literal(closer)}"
        return f"{self.define('TEXT', f'{text} {lark_literal(first)}')} {self.literal(closer[len(first) :])}"

    def _json(self, schema: Any) -> str:
        whole = self._shapes.standalone(schema) | {"x-guidance": _SPACING}
        return self.define("json", f"%json {json.dumps(whole)}")


def either(alternatives: Iterable[str]) -> str:
    options = [option or '""' for option in dict.fromkeys(alternatives)]
    if not options:
        raise ValueError("no value can satisfy a part of it")
    return f"({' | '.join(options)})"


def _refuse_beyond(shape: Schema, *known: str) -> None:
    about = {"string": "Length|pattern$", "array": "Items|ontains", "object": "Propert|propert|depend"}[
        shape["type"]
    ]
    for key in sorted(shape.keys() & ASSERTIONS - {*known}):
        if re.search(f"{about}|^(not|if)$", key):
            raise ValueError(f"{key} is not supported")


def _whole_match(pattern: str) -> str:
    """A schema's pattern may match anywhere, unless it says otherwise."""
    start = "" if pattern.startswith("^") else "(?s:.*)"
    anchored = re.search(r"(?<!\\)(\\\\)*\$$", pattern)
    return f"{start}({pattern.removeprefix('^')[: -1 if anchored else None]}){'' if anchored else '(?s:.*)'}"
