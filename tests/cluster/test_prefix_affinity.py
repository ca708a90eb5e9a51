import random
from collections import Counter

import pytest

from corral.cluster.prefix_affinity import PrefixAffinity, prefix_hashes
from corral.config.chat import ChatOptions
from corral.config.options import Options
from corral.core.requests import Chat, Embed, Generate, Infill, MultimodalPrompt

SYSTEM = {"role": "system", "content": "Be brief. " * 200}
IDLE = dict.fromkeys("abc", 0)


def hashes_of(prompt, tenant=""):
    return prefix_hashes(Generate([prompt], Options(), tenant=tenant))


def talk(*texts, opening=()):
    turns = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    return Chat([*opening, *turns])


@pytest.mark.parametrize(
    "grown",
    [
        lambda text: text,
        lambda text: [*text.encode()],
        lambda text: MultimodalPrompt([{"image": b"png"}, text]),
        lambda text: Infill(text, "", [("a.py", "pass")]),
        lambda text: talk(text, opening=[SYSTEM]),
    ],
)
def test_prompts_that_only_end_differently_share_all_but_their_last_hashes(grown):
    one, other = hashes_of(grown("é" * 5000 + "a")), hashes_of(grown("é" * 5000 + "b" * 70_000))
    assert len(one) > 20
    assert one[:-1] == other[: len(one) - 1]
    assert one[-1] != other[-1]
    assert len(other) < 60


def test_a_short_conversation_has_a_hashes_but_a_short_system_prompt_is_none():
    brief = [{"role": "system", "content": "Be brief."}]
    first = hashes_of(talk("Hi", opening=brief))
    assert first == hashes_of(talk("Hi", "Hello", "More", opening=brief))[:1]
    assert not {*first} & {*hashes_of(talk("Ho", opening=brief))}


def test_other_tenants_and_other_tools_share_no_mark():
    chat = talk("Hi", opening=[SYSTEM])
    tools = ChatOptions.from_keywords({"tools": [{"type": "function", "function": {"name": "look"}}]})
    assert not {*hashes_of(chat, "ann")} & {*hashes_of(chat, "bob")}
    assert not {*hashes_of(chat)} & {*hashes_of(Chat(chat.messages, tools))}


def test_requests_with_no_prefix_take_turns():
    affinity = PrefixAffinity()
    assert [affinity.choose(prefix_hashes(Embed(["a"])), IDLE) for _ in range(6)] == [*"abcabc"]


def test_an_overloaded_replica_gives_way_to_the_one_that_holds_most():
    affinity, long = PrefixAffinity(), hashes_of(talk("Hi", "Hello", "More", opening=[SYSTEM]))
    affinity.choose(long, {"a": 0})
    affinity.choose(hashes_of(talk("Other", opening=[SYSTEM])), {"c": 0})
    assert affinity.choose(long, {"a": 4, "b": 1, "c": 2}) == "a"
    assert affinity.choose(long, {"a": 5, "b": 1, "c": 2}) == "c"


def test_a_hashes_is_forgotten_from_its_end_or_with_its_replica():
    affinity = PrefixAffinity(hashes_per_replica=4)
    affinity.choose([b"1", b"2", b"3"], {"a": 0})
    affinity.choose([b"1", b"2"], {"b": 0})
    affinity.choose([b"x", b"y", b"z"], {"a": 0})
    assert affinity.choose([b"1", b"2", b"3"], {"a": 0, "b": 1}) == "b"
    affinity.keep_only({"a"})
    assert affinity.choose([b"1", b"2", b"3"], {"a": 1, "b": 0}) == "a"


@pytest.mark.parametrize(("seed", "replicas"), [(0, 2), (1, 5), (2, 20), (3, 40)])
def test_under_random_traffic_conversations_return_and_no_replica_is_left_out(seed, replicas):
    """All share one system prompt, which must not draw them to one replica."""
    draw, affinity = random.Random(seed), PrefixAffinity()
    opening = hashes_of(talk(opening=[SYSTEM]))
    hashes = [[*opening] for _ in range(16 * replicas)]
    loads, served = dict.fromkeys(range(replicas), 0), Counter()
    resting, running, last, returns = [*range(len(hashes))], [], {}, []
    for _ in range(5 * len(hashes)):
        if len(running) == 8 * replicas:
            resting.append(ended := running.pop(draw.randrange(len(running))))
            loads[last[ended]] -= 1
        running.append(one := resting.pop(draw.randrange(len(resting))))
        hashes[one].append(draw.randbytes(8))
        chosen, most = affinity.choose(hashes[one], loads), 2 * min(loads.values()) + 2
        assert loads[chosen] <= most
        if one in last:
            assert chosen == last[one] or loads[last[one]] > most
            returns.append(chosen == last[one])
        last[one] = chosen
        loads[chosen] += 1
        served[chosen] += 1
    assert sum(returns) > 0.8 * len(returns)
    assert min(served[replica] for replica in loads) > 0.5 * served.total() / replicas
