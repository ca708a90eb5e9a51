"""Renders a chat as the text of a prompt, in such a way that its messages cannot inject special tokens."""

import re
import secrets
from collections.abc import Collection
from typing import Any

from corral.chat.message_transforms import normalize_tool_history
from corral.chat.reasoning import ReasoningFormat, ReasoningPhase, format_for_prompt
from corral.chat.template_caps import TemplateCaps
from corral.config.chat import Tool
from corral.core.errors import InvalidRequestError
from corral.core.requests import Chat, Message, map_strings
from corral.core.vocab import NameFinder, Vocab

# These are Unicode's noncharacters, which are set aside for this kind of internal use.
_ESCAPE_CHARS = [chr(point) for point in range(0xFDD0, 0xFDF0)]
_WHITESPACE = " \t\n\v\f\r"


class RenderedChat:
    """A chat after its template has run.

    In its texts, the names of special tokens that the caller wrote hold `escape_char`, and each image is a placeholder.
    """

    def __init__(
        self, chat: Chat, caps: TemplateCaps, escaper: "SpecialTokenEscaper", *, include_tools: bool
    ) -> None:
        self.caps = caps
        self.images: dict[str, str | bytes] = {}
        """The bytes or URL of each image, by its placeholder."""
        self._image_mark = secrets.token_hex(13)
        options = chat.options
        messages = [message | {"content": self._flatten(message["content"])} for message in chat.messages]
        last = messages[-1]
        continues = options.continue_final_message and len(messages) > 1 and last["role"] == "assistant"
        partial_reply = messages.pop() if continues and "tool_calls" not in last else {}
        tools = [_tool_for_template(tool) for tool in options.tools] if include_tools else []
        variables = caps.reasoning_controls.variables(options)
        self.escape_char = escaper.choose_escape_char([messages, tools, variables, partial_reply])
        messages = [self._escape_tags(message, escaper) for message in messages]
        messages = normalize_tool_history(messages, caps.tool_format)
        self._messages, self._tools, self._variables, partial_reply = escaper.escape(
            [messages, tools, variables, partial_reply], self.escape_char
        )
        self.num_messages = len(messages)
        user_counts = (count for count, message in enumerate(messages, 1) if message["role"] == "user")
        self.num_messages_to_last_user = max(user_counts, default=0)
        """How many messages there are up to and including the last user message."""
        self.prompt = self._render(self._messages, add_generation_prompt=chat.add_generation_prompt)
        """All that the template wrote, including the generation prompt."""
        self.reasoning_format = format_for_prompt(self.prompt, caps.reasoning_format)
        self.reply_prefix = self._reply_prefix(
            partial_reply.get("reasoning_content", ""), partial_reply.get("content", "")
        )
        """The start of the reply, where the caller's last message is one to continue. It follows `prompt`."""
        self.text = self.prompt + self.reply_prefix
        """All that the model is given."""
        if self.images and self.images.keys() - set(self.placeholder.findall(self.prompt)):
            raise InvalidRequestError("The prompt has no place for an image. Put it in a user's message.")

    @property
    def placeholder(self) -> re.Pattern[str]:
        """A pattern that captures any image's placeholder. They all start alike, so a search takes one pass."""
        return re.compile(f"({self._image_mark}.{{6}})")

    def history(self, num_messages: int) -> str:
        """Render the first messages without a generation prompt. The result is empty if the template refuses."""
        messages = self._messages[:num_messages]
        try:
            return self._render(messages, add_generation_prompt=False) if messages else ""
        except InvalidRequestError:
            return ""

    def _render(self, messages: list[Message], *, add_generation_prompt: bool) -> str:
        variables = self._variables | {"add_generation_prompt": add_generation_prompt}
        return self.caps.render(messages, self._tools, variables)

    def _flatten(self, content: str | list[Any]) -> str:
        """Join a message's parts into one string, with a random placeholder for each image."""
        if isinstance(content, str):
            return content
        text = ""
        for before, part in zip([None, *content], content, strict=False):
            if isinstance(part, str):
                text += f"\n{part}" if isinstance(before, str) else part
            else:
                placeholder = f"{self._image_mark}{len(self.images):06x}"
                self.images[placeholder] = part["image"]
                text += placeholder
        return text

    def _reply_prefix(self, reasoning_text: str, answer: str) -> str:
        """Write the caller's partial reply as the model would have, with the tags of its reasoning."""
        tags = self.reasoning_format
        if not (tags and (reasoning_text or answer)):
            return answer
        phase = tags.phase_after(self.prompt)
        opening = "" if phase is ReasoningPhase.WITHIN else tags.opening
        if answer.replace(self.escape_char, "").lstrip().startswith(tags.opening):
            # A caller who opens the reasoning in the content means the real tags.
            return opening + self._unescape_tags(answer, tags).lstrip().removeprefix(tags.opening)
        if not answer:
            return opening + reasoning_text
        if reasoning_text or phase is ReasoningPhase.WITHIN:
            return opening + reasoning_text + tags.closing + tags.answer_opening + answer
        return answer if phase is ReasoningPhase.AFTER else tags.answer_opening + answer

    def _unescape_tags(self, text: str, tags: ReasoningFormat) -> str:
        """Restore the first opening tag and the first closing tag of reasoning in an escaped text."""
        for tag in (tags.opening, tags.closing):
            text = re.sub(f"(?:{self.escape_char})*".join(map(re.escape, tag)), tag, text, count=1)
        return text

    def _escape_tags(self, message: Message, escaper: "SpecialTokenEscaper") -> Message:
        """Escape the template's own tags where a message could misuse them, even if they are no special tokens.

        A tool result must not close the tag around it, and a template would cut an answer at a stray end of reasoning.
        """
        role, content, reasoning_format = message["role"], message["content"], self.caps.reasoning_format
        if role == "tool":
            tags = self.caps.tags
        elif role == "assistant" and reasoning_format and reasoning_format.opening not in content:
            tags = (reasoning_format.closing,)
        else:
            return message
        return message | {"content": escaper.escape(content, self.escape_char, tags)}


class SpecialTokenEscaper:
    """Keeps the names of special tokens in a caller's text as plain text, while those of the template are parsed.

    Before rendering, `escape` puts an escape character inside each such name, so that it no longer matches. After
    rendering, whatever still matches is the template's. `encode` drops the escape characters as it tokenizes the text
    in between.
    """

    def __init__(self, vocab: Vocab) -> None:
        self._vocab = vocab
        self._user_defined = {vocab.name(token): token for token in vocab.user_defined}
        # llama.cpp turns some control tokens, such as gpt-oss's <|start|>, into user-defined ones, which match in all
        # text.
        disguised_controls = {
            token for name, token in self._user_defined.items() if re.fullmatch(r"<\|.+>|<.+\|>", name)
        }
        self._special_tokens = {
            name: token for token in vocab.controls | disguised_controls if len(name := vocab.name(token)) > 1
        }
        self._special_names = NameFinder(self._special_tokens)
        # Some tokenizers put their leading space after every control token, and some only at the very start.
        after_special = vocab.encode(min(self._special_tokens, default="") + "a", parse_special=True)[1:]
        self._restarts_after_special = after_special == vocab.encode("a")

    def choose_escape_char(self, data: Any) -> str:
        """Return an escape character that no string in `data` holds, or an empty string if all are taken."""
        strings: list[str] = []
        map_strings(data, strings.append)
        return next((char for char in _ESCAPE_CHARS if not any(char in string for string in strings)), "")

    def escape(self, data: Any, escape_char: str, names: Collection[str] = ()) -> Any:
        """Return a copy of `data` with `names`, by default those of the special tokens, escaped in every string."""
        finder = NameFinder(names) if names else self._special_names
        return map_strings(data, lambda string: self._escape_string(string, escape_char, finder))

    def encode(self, rendered: str, escape_char: str) -> list[int]:
        """Tokenize rendered text. Only the names that are not escaped become special tokens."""
        if not escape_char or escape_char not in rendered:
            return self._vocab.encode(rendered, parse_special=True)
        pieces = self._special_names.split(rendered)
        specials = [self._special_tokens[name] for name in pieces[1::2]]
        tokens = []
        for before, text, after in zip([None, *specials], pieces[::2], [*specials, None], strict=True):
            text = text.lstrip(_WHITESPACE) if before in self._vocab.strip_right else text
            text = text.rstrip(_WHITESPACE) if after in self._vocab.strip_left else text
            tokens += self._encode_plain(
                text, escape_char, is_start=before is None or self._restarts_after_special
            )
            if after is not None:
                tokens.append(after)
        return tokens

    def _escape_string(self, text: str, escape_char: str, finder: NameFinder) -> str:
        """Put the escape character after the first character of each name.

        A user-defined token gets two, since llama.cpp would match its name even in plain text. `_encode_plain` splits
        the text there.
        """

        def escape_name(name: str) -> str:
            return name[0] + escape_char * (2 if name in self._user_defined else 1) + name[1:]

        while len(pieces := finder.split(text)) > 1:  # One pass is not enough, since names may overlap.
            if not escape_char:
                raise InvalidRequestError(
                    "The text holds control tokens and all of U+FDD0 to U+FDEF. Remove either."
                )
            pieces[1::2] = map(escape_name, pieces[1::2])
            text = "".join(pieces)
        return text

    def _encode_plain(self, text: str, escape_char: str, *, is_start: bool) -> list[int]:
        """Tokenize the text between two special tokens. With `is_start`, the tokenizer may add its leading space."""
        first, *rest = (piece.replace(escape_char, "") for piece in text.split(2 * escape_char))
        tokens = self._vocab.encode(first) if is_start else self._vocab.encode_continuation(first)
        return tokens + [token for piece in rest for token in self._vocab.encode_continuation(piece)]


def _tool_for_template(tool: Tool) -> dict[str, Any]:
    """Return a tool in OpenAI's form, with the `type` and `properties` that templates take for granted."""
    parameters = {"type": "object", "properties": {}} | tool.parameters
    return {"type": "function", "function": tool.model_dump() | {"parameters": parameters}}
