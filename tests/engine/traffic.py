"""Drives the real engine core on any executor, with given requests or random arrivals, cancels and evictions."""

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
from corral.engine.spec_decode.mtp import MTPDrafter
from corral.engine.spec_decode.proposer import Proposer
from corral.engine.structured_output.constraint import Constraint
from corral.engine.tokens import cut_before
from corral.llama.mtp_context import MTPContext
from tests import tiny

CONTEXT = 120
_HEAD_SECONDS = 0.001


def text(length, seed=0):
    """Return `length` random letter tokens. With one seed, a shorter text is a prefix of a longer one."""
    return random.Random(seed).choices(range(tiny.FIRST_WORD, tiny.FIRST_WORD + 26), k=length)


def tight_config(kind, scarce, window=tiny.WINDOW):
    """Return a `SchedulerConfig` with plenty of everything except `scarce`."""
    window = window if "window" in kind else 0
    cells = CONTEXT + 8 if scarce == "cells" else 1024
    slots = 2 if scarce == "slots" else 8
    token_budget = 20
    window_cells = 2 * window + 2 if scarce == "window" else min(cells, window * slots + token_budget)
    return SchedulerConfig(
        cells=cells,
        slots=slots,
        token_budget=token_budget,
        max_outputs=11 if scarce == "outputs" else token_budget,
        sliding_window=window,
        sliding_window_cells=window_cells,
        recurrent=kind not in ("dense", "window"),
        rollback_tokens=3 if kind.startswith("hybrid") and scarce != "slots" else 0,
        checkpoints=1 if scarce == "checkpoints" else 40,
        device_checkpoints=2 if kind in ("recurrent", "hybrid", "window") and scarce != "slots" else 0,
        checkpoint_interval=32,
        block_tokens=16,
    )


def scarce_resources(kind):
    """List the resources that can be scarce for this kind of model."""
    resources = ["cells", "slots", "outputs"]
    if kind != "dense":
        resources.append("checkpoints")
    if "window" in kind:
        resources.append("window")
    return resources


class InlineExecutor(Executor):
    """Runs the offload cache's disk work at once and on no thread, so that a seed always gives the same run."""

    def submit(self, function, *arguments):
        future = Future()
        future.set_result(function(*arguments))
        return future


def steady_runner(executor, config, step_seconds=1):
    """Return a model runner on whose clock all steps take as long, so drafts always pay and runs are repeatable."""
    runner = ModelRunner(executor, config, StepCostModel(step_seconds, config.device))
    runner.clock = itertools.count(step=step_seconds).__next__
    return runner


@dataclass
class Answered:
    """A finished request and its reply."""

    request: Generate
    reply: Reply


class Traffic:
    """An `EngineCore` with a client, which records every event and checks the prefix cache after each step."""

    def __init__(
        self,
        executor,
        config,
        vocab,
        *,
        drafts=False,
        draft_model=None,
        ram_bytes=None,
        disk=None,
        fake_images=None,
    ):
        self.fake_images = fake_images
        self.runner = runner = steady_runner(executor, config)
        if ram_bytes is not None:
            runner.offload_cache = OffloadCache(config, runner.costs, ram_bytes, disk, InlineExecutor())
        if isinstance(executor, MTPContext):
            costs = StepCostModel(_HEAD_SECONDS, config.device)
            draft_model = MTPDrafter(executor, costs, lambda: self.core.apply_kv_ops())
            draft_model.clock = itertools.count(step=_HEAD_SECONDS).__next__
        self.proposer = Proposer(config, runner.costs, draft_model)
        self.proposer.clock = lambda: 0
        self.core = EngineCore(runner, self.proposer if drafts else None)
        self.config, self.vocab = config, vocab
        self.requests, self.events = {}, defaultdict(list)
        self.answered = []
        self.kv_ops, self.rollbacks = [], 0
        """All the KV operations so far, and how often a step has left a recurrent state rolled back."""
        execute = runner.execute

        def record(batch, **keywords):
            self.kv_ops += batch.kv_ops
            return execute(batch, **keywords)

        runner.execute = record
        self.kernel = None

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
        """Queue a request, and return its id."""
        request_id = len(self.requests)
        request = Generate(
            [list(prompt)], Options(**{"seed": 0} | options), tenant=tenant, offloadable=offloadable
        )
        self.requests[request_id] = request
        new_parser = lambda: OutputParser(Constraint.compile(request.options, self.vocab, ""))  # noqa: E731
        images = self.fake_images.among(prompt) if self.fake_images else images or {}
        prompts = [TokenizedPrompt(list(prompt), new_parser, images, history_length, last_user_boundary)]
        state = RequestState(
            request,
            prompts,
            self.vocab,
            context_length=CONTEXT,
            checkpointed=self.config.checkpointed,
            kernel=self.kernel,
        )
        self.core.start(request_id, state)
        return request_id

    def step(self):
        if self.fake_images:
            self.fake_images.tick()
        for request_id, event in self.core.step():
            assert not isinstance(event, Failed), event
            self.events[request_id].append(event)
            if isinstance(event, Done):
                self.answered.append(Answered(self.requests[request_id], self.reply(request_id)))
        self.core.scheduler.cache.check()
        self.rollbacks += any(slot.rolled_back for slot in self.core.scheduler.cache.slots)

    def evict(self):
        """Evict and offload every idle slot now, and not as part of the next step."""
        self.core.scheduler.cache.evict_all()
        self.apply_kv_ops()

    def apply_kv_ops(self):
        self.runner.execute(SchedulerOutput(self.core.scheduler.cache.take_kv_ops(), chunks=[]))

    def drain(self):
        """Step until every request has finished."""
        for _ in range(5000):
            if not self.core.busy:
                return
            self.step()
        raise AssertionError("no progress")

    def reply(self, request_id):
        return Reply.collect(self.events[request_id])

    def ask(self, prompt, **options):
        """Run one request to its end and return its reply, by default of one greedy token."""
        request_id = self.submit(prompt, **{"temperature": 0, "ignore_eos": True, "max_tokens": 1} | options)
        self.drain()
        return self.reply(request_id)

    def play(self, seed, actions=40):
        """Perform random actions, finish all requests, and return those that were answered."""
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
        """Submit a new prompt, or part or all of an earlier prompt or conversation with something new after it."""
        earlier = [request.prompts[0] for request in self.requests.values()]
        earlier += [
            done.request.prompts[0] + [entry.token for entry in done.reply.choices[0].logprobs]
            for done in self.answered
        ]
        base = rng.choice(earlier) if earlier and rng.random() < 0.85 else []
        if self.config.context_shift and len(base) > 50 and rng.random() < 0.7:
            start, replacement = rng.randrange(8), text(rng.choice([0, 3]), rng.random())
            base = base[:start] + replacement + base[start + rng.randrange(1, 12) :]
        else:
            base = base[: cut_before(base, rng.choice([len(base), rng.randrange(len(base) + 1)]))]
        for _ in range(rng.choice([0, 0, 1, 2]) if self.fake_images else 0):
            base = base + rng.choice(self.fake_images.tokens)
        words = [*range(tiny.FIRST_WORD, tiny.FIRST_WORD + 8), tiny.IM_END]
        prompt = base + rng.choices(words, k=rng.choice([0, 1, 5, 20, 50]) if base else rng.randrange(1, 70))
        prompt = prompt[: cut_before(prompt, CONTEXT - 2)]
        if prompt[-1] < 0:  # A prompt may not end in an image.
            prompt.append(words[0])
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
            prompt_logprobs=rng.choices([None, 2], [7, 1 if min(prompt) >= 0 else 0])[0],
            deterministic=rng.random() < 0.04,
        )
