"""Counts a hybrid model's passes over its weights, and the states that it copies to and from RAM.

    python -m bench.hybrid

A tiny model runs on a simulated 80 GB GPU, with the sizes that Corral plans for it. The passes are libllama's
micro-batches, from its own log. Copies are counted in states: the bytes of one sequence's recurrent state.
"""

import argparse
import itertools
import os
import random
import tempfile
from collections import Counter
from pathlib import Path

import llama_cpp

from corral.backends.llamacpp import build
from corral.backends.llamacpp.loader import Loader
from corral.config.load_spec import LoadSpec
from corral.config.model import Settings
from corral.config.options import Options
from corral.core.events import Done
from corral.core.requests import Generate
from corral.engine.output.parser import OutputParser
from corral.engine.prompt import TokenizedPrompt
from corral.engine.request import RequestState
from corral.llama.context import Context
from corral.llama.model import Model
from tests import architectures, simulated_gpu, tiny

RAM_BYTES, CONTEXT = 2**34, 4096
OPENING = [tiny.MARKER] * 3
rng, counts = random.Random(0), Counter()


class CountingContext(Context):
    def save_state(self, sequence, *, partial_only):
        state = super().save_state(sequence, partial_only=partial_only)
        counts["out"] += state.size
        return state

    def restore_state(self, sequence, state, *, partial_only):
        counts["in"] += state.size
        super().restore_state(sequence, state, partial_only=partial_only)


@llama_cpp.llama_log_callback
def count_passes(level, text, user_data):
    counts["passes"] += b"added ubatch to split" in text


def message(length):
    return [*rng.choices(range(tiny.FIRST_WORD, len(tiny.TOKENS)), k=length), tiny.IM_END]


def crowd48():
    """48 unrelated chats at once."""
    return [[message(rng.randrange(70, 90))] for _ in range(48)], 48, 24


def team():
    """16 questions at once about one document."""
    document = message(1000)
    return [[document + message(rng.randrange(15, 25))] for _ in range(16)], 16, 24


def agents():
    """8 agents of 4 turns, 4 at a time, under one system prompt."""
    rules = message(1000)
    turns = [[rules, *(message(rng.randrange(200, 260)) for _ in range(4))] for _ in range(8)]
    return [[*itertools.accumulate(parts)][1:] for parts in turns], 4, 24


def run(core, vocab, conversations, clients, reply_tokens):
    """Play each conversation's prompts in turn, and return the tokens that were prefilled."""
    playing, ids, prefilled = {}, itertools.count(), 0

    def ask(prompts):
        history, tokens = prompts[0], prompts[0] + OPENING
        request = Generate(
            [tokens], Options(max_tokens=reply_tokens, ignore_eos=True, seed=(number := next(ids)))
        )
        prompt = TokenizedPrompt(tokens, lambda: OutputParser(None), {}, len(history), len(history))
        core.start(number, RequestState(request, [prompt], vocab, context_length=CONTEXT, checkpointed=True))
        playing[number] = prompts[1:]

    while conversations or playing:
        while conversations and len(playing) < clients:
            ask(conversations.pop(0))
        for number, event in core.step():
            if isinstance(event, Done):
                prefilled += event.usage.prompt_tokens - event.usage.cached_tokens
                if rest := playing.pop(number):
                    ask(rest)
    return prefilled


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architecture", nargs="?", default="qwen35", choices=architectures.NAMES)
    parser.add_argument("--source", type=Path, default=Path(".peer/source/vendor/llama.cpp"))
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        backend = simulated_gpu.build(folder, args.source / "ggml/src")
        os.environ.update(simulated_gpu.environment(backend, folder, 80 * 1024), LLAMA_BATCH_DEBUG="1")
        path = architectures.write(folder / "tiny.gguf", args.architecture)
        settings = Settings(accelerator="simulated", cache_disk=0)
        spec = LoadSpec([path], "chat", None, folder, settings)
        plan = Loader(spec, RAM_BYTES).plan(RAM_BYTES)
        model, build.Context = Model(path, settings, plan.placement), CountingContext
        core, [context] = build.build_engine_core(model, None, spec, plan)
        context.add(0, 0, [0], outputs=1)
        context.decode()
        state_bytes = context.state_bytes(0, partial_only=True)
        context.truncate_kv(0, 0)
        llama_cpp.llama_log_set(count_passes, None)
        print(f"{plan.config.slots} slots, {state_bytes:,} bytes a state")
        # The second round finds the slots and the device's checkpoints taken, as on a server that has run for long.
        for workload in (crowd48, team, agents) * 2:
            counts.clear()
            prefilled = run(core, model.vocab, *workload())
            passes = counts["passes"]
            out, back = (counts[way] / state_bytes for way in ("out", "in"))
            print(
                f"{workload.__name__:8}{passes:5} passes{prefilled:7} prefilled{out:7.0f} states out{back:7.0f} in"
            )


if __name__ == "__main__":
    main()
