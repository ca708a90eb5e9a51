"""Checks a finished value against the whole of its schema.

Every value is checked, also where its grammar should hold all of the schema. So a slip in rewriting a schema, or in
llguidance, can cost a reply, but cannot pass an invalid one.

A check runs in the step loop, and a few lines of schema can make it take exponential time. So it has a budget, which
is counted in steps and not in seconds, for a result to be the same on every machine.
"""

import json
import re
import threading
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from decimal import Decimal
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
# A step is one subschema applied to one small value, and takes about a microsecond.
_STEPS_FOR_A_REQUEST = 200_000
_ENTRIES_IN_A_STEP = 16
# Only a pattern with a look-around, a back-reference or a word boundary can backtrack.
_BACKTRACKING = re.compile(r"\(\?[<=!>]|\\[1-9kbB]")
_MAX_BACKTRACKS, _STEPS_FOR_BACKTRACKING = 10_000, 200
_STEP = "x-corral-step"


class UncheckedError(Exception):
    """A value is not known to be valid or invalid."""


@dataclass
class Budget:
    """The steps that all checks of one request share, beyond one for each character that they check."""

    steps: int = _STEPS_FOR_A_REQUEST


class Validator:
    """A normalized schema, compiled. It fetches nothing.

    The constructor raises `ValueError` for an invalid schema. If it is `lenient`, it leaves out the broken keywords.
    """

    def __init__(self, schema: Schema, *, lenient: bool = False) -> None:
        import jsonschema_rs  # Most workers never see a schema.

        schema = deepcopy(schema)
        schema.pop("$schema", None)
        for part in subschemas(schema, tests=True):
            for key in _ANNOTATIONS:
                part.pop(key, None)
        draft = _sort_out_references(schema, lenient=lenient)
        self.broken: set[str] = set()
        """The invalid keywords that were left out."""
        self.repaired = schema
        """The schema without its broken keywords, its annotations, and the references that lead nowhere."""
        compile_schema = partial(
            jsonschema_rs.Draft202012Validator,
            offline=True,
            # A registry knows a draft's own schema once something in it refers to that.
            registry=jsonschema_rs.Registry(
                [("urn:draft", {"$ref": draft})], getattr(jsonschema_rs, _DRAFTS[draft])
            ),
            validate_formats=True,
            pattern_options=jsonschema_rs.FancyRegexOptions(backtrack_limit=_MAX_BACKTRACKS),
            keywords={_STEP: cast(Any, _Step)},
        )
        for _ in range(_MAX_BROKEN_KEYWORDS):
            try:
                compile_schema(schema)
                self._compiled = compile_schema(_with_steps(schema))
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

    def allows(self, value: Any, budget: Budget) -> bool:
        """Whether a value is known to be valid."""
        _running.budget, _running.weight = budget, 1
        return self._compiled.is_valid(value) and budget.steps >= 0

    def violation(self, text: str, budget: Budget) -> str | None:
        """Say where and how a JSON text breaks the schema, or raise `UncheckedError`.

        Other text passes, since it was cut short and says so.
        """
        budget.steps = max(budget.steps, 0) + len(text)
        try:
            # A double would round a long number, and turn 1e999 into infinity.
            value = json.loads(text, parse_float=Decimal, parse_int=_integer)
            is_valid = self.allows(value, budget)
        except json.JSONDecodeError:
            return None
        except (ValueError, ArithmeticError, RecursionError):
            raise UncheckedError(
                "it is nested too deeply, or holds a number or a character out of range"
            ) from None
        else:
            if budget.steps < 0:
                raise UncheckedError("its schema takes too many steps")
            return None if is_valid else self._explain(value, len(text), budget)
        finally:
            budget.steps = min(budget.steps, _STEPS_FOR_A_REQUEST)

    def _explain(self, value: Any, length: int, budget: Budget) -> str:
        """Say what is wrong with an invalid value. Each failed step may now quote all of its text."""
        from jsonschema_rs import ValidationError

        _running.weight = 1 + length // 128
        with suppress(ValueError):  # A value can be too deep or too long to be quoted.
            try:
                self._compiled.validate(value)
            except ValidationError as error:
                if budget.steps >= 0:
                    # The message for a `not` would quote the schema as it was rewritten.
                    cause = 'it matches what a "not" forbids' if _STEP in error.message else error.message
                    return f"at /{'/'.join(map(str, error.instance_path))}: {cause:.300}"
        return "in a value that is too large to point into"


def _integer(digits: str) -> int | Decimal:
    """Read an integer of any length, which `int` refuses to."""
    return int(digits) if len(digits) < 20 else Decimal(digits)


class _Running(threading.local):
    """The check that this thread is running."""

    budget: Budget
    weight: int


_running = _Running()


class _Step:
    """The keyword `_STEP`, which charges the budget for applying a subschema, and fails once that is spent."""

    def __init__(self, _parent: object, costs: list[int], _path: object) -> None:
        self._fixed, self._each = costs

    def validate(self, value: object) -> None:
        # The library takes any exception for a mismatch, which under a `not` would pass the value. So the budget
        # counts as spent until this step has been charged.
        budget = _running.budget
        steps, budget.steps = budget.steps, -1
        size = len(value) if isinstance(value, str | list | dict) else 0
        budget.steps = steps - _running.weight * (self._fixed + self._each * size // _ENTRIES_IN_A_STEP)
        if budget.steps < 0:
            raise ValueError("The budget is spent.")


def _with_steps(schema: Schema) -> Schema:
    """Return a copy in which every subschema charges the budget before it does anything else."""
    root = deepcopy(schema)
    for part in list(subschemas(root, tests=True)):
        rules = {key: part.pop(key) for key in list(part) if key != "$defs"}
        keys = list(rules.get("patternProperties", ()))
        entries = sum(len(value) for value in rules.values() if isinstance(value, list | dict))
        fixed = 1 + entries // _ENTRIES_IN_A_STEP + _backtracking_steps(rules.get("pattern", ""))
        # Each key of an object is tried against each pattern for keys.
        each = 1 + sum(2 + _ENTRIES_IN_A_STEP * _backtracking_steps(key) for key in keys)
        part |= {"if": {_STEP: [fixed, each]}, "then": rules, "else": False}
    return root


def _backtracking_steps(pattern: str) -> int:
    return _STEPS_FOR_BACKTRACKING if _BACKTRACKING.search(pattern) else 0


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
