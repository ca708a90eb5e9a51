"""A conversation as the text of a prompt."""

import re
import secrets
from collections.abc import Callable, Iterable
from typing import Any

from corral.chat import message_transforms, reasoning
from corral.chat.reasoning import Phase, ReasoningFormat
from corral.chat.template_caps import TemplateCaps
from corral.config.chat import Tool
from corral.core.errors import InvalidRequestError
from corral.core.requests import Chat, Message
from corral.core.vocab import Vocab, one_of

# MERGED: Keeps control-token text inside a message as text, while the template's own control tokens are parsed.
# MERGED:
# MERGED: Before rendering, a mark is put inside each control token's name in the messages, so that it no longer matches.
# MERGED: After rendering, what still matches is the template's. The marks are dropped as the text between is tokenised.


# Unicode's noncharacters, which are set aside for this kind of use.
_MARKS = [chr(point) for point in range(0xFDD0, 0xFDF0)]
_SPACE = " \t\n\v\f\r"


class SpecialTokenEscaper:
    def __init__(self, vocab: Vocab) -> None:
        self._vocab = vocab
        self._always_matched = {vocab.name(token): token for token in vocab.user_defined}
        # llama.cpp turns some control tokens, such as gpt-oss's <|start|>, into ones that match in all text.
        markers = {
            token for name, token in self._always_matched.items() if re.fullmatch(r"<\|.+>|<.+\|>", name)
        }
        self._tokens = {
            name: token for token in vocab.controls | markers if len(name := vocab.name(token)) > 1
        }
        self._any_name = one_of(self._tokens)
        # Some tokenizers put their leading space after every control token, and some only at the very start.
        sample = min(self._tokens, default="")
        self._controls_open_text = vocab.encode(f"{sample}a", parse_special=True)[1:] == vocab.encode("a")

    def mark_for(self, data: Any) -> str:
        """One that no string in `data` holds, or nothing."""
        strings: list[str] = []
        _map_strings(data, strings.append)
        return next((mark for mark in _MARKS if not any(mark in string for string in strings)), "")

    def marked(self, data: Any, mark: str, names: Iterable[str] = ()) -> Any:
        """`data` with the control tokens' names, or else these `names`, made plain text in every string."""
        any_name = one_of(names) if names else self._any_name
        return _map_strings(data, lambda string: self._mark(string, mark, any_name))

    def encode(self, rendered: str, mark: str) -> list[int]:
        if not mark or mark not in rendered:
            return self._vocab.encode(rendered, parse_special=True)
        parts = self._any_name.split(rendered)
        controls = [self._tokens[name] for name in parts[1::2]]
        tokens = []
        for before, text, after in zip([None, *controls], parts[::2], [*controls, None], strict=True):
            text = text.lstrip(_SPACE) if before in self._vocab.strip_right else text
            text = text.rstrip(_SPACE) if after in self._vocab.strip_left else text
            tokens += self._plain(text, mark, opens=before is None or self._controls_open_text)
            tokens += [] if after is None else [after]
        return tokens

    def _mark(self, text: str, mark: str, any_name: re.Pattern[str]) -> str:
        """Two marks stand where llama.cpp would match the whole name even in plain text."""
        while any_name.search(text):  # Again, since names may overlap.
            if not mark:
                raise InvalidRequestError(
                    "The text holds control tokens and all of U+FDD0 to U+FDEF. Remove either."
                )
            text = any_name.sub(
                lambda name: name[0][0] + mark * (1 + (name[0] in self._always_matched)) + name[0][1:], text
            )
        return text

    def _plain(self, text: str, mark: str, opens: bool) -> list[int]:
        first, *rest = (piece.replace(mark, "") for piece in text.split(2 * mark))
        tokens = self._vocab.encode(first) if opens else self._vocab.encode_continuation(first)
        return tokens + [token for piece in rest for token in self._vocab.encode_continuation(piece)]


def _map_strings(data: Any, change: Callable[[str], Any]) -> Any:
    if isinstance(data, str):
        return change(data)
    if isinstance(data, dict):
        return {_map_strings(key, change): _map_strings(value, change) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [_map_strings(item, change) for item in data]
    return data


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
        messages = message_transforms.normalize_tool_history(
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
