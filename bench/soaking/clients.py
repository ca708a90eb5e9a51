"""A client that can tell its own reply from any other's.

A reply that went to the wrong client lacks the mark that the request dictated. One that was computed on another's
cache has other scores than a cold run.
"""

import asyncio
import random
import re
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field

import httpx

from bench.soaking.apis import DIALECTS, Dialect, Json

LOST_SECONDS = 240
# Steps of different sizes round differently.
SCORE_TOLERANCE = 0.02
OPENINGS = [f"{word} " * 20 for word in ("red", "green", "blue", "grey")]
SCORED = [f"{opening}{word * 8} is" for opening in OPENINGS for word in ("one", "two", "six")]


@dataclass
class Weather:
    models: list[str]
    calm_from: float
    end: float
    kills: list[tuple[str, float]] = field(default_factory=list)

    def model(self, rng: random.Random) -> str:
        """The last has no seat of its own, so asking for it forces a swap."""
        swaps = time.monotonic() < self.calm_from and rng.random() < 0.002
        return self.models[-1] if swaps else rng.choice(self.models[:-1])

    def excuses(self, model: str, sent_at: float, reply: str) -> bool:
        """A request may be sent after a kill and before the server can know of it."""
        return "ended (Killed" in reply and any(name == model and at > sent_at - 5 for name, at in self.kills)


def _scoring(model: str, prompt: str) -> Json:
    return {"model": model, "prompt": prompt, "max_tokens": 1, "logprobs": 5}


def _best_score(reply: httpx.Response) -> float:
    return max(reply.json()["choices"][0]["logprobs"]["top_logprobs"][0].values())


def cold_scores(http: httpx.Client, model: str) -> dict[str, float]:
    cold = {"deterministic": True, "ignore_eos": True}
    return {
        one: _best_score(http.post("/v1/completions", json=_scoring(model, one) | cold)) for one in SCORED
    }


class Client:
    def __init__(
        self, url: str, rng: random.Random, weather: Weather, scores: dict[str, dict[str, float]]
    ) -> None:
        self._http = httpx.AsyncClient(base_url=url, timeout=None, trust_env=False, verify=False)
        self._rng, self._weather, self._scores = rng, weather, scores
        self.outcomes: Counter[str] = Counter()
        self.faults: list[str] = []
        self.longest_seconds = 0.0

    async def run(self) -> None:
        async with self._http:
            while (sent_at := time.monotonic()) < self._weather.end:
                (act,) = self._rng.choices(
                    [self._ask, self._score, self._cancel, self._abandon], [14, 3, 2, 1]
                )
                model = self._weather.model(self._rng)
                try:
                    outcome = await asyncio.wait_for(act(model), LOST_SECONDS)
                except (TimeoutError, httpx.HTTPError) as error:
                    outcome = self._fault(f"A request was lost: {error!r}")
                except _NoAnswerError as error:
                    is_excused = self._weather.excuses(model, sent_at, str(error))
                    outcome = "killed" if is_excused else self._fault(f"No answer: {str(error)[-300:]}")
                self.outcomes[outcome] += 1
                self.longest_seconds = max(self.longest_seconds, time.monotonic() - sent_at)
                await asyncio.sleep(self._rng.random())

    def _fault(self, words: str) -> str:
        self.faults.append(words)
        return "faulty"

    def _request(self, model: str, pattern: str, *, stream: bool) -> tuple[Dialect, Json]:
        rng = self._rng
        dialect, prompt = rng.choice(DIALECTS), rng.choice(OPENINGS) + rng.randbytes(rng.randint(1, 60)).hex()
        options: Json = {"options": {"regex": pattern}} if dialect.nests_options else {"regex": pattern}
        return dialect, dialect.body(prompt) | options | {"model": model, "stream": stream}

    async def _ask(self, model: str) -> str:
        mark, stream = self._rng.randbytes(4).hex(), self._rng.random() < 0.6
        pattern = f"{mark}[g-z]{{{self._rng.randint(1, 40)}}}{mark}"
        dialect, body = self._request(model, pattern, stream=stream)
        reply = await self._http.post(dialect.route(stream=stream), json=body)
        if reply.is_error or '"error":{' in reply.text or '"error":"' in reply.text:
            raise _NoAnswerError(reply.text)
        if (text := dialect.text(reply.text, streamed=stream)) is None:
            raise _NoAnswerError(reply.text)
        if re.fullmatch(pattern, text):
            return "answered"
        return self._fault(f"{dialect.path} gave {text[:60]!r} for {pattern}.")

    async def _score(self, model: str) -> str:
        prompt = self._rng.choice(SCORED)
        reply = await self._http.post("/v1/completions", json=_scoring(model, prompt) | {"ignore_eos": True})
        if reply.is_error:
            raise _NoAnswerError(reply.text)
        if abs(_best_score(reply) - self._scores[model][prompt]) < SCORE_TOLERANCE:
            return "answered"
        return self._fault(f"{model} scored a prompt otherwise than when it was cold.")

    async def _cancel(self, model: str) -> str:
        """Leaves in the middle of a stream."""
        dialect, body = self._request(model, "[g-z]{150}", stream=True)
        async with self._http.stream("POST", dialect.route(stream=True), json=body) as reply:
            if reply.is_error:
                raise _NoAnswerError((await reply.aread()).decode())
            chunks = self._rng.randint(1, 6)
            async for _ in reply.aiter_raw():
                if not (chunks := chunks - 1):
                    break
        return "cancelled"

    async def _abandon(self, model: str) -> str:
        """Leaves while it waits for a whole reply."""
        dialect, body = self._request(model, "[g-z]{150}", stream=False)
        with suppress(httpx.TimeoutException):
            await self._http.post(dialect.path, json=body, timeout=self._rng.uniform(0.01, 0.3))
        return "abandoned"


class _NoAnswerError(Exception):
    """It holds what came instead."""
