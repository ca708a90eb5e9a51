"""Drives the engine core on tiny models that have a head for multi-token prediction."""

from dataclasses import replace

import numpy as np

from corral.backends.llamacpp.kv_sizes import context_size_of
from corral.llama.context import Context
from corral.llama.model import Model
from corral.llama.mtp_context import MTPContext
from tests import architectures
from tests.engine.test_reuse_is_exact import assert_exercised
from tests.engine.traffic import Traffic, text, tight_config

# Under this much noise a random head agrees with a random model often.
NOISY = {"temperature": 2, "top_k": 0, "top_p": 1, "min_p": 0, "seed": 1, "logprobs": 0}


class RecordingContext(MTPContext):
    """Records each draft: the tokens before it, its own, and the head's logits for those."""

    def __init__(self, model, size, head):
        super().__init__(model, size, head)
        self.traffic, self.drafts = None, []

    def draft(self, last_tokens, sample):
        running = self.traffic.core.scheduler.running if self.traffic else []
        prompts = {sequence.slot.id: list(sequence.tokens) for sequence in running}
        drafts = {}

        def record(sequence, logits):
            tokens, rows = drafts.setdefault(sequence, ([], []))
            rows.append(logits.copy())
            tokens.append(sample(sequence, logits))
            return tokens[-1]

        super().draft(last_tokens, record)
        self.drafts += [(prompts.get(one), tokens, np.array(rows)) for one, (tokens, rows) in drafts.items()]


def load(folder, arch, placement=None):
    """Write and load a tiny model. Return it with the model that holds its head, which is itself except for Gemma."""
    if arch == "gemma4":
        model, head = architectures.write_with_side_head(folder, arch)
        return Model(model, placement=placement), Model(head, placement=placement, load_mtp=True)
    model = Model(
        architectures.write(folder / "model.gguf", f"{arch}+mtp"), placement=placement, load_mtp=True
    )
    return model, model


def kind_of(model):
    return "hybrid" if model.is_recurrent else "window" if model.sliding_window else "dense"


def start(model, head, scarce=None, fake_images=None, **changes):
    """Return a `Traffic` with drafts and offloading, and its context. `changes` override the `SchedulerConfig`."""
    config = replace(tight_config(kind_of(model), scarce, model.sliding_window), **changes)
    config = config if model.can_roll_back else replace(config, rollback_tokens=0)
    context = RecordingContext(model, context_size_of(config, threads=1), head)
    context.traffic = Traffic(
        context, config, model.vocab, drafts=True, ram_bytes=2**28, fake_images=fake_images
    )
    return context.traffic, context


def crowd(traffic):
    """Restore an offloaded prompt, fork it, and run more than the KV cache holds. Return each choice's tokens."""
    traffic.ask(text(40))
    traffic.evict()
    options = NOISY | {"max_tokens": 45, "ignore_eos": True}
    requests = [
        traffic.submit(text(45), n=2, **options),
        traffic.submit(text(25) + text(20, seed=1), **options),
        traffic.submit(text(10, seed=2), **options),
    ]
    traffic.drain()
    replies = [traffic.reply(request) for request in requests]
    # The second of these resumes at the checkpoint before the prompt's end.
    replies += [traffic.ask(text(12, seed=3), **options | {"max_tokens": 4}) for _ in range(2)]
    return [[entry.token for entry in choice.logprobs] for reply in replies for choice in reply.choices]


def assert_replies_equal_those_without_a_head(model, head):
    """Run `crowd` in a KV cache that is too small and with the head, and in a large one without. Return the drafts."""
    traffic, context = start(model, head, "cells")
    config = replace(traffic.config, cells=1024, sliding_window_cells=1024)
    plain = Traffic(Context(model, context_size_of(config, threads=1)), config, model.vocab)
    assert crowd(traffic) == crowd(plain)
    assert_exercised([traffic], "cells")
    assert len(context.drafts) > 10
    return context.drafts
