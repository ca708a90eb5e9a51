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
        self._references = {id(root): "#"}
        """The new reference to each target, by its `id()`."""
        self._targets: list[tuple[str, Any]] = []
        self._dynamic_anchors: dict[str, list[Schema]] = {}
        """The subschemas with each dynamic anchor. That of `$recursiveAnchor` has the empty name."""
        self._index(root, _NO_ADDRESS)

    def bundle(self) -> Schema:
        schema: Schema = self._copy(self._root)
        definitions = {name: self._copy(target) for name, target in self._targets}  # Copying appends targets.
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
            self._dynamic_anchors.setdefault(str(part.get("$dynamicAnchor", "")), []).append(part)
        self._bases[id(part)] = base
        for child in children(part, tests=True):
            self._index(child, base)

    def _copy(self, original: Any) -> Any:
        """Copy a subschema without its definitions and addresses, and with new references."""
        copy = deepcopy(original)
        pending = [(original, copy)] if isinstance(original, dict) else []
        for source, part in pending:
            for key in (*_IDENTIFYING, *DEFINITIONS):
                part.pop(key, None)
            kept = {key: source[key] for key in part}
            pending += zip(children(kept, tests=True), children(part, tests=True), strict=True)
            base = self._bases.get(id(source), self._bases[id(self._root)])
            for key in _REFERENCES:
                if isinstance(part.get(key), str) and (key == "$ref" or "$ref" not in part):
                    part["$ref"] = self._refer(part.pop(key), base, is_dynamic=key != "$ref")
        return copy

    def _refer(self, reference: str, base: str, *, is_dynamic: bool) -> str:
        """Return the new reference for an old one. One without a certain target leads nowhere."""
        target = self._target(reference, base)
        anchored = self._dynamic_anchors.get(reference.partition("#")[2], []) if is_dynamic else []
        if len(anchored) > 1 and any(one is target for one in anchored):
            # The outermost anchor wins. Unless that is the root's, it depends on the way to the value.
            outermost = (one for one in anchored if self._bases[id(one)] == self._bases[id(self._root)])
            if (target := next(outermost, None)) is None:
                return f"dynamic:{reference}"
        if target is None:
            return reference
        if id(target) not in self._references:
            name = f"{re.sub(r'[^A-Za-z0-9]', '', reference.rpartition('/')[2])}-{len(self._targets)}"
            self._references[id(target)] = f"#/$defs/{name}"
            self._targets.append((name, target))
        return self._references[id(target)]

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
        part["pattern"] = _escape_literals(pattern)
    if isinstance(patterns := part.get("patternProperties"), dict):
        part["patternProperties"] = {_escape_literals(key): value for key, value in patterns.items()}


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


def _escape_literals(pattern: str) -> str:
    """Escape the braces and brackets that JavaScript reads as themselves, and Rust as syntax."""

    def escape(match: re.Match[str]) -> str:
        piece = match[0]
        if piece.startswith("[") and len(piece) > 1:
            return "[" + re.sub(r"(\\.|\[:\w+:\])|\[", lambda inner: inner[1] or r"\[", piece[1:])
        return f"\\{piece}" if piece in "{}]" else piece

    return _PATTERN_PIECE.sub(escape, pattern)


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
