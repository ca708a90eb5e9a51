"""A conversation with one model: its messages and options, and the requests that they make."""

import base64
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from corral.cli.chat.display import ReplyDisplay, describe_speeds
from corral.cli.connection import CHAT_ROUTE, COMPLETION_ROUTE, Connection
from corral.cli.remote import Json
from corral.cli.terminal import complain, print_json, tell
from corral.config.chat import ChatOptions
from corral.core.errors import InvalidRequestError
from corral.core.requests import Message

DEFAULTS = {"temperature": 0.1}
"""The temperature is lower than the API's, because a question at the terminal wants the likeliest answer."""

_CONSTRAINTS = ("json_schema", "regex", "choices", "grammar")


@dataclass
class Conversation:
    """A chat and its history. A model with no chat template completes each text on its own."""

    model: Connection
    options: dict[str, Any]
    system: str | None = None
    history: list[Message] = field(default_factory=list)
    images: list[str] = field(default_factory=list)
    """The images for the next message, as data URLs."""
    keep_alive: str | None = None
    truncates: bool = False
    """Whether the oldest turns are left out of a prompt that outgrows the context."""
    verbose: bool = False
    markdown: bool = True
    as_json: bool = False

    @property
    def effective_options(self) -> dict[str, Any]:
        """The options that differ from the API's defaults: the user's, over the model's, over the terminal's."""
        return DEFAULTS | self.model.defaults | self.options

    def attach(self, images: Sequence[str]) -> None:
        """Add images, as `read_image` returns them, to the next message."""
        if images and not self.model.facts.sees:
            raise InvalidRequestError(
                f"{self.model.name} takes no images. Choose a model that `corral search` marks with vision, "
                "or give its projector with --mmproj."
            )
        self.images += images

    def answer(self, text: str) -> None:
        """Print the reply to `text`, and add both to the history."""
        images, self.images = self.images, []
        parts = [{"type": "image_url", "image_url": {"url": image}} for image in images]
        question = {"role": "user", "content": [*parts, {"type": "text", "text": text}] if parts else text}
        route, body = self._request(question)
        # Plain text has no place for several choices, for tool calls or for probabilities.
        needs_json = body.get("n", 1) > 1 or body.keys() & {"tools", "logprobs", "prompt_logprobs"}
        if self.as_json or needs_json:
            print_json(ending := self.model.api.post(route, body))
            choice = ending["choices"][0]
            self._remember(question, choice.get("text") or choice.get("message", {}).get("content") or "")
        else:
            ending = self._stream(route, body, question)
        if warning := ending.get("warning"):
            is_cut = route == CHAT_ROUTE and "prompt was cut" in warning
            complain(f"The model no longer sees the oldest turns. {warning}" if is_cut else warning)
        if self.verbose:
            tell(describe_speeds(ending["timings"]))

    def _request(self, question: Message) -> tuple[str, Json]:
        fallback = {name: value for name, value in DEFAULTS.items() if name not in self.model.defaults}
        if self.truncates:
            fallback["truncate"] = self.model.defaults.get("truncate", True)
        given = {"model": self.model.name, "keep_alive": self.keep_alive} | fallback | self.options
        body = {name: value for name, value in given.items() if value is not None}
        needs_template = self.system or isinstance(question["content"], list) or "tools" in body
        if self.model.facts.kind != "chat" and not needs_template:
            plain = {name: value for name, value in body.items() if name not in ChatOptions.model_fields}
            return COMPLETION_ROUTE, plain | {"prompt": question["content"]}
        if "logprobs" in body:
            body |= {"logprobs": True, "top_logprobs": body["logprobs"]}
        system = [{"role": "system", "content": self.system}] if self.system else []
        return CHAT_ROUTE, body | {"messages": [*system, *self.history, question]}

    def _stream(self, route: str, body: Json, question: Message) -> Json:
        """Print a reply as it comes. Return the fields of its chunks, among which are its warning and its timings."""
        is_prose = route == CHAT_ROUTE and not any(map(self.effective_options.get, _CONSTRAINTS))
        display = ReplyDisplay(markdown=self.markdown and is_prose)
        ending: Json = {}
        try:
            with closing(display), closing(self.model.api.events(route, body | {"stream": True})) as chunks:
                for chunk in chunks:
                    ending |= chunk
                    for choice in chunk["choices"]:
                        delta = choice.get("delta", {})
                        display.add_reasoning(delta.get("reasoning_content") or "")
                        display.add_text(delta.get("content") or choice.get("text") or "")
        finally:
            self._remember(question, display.text)  # The text that came before Ctrl-C counts too.
        return ending

    def _remember(self, question: Message, reply: str) -> None:
        if reply:
            self.history += [question, {"role": "assistant", "content": reply}]


def read_image(path: Path) -> str:
    """Return an image file as a data URL."""
    try:
        return f"data:;base64,{base64.b64encode(path.expanduser().read_bytes()).decode()}"
    except OSError as error:
        raise InvalidRequestError(f"The image {path} cannot be read: {error.strerror}.") from None
