"""A conversation as the text of a prompt."""

import re
import secrets
from typing import Any

from corral.chat import history, reasoning
from corral.chat.controls import SpecialTokenEscaper
from corral.chat.reasoning import Phase, ReasoningFormat
from corral.chat.template_caps import TemplateCaps
from corral.config.chat import Tool
from corral.core.errors import InvalidRequestError
from corral.core.requests import Chat, Message


class RenderedChat:
    """In its texts, the caller's control-token names hold `mark`, and an image is a key of `images`."""

    def __init__(
        self, chat: Chat, fitting: TemplateCaps, controls: SpecialTokenEscaper, *, lists_tools: bool
    ) -> None:
        self._fitting = fitting
        self.images: dict[str, str | bytes] = {}
        options = chat.options
        messages = [message | {"content": self._flat(message["content"])} for message in chat.messages]
        last = messages[-1]
        continued = options.continue_final_message and len(messages) > 1 and last["role"] == "assistant"
        started = messages.pop() if continued and "tool_calls" not in last else {}
        tools = [_declared(tool) for tool in options.tools] if lists_tools else []
        variables = reasoning.switches(options) | options.chat_template_kwargs
        self.mark = controls.mark_for([messages, tools, variables, started])
        messages = history.normalize_tool_history(
            [self._as_text(message, controls) for message in messages], fitting.form
        )
        self._messages, self._tools, self._variables, started = controls.marked(
            [messages, tools, variables, started], self.mark
        )
        self.message_count = len(messages)
        users = (count for count, message in enumerate(messages, 1) if message["role"] == "user")
        self.count_to_last_user = max(users, default=0)
        self.opening = self._render(self._messages, opens_reply=True)
        """All that the template wrote."""
        self.prefill = self._prefill(started.get("reasoning_content", ""), started.get("content", ""))
        if any(image not in self.opening for image in self.images):
            raise InvalidRequestError("The prompt has no place for an image. Put it in a user's message.")

    def history(self, message_count: int) -> str:
        """The first messages, without the opening of a reply. Empty if the template will not write that."""
        messages = self._messages[:message_count]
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
        phase = kind.phase_after(self.opening)
        opening = "" if phase is Phase.WITHIN else kind.opening
        if answer.replace(self.mark, "").lstrip().startswith(kind.opening):
            return opening + self._unmarked(answer, kind).lstrip().removeprefix(kind.opening)
        if not answer:
            return opening + thought
        if thought or phase is Phase.WITHIN:
            return opening + thought + kind.closing + kind.answer + answer
        return answer if phase is Phase.AFTER else kind.answer + answer

    def _unmarked(self, text: str, kind: ReasoningFormat) -> str:
        """A prefill that opens the thinking itself means those tags."""
        for tag in (kind.opening, kind.closing):
            text = re.sub(f"(?:{self.mark})*".join(map(re.escape, tag)), tag, text, count=1)
        return text

    def _as_text(self, message: Message, controls: SpecialTokenEscaper) -> Message:
        """A tool's output must not close its own tag, and a template would cut an answer at a stray end of thinking."""
        kind, tags = self._fitting.thinking, self._fitting.tags if message["role"] == "tool" else ()
        if kind and message["role"] == "assistant" and kind.opening not in message["content"]:
            tags = (kind.closing,)
        if not tags:
            return message
        return message | {"content": controls.marked(message["content"], self.mark, tags)}


def _declared(tool: Tool) -> dict[str, Any]:
    """Templates take a type and properties for granted."""
    parameters = {"type": "object", "properties": {}} | tool.parameters
    return {"type": "function", "function": tool.model_dump() | {"parameters": parameters}}
