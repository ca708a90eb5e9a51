"""Checks a finished value against the whole of its schema.

Every value is checked, also where its grammar should hold all of the schema. So a slip in rewriting a schema, or in
llguidance, can cost a reply, but cannot pass an invalid one.
"""

import json
import threading
import time
from copy import deepcopy
from functools import partial
from typing import Any, cast

from corral.engine.structured_output.schemas import Schema, resolve, subschemas

_ANNOTATIONS = ("title", "description", "examples", "deprecated", "readOnly", "writeOnly", "$comment")
# Each broken keyword costs another compilation.
_MAX_BROKEN_KEYWORDS = 64
_DRAFTS = {
    "https://json-schema.org/draft/2020-12/schema": "Draft202012",
    "https://json-schema.org/draft/2019-09/schema": "Draft201909",
    **{f"http://json-schema.org/draft-0{number}/schema": f"Draft{number}" for number in (7, 6, 4)},
}
# A check runs in the step loop, and a few lines of schema can make it take exponential time.
_MAX_SECONDS = 0.25
_IN_TIME = "x-corral-in-time"


class Validator:
    """A normalized schema, compiled. It fetches nothing.

    The constructor raises `ValueError` for an invalid schema. If it is `lenient`, it leaves out the broken keywords.
    """

    def __init__(self, schema: Schema, *, lenient: bool = False) -> None:
        import jsonschema_rs  # Most workers never see a schema.

        self._deadline = deadline = _Deadline()
        schema = deepcopy(schema)
        for part in subschemas(schema, tests=True):
            for key in _ANNOTATIONS:
                part.pop(key, None)
        draft = _sort_out_references(schema, lenient=lenient)
        schema = _with_deadline(schema)
        self.broken: set[str] = set()
        """The invalid keywords that were left out."""
        self._schema = schema
        compile_schema = partial(
            jsonschema_rs.Draft202012Validator,
            offline=True,
            # A registry knows a draft's own schema once something in it refers to that.
            registry=jsonschema_rs.Registry(
                [("urn:draft", {"$ref": draft})], getattr(jsonschema_rs, _DRAFTS[draft])
            ),
            validate_formats=True,
            keywords={_IN_TIME: cast(Any, lambda *_: deadline)},
        )
        for _ in range(_MAX_BROKEN_KEYWORDS):
            try:
                self._compiled = compile_schema(schema)
            except (ValueError, jsonschema_rs.ReferencingError) as error:
                path, cause = getattr(error, "instance_path", []), str(error).partition("\n")[0]
                if not lenient:
                    raise ValueError(f"{cause}, in its {path[-1]!r}" if path else cause) from None
                if (keyword := _drop_keyword(schema, path)) is None:
                    break
                self.broken.add(keyword)
            else:
                return
        self._compiled = compile_schema({})

    def repaired(self) -> Schema:
        """Return the schema without its broken keywords, its annotations, and the references that lead nowhere."""
        definitions = {name: part.get("then", True) for name, part in self._schema["$defs"].items()}
        return {**self._schema["then"], "$defs": definitions}

    def allows(self, value: Any) -> bool:
        """Whether a value is known to be valid."""
        self._deadline.restart()
        return self._compiled.is_valid(value) and not self._deadline.has_passed

    def violation(self, text: str) -> str | None:
        """Say where and how a JSON text breaks the schema. Other text passes, since it was cut short and says so."""
        try:
            if self.allows(value := json.loads(text)):
                return None
        except (ValueError, RecursionError):
            return None
        error = next(self._compiled.iter_errors(value), None)
        if not error or self._deadline.has_passed:
            return f"at /: its references branch too widely to be checked in {_MAX_SECONDS} seconds"
        return f"at /{'/'.join(map(str, error.instance_path))}: {error.message:.300}"


class _Deadline(threading.local):
    """The keyword `_IN_TIME`, which fails once a check has taken too much of its thread's time."""

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self._end, self.has_passed = time.thread_time() + _MAX_SECONDS, False

    def validate(self, _value: object) -> None:
        self.has_passed = time.thread_time() > self._end
        if self.has_passed:
            raise ValueError("The time is up.")


def _with_deadline(schema: Schema) -> Schema:
    """Make each target of a reference look at the clock first. Only references can multiply the work."""

    def in_time(part: Any) -> Schema:
        return {"if": {_IN_TIME: True}, "then": part, "else": False}

    root = {key: value for key, value in schema.items() if key not in ("$defs", "$schema")}
    return in_time(root) | {"$defs": {name: in_time(part) for name, part in schema.get("$defs", {}).items()}}


def _sort_out_references(schema: Schema, *, lenient: bool) -> str:
    """Return the address of the draft whose own schema is referred to, or else of the newest.

    Refuse or remove any other reference that leads nowhere.
    """
    draft = next(iter(_DRAFTS))
    for part in subschemas(schema, tests=True):
        reference = str(part.get("$ref", "#"))
        if (document := reference.partition("#")[0]) in _DRAFTS:
            draft = document
        elif resolve(schema, reference) is None:
            if not lenient:
                raise ValueError(f"a $ref has no target in the schema, and none is fetched: {reference}")
            del part["$ref"]
    return draft


def _drop_keyword(schema: Schema, path: list[str | int]) -> str | None:
    """Remove the entry of an object that is nearest to the end of a path, and return its key, if there is one."""
    holder: Any = schema
    nearest = None
    for step in path:
        if isinstance(holder, dict) and str(step) in holder:
            nearest, holder = (holder, str(step)), holder[str(step)]
        elif isinstance(holder, list) and isinstance(step, int):
            holder = holder[step]
        else:
            break
    if nearest:
        del nearest[0][nearest[1]]
    return nearest[1] if nearest else None
