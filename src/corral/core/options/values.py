"""Kinds of value, in the forms that other programs' clients send them."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field


def absent_if(*marks: int) -> BeforeValidator:
    return BeforeValidator(lambda value: None if value in marks else value)


def _one_or_several(value: Any) -> Any:
    if isinstance(value, str):
        return (value,) if value else ()
    return value


Fraction = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-100, le=100)]
Texts = Annotated[tuple[str, ...], BeforeValidator(_one_or_several)]

ZERO_IS_ONE = BeforeValidator(lambda value: 1.0 if value == 0 else value)
"""For an option that is off at 1, and that LocalAI writes as 0 where it is not set."""
