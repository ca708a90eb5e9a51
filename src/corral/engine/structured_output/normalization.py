"""Rewrites a JSON schema of any draft as one of draft 2020-12, in the form that llguidance and the validator both read.

Real schemas mix drafts, and break the standard in ways that their own validators forgive. In a normalized schema, each
`$ref` is `#` or names an entry of the root's `$defs`, unless its target is not in the schema at all.
"""

import json
import re
from copy import deepcopy
from typing import Any
from urllib.parse import urldefrag, urljoin

from llguidance import LLMatcher

from corral.engine.structured_output import formats
from corral.engine.structured_output.schemas import DEFINITIONS, Schema, children, resolve, subschemas

_DRAFT = "https://json-schema.org/draft/2020-12/schema"
# A schema without an address gets this one, so that relative addresses in it can be joined.
_NO_ADDRESS = "file:///"
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_IDENTIFYING = ("$schema", "$id", "id", "$anchor", "$dynamicAnchor", "$recursiveAnchor", "$vocabulary")
# The number of scopes can grow exponentially with that of dynamic anchors.
_MAX_TARGETS_IN_SCOPES = 2_000
_PYTHON_TYPES = {
    "str": "string",
    "int": "integer",
    "float": "number",
    "bool": "boolean",
    "list": "array",
    "dict": "object",
}
# The pieces of a pattern: a quantifier in braces, an escape, a character class, or any other character.
_PATTERN_PIECE = re.compile(
    r"\{\d+(?:,\d*)?\}|\\[pPux]\{.*?\}|\\.|\[(?:\\.|\[:\w+:\]|[^\]\\])*\]|.", re.DOTALL
)

_SPACE = r"\t-\r \xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000\ufeff"
_PIECES = {"{": r"\{", "}": r"\}", "]": r"\]", r"\s": f"[{_SPACE}]", r"\S": f"[^{_SPACE}]"}
_CLASS_MEMBERS = {
    "[": r"\[",
    "[:alnum:]": "0-9A-Za-z",
    "[:alpha:]": "A-Za-z",
    "[:ascii:]": r"\x00-\x7f",
    "[:blank:]": r"\t ",
    "[:cntrl:]": r"\x00-\x1f\x7f",
    "[:digit:]": "0-9",
    "[:graph:]": "!-~",
    "[:lower:]": "a-z",
    "[:print:]": " -~",
    "[:punct:]": r"!-/:-@\[-`\{-~",
    "[:space:]": r"\t-\r ",
    "[:upper:]": "A-Z",
    "[:word:]": "0-9A-Za-z_",
    "[:xdigit:]": "0-9A-Fa-f",
}

_Scope = dict[str, Schema]
"""The outermost subschema with each dynamic anchor, on the way to a value. That of `$recursiveAnchor` has no name."""


def normalize(given: Schema) -> Schema:
    """Return a normalized copy of a schema, without the definitions that nothing refers to."""
    schema = _Bundler(given).bundle()
    for part in subschemas(schema, tests=True):
        _upgrade(part)
        _drop_overruled_format(part)
    return schema | ({"$schema": _DRAFT} if "$schema" in given else {})


class _Bundler:
    """Gathers the targets of a schema's references, whether those are pointers, anchors or addresses."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._by_address: dict[str, Schema] = {_NO_ADDRESS: root}
        self._bases: dict[int, str] = {}
        """The address against which the references of each subschema are read, by that subschema's `id()`."""
        self._dynamic_anchors: dict[str, _Scope] = {}
        """The dynamic anchors under each base."""
        self._index(root, _NO_ADDRESS)
        self._references = {self._key(root, {}): "#"}
        """The new reference to each target. A target is copied for each scope in which it is reached."""
        self._targets: list[tuple[str, Any, _Scope]] = []

    def bundle(self) -> Schema:
        schema: Schema = self._copy(self._root, {})
        # Copying appends targets.
        definitions = {name: self._copy(target, scope) for name, target, scope in self._targets}
        return schema | ({"$defs": definitions} if definitions else {})

    def _index(self, part: Schema, base: str) -> None:
        if isinstance(address := part.get("$id", part.get("id")), str):
            self._by_address.setdefault(address := _join(base, address), part)
            # Outside draft 4, an `id` is a mere label, and pointers below it still start at the root.
            if "$id" in part or part is self._root or "draft-04" in str(self._root.get("$schema")):
                base = urldefrag(address).url
                self._by_address.setdefault(base, part)
        for key in part.keys() & {"$anchor", "$dynamicAnchor"}:
            self._by_address.setdefault(f"{base}#{part[key]}", part)
        if "$dynamicAnchor" in part or part.get("$recursiveAnchor") is True:
            self._dynamic_anchors.setdefault(base, {})[str(part.get("$dynamicAnchor", ""))] = part
        self._bases[id(part)] = base
        for child in children(part, tests=True):
            self._index(child, base)

    def _copy(self, original: Any, outer: _Scope) -> Any:
        """Copy a subschema without its definitions and addresses, and with new references."""
        copy = deepcopy(original)
        pending = [(original, copy, outer)] if isinstance(original, dict) else []
        for source, part, around in pending:
            scope = self._enter(source, around)
            for key in (*_IDENTIFYING, *DEFINITIONS):
                part.pop(key, None)
            kept = {key: source[key] for key in part}
            pairs = zip(children(kept, tests=True), children(part, tests=True), strict=True)
            pending += [(*pair, scope) for pair in pairs]
            for key in _REFERENCES:
                if isinstance(part.get(key), str) and (key == "$ref" or "$ref" not in part):
                    part["$ref"] = self._refer(
                        part.pop(key), self._base(source), scope, is_dynamic=key != "$ref"
                    )
        return copy

    def _refer(self, reference: str, base: str, scope: _Scope, *, is_dynamic: bool) -> str:
        """Return the new reference for an old one. One without a target leads nowhere."""
        if (target := self._target(reference, base)) is None:
            return reference
        anchor = reference.partition("#")[2]
        if is_dynamic and self._enter(target, {}).get(anchor) is target:
            target = scope.get(anchor, target)
        if len(self._dynamic_anchors) > 1 and len(self._targets) > _MAX_TARGETS_IN_SCOPES:
            return f"dynamic:{reference}"
        if (key := self._key(target, scope)) not in self._references:
            name = f"{re.sub(r'[^A-Za-z0-9]', '', reference.rpartition('/')[2])}-{len(self._targets)}"
            self._references[key] = f"#/$defs/{name}"
            self._targets.append((name, target, scope))
        return self._references[key]

    def _base(self, part: Any) -> str:
        return self._bases.get(id(part), self._bases[id(self._root)])

    def _enter(self, part: Any, scope: _Scope) -> _Scope:
        return self._dynamic_anchors.get(self._base(part), {}) | scope

    def _key(self, target: Any, scope: _Scope) -> tuple[int, frozenset[int]]:
        return id(target), frozenset(map(id, self._enter(target, scope).values()))

    def _target(self, reference: str, base: str) -> Any:
        address = _join(base, reference)
        document, _, fragment = address.partition("#")
        target = self._by_address.get(address)
        if target is None and document in self._by_address:
            target = resolve(self._by_address[document], f"#{fragment}")
        # Many give their subschemas an `$id`, and yet mean the root by `#`.
        return resolve(self._root, reference) if target is None else target


def _join(base: str, reference: str) -> str:
    """Make an address absolute. `urljoin` alone loses a base with an unusual scheme, such as `urn:`."""
    try:
        address = base + reference if reference.startswith("#") else urljoin(base, reference)
    except ValueError:
        address = reference
    return address.removesuffix("#")


def _upgrade(part: Schema) -> None:
    """Rewrite, in place, the keywords of older drafts, other names of types, and the patterns of JavaScript."""
    if isinstance(part.get("items"), list):
        part["prefixItems"] = part.pop("items")
        if "additionalItems" in part:
            part["items"] = part["additionalItems"]
    part.pop("additionalItems", None)
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(part.get(exclusive), bool) and part.pop(exclusive) and bound in part:
            part[exclusive] = part.pop(bound)
    if isinstance(dependencies := part.get("dependencies"), dict):
        del part["dependencies"]
        for name, rule in dependencies.items():
            is_names = isinstance(rule, list | str)
            rules = part.setdefault("dependentRequired" if is_names else "dependentSchemas", {})
            if isinstance(rules, dict):
                rules[name] = [rule] if isinstance(rule, str) else rule
    if isinstance(names := part.get("type"), str | list):
        types = [_type_name(name) for name in ([names] if isinstance(names, str) else names)]
        part["type"] = types[0] if isinstance(names, str) else types
    _upgrade_required(part)
    if isinstance(pattern := part.get("pattern"), str):
        part["pattern"] = _unambiguous(pattern)
    if isinstance(patterns := part.get("patternProperties"), dict):
        part["patternProperties"] = {_unambiguous(key): value for key, value in patterns.items()}


def _type_name(name: Any) -> Any:
    """Return JSON Schema's name for a type that is spelled as in Gemini's API or in Python."""
    return _PYTHON_TYPES.get(name.lower(), name.lower()) if isinstance(name, str) else name


def _upgrade_required(part: Schema) -> None:
    """List each required key once. In draft 3, and in many handwritten tools, a property says `required: true`."""
    if isinstance(part.get("required"), bool):
        del part["required"]
    named, listed = part.get("properties"), part.get("required", [])
    flagged = [
        key
        for key, value in (named.items() if isinstance(named, dict) else ())
        if isinstance(value, dict) and value.get("required") is True
    ]
    if isinstance(listed, list) and all(isinstance(key, str) for key in listed) and (listed or flagged):
        part["required"] = list(dict.fromkeys(listed + flagged))


def _unambiguous(pattern: str) -> str:
    """Rewrite a pattern so that llguidance, which reads it as Rust does, and the validator agree on it.

    JavaScript reads stray braces and brackets as themselves, has other white space, and knows no POSIX classes.
    """

    def in_class(match: re.Match[str]) -> str:
        if match[0].strip("-") == r"\s":  # A hyphen beside it is no range.
            return match[0].replace("-", r"\-").replace(r"\s", _SPACE)
        return _CLASS_MEMBERS.get(match[0], match[0])

    def rewrite(match: re.Match[str]) -> str:
        piece = match[0]
        if piece.startswith("[") and len(piece) > 1:
            return "[" + re.sub(r"-?\\s-?|\\.|\[:\w+:\]|\[", in_class, piece[1:])
        return _PIECES.get(piece, piece)

    return _PATTERN_PIECE.sub(rewrite, pattern)


def _drop_overruled_format(part: Schema) -> None:
    """Remove a `format` whose pattern would forbid what the schema spells out beside it.

    That is a list of values, or a `pattern` that shares no text with it, as where zod wants a time without a zone.
    """
    ours = formats.PATTERNS.get(str(part.get("format")))
    if ours and (part.keys() & {"enum", "const"} or ("pattern" in part and _disjoint(ours, part["pattern"]))):
        del part["format"]


def _disjoint(*patterns: object) -> bool:
    schema = {"type": "string", "allOf": [{"pattern": pattern} for pattern in patterns]}
    return "Unsatisfiable" in LLMatcher.validate_grammar(
        LLMatcher.grammar_from_json_schema(json.dumps(schema))
    )
