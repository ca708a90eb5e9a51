"""A prompt as the protocol carries it: text, or messages for the backend's own template."""

import base64
import json
from typing import Any, NoReturn

from corral.backends.external.protocol import messages
from corral.chat.images import load as image_sources
from corral.chat.reasoning import switches
from corral.chat.template import ChatTemplate, source_of
from corral.config.chat import ChatOptions, SomeTools
from corral.core.errors import InvalidRequestError
from corral.core.requests import Chat, Edit, Infill, Message, MultimodalPrompt, Prompt
from corral.core.settings import Settings


class PromptConverter:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._chat, self._completion = (
            ChatTemplate(source_of(source)) if source else None
            for source in (settings.chat_template, settings.completion_template)
        )

    def fields(self, prompt: Prompt) -> Any:
        match prompt:
            case Chat():
                return self._conversation(prompt)
            case Edit(instruction, text) if self._completion and "instruction" in self._completion.source:
                text = self._completion.render([], {"input": text, "instruction": instruction})
            case Edit(instruction, text):
                return self._conversation(Chat([{"role": "user", "content": f"{instruction}\n\n{text}"}]))
            case str(text):
                text = self._completion.render([], {"input": text}) if self._completion else text
            case MultimodalPrompt(parts) if all(isinstance(part, str) for part in parts):
                text = "".join(map(str, parts))
            case _:
                _refuse("suffix" if isinstance(prompt, Infill) else "a raw prompt with token ids or images")
        return messages.PredictOptions(Prompt=text)

    def _conversation(self, chat: Chat) -> Any:
        options, turns = chat.options, chat.messages
        self._check(chat)
        if self._settings.system_prompt and turns[0]["role"] != "system":
            turns = [{"role": "system", "content": self._settings.system_prompt}, *turns]
        images = [self._image(part) for turn in turns for part in _parts(turn) if isinstance(part, dict)]
        turns = [turn | {"content": _text(turn)} for turn in turns]
        if template := ChatTemplate(chat.template) if chat.template else self._chat:
            text = template.render(turns, switches(options) | options.chat_template_kwargs)
            return messages.PredictOptions(Prompt=text, Images=images)
        return messages.PredictOptions(
            Messages=map(_message, turns),
            UseTokenizerTemplate=True,
            Images=images,
            Metadata={"enable_thinking": "false"} if options.reasoning_effort == "none" else {},
            **_tools(options),
        )

    def _check(self, chat: Chat) -> None:
        options, is_rendered_here = chat.options, bool(chat.template or self._chat)
        if chat.earlier:
            _refuse("context")
        if options.continue_final_message and chat.messages[-1]["role"] == "assistant":
            _refuse("continue_final_message")
        if is_rendered_here and options.callable_tools:
            _refuse("tools with a chat_template of Corral's")
        if not is_rendered_here and options.chat_template_kwargs:
            _refuse("chat_template_kwargs")
        if options.reasoning_effort not in (None, "none"):
            _refuse("reasoning_effort")
        if options.reasoning_budget not in (None, -1):
            _refuse("reasoning_budget")
        if options.callable_tools and not options.parallel_tool_calls:
            _refuse("parallel_tool_calls")

    def _image(self, part: dict[str, Any]) -> str:
        return base64.b64encode(image_sources.read(part["image"], self._settings)).decode()


def _parts(turn: Message) -> list[Any]:
    content = turn.get("content") or ""
    return [content] if isinstance(content, str) else content


def _text(turn: Message) -> str:
    return "".join(part for part in _parts(turn) if isinstance(part, str))


def _message(turn: Message) -> Any:
    texts = {key: turn.get(key) for key in ("role", "content", "name", "tool_call_id", "reasoning_content")}
    calls = turn.get("tool_calls")
    return messages.Message(
        tool_calls=json.dumps(calls) if calls else "", **{key: str(text or "") for key, text in texts.items()}
    )


def _tools(options: ChatOptions) -> dict[str, str]:
    """In OpenAI's form."""
    if not (tools := options.callable_tools):
        return {}
    choice: Any = "required" if options.must_call else "auto"
    if isinstance(options.tool_choice, SomeTools) and options.must_call and len(tools) == 1:
        choice = {"type": "function", "function": {"name": tools[0].name}}
    listed = [{"type": "function", "function": tool.model_dump()} for tool in tools]
    return {"Tools": json.dumps(listed), "ToolChoice": json.dumps(choice)}


def _refuse(what: str) -> NoReturn:
    raise InvalidRequestError(f"An external backend cannot honour {what}. Send the request without that.")
