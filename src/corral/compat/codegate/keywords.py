"""The keywords of llama-cpp-python's `Llama`, with its defaults, as OpenAI's bodies."""

from collections.abc import Mapping
from typing import Any

from corral.apis.openai.protocol import ChatCompletionRequest, CompletionRequest
from corral.core.errors import InvalidRequestError

_SHARED: dict[str, Any] = {
    "top_p": 0.95,
    "top_k": 40,
    "min_p": 0.05,
    "typical_p": 1.0,
    "tfs_z": 1.0,
    "repeat_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "mirostat_mode": 0,
    "mirostat_tau": 5.0,
    "mirostat_eta": 0.1,
    **dict.fromkeys(
        ("stop", "seed", "stream", "model", "grammar", "logit_bias", "logits_processor", "logprobs")
    ),
}
_COMPLETION = _SHARED | {
    "temperature": 0.8,
    "max_tokens": 16,
    **dict.fromkeys(("prompt", "suffix", "echo", "stopping_criteria")),
}
_CHAT = _SHARED | {
    "temperature": 0.2,
    **dict.fromkeys(("messages", "max_tokens", "response_format", "top_logprobs")),
    **dict.fromkeys(("tools", "tool_choice", "functions", "function_call")),
}
_LEAST_CONTEXT = 16
_CALLBACKS = {"logits_processor": "logit_bias or grammar", "stopping_criteria": "stop or max_tokens"}


def completion(keywords: Mapping[str, Any], n_ctx: int) -> CompletionRequest:
    _check("complete", "prompt", _COMPLETION, keywords)
    return CompletionRequest.from_keywords(_fields(_COMPLETION, keywords, n_ctx))


def chat(keywords: Mapping[str, Any], n_ctx: int) -> ChatCompletionRequest:
    _check("chat", "messages", _CHAT, keywords)
    return ChatCompletionRequest.from_keywords(_fields(_CHAT, keywords, n_ctx))


def _check(method: str, required: str, known: Mapping[str, Any], keywords: Mapping[str, Any]) -> None:
    if unknown := keywords.keys() - known.keys():
        raise TypeError(f"{method}() got an unexpected keyword argument {min(unknown)!r}")
    if keywords.get(required) is None:
        raise TypeError(f"{method}() missing 1 required keyword argument: {required!r}")
    for name, instead in _CALLBACKS.items():
        if keywords.get(name):
            raise InvalidRequestError(
                f"{name} is not supported, since the model runs in another process. Use {instead}."
            )


def _fields(defaults: Mapping[str, Any], keywords: Mapping[str, Any], n_ctx: int) -> dict[str, Any]:
    if not isinstance(n_ctx, int) or (n_ctx and n_ctx < _LEAST_CONTEXT):
        raise InvalidRequestError(f"n_ctx must be at least {_LEAST_CONTEXT}, or 0 for the model's own.")
    fields = {**defaults, **{name: value for name, value in keywords.items() if value is not None}}
    # Only here does None differ from absence.
    most = keywords.get("max_tokens", defaults["max_tokens"])
    fields["max_tokens"] = None if isinstance(most, int) and most <= 0 else most
    fields["grammar"] = getattr(fields["grammar"], "_grammar", fields["grammar"])  # A `LlamaGrammar`'s text.
    window = {"max_context_length": n_ctx, "truncate": False}
    return {name: value for name, value in fields.items() if name not in _CALLBACKS} | window
