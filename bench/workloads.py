"""The workloads of `bench.race`. Each returns a figure for which lower is better.

A workload's docstring is printed as the "Figure" cell of the results table, so it starts with the unit.
"""

import inspect
import json
import random
import shlex
import statistics
import textwrap
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pydoc_data.topics import topics
from typing import Any

from bench.server import SAMPLED, Reply, Server, system, user

WORDS = " ".join(topics[name] for name in sorted(topics)).split()


def prose(rng: random.Random, words: int) -> str:
    """Return a random run of words from Python's own documentation."""
    start = rng.randrange(len(WORDS) - words)
    return " ".join(WORDS[start : start + words])


def wall_seconds(work: Callable[[Any], object], items: Iterable[Any], clients: int) -> float:
    """Time `work` on all the items, with `clients` of them running at once."""
    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as executor:
        list(executor.map(work, items))
    return time.perf_counter() - start


def solo(server: Server, rng: random.Random) -> float:
    """ms per token, one sampled story"""
    ask = [user("Write a long story about a lighthouse keeper.")]
    reply = server.chat(ask, max_tokens=192, seed=rng.randrange(9999), **SAMPLED)
    return 1000 * reply.seconds_per_token


def deep(server: Server, rng: random.Random) -> float:
    """ms per token, after a 1,800-word prompt"""
    return 1000 * server.chat([user(prose(rng, 1800))], max_tokens=64, seed=1, **SAMPLED).seconds_per_token


def cold(server: Server, rng: random.Random) -> float:
    """s to the first token of a new 1,000-word prompt"""
    return server.chat([user(prose(rng, 1000))], max_tokens=4, **SAMPLED).first_token_seconds


def crowd(server: Server, rng: random.Random) -> float:
    """s for 8 unrelated short chats at once"""
    asks = [[user(prose(rng, 25))] for _ in range(8)]
    return wall_seconds(lambda ask: server.chat(ask, max_tokens=64, seed=1, **SAMPLED), asks, 8)


def ask_about_document(
    server: Server, rng: random.Random, *, questions: int, document_words: int, max_tokens: int
) -> float:
    """Return the seconds that questions about one document take, all asked at once."""
    document = system(prose(rng, document_words))
    asks = [[document, user(f"Explain: {prose(rng, 12)}")] for _ in range(questions)]
    return wall_seconds(
        lambda ask: server.chat(ask, max_tokens=max_tokens, seed=1, **SAMPLED), asks, questions
    )


def run_agents(
    server: Server, rules: str, tool_results: list[list[str]], *, at_once: int, max_tokens: int
) -> float:
    """Return the seconds that agents take under one system prompt. Each has a turn for each of its tool results."""

    def converse(results: list[str]) -> None:
        history = [system(rules)]
        for result in results:
            history.append(user(result))
            reply = server.chat(history, max_tokens=max_tokens, seed=1, **SAMPLED)
            history.append({"role": "assistant", "content": reply.text})

    return wall_seconds(converse, tool_results, at_once)


def team(server: Server, rng: random.Random) -> float:
    """s for 8 questions at once about one 1,000-word document"""
    return ask_about_document(server, rng, questions=8, document_words=1000, max_tokens=24)


def agents(server: Server, rng: random.Random) -> float:
    """s for 6 agents of 3 turns, 3 at a time, under one 800-word system prompt"""
    rules, results = prose(rng, 800), [[prose(rng, 40) for _ in range(3)] for _ in range(6)]
    return run_agents(server, rules, results, at_once=3, max_tokens=16)


def extract(server: Server, rng: random.Random) -> float:
    """s for 6 records under a JSON schema, one at a time"""
    properties = {
        "main_topic_category": {"enum": ["control flow", "data model", "expressions", "other"]},
        "mentions_exceptions": {"type": "boolean"},
        "contains_code_example": {"type": "boolean"},
        "intended_audience_level": {"enum": ["beginner", "intermediate", "advanced"]},
        "difficulty_from_one_to_five": {"type": "integer", "minimum": 1, "maximum": 5},
        "needs_editorial_review": {"type": "boolean"},
    }
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    schema["additionalProperties"] = False
    form = {"type": "json_schema", "json_schema": {"name": "record", "schema": schema}}

    def classify(text: str) -> None:
        ask = [system("Classify the passage. Answer in JSON."), user(text)]
        reply = server.chat(ask, max_tokens=256, temperature=0, response_format=form)
        if list(json.loads(reply.text)) != list(properties):
            raise RuntimeError(f"not the schema: {reply.text}")

    return wall_seconds(classify, [prose(rng, 30) for _ in range(6)], 1)


def edit(server: Server, rng: random.Random) -> float:
    """ms per token, rewriting 3 functions of the standard library"""
    functions = [textwrap.shorten, textwrap.indent, textwrap.fill, statistics.median, statistics.mean]
    functions += [statistics.median_low, statistics.median_high, shlex.quote, inspect.getdoc]
    replies = []
    for function in rng.sample(functions, 3):
        task = f"Rename the function to {function.__name__}_v2 and print the whole code again."
        ask = [user(f"```python\n{inspect.getsource(function)}```\n{task}")]
        replies.append(server.chat(ask, max_tokens=128, temperature=0))
    seconds = sum(reply.arrivals[-1] - reply.arrivals[0] for reply in replies)
    return 1000 * seconds / sum(reply.tokens - 1 for reply in replies)


def prompt_beside_a_stream(server: Server, rng: random.Random) -> tuple[Reply, Reply]:
    """Send a long prompt while another reply streams, and return both replies, the streamed one first."""
    story = Reply(time.perf_counter())
    with ThreadPoolExecutor(1) as executor:
        ask = [user("Write a long story about a baker.")]
        stream = executor.submit(server.chat, ask, story, max_tokens=128, seed=1, **SAMPLED)
        while len(story.arrivals) < 4 and not stream.done():
            time.sleep(0.01)
        long = server.chat([user(prose(rng, 1000))], max_tokens=1, **SAMPLED)
        stream.result()
    return story, long


def stall(server: Server, rng: random.Random) -> float:
    """s of the longest gap between tokens in a stream while a 1,000-word prompt arrives"""
    story, _ = prompt_beside_a_stream(server, rng)
    return max(b - a for a, b in pairwise(story.arrivals))


def beside(server: Server, rng: random.Random) -> float:
    """that prompt's time beside the stream, over its time alone"""
    state = rng.getstate()
    alone = cold(server, rng)
    server.restart(keep_cache=False)
    rng.setstate(state)
    return prompt_beside_a_stream(server, rng)[1].first_token_seconds / alone


def restart(server: Server, rng: random.Random) -> float:
    """s to the first token of a 1,000-word chat's next turn, after a restart"""
    history = [user(prose(rng, 1000))]
    reply = server.chat(history, max_tokens=8, seed=1, **SAMPLED)
    server.restart(keep_cache=True)
    history += [{"role": "assistant", "content": reply.text}, user("Go on.")]
    return server.chat(history, max_tokens=4, seed=1, **SAMPLED).first_token_seconds


def embed(server: Server, rng: random.Random) -> float:
    """s for 1,000 short texts, 50 to a request"""
    return wall_seconds(server.embed, [[prose(rng, 12) for _ in range(50)] for _ in range(20)], 1)


def queries(server: Server, rng: random.Random) -> float:
    """s for 1,000 short texts, one to a request"""
    return wall_seconds(server.embed, [[prose(rng, 12)] for _ in range(1000)], 1)


def memory(server: Server, rng: random.Random) -> float:
    """MB resident in all its processes, after a 1,000-word prompt"""
    cold(server, rng)
    return server.resident_bytes() / 1e6


CHAT = (solo, deep, cold, crowd, team, agents, extract, edit, stall, beside, restart, memory)
EMBEDDING = (embed, queries)
WORKLOADS = {workload.__name__: workload for workload in (*CHAT, *EMBEDDING)}
