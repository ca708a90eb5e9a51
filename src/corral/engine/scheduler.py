"""The step loop of a model that generates: plan, run, apply."""

import logging
import time
from collections.abc import Iterator

from corral.core.errors import CorralError
from corral.core.events import Event, Failed
from corral.engine import pace
from corral.engine.choice import Choice
from corral.engine.drafts.drafter import Drafter
from corral.engine.generation import Generation
from corral.engine.plan import Plan
from corral.engine.planner import Planner
from corral.engine.runner import Runner, UnusableStateError
from corral.engine.sequence import Sequence
from corral.llama.context import Floats

log = logging.getLogger(__name__)

_FETCH_POLL_SECONDS = 0.001


class Scheduler:
    def __init__(self, runner: Runner, drafter: Drafter | None = None) -> None:
        self.planner = Planner(runner.limits, runner.store.recall if runner.store else None)
        self._runner = runner
        self._drafter = drafter
        self._generations: dict[int, Generation] = {}
        self._choices: dict[Sequence, tuple[int, Choice]] = {}

    @property
    def busy(self) -> bool:
        return bool(self._generations)

    @property
    def brisk(self) -> bool:
        return not self.planner.waiting and all(sequence.is_stream for sequence in self.planner.running)

    def start(self, request_id: int, generation: Generation) -> None:
        self._generations[request_id] = generation
        self._enqueue(request_id, generation.leaders)

    def _enqueue(self, request_id: int, choices: list[Choice]) -> None:
        for choice in choices:
            self._choices[choice.sequence] = request_id, choice
            self.planner.add(choice.sequence)

    def cancel(self, request_id: int) -> None:
        if generation := self._generations.pop(request_id, None):
            for choice in generation.choices:
                if self._choices.pop(choice.sequence, None):
                    self.planner.remove(choice.sequence)

    def step(self) -> list[tuple[int, Event]]:
        planner, runner = self.planner, self._runner
        planner.admit()
        if not planner.running:  # All that wait are waiting for the disk.
            time.sleep(_FETCH_POLL_SECONDS)
            return []
        if self._drafter and all(sequence.is_stream for sequence in planner.running):
            self._drafter.propose([self._choices[sequence][1] for sequence in planner.running])
        plan, sequences = planner.plan(pace.step_tokens(planner.running, runner.costs, runner.limits))
        try:
            logits = runner.run(plan)
        except UnusableStateError as error:
            self._start_over(error)
            return []
        events: list[tuple[int, Event]] = []
        for sequence, rows in zip(sequences, logits, strict=True):
            # Absent if another choice of its request failed in this step.
            if owner := self._choices.get(sequence):
                request_id, choice = owner
                events += [(request_id, event) for event in self._apply(request_id, choice, rows)]
        return events

    def _apply(self, request_id: int, choice: Choice, rows: Floats) -> Iterator[Event]:
        try:
            deltas = choice.read(rows)
        except CorralError as error:
            self.cancel(request_id)
            yield Failed.of(error)
            return
        self.planner.settle(choice.sequence)
        if self._drafter:
            self._drafter.learn(choice)
        if deltas:
            followers, choice.followers = choice.followers, []
            self._enqueue(request_id, followers)
            yield from deltas
        if choice.finish_reason:
            del self._choices[choice.sequence]
            self.planner.remove(choice.sequence)
            generation = self._generations[request_id]
            generation.unfinished.remove(choice)
            if not generation.unfinished:
                yield self._generations.pop(request_id).done()

    def _start_over(self, error: UnusableStateError) -> None:
        """Rare enough that emptying the pool is the right cure. No request fails."""
        log.warning("A cache entry is ignored: %s.", error)
        assert self._runner.store
        for sequence in self.planner.running:
            self._runner.store.forget(sequence.scope, sequence.tokens)
        self.planner.reset()

    def close(self) -> None:
        """Move every prefix down to the disk tier."""
        for request_id in list(self._generations):
            self.cancel(request_id)
        store, cache = self._runner.store, self.planner.cache
        if store and store.lasts:
            store.close()
            cache.evict_all()
            self._runner.run(Plan(cache.take_moves(), []))
            store.flush()
