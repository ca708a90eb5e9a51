"""How many tokens a step may take, so that prompts are quick and streams do not freeze behind them."""

from bisect import bisect_left

from corral.engine.config import SchedulerConfig
from corral.engine.sched.cost_model import BatchShape, StepCostModel
from corral.engine.sequence import Sequence

_CHUNKS = (16, 24, 32, 64, 128, 256)
# A pause in a stream that nobody notices.
_BRIEF_SECONDS = 0.1
# How much longer a prompt may take, so that the streams beside it pause less.
_PATIENCE = 0.5
# Or how long it may wait instead, against its own time. More, since waiting wastes no work.
_LONGEST_WAIT = 0.75
_DEPTH_SAMPLES = 6


def choose_token_budget(running: list[Sequence], costs: StepCostModel, config: SchedulerConfig) -> int:
    prompts = [
        sequence for sequence in running if not sequence.is_decoding and sequence.num_uncomputed_tokens
    ]
    streams = (
        [sequence for sequence in running if sequence.is_decoding and sequence.num_uncomputed_tokens]
        if prompts
        else []
    )
    if streams:
        if _stand_back(prompts, streams, costs, config):
            return sum(stream.num_uncomputed_tokens for stream in streams)
        return _beside_streams(prompts, streams, costs, config)
    # The last chunk of a prompt should not fall just short of the size where the faster kernel starts.
    tail, tile = (
        sum(prompt.num_uncomputed_tokens - 1 for prompt in prompts) - config.token_budget,
        config.max_invariant_batch + 1,
    )
    return config.token_budget - tile * (0 < tail < tile < config.token_budget // 2)


def _stand_back(
    prompts: list[Sequence], streams: list[Sequence], costs: StepCostModel, config: SchedulerConfig
) -> bool:
    """Whether the streams must end so soon that every prompt can wait for that. Then nothing pauses at all."""
    step = costs.seconds(
        BatchShape(len(streams), len(streams), sum(stream.num_computed_tokens for stream in streams))
    )
    wait = step * max(stream.max_length - len(stream.tokens) for stream in streams)
    for prompt in prompts:
        own = costs.prefill_seconds(prompt.num_computed_tokens, len(prompt.tokens), config.token_budget)
        if prompt.yielded_seconds + wait > _LONGEST_WAIT * own:
            return False
    for prompt in prompts:
        prompt.yielded_seconds += step
    return True


def _beside_streams(
    prompts: list[Sequence], streams: list[Sequence], costs: StepCostModel, config: SchedulerConfig
) -> int:
    """Find the shortest pause that the whole prompt can keep to within our patience, and fill that pause.

    Tokens cost more the deeper they lie, so a prompt's chunks start large and shrink.
    """
    taken = sum(stream.num_uncomputed_tokens for stream in streams)
    chunks = [*(chunk for chunk in _CHUNKS if 2 * taken <= chunk < config.token_budget), config.token_budget]

    def seconds_at(depth: float) -> dict[int, float]:
        return {chunk: costs.seconds(BatchShape(chunk, len(streams), chunk * depth)) for chunk in chunks}

    def best_within(pause: float, seconds: dict[int, float]) -> int:
        fitting = [chunk for chunk in chunks if seconds[chunk] <= pause] or chunks[:1]
        return min(fitting, key=lambda chunk: seconds[chunk] / chunk)

    longest = max(prompts, key=lambda prompt: len(prompt.tokens))
    start, end = longest.num_cached_tokens or 0, len(longest.tokens)
    way = [seconds_at(start + (end - start) * (i + 0.5) / _DEPTH_SAMPLES) for i in range(_DEPTH_SAMPLES)]

    def total(pause: float) -> float:
        return sum(seconds[chunk := best_within(pause, seconds)] / chunk for seconds in way)

    pauses = sorted({max(pause, _BRIEF_SECONDS) for seconds in way for pause in seconds.values()})
    # Where more prompts wait than streams run, their time counts for more.
    allowed = total(pauses[-1]) * (1 + _PATIENCE * min(len(streams) / len(prompts), 1))
    pause = pauses[bisect_left(pauses, True, key=lambda pause: total(pause) <= allowed)]
    return best_within(
        pause, seconds_at(min(longest.num_computed_tokens, end - (end - start) / 2 / _DEPTH_SAMPLES))
    )
