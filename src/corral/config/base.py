"""The base of options and settings: each is declared once, and flags, routes and docs derive from that."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from functools import cache
from typing import Any, Self

from pydantic import AliasChoices, BaseModel, ByteSize, ConfigDict, ValidationError, model_validator

from corral.core.errors import InvalidRequestError
from corral.core.units import format_bytes


class ConfigModel(BaseModel):
    """Named values with types, defaults and help text. `None` always means "as if absent"."""

    # Deferred, since many of these are only ever bases of others.
    model_config = ConfigDict(
        defer_build=True, frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, values: Any) -> Any:
        if isinstance(values, dict):
            return {name: value for name, value in values.items() if value is not None}
        return values

    @classmethod
    @cache
    def spellings(cls) -> dict[str, list[str]]:
        """Each field's name, followed by its aliases."""
        return {
            name: [*map(str, alias.choices)]
            if isinstance(alias := field.validation_alias, AliasChoices)
            else [name]
            for name, field in cls.model_fields.items()
        }

    def given(self, part: type["ConfigModel"]) -> dict[str, Any]:
        """Those of `part`'s fields that were set here."""
        return {name: getattr(self, name) for name in self.model_fields_set & part.model_fields.keys()}

    @classmethod
    def from_keywords(cls, values: Mapping[str, Any], *beside: type["ConfigModel"]) -> Self:
        """Check a caller's keywords. Unlike over HTTP, a name is a mistake unless this class or one `beside` has it."""
        known = _known(cls, *beside)
        for name in values:
            if name not in known:
                hint = "".join(
                    f" Did you mean {match!r}?" for match in get_close_matches(name, known, n=1, cutoff=0.75)
                )
                raise InvalidRequestError(f"There is no option {name!r}.{hint}")
        try:
            return cls.model_validate(dict(values))
        except ValidationError as error:
            raise InvalidRequestError(explain(error.errors())) from None


@cache
def _known(*kinds: type[ConfigModel]) -> frozenset[str]:
    return frozenset(spelling for kind in kinds for names in kind.spellings().values() for spelling in names)


def shown(default: object) -> str:
    """As a user would write it. Empty for one that says nothing, or that the field's own text must explain."""
    if isinstance(default, ByteSize):
        return format_bytes(default).replace(".0 ", "")
    return str(default) if isinstance(default, int | float | str) else ""


def explain(faults: Iterable[Mapping[str, Any]]) -> str:
    """Pydantic's faults as one line that names each field."""
    lines = []
    for fault in faults:
        field = ".".join(map(str, fault["loc"]))
        message = fault["msg"].removeprefix("Value error, ")
        lines.append(f"{field}: {message}" if field else message)
    return "; ".join(lines[:5])
