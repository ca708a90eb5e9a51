"""llama-server's `timings`, which it also puts on OpenAI's replies."""

from corral.apis.common.encoding import Json
from corral.core.events import Done


def timings(done: Done) -> Json:
    usage = done.usage
    drafts = {"draft_n": usage.drafted_tokens, "draft_n_accepted": usage.accepted_tokens}
    computed, predicted = usage.prompt_tokens - usage.cached_tokens, usage.completion_tokens
    return {
        "cache_n": usage.cached_tokens,
        "prompt_n": computed,
        **_pace("prompt", computed, done.timings.prompt_seconds),
        "predicted_n": predicted,
        # The first token comes of the prompt's last step, and takes none of the reply's time.
        **_pace("predicted", max(predicted - 1, 0), done.timings.reply_seconds),
        **(drafts if usage.drafted_tokens else {}),
    }


def _pace(name: str, tokens: int, seconds: float) -> Json:
    return {
        f"{name}_ms": 1000 * seconds,
        f"{name}_per_token_ms": 1000 * seconds / tokens if tokens else 0.0,
        f"{name}_per_second": tokens / seconds if seconds else 0.0,
    }
