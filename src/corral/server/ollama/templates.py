"""A client's Go template, as Jinja."""

import re
from typing import Annotated

from pydantic import Field

from corral.catalog.templates import ollama
from corral.catalog.templates.go_tokens import GoTemplate
from corral.core.errors import InvalidRequestError, ModelError
from corral.server.context import require_admin

Template = Annotated[str, Field(max_length=32_000)]


def as_jinja(template: str) -> str:
    require_admin("A template, which is a program that the model's process runs,")
    try:
        return ollama.chat(GoTemplate(template, "template"))
    except ModelError as error:
        raise InvalidRequestError(str(error)) from None


def is_bare(template: str) -> bool:
    """It adds nothing: clients say so to send a prompt that they have formatted themselves."""
    return bool(re.fullmatch(r"\{\{\s*\.Prompt\s*\}\}", template))
