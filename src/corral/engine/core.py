"""The step loop of a model that generates. Each step schedules a batch, executes it, and updates the requests."""

import logging
import time
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from corral.core.errors import CorralError, WorkerError
from corral.core.events import Done, Event, Failed
from corral.core.stats import EngineStats
from corral.core.types import Floats
from corral.engine.completion import CompletionState, process_step
from corral.engine.model_runner import ModelRunner, UnusableStateError
from corral.engine.multimodal import ImageEncodeError
from corral.engine.pooling import PoolingCore, PoolingRequest
from corral.engine.request import RequestState
from corral.engine.sched.chunked_prefill import ChunkedPrefillPolicy
from corral.engine.sched.output import SchedulerOutput
from corral.engine.sched.scheduler import Scheduler
from corral.engine.sequence import Sequence
from corral.engine.spec_decode.proposer import Proposer
from corral.engine.tokens import Tokens

log = logging.getLogger(__name__)

_DISK_POLL_SECONDS = 0.001
# A token's text may wait for the next step's launch if that takes no longer than this, as on a GPU.
_QUICK_LAUNCH_SECONDS = 0.01

RequestEvent = tuple[int, Event]
"""An event, with the id of the request that it belongs to."""


class EngineCore:
    """Generates the replies to all of a model's requests, with continuous batching. One thread calls it.

    A request has a completion for each of its choices. A completion has one sequence, or two with a negative
    prompt. The scheduler sees only sequences, and this class routes their logits back to the completions.
    """

    def __init__(self, runner: ModelRunner, proposer: Proposer | None = None) -> None:
        self.scheduler = Scheduler(runner.config, runner.offload_cache)
        self._prefill_policy = ChunkedPrefillPolicy(runner.config, runner.costs)
        self._runner = runner
        self._proposer = proposer
        self._requests: dict[int, RequestState] = {}
        self._owners: dict[Sequence, tuple[int, CompletionState]] = {}
        """The request id and the completion of each sequence that the scheduler holds."""
        self._rewound: list[CompletionState] = []
        """The completions that took tokens back in this step."""
        self.send_text: Callable[[list[RequestEvent]], None] | None = None
        """If set, the text in the middle of a reply is made during the next step, and goes here."""
        self._unsent: dict[CompletionState, int] = {}
        """The completions whose text is still to go to `send_text`, with their request ids."""
        self._launches_quickly = False
        self._step_started_at = 0.0
        self._past_prompt_tokens = self._past_reply_tokens = 0
        """The tokens computed for completions that have finished or were cancelled."""

    @property
    def busy(self) -> bool:
        return bool(self._requests)

    def start(self, request_id: int, request: RequestState) -> None:
        """Queue a request. Later steps return its events."""
        self._requests[request_id] = request
        self._enqueue(request_id, request.leaders)

    def cancel(self, request_id: int) -> Done | None:
        """Drop a request and return its usage so far, or None if it has already ended."""
        self.send_unsent()
        request = self._requests.pop(request_id, None)
        if not request:
            return None
        for completion in request.completions:
            self._dequeue(completion)
        return request.cancelled()

    def step(self) -> list[RequestEvent]:
        """Compute one batch, and return the events that it produced."""
        self._step_started_at = time.perf_counter()
        self.scheduler.admit()
        if not self.scheduler.running:
            # Every queued sequence is waiting for its prefix to be read from disk.
            time.sleep(_DISK_POLL_SECONDS)
            return []
        try:
            batch, sequences = self._schedule()
            logits = self._runner.execute(batch, meanwhile=lambda: self._overlap(sequences))
        except ImageEncodeError as error:
            request_id, _ = self._owners[error.sequence]
            return [self._fail(request_id, error)]
        except UnusableStateError as error:
            self._reset_kv_cache(error)
            return []
        events = self._update(sequences, logits)
        self._runner.finish_step()
        return events

    def apply_kv_ops(self) -> None:
        """Apply the queued KV operations ahead of the step, for a drafter that reads the running sequences' slots."""
        if kv_ops := self.scheduler.cache.take_kv_ops():
            self._runner.execute(
                SchedulerOutput(kv_ops, chunks=[], adapters=self.scheduler.running[0].adapters)
            )

    def _overlap(self, sequences: list[Sequence]) -> None:
        """Do the host's work that needs no logits, while the device computes them."""
        self._launches_quickly = time.perf_counter() - self._step_started_at < _QUICK_LAUNCH_SECONDS
        self.send_unsent()
        for sequence in sequences:
            self._owners[sequence][1].prepare()

    def send_unsent(self) -> None:
        """Make and send the text that the last step left for later."""
        unsent, self._unsent = self._unsent, {}
        if unsent and self.send_text:
            self.send_text(
                [(owner, delta) for one, owner in unsent.items() for delta in one.take_late_deltas()]
            )

    def _schedule(self) -> tuple[SchedulerOutput, list[Sequence]]:
        token_budget = self._prefill_policy.plan_step(self.scheduler.running)
        return self.scheduler.schedule(token_budget, self._propose_drafts(token_budget))

    def _propose_drafts(self, token_budget: int) -> dict[Sequence, Tokens]:
        """Return draft tokens for the completions that decode. One with a negative prompt gets none."""
        if not self._proposer:
            return {}
        running = self.scheduler.running
        completions = (self._owners[sequence][1] for sequence in running if sequence.prefill_done)
        return self._proposer.propose([one for one in completions if not one.guidance], running, token_budget)

    def _update(self, sequences: list[Sequence], logits: list[Floats]) -> list[RequestEvent]:
        """Give each scheduled sequence's logits to its completion, and collect the events."""
        if not sequences:
            self._break_cfg_deadlock()
        completions = (self._owners[sequence][1] for sequence in sequences)
        process_step(zip(completions, sequences, logits, strict=True))
        events: list[RequestEvent] = []
        for sequence in sequences:
            # A sequence has no owner if its completion finished, or its request failed, earlier in this loop.
            if owner := self._owners.get(sequence):
                events += self._update_completion(*owner, sequence)
        # Rewinds come last, because a completion locates its rows of logits by the length of its slots.
        while self._rewound:
            for sequence in self._rewound.pop().sequences:
                self.scheduler.rewind(sequence, len(sequence.tokens))
        return events

    def _update_completion(
        self, request_id: int, completion: CompletionState, sequence: Sequence
    ) -> Iterator[RequestEvent]:
        """Collect a completion's deltas, verify its sequence's draft, and finish it if it has ended."""
        try:
            if completion.failure:
                raise completion.failure
            if self.send_text and self._launches_quickly and completion.is_midway:
                self._unsent[completion], deltas = request_id, []
            else:
                deltas = completion.take_deltas()
        except CorralError as error:
            yield self._fail(request_id, error)
            return
        except Exception as error:  # A completion changes no slot, so the other requests can go on.
            log.exception("A reply could not be read.")
            yield self._fail(request_id, WorkerError(f"The reply could not be read: {error!r}"))
            return
        request = self._requests[request_id]
        if not request.timer.replying:
            request.timer.after_step(self._step_started_at, replying=completion.generated > 0)
        self.scheduler.verify_draft(sequence)
        if completion.rewound:
            completion.rewound = False
            self._rewound.append(completion)
        if self._proposer:
            self._proposer.observe(completion)
        if deltas and completion.followers:
            self._enqueue(request_id, completion.followers)
            completion.followers = []
        for delta in deltas:
            yield request_id, delta
        if completion.finish_reason:
            self._dequeue(completion)
            request.unfinished.remove(completion)
            if not request.unfinished:
                yield request_id, self._requests.pop(request_id).done()

    def _enqueue(self, request_id: int, completions: list[CompletionState]) -> None:
        for completion in completions:
            for sequence in completion.sequences:
                self._owners[sequence] = request_id, completion
                self.scheduler.add(sequence)

    def _dequeue(self, completion: CompletionState) -> None:
        if completion.sequence in self._owners:
            self._past_prompt_tokens += completion.num_prefilled_tokens
            self._past_reply_tokens += completion.generated
        for sequence in completion.sequences:
            if self._owners.pop(sequence, None):
                self.scheduler.remove(sequence)

    def _fail(self, request_id: int, error: CorralError) -> RequestEvent:
        self.cancel(request_id)
        return request_id, Failed.of(error)

    def _break_cfg_deadlock(self) -> None:
        """Send the newest running sequence to the back of the queue, if none of them has a token to compute.

        With classifier-free guidance, a sequence and its negative prompt each wait for the other's logits. No
        running sequence can advance if all their partners are still queued.
        """
        running = self.scheduler.running
        if running and not any(sequence.num_uncomputed_tokens for sequence in running):
            newest = running[-1]
            self.scheduler.remove(newest)
            self.scheduler.add(newest)

    def _reset_kv_cache(self, error: UnusableStateError) -> None:
        """Recover from an offloaded state that the backend refused, without failing any request.

        This is rare enough that emptying the whole KV cache is the right cure.
        """
        log.warning("A cache entry is ignored: %s.", error)
        assert self._runner.offload_cache
        for sequence in self.scheduler.running:
            self._runner.offload_cache.discard_prefix(sequence.cache_salt, sequence.tokens)
        self.scheduler.reset()

    def stats(self) -> EngineStats:
        """Count the tokens computed so far, the queued requests, and the KV cache cells in use."""
        cache = self.scheduler.cache
        completions = {completion for _, completion in self._owners.values()}
        running_requests = {self._owners[sequence][0] for sequence in self.scheduler.running}
        active_cells = cache.count_pinned_cells()
        return EngineStats(
            prompt_tokens=self._past_prompt_tokens + sum(one.num_prefilled_tokens for one in completions),
            reply_tokens=self._past_reply_tokens + sum(one.generated for one in completions),
            waiting=len(self._requests) - len(running_requests),
            active_tokens=active_cells,
            cached_tokens=cache.used_cells - active_cells,
        )

    def close(self) -> None:
        """Cancel every request, and offload all cached prefixes to disk if there is a disk cache."""
        for request_id in list(self._requests):
            self.cancel(request_id)
        offload_cache, cache = self._runner.offload_cache, self.scheduler.cache
        if offload_cache and offload_cache.is_persistent:
            offload_cache.close()
            cache.evict_all()
            self._runner.execute(SchedulerOutput(cache.take_kv_ops(), chunks=[]))
            offload_cache.flush()


class CombinedCore:
    """The step loop of a language model that also embeds. While both of its cores are busy, their steps alternate."""

    def __init__(self, core: EngineCore, pooling_core: PoolingCore) -> None:
        self._core, self._pooling_core = core, pooling_core
        self._pooled_last = False

    @property
    def busy(self) -> bool:
        return self._core.busy or self._pooling_core.busy

    def start(self, request_id: int, request: RequestState | PoolingRequest) -> None:
        if isinstance(request, PoolingRequest):
            self._pooling_core.start(request_id, request)
        else:
            self._core.start(request_id, request)

    def cancel(self, request_id: int) -> Done | None:
        return self._pooling_core.cancel(request_id) or self._core.cancel(request_id)

    def step(self) -> list[RequestEvent]:
        self._pooled_last = self._pooling_core.busy and not (self._pooled_last and self._core.busy)
        if not self._pooled_last:
            return self._core.step()
        self._core.send_unsent()
        return self._pooling_core.step()

    def stats(self) -> EngineStats:
        stats = self._core.stats()
        return replace(stats, prompt_tokens=stats.prompt_tokens + self._pooling_core.stats().prompt_tokens)

    def close(self) -> None:
        self._core.close()
