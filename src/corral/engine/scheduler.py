"""The step loop of a model that generates: plan, run, apply."""

from collections.abc import Iterator

from corral.core.errors import CorralError
from corral.core.events import Event, Failed
from corral.engine.choice import Choice
from corral.engine.generation import Generation
from corral.engine.limits import Limits
from corral.engine.plan import Memory, carry_out
from corral.engine.planner import Planner
from corral.engine.sequence import Sequence
from corral.llama.context import Floats


class Scheduler:
    def __init__(self, memory: Memory, limits: Limits) -> None:
        self.planner = Planner(limits)
        self._memory = memory
        self._generations: dict[int, Generation] = {}
        self._choices: dict[Sequence, tuple[int, Choice]] = {}

    @property
    def busy(self) -> bool:
        return bool(self._generations)

    def start(self, request_id: int, generation: Generation) -> None:
        self._generations[request_id] = generation
        for choice in generation.choices:
            self._choices[choice.sequence] = request_id, choice
            self.planner.add(choice.sequence)

    def cancel(self, request_id: int) -> None:
        if generation := self._generations.pop(request_id, None):
            for choice in generation.choices:
                if self._choices.pop(choice.sequence, None):
                    self.planner.remove(choice.sequence)

    def step(self) -> list[tuple[int, Event]]:
        plan, sequences = self.planner.plan()
        logits = carry_out(plan, self._memory)
        events: list[tuple[int, Event]] = []
        for sequence, rows in zip(sequences, logits, strict=True):
            # Absent if another choice of its request failed in this step.
            if owner := self._choices.get(sequence):
                request_id, choice = owner
                events += [(request_id, event) for event in self._apply(request_id, choice, rows)]
        return events

    def _apply(self, request_id: int, choice: Choice, rows: Floats) -> Iterator[Event]:
        try:
            delta = choice.read(rows)
        except CorralError as error:
            self.cancel(request_id)
            yield Failed.of(error)
            return
        if delta:
            yield delta
        if choice.finish_reason:
            del self._choices[choice.sequence]
            self.planner.remove(choice.sequence)
            generation = self._generations[request_id]
            generation.unfinished.remove(choice)
            if not generation.unfinished:
                yield self._generations.pop(request_id).done()
