"""LocalAI's edits route, which applies an instruction to texts and replies as a completion does.

LocalAI's other routes are OpenAI's, and its extra request fields are in `corral.apis.openai.protocol`.
"""

from typing import Annotated, ClassVar

from pydantic import Field

from corral.apis.common.protocol import Unsupported
from corral.apis.common.stream import PreparedRequest
from corral.apis.openai.protocol import ChoicesRequest, CompletionRequest
from corral.apis.openai.stream import CompletionWriter
from corral.core.requests import Edit, Generate


class EditRequest(ChoicesRequest):
    """A request to apply an instruction to each input."""

    unsupported: ClassVar[Unsupported] = CompletionRequest.unsupported

    instruction: str
    input: str | Annotated[list[str], Field(min_length=1)] = ""


class _EditWriter(CompletionWriter):
    id_prefix, whole_object, chunk_object = "edit-", "edit", "edit"


def translate(model: str, body: EditRequest) -> PreparedRequest:
    """Convert an edit to a generation with one prompt for each input."""
    inputs = [body.input] if isinstance(body.input, str) else body.input
    request = Generate(
        [Edit(body.instruction, text) for text in inputs], body.options(), fallback=body.fallback
    )
    return _EditWriter(model, body).prepare(request, stream=body.stream)
