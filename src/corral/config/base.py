"""The base class of options and settings, and the wording of their defaults and validation errors."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from functools import cache
from typing import Any, Self

from pydantic import (
    AliasChoices,
    BaseModel,
    ByteSize,
    ConfigDict,
    GetCoreSchemaHandler,
    ValidationError,
    model_validator,
)
from pydantic_core import CoreSchema

from corral.core.errors import InvalidRequestError
from corral.core.units import format_bytes


class ConfigModel(BaseModel):
    """A frozen group of fields with types, defaults and help text. A value of None is the same as an absent one."""

    # Building the validator is deferred, since many subclasses are only ever bases of others.
    model_config = ConfigDict(
        defer_build=True, frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler, /) -> CoreSchema:
        """Stop at the first wrong item of each collection. A million errors would take seconds and gigabytes."""
        schema = handler(source)
        _fail_fast(handler.resolve_ref_schema(schema))
        return schema

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, values: Any) -> Any:
        if isinstance(values, dict):
            return {name: value for name, value in values.items() if value is not None}
        return values

    @classmethod
    @cache
    def spellings(cls) -> dict[str, list[str]]:
        """Return the keywords that set each field, in order of precedence, by the field's name."""
        return {
            name: [*map(str, alias.choices)]
            if isinstance(alias := field.validation_alias, AliasChoices)
            else [name]
            for name, field in cls.model_fields.items()
        }

    def given(self, part: type["ConfigModel"]) -> dict[str, Any]:
        """Return the values that were set explicitly here, for the fields that `part` declares."""
        return {name: getattr(self, name) for name in self.model_fields_set & part.model_fields.keys()}

    @classmethod
    def from_keywords(cls, values: Mapping[str, Any], *beside: type["ConfigModel"]) -> Self:
        """Validate a Python caller's keywords, and raise `InvalidRequestError` for a wrong one.

        Unlike over HTTP, an unknown keyword is an error. One that a class in `beside` declares is ignored.
        """
        known = _keywords_of(cls, *beside)
        for name in values:
            if name not in known:
                hint = "".join(
                    f" Did you mean {match!r}?" for match in get_close_matches(name, known, n=1, cutoff=0.75)
                )
                raise InvalidRequestError(f"There is no option {name!r}.{hint}")
        try:
            return cls.model_validate(plain(dict(values)))
        except ValidationError as error:
            raise InvalidRequestError(explain(error.errors())) from None


def _fail_fast(schema: object) -> None:
    if isinstance(schema, dict):
        if schema.get("type") in ("list", "tuple", "set", "frozenset", "dict"):
            schema["fail_fast"] = True
        schema = [part for key, part in schema.items() if key not in ("default", "metadata")]
    for part in schema if isinstance(schema, list | tuple) else ():
        _fail_fast(part)


@cache
def _keywords_of(*kinds: type[ConfigModel]) -> frozenset[str]:
    return frozenset(spelling for kind in kinds for names in kind.spellings().values() for spelling in names)


def plain(value: Any, depth: int = 16) -> Any:
    """Return a value with Python's own scalars and lists in place of NumPy's and pandas', down to `depth` levels."""
    if type(value) in (str, int, float) or not depth:
        return value
    if hasattr(value, "tolist") and not callable(value):
        value = value.tolist()
    if type(value) is dict:
        return {plain(key): plain(item, depth - 1) for key, item in value.items()}
    if type(value) in (list, tuple, set):
        return type(value)([plain(item, depth - 1) for item in value])
    return value


def format_default(default: object) -> str:
    """Format a default as a user would write it.

    The result is empty for None and for a collection, which the field's help text has to explain.
    """
    if isinstance(default, ByteSize):
        return format_bytes(default).replace(".0 ", "")
    return str(default) if isinstance(default, int | float | str) else ""


def explain(errors: Iterable[Mapping[str, Any]]) -> str:
    """Join the first five of pydantic's validation errors into one line that names each field."""
    lines = []
    for error in errors:
        field = ".".join(map(str, error["loc"]))
        message = error["msg"].removeprefix("Value error, ")
        lines.append(f"{field}: {message}" if field else message)
    return "; ".join(lines[:5])


def first_cause(error: ValidationError) -> str:
    """Return the first of pydantic's validation errors as a clause, without the name of its field."""
    cause = explain([{**error.errors()[0], "loc": ()}])
    return cause[:1].lower() + cause[1:]
