"""What can be asked of a model for each of many inputs: a reply, an instance of a type, or a label.

A task checks its arguments once. It then makes the request for an input, and reads the result from its events.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

from msgspec.structs import replace
from pydantic import PydanticUserError, TypeAdapter, ValidationError

from corral.client import inputs
from corral.client.results import Classification, Reply
from corral.config.base import explain
from corral.config.chat import ChatOptions
from corral.config.options import OFF, Options
from corral.core.errors import ExtractionError, InvalidRequestError
from corral.core.events import Event
from corral.core.requests import Chat, Generate
from corral.engine.structured_output.schemas import subschemas

Result = TypeVar("Result")

# A task that reads a reply itself must not get a model file's tools, further replies, or text before the answer.
_BARE_ANSWER = {"n": 1, "echo": False, "reply_prefix": "", "tools": ()}


@dataclass(frozen=True)
class Task(Generic[Result]):
    """One question for any number of inputs. Both functions raise a `CorralError` for an input that fails."""

    request: Callable[[Any], Generate]
    result: Callable[[Sequence[Event]], Result]


def chat(keywords: Mapping[str, Any], preface: str = "") -> Task[Reply]:
    """Make the task of replying to a conversation. `preface` goes at the start of its last user message."""
    template = inputs.chat("", keywords)
    prompt = template.prompts[0]
    assert isinstance(prompt, Chat)

    def request(given: inputs.Messages) -> Generate:
        messages = inputs.conversation(given)
        asked = [message for message in messages if message["role"] == "user"]
        if preface and asked:
            content = asked[-1]["content"]
            asked[-1]["content"] = preface + content if isinstance(content, str) else [preface, *content]
        return replace(template, prompts=[replace(prompt, messages=messages)])

    return Task(request, Reply.collect)


def extract(kind: Any, keywords: Mapping[str, Any]) -> Task[Any]:
    """Make the task of replying with an instance of `kind`, which is any type that pydantic can validate."""
    if isinstance(kind, str | Mapping):
        raise InvalidRequestError("extract needs a type, such as list[str]. For a schema, use json_schema.")
    name = kind.__name__ if isinstance(kind, type) else str(kind)
    try:
        adapter = TypeAdapter(kind)
        schema = adapter.json_schema()
    except PydanticUserError as error:
        raise InvalidRequestError(f"{name} has no JSON schema: {error.message.splitlines()[0]}") from None
    return Task(under_schema(schema, keywords).request, partial(_instance, adapter, name))


def under_schema(schema: dict[str, Any], keywords: Mapping[str, Any]) -> Task[Reply]:
    """Make the task of replying with JSON that obeys a schema. The model is shown the schema's descriptions."""
    if refused := inputs.NOT_FOR_EXTRACT & keywords.keys():
        raise InvalidRequestError(f"extract gives one instance of its class, so it takes no {min(refused)}.")
    return chat({**_BARE_ANSWER, **keywords, "json_schema": schema}, _descriptions(schema))


def _descriptions(schema: dict[str, Any]) -> str:
    """Write a line for each field of a schema that has a description, under the description of the whole."""
    lines = [
        f"- {name}: {field['description']}"
        for part in subschemas(schema)
        if isinstance(fields := part.get("properties"), dict)
        for name, field in fields.items()
        if isinstance(field, dict) and field.get("description")
    ]
    if whole := schema.get("description"):
        lines.insert(0, str(whole))
    return "\n".join(["Answer in JSON.", *lines, "\n"]) if lines else ""


def _instance(adapter: TypeAdapter[Result], name: str, events: Sequence[Event]) -> Result:
    reply = Reply.collect(events)
    # A number that was cut short is still a number, so the length is checked first.
    cause = "it ran out of tokens. Raise max_tokens or the context, or bound its strings and lists"
    if reply.finish_reason != "length":
        try:
            return adapter.validate_json(reply.text)
        except ValidationError as error:
            cause = explain(error.errors())
    raise ExtractionError(f"The reply is no {name}: {cause}.", reply.text)


def classify(labels: Iterable[str], instruction: str | None) -> Task[Classification]:
    """Make the task of scoring each label as the assistant's answer to a text."""
    names = inputs.texts_of(labels, "labels")
    if len(names) < 2 or not all(name.strip() for name in names):
        raise InvalidRequestError("labels must be a list of at least two texts, none of them blank.")
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise InvalidRequestError(f"The label {twice[0]!r} is given twice.")
    opening = inputs.checked(instruction, str | None, "instruction must be text") or "Classify the text."
    system = {"role": "system", "content": f"{opening}\nAnswer with one of these labels: {', '.join(names)}"}
    scoring = {
        "max_tokens": 0,
        "json_schema": OFF,
        "reasoning_effort": "none",
        "continue_final_message": True,
    }
    options = Options.from_keywords(_BARE_ANSWER | scoring, ChatOptions)
    chat_options = ChatOptions.from_keywords(_BARE_ANSWER | scoring, Options)

    def request(text: str) -> Generate:
        question = [system, {"role": "user", "content": inputs.checked(text, str, "A text must be a string")}]
        answered = ([*question, {"role": "assistant", "content": name}] for name in names)
        return Generate([Chat(messages, chat_options) for messages in answered], options, score_endings=True)

    return Task(request, partial(Classification.collect, labels=names))
