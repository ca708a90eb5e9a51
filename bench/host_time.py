"""Times the step loop's own work, on an executor that computes nothing: `python -m bench.host_time`.

Each fake step counts as 15 ms of a GPU's, out of which the search for drafts is paid. A step includes making the
text. Sampling, which is the samplers' preparation and the kernel, is left out, and shown for each row at a real
vocabulary's size.
"""

import gc
import itertools
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

from bench.sampling import seconds_per_row
from corral.config.options import Options
from corral.core.requests import Generate
from corral.engine.completion import CompletionState
from corral.engine.config import SchedulerConfig
from corral.engine.core import EngineCore
from corral.engine.device_profile import LARGE_GPU
from corral.engine.model_runner import ModelRunner
from corral.engine.output.parser import OutputParser
from corral.engine.prompt import TokenizedPrompt
from corral.engine.request import RequestState
from corral.engine.sched.cost_model import StepCostModel
from corral.engine.spec_decode.proposer import Proposer
from corral.llama.model import Model
from corral.llama.sampling import NativeSampling
from tests import tiny

STREAMS, STEPS, DEVICE_STEP_SECONDS = 64, 300, 0.015
sampling_seconds = []


class IdleExecutor:
    """A `ModelExecutor` that has no KV cache, and returns random logits that were made beforehand."""

    def __init__(self, vocab_size, max_outputs):
        self._rows = np.random.default_rng(0).normal(0, 2, (max_outputs, vocab_size)).astype(np.float32)
        self._outputs = 0

    def add(self, seq_id, position, tokens, outputs):
        self._outputs += outputs

    def decode(self):
        outputs, self._outputs = self._outputs, 0
        return self._rows[:outputs]

    def launch(self):
        pass

    def copy_kv(self, source, target, start, end):
        pass

    def truncate_kv(self, seq_id, end):
        pass


class Loop:
    """An `EngineCore` on the idle executor, with a large GPU's profile."""

    def __init__(self, vocab, kernel, cells):
        self._kernel = kernel
        slots, budget = LARGE_GPU.slots, LARGE_GPU.token_budget
        config = SchedulerConfig(cells, slots, budget, max_outputs=2 * STREAMS, device=LARGE_GPU)
        costs = StepCostModel(DEVICE_STEP_SECONDS / 3, LARGE_GPU)
        runner = ModelRunner(IdleExecutor(vocab.size, config.max_outputs), config, costs)
        runner.clock = itertools.count(step=DEVICE_STEP_SECONDS).__next__
        self.core, self._vocab, self._ids = (
            EngineCore(runner, Proposer(config, costs)),
            vocab,
            itertools.count(),
        )
        self._rng = np.random.default_rng(0)

    def text(self, length):
        return self._rng.integers(tiny.FIRST_WORD, self._vocab.size, length).tolist()

    def submit(self, prompt, **options):
        request = Generate([prompt], Options(ignore_eos=True, seed=next(self._ids), **options))
        prompts = [TokenizedPrompt(prompt, lambda: OutputParser(None))]
        state = RequestState(
            request, prompts, self._vocab, context_length=2**20, checkpointed=False, kernel=self._kernel
        )
        self.core.start(request.options.seed, state)
        return request.options.seed

    def start_streams(self, length):
        """Queue streams on one prefix, and return the time of each step until all of them decode."""
        prefix = self.text(length)
        for _ in range(STREAMS):
            self.submit(prefix + self.text(20))
        scheduler, times = self.core.scheduler, []
        while scheduler.waiting or not all(sequence.is_decoding for sequence in scheduler.running):
            times.append(self.step())
        return times

    def step(self):
        """Run a step, and return its milliseconds apart from sampling."""
        sampling_seconds.clear()
        started = time.perf_counter()
        self.core.step()
        return 1000 * (time.perf_counter() - started - sum(sampling_seconds))

    def steps(self):
        return [self.step() for _ in range(STEPS)]


def timed(function):
    """Wrap a function so that each call adds its time to `sampling_seconds`."""

    def wrapper(*arguments):
        started = time.perf_counter()
        result = function(*arguments)
        sampling_seconds.append(time.perf_counter() - started)
        return result

    return wrapper


def report(label, times):
    print(f"{label:68}mean {statistics.mean(times):6.2f} ms   longest {max(times):6.2f} ms")


def main():
    if not (kernel := NativeSampling.if_built(1)):
        raise SystemExit("The native library is missing: run `make native`.")
    CompletionState.prepare = timed(CompletionState.prepare)
    with tempfile.TemporaryDirectory() as folder:
        vocab = Model(tiny.write(Path(folder, "tiny.gguf"))).vocab
    gc.freeze()  # As a worker does after its load.
    for length in (1_000, 100_000):
        loop = Loop(vocab, timed(kernel), cells=length + 2**17)
        report(f"{STREAMS} streams arrive on one prefix of {length:,} tokens", loop.start_streams(length))
        report("  They decode", loop.steps())
    loop.submit(loop.text(200_000))
    report("  They decode, and a prompt waits for room", loop.steps())
    queued = [loop.submit(loop.text(4), n=128) for _ in range(256)]
    report("  They decode, and 32,768 more replies are queued", loop.steps())
    started = time.perf_counter()
    for request_id in reversed(queued):
        loop.core.cancel(request_id)
    print(f"Cancelling those, last first: {1000 * (time.perf_counter() - started):.0f} ms")
    logits = np.random.default_rng(0).normal(0, 3, (STREAMS, 151_936)).astype(np.float32)
    print(f"Default sampling: {1000 * seconds_per_row(Options(), logits, kernel, steps=15):.3f} ms a row")


if __name__ == "__main__":
    main()
