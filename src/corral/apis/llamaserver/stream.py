"""Writes llama-server's replies, whole or streamed, and its errors."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any

from corral.apis.common import encoding
from corral.apis.common.encoding import Json
from corral.apis.common.errors import HttpError
from corral.apis.common.stream import ResponseWriter, format_logprobs, timings, warned
from corral.apis.llamaserver.protocol import NativeRequest, settings
from corral.client.results import Choice
from corral.config.options import Options
from corral.core.errors import ContextOverflowError
from corral.core.events import Delta, Done, Event, Logprob, Started

ERROR_PATHS = (
    *("/completion", "/infill", "/tokenize", "/detokenize", "/apply-template", "/props", "/embedding"),
    *("/rerank", "/v1/reranking", "/lora-adapters", "/slots", "/v1/health"),
)
"""The prefixes of the paths whose errors have this API's format."""

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "unavailable_error",
    501: "not_supported_error",
    503: "unavailable_error",
}


_NO_SLOT = -1
_MISSING = object()


class LlamaServerWriter(ResponseWriter):
    """Writes the reply of /completion or /infill. It reports `options`, which must include the defaults."""

    def __init__(self, model: str, body: NativeRequest, options: Options) -> None:
        self._model, self._body, self._options = model, body, options
        self._started = Started()
        self._deltas: defaultdict[int, list[Delta]] = defaultdict(list)
        self._tokens: defaultdict[int, list[int]] = defaultdict(list)

    def whole(self, events: Sequence[Event]) -> Json | list[Json]:
        *before, done = events
        assert isinstance(done, Done)
        for event in before:
            self._record(event)
        results = self._results(done, streamed=False)
        return results if len(results) > 1 else results[0]

    def frame(self, event: Event) -> bytes:
        self._record(event)
        if isinstance(event, Done):
            return b"".join(map(encoding.event, self._results(event, streamed=True)))
        if not (isinstance(event, Delta) and (event.text or event.tokens)):
            return b""
        chunk = self._progress(event.index) | {"content": event.text, "tokens": event.tokens, "stop": False}
        return encoding.event(chunk | _probabilities(event.logprobs))

    def failure(self, error: HttpError) -> bytes:
        return encoding.event(error_body(error))

    def _record(self, event: Event) -> None:
        if isinstance(event, Started):
            self._started = event
        elif isinstance(event, Delta):
            self._deltas[event.index].append(event)
            self._tokens[event.index] += event.tokens

    def _progress(self, index: int) -> Json:
        """Return the fields that a choice's chunks and its final result share."""
        return {
            "index": index,
            "id_slot": _NO_SLOT,
            "tokens_predicted": len(self._tokens[index]),
            "tokens_evaluated": len(self._started.prompts[index // self._options.n]),
        }

    def _results(self, done: Done, *, streamed: bool) -> list[Json]:
        return [self._result(index, done, streamed=streamed) for index in sorted(self._deltas)]

    def _result(self, index: int, done: Done, *, streamed: bool) -> Json:
        """Return a choice's final result. In a stream, it leaves out what the chunks have already sent."""
        body, progress = self._body, self._progress(index)
        choice, last = Choice.collect(self._deltas[index]), self._deltas[index][-1]
        result = progress | {
            "content": "" if streamed else choice.text,
            "tokens": self._tokens[index] if body.return_tokens and not streamed else [],
            "stop": True,
            "model": self._model,
            "generation_settings": settings(self._options) | {"stream": streamed},
            "prompt": self._started.texts[index // self._options.n],
            "has_new_line": "\n" in choice.text,
            "truncated": last.filled or index in self._started.cuts,
            "stop_type": "word" if choice.stop else "eos" if choice.finish_reason == "stop" else "limit",
            "stopping_word": choice.stop or "",
            "tokens_cached": progress["tokens_evaluated"] + max(progress["tokens_predicted"] - 1, 0),
            "timings": timings(done),
            **_probabilities(() if streamed else choice.logprobs),
        }
        shown = _select_fields(body.response_fields, result) if body.response_fields else result
        return shown | warned(last.warning, body.warning)


def error_body(error: HttpError) -> Json:
    """Format an error as llama-server does."""
    kind = _ERROR_TYPES.get(error.status, "server_error" if error.status >= 500 else "invalid_request_error")
    body = {"code": error.status, "message": str(error), "type": kind}
    return {"error": body | (_overflow_fields(error.overflow) if error.overflow else {})}


def _overflow_fields(error: ContextOverflowError) -> Json:
    """Describe a prompt that is too long in llama-server's words, by which clients recognise the error."""
    usual = f"request ({error.tokens} tokens) exceeds the available context size ({error.context} tokens)."
    sizes = {"n_prompt_tokens": error.tokens, "n_ctx": error.context}
    return {"type": "exceed_context_size_error", "message": f"{usual} {error}", **sizes}


def _probabilities(entries: Sequence[Logprob]) -> Json:
    return {"completion_probabilities": format_logprobs(entries, with_ids=True)} if entries else {}


def _select_fields(paths: Iterable[str], result: Json) -> Json:
    """Keep only the fields at `paths`, such as `timings/prompt_n`. A path that leads nowhere is skipped."""

    def inside(value: Any, key: str) -> Any:
        return value.get(key, _MISSING) if isinstance(value, dict) else _MISSING

    found = {path: reduce(inside, path.split("/"), result) for path in paths}
    return {path: value for path, value in found.items() if value is not _MISSING}
