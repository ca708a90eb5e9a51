"""What /api/extra/perf tells of a tenant's latest generation."""

from corral.apis.common.encoding import Json
from corral.core.events import Delta, Done
from corral.server.abort import AbortRegistry, RunningGeneration

_NONE, _LENGTH, _END_TOKEN, _STOP_STRING = -1, 0, 1, 2


def report(runs: AbortRegistry) -> Json:
    run = next((run for run in reversed(runs.over) if run.done), RunningGeneration("", None))
    done = run.done or Done()
    usage, timings = done.usage, done.timings
    return {
        **_pace("process", usage.prompt_tokens - usage.cached_tokens, timings.prompt_seconds),
        **_pace("eval", usage.completion_tokens, timings.reply_seconds),
        "last_input_count": usage.prompt_tokens,
        "last_token_count": usage.completion_tokens,
        "last_draft_success": usage.accepted_tokens,
        "last_draft_failed": usage.drafted_tokens - usage.accepted_tokens,
        "last_seed": -1 if run.seed is None else run.seed,
        "stop_reason": _stop_reason(run.last),
        "total_gens": runs.total,
        "queue": max(len(runs.running) - 1, 0),
        "idle": int(not runs.running),
    }


def _pace(name: str, tokens: int, seconds: float) -> Json:
    return {
        f"last_{name}": 1000 * seconds / tokens if tokens else 0,
        f"last_{name}_time": seconds,
        f"last_{name}_speed": tokens / seconds if seconds else 0,
    }


def _stop_reason(last: Delta | None) -> int:
    if not last:
        return _NONE
    if last.finish_reason == "length":
        return _LENGTH
    return _STOP_STRING if last.stop else _END_TOKEN
