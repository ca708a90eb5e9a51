"""The step loop of a model that generates: plan, run, apply."""

import logging
import time
from collections.abc import Iterator

from corral.core.errors import CorralError, WorkerError
from corral.core.events import Done, Event, Failed
from corral.core.stats import EngineStats
from corral.core.types import Floats
from corral.engine.completion import CompletionState
from corral.engine.kv_cache.prefix_cache import PrefixMatch
from corral.engine.model_runner import ModelRunner, UnusableStateError
from corral.engine.multimodal import ImageEncodeError
from corral.engine.pooling import PoolingCore, PoolingRequest
from corral.engine.request import RequestState
from corral.engine.sched import chunked_prefill
from corral.engine.sched.output import SchedulerOutput
from corral.engine.sched.scheduler import Scheduler
from corral.engine.sequence import Sequence
from corral.engine.spec_decode.proposer import Proposer

log = logging.getLogger(__name__)

_FETCH_POLL_SECONDS = 0.001


class EngineCore:
    def __init__(self, runner: ModelRunner, proposer: Proposer | None = None) -> None:
        self.scheduler = Scheduler(runner.config, runner.store.recall if runner.store else None)
        self._runner = runner
        self._proposer = proposer
        self._generations: dict[int, RequestState] = {}
        self._choices: dict[Sequence, tuple[int, CompletionState]] = {}
        self._rewound: list[CompletionState] = []
        self._step_started_at = 0.0
        self._past_prompt_tokens = self._past_reply_tokens = 0
        """The work of the choices that have left."""

    @property
    def busy(self) -> bool:
        return bool(self._generations)

    @property
    def decode_only(self) -> bool:
        return not self.scheduler.waiting and all(sequence.is_decoding for sequence in self.scheduler.running)

    def stats(self) -> EngineStats:
        scheduler, choices = self.scheduler, {choice for _, choice in self._choices.values()}
        running = {self._choices[sequence][0] for sequence in scheduler.running}
        active = scheduler.cache.pinned_cells(PrefixMatch())
        return EngineStats(
            self._past_prompt_tokens + sum(choice.prompt_work for choice in choices),
            self._past_reply_tokens + sum(choice.generated for choice in choices),
            len(self._generations) - len(running),
            active,
            scheduler.cache.used_cells - active,
        )

    def start(self, request_id: int, generation: RequestState) -> None:
        self._generations[request_id] = generation
        self._enqueue(request_id, generation.leaders)

    def _enqueue(self, request_id: int, choices: list[CompletionState]) -> None:
        for choice in choices:
            for sequence in choice.sequences:
                self._choices[sequence] = request_id, choice
                self.scheduler.add(sequence)

    def _dequeue(self, choice: CompletionState) -> None:
        if choice.sequence in self._choices:
            self._past_prompt_tokens += choice.prompt_work
            self._past_reply_tokens += choice.generated
        for sequence in choice.sequences:
            if self._choices.pop(sequence, None):
                self.scheduler.remove(sequence)

    def cancel(self, request_id: int) -> Done | None:
        generation = self._generations.pop(request_id, None)
        if not generation:
            return None
        for choice in generation.choices:
            self._dequeue(choice)
        return generation.cancelled()

    def step(self) -> list[tuple[int, Event]]:
        scheduler, runner = self.scheduler, self._runner
        self._step_started_at = time.perf_counter()
        scheduler.admit()
        if not scheduler.running:  # All that wait are waiting for the disk.
            time.sleep(_FETCH_POLL_SECONDS)
            return []
        if self._proposer and all(sequence.is_decoding for sequence in scheduler.running):
            choices = (self._choices[sequence][1] for sequence in scheduler.running)
            self._proposer.propose([choice for choice in choices if not choice.guidance])
        try:
            plan, sequences = scheduler.plan(
                chunked_prefill.choose_token_budget(scheduler.running, runner.costs, runner.config)
            )
            logits = runner.run(plan)
        except ImageEncodeError as error:
            return [self._fail(self._choices[error.sequence][0], error)]
        except UnusableStateError as error:
            self._start_over(error)
            return []
        if not sequences:
            self._make_way()
        events: list[tuple[int, Event]] = []
        for sequence, rows in zip(sequences, logits, strict=True):
            # Absent if its choice ended, or another of its request failed, in this step.
            if owner := self._choices.get(sequence):
                events += self._apply(*owner, sequence, rows)
        # Only now, since a rewind moves the lanes from which this step's logits are counted.
        while self._rewound:
            for sequence in self._rewound.pop().sequences:
                scheduler.rewind(sequence, len(sequence.tokens))
        return events

    def _apply(
        self, request_id: int, choice: CompletionState, sequence: Sequence, rows: Floats
    ) -> Iterator[tuple[int, Event]]:
        try:
            deltas = choice.read(sequence, rows)
        except CorralError as error:
            yield self._fail(request_id, error)
            return
        except Exception as error:  # Reading touches no lane, so the other requests can go on.
            log.exception("A reply could not be read.")
            yield self._fail(request_id, WorkerError(f"The reply could not be read: {error!r}"))
            return
        generation = self._generations[request_id]
        if not generation.timer.replying:
            generation.timer.after_step(self._step_started_at, replying=choice.generated > 0)
        self.scheduler.settle(sequence)
        if choice.rewound:
            choice.rewound = False
            self._rewound.append(choice)
        if self._proposer:
            self._proposer.learn(choice)
        if deltas:
            followers, choice.followers = choice.followers, []
            self._enqueue(request_id, followers)
            yield from ((request_id, delta) for delta in deltas)
        if choice.finish_reason:
            self._dequeue(choice)
            generation.unfinished.remove(choice)
            if not generation.unfinished:
                yield request_id, self._generations.pop(request_id).done()

    def _fail(self, request_id: int, error: CorralError) -> tuple[int, Event]:
        self.cancel(request_id)
        return request_id, Failed.of(error)

    def _make_way(self) -> None:
        """If all that run wait for their negative prompts, or the reverse, one goes behind those in the queue."""
        running = self.scheduler.running
        if running and not any(sequence.num_uncomputed_tokens for sequence in running):
            self.scheduler.remove(youngest := running[-1])
            self.scheduler.add(youngest)

    def _start_over(self, error: UnusableStateError) -> None:
        """Rare enough that emptying the pool is the right cure. No request fails."""
        log.warning("A cache entry is ignored: %s.", error)
        assert self._runner.store
        for sequence in self.scheduler.running:
            self._runner.store.forget(sequence.cache_salt, sequence.tokens)
        self.scheduler.reset()

    def close(self) -> None:
        """Move every prefix down to the disk tier."""
        for request_id in list(self._generations):
            self.cancel(request_id)
        store, cache = self._runner.store, self.scheduler.cache
        if store and store.lasts:
            store.close()
            cache.evict_all()
            self._runner.run(SchedulerOutput(cache.take_moves(), []))
            store.flush()


# MERGED: The step loop of a language model that also embeds: its two loops take turns.


class CombinedCore:
    def __init__(self, core: EngineCore, pooling_core: PoolingCore) -> None:
        self._core, self._pooling_core = core, pooling_core
        self._pooled_last = False

    @property
    def busy(self) -> bool:
        return self._core.busy or self._pooling_core.busy

    @property
    def decode_only(self) -> bool:
        return self._core.decode_only and not self._pooling_core.busy

    def start(self, request_id: int, job: RequestState | PoolingRequest) -> None:
        if isinstance(job, PoolingRequest):
            self._pooling_core.start(request_id, job)
        else:
            self._core.start(request_id, job)

    def cancel(self, request_id: int) -> Done | None:
        self._pooling_core.cancel(request_id)
        return self._core.cancel(request_id)

    def step(self) -> list[tuple[int, Event]]:
        self._pooled_last = self._pooling_core.busy and not (self._pooled_last and self._core.busy)
        return self._pooling_core.step() if self._pooled_last else self._core.step()

    def close(self) -> None:
        self._core.close()
