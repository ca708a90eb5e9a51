"""The state of `act`'s loop, in which a model calls Python functions until it has an answer."""

import asyncio
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from corral.client import inputs
from corral.client.results import Reply, ToolCall, Transcript
from corral.core.errors import InvalidRequestError
from corral.core.events import join_warnings
from corral.core.requests import Generate, Message

Function = Callable[..., Any]


class ToolLoop:
    """A conversation that grows by a reply and its tools' results in each round. An engine sends its requests."""

    def __init__(
        self,
        messages: inputs.Messages,
        tools: Iterable[Function],
        max_rounds: int,
        keywords: Mapping[str, Any],
    ) -> None:
        functions = list(tools) if isinstance(tools, Iterable) else []
        if not functions or not all(callable(tool) and hasattr(tool, "__name__") for tool in functions):
            raise InvalidRequestError("act runs its tools, so they must be a list of Python functions.")
        self._max_rounds = inputs.checked(max_rounds, int, "max_rounds must be a whole number")
        if self._max_rounds < 1:
            raise InvalidRequestError("max_rounds must be at least 1.")
        if "n" in keywords:
            raise InvalidRequestError("act follows one conversation, so it takes no n.")
        self.functions = {function.__name__: function for function in functions}
        self.messages = inputs.conversation(messages)
        self._keywords, self._rounds = {**keywords, "tools": functions}, 0

    def request(self) -> Generate:
        """Make the next request. The caller's `tool_choice` holds for the first, and the last may call no tool."""
        if self._rounds:
            self._keywords["tool_choice"] = "auto" if self._rounds < self._max_rounds else "none"
        return inputs.chat(self.messages, self._keywords)

    def add(self, reply: Reply) -> Transcript | None:
        """Append a reply. Return the transcript if it is the last, or None if its calls are to be run."""
        self.messages.append(reply.message)
        if self._rounds == self._max_rounds:
            note = f"The model had to answer without more tools, since max_rounds is {self._max_rounds}."
            return Transcript(replace(reply, warning=join_warnings(reply.warning, note)), self.messages)
        self._rounds += 1
        return None if reply.tool_calls else Transcript(reply, self.messages)

    def run(self, call: ToolCall) -> Message:
        """Run a call, and return the message with its result or its exception."""
        try:
            function = self.functions[call.name]
            return call.result(function(**call.arguments_for(function)))
        except Exception as error:
            return _failure(call, error)

    async def run_async(self, call: ToolCall) -> Message:
        """Run a call like `run`. A coroutine function is awaited, and any other runs on a thread."""
        function = self.functions.get(call.name)
        if not inspect.iscoroutinefunction(function):
            return await asyncio.to_thread(self.run, call)
        try:
            return call.result(await function(**call.arguments_for(function)))
        except Exception as error:
            return _failure(call, error)


def _failure(call: ToolCall, error: Exception) -> Message:
    return call.result(f"The tool failed with {type(error).__name__}: {error}")
