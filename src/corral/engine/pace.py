"""How many tokens a step may take, so that prompts are quick and streams do not freeze behind them."""

from corral.engine.costs import StepCosts, Work
from corral.engine.limits import Limits
from corral.engine.sequence import Sequence

_CHUNKS = (16, 32, 64, 128, 256, 512)
# A pause in a stream that nobody notices.
_BRIEF_SECONDS = 0.1
# Beyond that, a chunk twice as large must make each token 19% cheaper: 2 ** -0.3.
_PAUSE_WEIGHT = 0.3


def step_tokens(running: list[Sequence], costs: StepCosts, limits: Limits) -> int:
    prompts = [sequence for sequence in running if not sequence.is_stream]
    stream_tokens = sum(sequence.gap for sequence in running if sequence.is_stream)
    if not (prompts and stream_tokens):
        # The last chunk of a prompt should not fall just short of the size where the faster kernel starts.
        tail = sum(sequence.gap - 1 for sequence in prompts) - limits.step_tokens
        tile = limits.alike_tokens + 1
        return limits.step_tokens - tile * (0 < tail < tile < limits.step_tokens // 2)
    depth = max(sequence.computed for sequence in prompts)
    chunks = [chunk for chunk in _CHUNKS if 2 * stream_tokens <= chunk < limits.step_tokens]
    seconds = {
        chunk: costs.seconds(Work(chunk, len(running) - len(prompts), chunk * (depth + chunk / 2)))
        for chunk in (*chunks, limits.step_tokens)
    }
    thrifty = min(seconds, key=lambda chunk: seconds[chunk] / chunk * chunk**_PAUSE_WEIGHT)
    return max(chunk for chunk in seconds if chunk == thrifty or seconds[chunk] <= _BRIEF_SECONDS)
