"""A request from the moment that its model is known until it is over."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any, Literal

import msgspec

from corral.catalog import Progress, Step
from corral.config.base import ConfigModel
from corral.config.chat import ChatOptions
from corral.config.options import Options
from corral.core.events import Event
from corral.core.model_info import ModelFacts
from corral.core.requests import Chat, Generate, Prompt, Render, Request, Tokenize
from corral.runtime import ipc
from corral.runtime.model_scheduler import PendingRequest
from corral.runtime.resolver import ResolvedModel

Deliver = Callable[[list[Event]], object]
"""Called on any thread, so it must not block. The last event is `Done` or `Failed`."""

_ids = itertools.count()


class RequestHandle(PendingRequest):
    def __init__(
        self,
        target: ResolvedModel,
        request: Request | None,
        deliver: Deliver,
        keep_alive: float | None = None,
        progress: Progress | None = None,
    ) -> None:
        """Without a request, it is done as soon as the model is loaded. `progress` must not block either."""
        super().__init__(target.model, keep_alive)
        self.id = next(_ids)
        self.target = target
        self.packed = ipc.pack_input(_with_defaults(request, target.file.defaults)) if request else b""
        self.deliver = deliver
        self.progress = progress
        self.tenant = request.tenant if request else ""
        """Whose turn it takes in the worker."""
        self.over = False
        self.facts: ModelFacts | None = None

    def report(self, action: Literal["queued", "loading"], fraction: float = 0.0) -> None:
        if self.progress:
            total = self.target.size_bytes if action == "loading" else 0
            self.progress(Step(self.target.file.name, action, int(total * fraction), total))


def _with_defaults(request: Request, defaults: Mapping[str, Any]) -> Request:
    """A request's own options come first, then its model's, then its dialect's."""
    match request:
        case Generate(prompts, options, fallback=fallback) if defaults or fallback:
            under = Options.from_keywords(_part(Options, defaults))
            return msgspec.structs.replace(
                request,
                prompts=[_filled(prompt, defaults) for prompt in prompts],
                options=options.over(under.over(fallback) if fallback else under),
                fallback=None,
            )
        case Tokenize(prompt) | Render(prompt) if defaults:
            return msgspec.structs.replace(request, prompt=_filled(prompt, defaults))
    return request


def _filled(prompt: Prompt, defaults: Mapping[str, Any]) -> Prompt:
    if isinstance(prompt, Chat) and (under := _part(ChatOptions, defaults)):
        options = ChatOptions.from_keywords(under | prompt.options.given(ChatOptions))
        return msgspec.structs.replace(prompt, options=options)
    return prompt


def _part(kind: type[ConfigModel], defaults: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in defaults.items() if name in kind.model_fields}
