"""The soak test's client, which can tell its own reply from another client's.

Each request forces a random mark into its reply with a regex, so a reply that went to the wrong client lacks it. A
reply that was computed on another request's KV cache, or by replaced weights, has other logprobs than a cold run.
"""

import asyncio
import random
import re
import time
from collections import Counter
from contextlib import suppress

import httpx

from bench.soaking.apis import APIS, Api, Json
from bench.soaking.faults import FaultSchedule

LOST_SECONDS = 240
# Batches of different sizes round differently.
LOGPROB_TOLERANCE = 0.02
PREFIXES = [f"{word} " * 20 for word in ("red", "green", "blue", "grey")]
SCORED = [f"{prefix}{word * 8} is" for prefix in PREFIXES for word in ("one", "two", "six")]


def _scoring(model: str, prompt: str) -> Json:
    return {"model": model, "prompt": prompt, "max_tokens": 1, "logprobs": 5}


def _top_logprob(reply: httpx.Response) -> float:
    return max(reply.json()["choices"][0]["logprobs"]["top_logprobs"][0].values())


def cold_logprobs(http: httpx.Client, model: str) -> dict[str, float]:
    """Return the top logprob after each scored prompt, computed in deterministic mode as the reference."""
    cold = {"deterministic": True, "ignore_eos": True}
    return {
        one: _top_logprob(http.post("/v1/completions", json=_scoring(model, one) | cold)) for one in SCORED
    }


class Client:
    """Sends random requests, one at a time, and counts their outcomes and faults."""

    def __init__(
        self,
        url: str,
        rng: random.Random,
        schedule: FaultSchedule,
        logprobs: dict[tuple[str, int], dict[str, float]],
    ) -> None:
        self._http = httpx.AsyncClient(base_url=url, timeout=None, trust_env=False, verify=False)
        self._rng, self._schedule, self._logprobs = rng, schedule, logprobs
        self.outcomes: Counter[str] = Counter()
        self.faults: list[str] = []
        self.longest_seconds = 0.0

    async def run(self) -> None:
        async with self._http:
            while (sent_at := time.monotonic()) < self._schedule.end:
                (act,) = self._rng.choices(
                    [self._ask, self._score, self._cancel, self._abandon], [14, 3, 2, 1]
                )
                model = self._schedule.model(self._rng)
                try:
                    outcome = await asyncio.wait_for(act(model), LOST_SECONDS)
                except TimeoutError:
                    outcome = self._fault("A request was never answered.")
                except httpx.HTTPError as error:
                    outcome = self._schedule.excuse(model, sent_at, None) or self._fault(
                        f"A request was lost: {error!r}"
                    )
                except _NoAnswerError as error:
                    excuse = self._schedule.excuse(model, sent_at, str(error))
                    outcome = excuse or self._fault(f"No answer: {str(error)[-300:]}")
                self.outcomes[outcome] += 1
                self.longest_seconds = max(self.longest_seconds, time.monotonic() - sent_at)
                await asyncio.sleep(self._rng.random())

    def _fault(self, words: str) -> str:
        self.faults.append(words)
        return "faulty"

    def _request(self, model: str, pattern: str, *, stream: bool) -> tuple[Api, Json]:
        rng = self._rng
        api, prompt = rng.choice(APIS), rng.choice(PREFIXES) + rng.randbytes(rng.randint(1, 60)).hex()
        options: Json = {"options": {"regex": pattern}} if api.nests_options else {"regex": pattern}
        return api, api.body(prompt) | options | {"model": model, "stream": stream}

    async def _ask(self, model: str) -> str:
        """Ask for a reply that holds a random mark, and check that it does."""
        mark, stream = self._rng.randbytes(4).hex(), self._rng.random() < 0.6
        pattern = f"{mark}[g-z]{{{self._rng.randint(1, 40)}}}{mark}"
        api, body = self._request(model, pattern, stream=stream)
        reply = await self._http.post(api.route(stream=stream), json=body)
        if reply.is_error or '"error":{' in reply.text or '"error":"' in reply.text:
            raise _NoAnswerError(reply.text)
        if (text := api.text(reply.text, streamed=stream)) is None:
            raise _NoAnswerError(reply.text)
        if re.fullmatch(pattern, text):
            return "answered"
        return self._fault(f"{api.path} gave {text[:60]!r} for {pattern}.")

    async def _score(self, model: str) -> str:
        """Check a prompt's top logprob against a cold run of the weights that are in place."""
        prompt, sent_at = self._rng.choice(SCORED), time.monotonic()
        reply = await self._http.post("/v1/completions", json=_scoring(model, prompt) | {"ignore_eos": True})
        if reply.is_error:
            raise _NoAnswerError(reply.text)
        cold = (
            self._logprobs[model, version][prompt]
            for version in self._schedule.versions_since(model, sent_at)
        )
        if any(abs(_top_logprob(reply) - one) < LOGPROB_TOLERANCE for one in cold):
            return "answered"
        return self._fault(f"{model} scored a prompt otherwise than when it was cold.")

    async def _cancel(self, model: str) -> str:
        """Disconnect in the middle of a streamed reply."""
        api, body = self._request(model, "[g-z]{150}", stream=True)
        async with self._http.stream("POST", api.route(stream=True), json=body) as reply:
            if reply.is_error:
                raise _NoAnswerError((await reply.aread()).decode())
            chunks = self._rng.randint(1, 6)
            async for _ in reply.aiter_raw():
                if not (chunks := chunks - 1):
                    break
        return "cancelled"

    async def _abandon(self, model: str) -> str:
        """Disconnect while waiting for a reply that is not streamed."""
        api, body = self._request(model, "[g-z]{150}", stream=False)
        with suppress(httpx.TimeoutException):
            await self._http.post(api.path, json=body, timeout=self._rng.uniform(0.01, 0.3))
        return "abandoned"


class _NoAnswerError(Exception):
    """The server sent an error or an incomplete reply, which is the message."""
