"""Random arrivals, cancels and evictions through the real scheduler, on any memory."""

import itertools
import random
from collections import defaultdict
from concurrent.futures import Executor, Future
from dataclasses import dataclass

from corral.client.results import Reply
from corral.config.options import Options
from corral.core.events import Done, Failed
from corral.core.requests import Generate
from corral.engine.config import SchedulerConfig
from corral.engine.core import EngineCore
from corral.engine.kv_cache.offload import OffloadCache
from corral.engine.model_runner import ModelRunner
from corral.engine.output.parser import OutputParser
from corral.engine.prompt import TokenizedPrompt
from corral.engine.request import RequestState
from corral.engine.sched.cost_model import StepCostModel
from corral.engine.sched.output import SchedulerOutput
from corral.engine.spec_decode.proposer import Proposer
from corral.engine.structured_output.constraint import Constraint
from corral.engine.tokens import cut_before
from tests import tiny

CONTEXT = 120


def text(length, seed=0):
    return random.Random(seed).choices(range(tiny.FIRST_WORD, tiny.FIRST_WORD + 26), k=length)


def tight_limits(kind, scarce):
    """Limits with plenty of everything except `scarce`."""
    window = tiny.WINDOW if "window" in kind else 0
    cells = CONTEXT + 8 if scarce == "cells" else 1024
    slots = 2 if scarce == "slots" else 8
    token_budget = 20
    return SchedulerConfig(
        cells=cells,
        slots=slots,
        token_budget=token_budget,
        max_outputs=9 if scarce == "outputs" else token_budget,
        sliding_window=window,
        sliding_window_cells=2 * window + 2
        if scarce == "window"
        else min(cells, window * slots + token_budget),
        recurrent=kind not in ("dense", "window"),
        checkpoints=1 if scarce == "checkpoints" else 40,
        checkpoint_interval=32,
        block_tokens=16,
    )


def shortages(kind):
    return [
        "cells",
        "slots",
        "outputs",
        *["checkpoints"] * (kind != "dense"),
        *["window"] * ("window" in kind),
    ]


class AtOnce(Executor):
    """In place of the store's threads, so that a seed always gives the same run."""

    def submit(self, function, *arguments):
        future = Future()
        future.set_result(function(*arguments))
        return future


def steady_runner(memory, config, step_seconds=1):
    """Every step takes as long on its clock, whatever its size, so drafts always pay and runs are repeatable."""
    runner = ModelRunner(memory, config, StepCostModel(step_seconds, config.max_invariant_batch))
    runner.clock = itertools.count(step=step_seconds).__next__
    return runner


@dataclass
class Answered:
    request: Generate
    reply: Reply


class Traffic:
    def __init__(
        self, memory, config, vocab, *, drafts=False, draft_model=None, ram_bytes=None, disk=None, album=None
    ):
        self.album = album
        self.runner = runner = steady_runner(memory, config)
        if ram_bytes is not None:
            runner.store = OffloadCache(config, runner.costs, ram_bytes, disk, AtOnce())
        self.core = EngineCore(runner, Proposer(config, runner.costs, draft_model) if drafts else None)
        self.config, self.vocab = config, vocab
        self.requests, self.events = {}, defaultdict(list)
        self.answered = []

    def submit(
        self,
        prompt,
        tenant="",
        offloadable=True,
        last_user_boundary=0,
        history_length=0,
        images=None,
        **options,
    ):
        request_id = len(self.requests)
        request = Generate([list(prompt)], Options(**options), tenant=tenant, offloadable=offloadable)
        self.requests[request_id] = request
        new_parser = lambda: OutputParser(Constraint.compile(request.options, self.vocab))  # noqa: E731
        images = self.album.among(prompt) if self.album else images or {}
        prompts = [TokenizedPrompt(list(prompt), new_parser, images, history_length, last_user_boundary)]
        generation = RequestState(request, prompts, self.vocab, CONTEXT, self.config.checkpointed)
        self.core.start(request_id, generation)
        return request_id

    def step(self):
        if self.album:
            self.album.tick()
        for request_id, event in self.core.step():
            assert not isinstance(event, Failed), event
            self.events[request_id].append(event)
            if isinstance(event, Done):
                self.answered.append(Answered(self.requests[request_id], self.reply(request_id)))
        self.core.scheduler.cache.check()

    def evict(self):
        """Move every idle prefix to the tiers now, and not as part of the next step."""
        cache = self.core.scheduler.cache
        cache.evict_all()
        self.runner.run(SchedulerOutput(cache.take_moves(), []))

    def drain(self):
        for _ in range(5000):
            if not self.core.busy:
                return
            self.step()
        raise AssertionError("no progress")

    def reply(self, request_id):
        return Reply.collect(self.events[request_id])

    def ask(self, prompt, **options):
        request_id = self.submit(prompt, **{"temperature": 0, "ignore_eos": True, "max_tokens": 1} | options)
        self.drain()
        return self.reply(request_id)

    def play(self, seed, actions=40):
        rng = random.Random(seed)
        cancelled = set()
        for _ in range(actions):
            action = rng.choices(["arrive", "step", "cancel", "evict"], [10, 10, 2, 1])[0]
            if action == "arrive":
                self._arrive(rng)
            elif action == "cancel" and self.requests:
                cancelled.add(victim := rng.choice(list(self.requests)[-4:]))
                self.core.cancel(victim)
            elif action == "evict":
                self.core.scheduler.cache.evict_all()
            for _ in range(rng.choice([1, 3, 7, 40]) if action == "step" else 0):
                if self.core.busy:
                    self.step()
        self.drain()
        unanswered = {
            i for i in self.requests if not any(isinstance(event, Done) for event in self.events[i])
        }
        assert unanswered <= cancelled
        return self.answered

    def _arrive(self, rng):
        """A new prompt, or part or all of an earlier prompt or conversation, with something new after it."""
        earlier = [request.prompts[0] for request in self.requests.values()]
        earlier += [
            done.request.prompts[0] + [entry.token for entry in done.reply.choices[0].logprobs]
            for done in self.answered
        ]
        base = rng.choice(earlier) if earlier and rng.random() < 0.85 else []
        if self.config.context_shift and len(base) > 50 and rng.random() < 0.7:
            start, seam = rng.randrange(8), text(rng.choice([0, 3]), rng.random())
            base = base[:start] + seam + base[start + rng.randrange(1, 12) :]
        else:
            base = base[: cut_before(base, rng.choice([len(base), rng.randrange(len(base) + 1)]))]
        for _ in range(rng.choice([0, 0, 1, 2]) if self.album else 0):
            base = base + rng.choice(self.album.tokens)
        words = [*range(tiny.FIRST_WORD, tiny.FIRST_WORD + 8), tiny.IM_END]
        prompt = base + rng.choices(words, k=rng.choice([0, 1, 5, 20, 50]) if base else rng.randrange(1, 70))
        prompt = prompt[: cut_before(prompt, CONTEXT - 2)]
        prompt += words[:1] * (prompt[-1] < 0)
        self.submit(
            prompt,
            tenant=rng.choices(["", "other"], [9, 1])[0],
            max_tokens=rng.choice([0, 1, 4, 15, 60]),
            n=rng.choice([1, 1, 1, 3]),
            seed=rng.randrange(3),
            ignore_eos=True,
            # A reply of two letters repeats itself often, and never for long: drafts are both kept and rejected.
            logit_bias=rng.choice([{}, dict.fromkeys(words[:2], 20)]),
            logprobs=2,
            prompt_logprobs=rng.choices([None, 2], [7, min(prompt) >= 0])[0],
            deterministic=rng.random() < 0.04,
        )
