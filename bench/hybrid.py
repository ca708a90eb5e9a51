"""Counts the passes over the weights, and the bytes copied to and from RAM, of a dense, a hybrid and a window model.

    python -m bench.hybrid

Tiny models run on a simulated GPU, with the sizes that Corral plans for it. Each has one layer of full
attention and one of its own kind. The passes are libllama's micro-batches, from its own log. Nothing is drafted and
every step counts as equally long, so the counts are the same on any machine. The worst step is the one that copies
most while a reply waits for it.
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
from tests import architectures, simulated_gpu, tiny

RAM_BYTES, CONTEXT, STEP_SECONDS = 2**34, 16384, 0.01
# The window is as large a part of the KV cache as Gemma 3's is by default.
MODELS = {
    "dense": ("qwen3", {}),
    "hybrid": ("qwen35", {}),
    "window": ("gpt-oss", {"attention.sliding_window": 256}),
}
OPENING = [tiny.MARKER] * 3
rng, counts = random.Random(0), Counter()


class CountingContext(Context):
    def save_state(self, sequence, *, partial_only):
        state = super().save_state(sequence, partial_only=partial_only)
        counts["bytes"] += state.size
        return state

    def restore_state(self, sequence, state, *, partial_only):
        counts["bytes"] += state.size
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


def documents():
    """Two questions about each of 5 long documents, which are more than the KV cache holds, beside a chat."""
    texts, chat = [message(8000) for _ in range(5)], [message(20) for _ in range(10)]
    return [chat, *([text + message(20)] for text in texts * 2)], 3, 24


def run(core, vocab, conversations, clients, reply_tokens):
    """Play each conversation's prompts in turn, and add to the counts."""
    playing, ids, checkpointed = {}, itertools.count(), core.scheduler.config.checkpointed

    def ask(prompts):
        history, tokens = prompts[0], prompts[0] + OPENING
        request = Generate(
            [tokens], Options(max_tokens=reply_tokens, ignore_eos=True, seed=(number := next(ids)))
        )
        prompt = TokenizedPrompt(tokens, lambda: OutputParser(None), {}, len(history), len(history))
        core.start(
            number, RequestState(request, [prompt], vocab, context_length=CONTEXT, checkpointed=checkpointed)
        )
        playing[number] = prompts[1:]

    while conversations or playing:
        while conversations and len(playing) < clients:
            ask(conversations.pop(0))
        before, is_streaming = counts["bytes"], any(one.is_decoding for one in core.scheduler.running)
        for number, event in core.step():
            if isinstance(event, Done):
                counts["prefilled"] += event.usage.prompt_tokens - event.usage.cached_tokens
                if rest := playing.pop(number):
                    ask(rest)
        if is_streaming:
            counts["worst"] = max(counts["worst"], counts["bytes"] - before)


def measure(folder, kind):
    """Load a kind of model, and print the counts of each workload."""
    architecture, changes = MODELS[kind]
    path = architectures.write(folder / f"{kind}.gguf", architecture, changes | {"context_length": CONTEXT})
    settings = Settings(accelerator="simulated", cache_disk=0, drafts=False)
    backend = Loader(LoadSpec([path], "chat", None, folder, settings), RAM_BYTES).load(1, RAM_BYTES)
    core, vocab = backend.loop, backend._model.vocab
    core._runner.clock = itertools.count(step=STEP_SECONDS).__next__
    llama_cpp.llama_log_set(count_passes, None)
    rng.seed(0)
    # The documents go first, and leave the KV cache as full as on a server that has run for long.
    for workload in (documents, crowd48, team, agents):
        counts.clear()
        run(core, vocab, *workload())
        print(
            f"{kind:8}{core.scheduler.config.slots:6}  {workload.__name__:10}{counts['passes']:7}"
            f"{counts['prefilled']:11,}{counts['bytes'] / 1e6:11.1f}{counts['worst'] / 1e6:12.1f}",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=[*MODELS], choices=MODELS)
    parser.add_argument("--gib", type=int, default=16, help="the size of the GPU")
    parser.add_argument("--source", type=Path, default=Path(".peer/source/vendor/llama.cpp"))
    args = parser.parse_args()
    build.Context, build._warm_up = CountingContext, lambda *_: STEP_SECONDS
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        backend = simulated_gpu.build(folder, args.source / "ggml/src")
        os.environ.update(simulated_gpu.environment(backend, folder, args.gib * 1024), LLAMA_BATCH_DEBUG="1")
        print("model    slots  workload   passes  prefilled  MB copied  worst step")
        for kind in args.models:
            measure(folder, kind)


if __name__ == "__main__":
    main()
