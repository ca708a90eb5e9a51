"""A conversation as the text of a prompt."""

import secrets
from typing import Any

from corral.chat import history, thinking
from corral.chat.controls import ControlText
from corral.chat.fitting import Fitting
from corral.core.errors import InvalidRequestError
from corral.core.requests import Chat, Message


class Conversation:
    """In its texts, the caller's control-token names hold `mark`, and an image is a key of `images`."""

    def __init__(self, chat: Chat, fitting: Fitting, controls: ControlText, *, lists_tools: bool) -> None:
        self._fitting = fitting
        self.images: dict[str, str | bytes] = {}
        options = chat.options
        messages = [message | {"content": self._flat(message["content"])} for message in chat.messages]
        last = messages[-1]
        continued = options.continue_final_message and len(messages) > 1 and last["role"] == "assistant"
        started = messages.pop() if continued and "tool_calls" not in last else {}
        tools = [
            {
                "type": "function",
                "function": tool.model_dump() | {"parameters": _with_usual_keys(tool.parameters)},
            }
            for tool in options.tools * lists_tools
        ]
        variables = thinking.switches(options) | options.chat_template_kwargs
        given = [history.regular(messages, fitting.form), tools, variables, started]
        (self._messages, self._tools, self._variables, started), self.mark = controls.marked(given)
        self.opening = self._render(self._messages, opens_reply=True)
        """All that the template wrote."""
        self.prefill = self._prefill(started.get("reasoning_content", ""), started.get("content", ""))
        if any(image not in self.opening for image in self.images):
            raise InvalidRequestError("The prompt has no place for an image. Put it in a user's message.")

    def history(self, *, to_last_user: bool) -> str:
        """Without the opening of the reply. Empty if the template will not write that."""
        messages = self._messages
        if to_last_user:
            messages = messages[
                : max((at + 1 for at, one in enumerate(messages) if one["role"] == "user"), default=0)
            ]
        try:
            return self._render(messages, opens_reply=False) if messages else ""
        except InvalidRequestError:
            return ""

    def _render(self, messages: list[Message], *, opens_reply: bool) -> str:
        return self._fitting.render(
            messages, self._tools, self._variables | {"add_generation_prompt": opens_reply}
        )

    def _flat(self, content: str | list[Any]) -> str:
        if isinstance(content, str):
            return content
        text = ""
        for before, part in zip([None, *content], content, strict=False):
            if isinstance(part, str):
                text += "\n" * isinstance(before, str) + part
            else:
                self.images[key := secrets.token_hex(16)] = part["image"]
                text += key
        return text

    def _prefill(self, thought: str, answer: str) -> str:
        """What the model would have written, to get as far as the caller has."""
        kind = self._fitting.thinking
        if not (kind and (thought or answer)):
            return answer
        opened = self.opening.rstrip().endswith(kind.opening)
        if answer.replace(self.mark, "").lstrip().startswith(kind.opening):
            return answer.lstrip()[len(kind.opening) :].lstrip() if opened else answer
        text = (kind.opening * (not opened) + thought) if thought else ""
        if answer:
            marker = "" if self.opening.endswith(kind.answer) else kind.answer
            text += kind.closing * bool(opened or thought) + marker + answer
        return text


def _with_usual_keys(parameters: dict[str, Any]) -> dict[str, Any]:
    """Templates take these for granted."""
    return {"type": "object", "properties": {}} | parameters
