import itertools

from corral.core.stats import ModelCounters
from corral.server.observability.timeline import Throughput
from tests.observability.asking import ENDLESS, activity, complete, row_of
from tests.processes import eventually


def test_a_row_says_where_the_prompt_left_the_cache(server, keys):
    first = complete(server, "You act at 10:41 today. Hi.", keys["eve"])
    assert row_of(server, first)["departure"] is None
    second = complete(server, "You act at 10:57 today. Hi.", keys["eve"])
    row = row_of(server, second, keys["eve"])
    assert row["departure"] == {
        "token": 15,
        "before": "<s>You act at 10:",
        "cached": row["departure"]["cached"],
        "sent": "57 today. Hi.",
    }
    assert row["departure"]["cached"].startswith("41 today. Hi.")
    usage = second.json()["usage"]
    assert (row["prompt_tokens"], row["cached_tokens"]) == (usage["prompt_tokens"], 15)
    assert (row["model"], row["route"], row["outcome"]) == ("dense", "/v1/completions", "ok")


def test_a_prompt_that_repeats_or_only_adds_has_no_departure(server):
    for prompt in ("Once upon a tide", "Once upon a time"):
        complete(server, prompt, max_tokens=1)
    for prompt in ("Once upon a time", "Once upon", "Once upon a time, a fox"):
        assert row_of(server, complete(server, prompt, max_tokens=1))["departure"] is None


def test_forced_tokens_are_told(server):
    reply = complete(server, "Say:", regex="a long dictated text[ab]", max_tokens=40)
    assert row_of(server, reply)["forced_tokens"] > 10


def test_a_tenant_sees_its_own_requests_and_an_admin_all_without_their_text(server, keys):
    complete(server, "The secret is one", keys["ann"])
    reply = complete(server, "The secret is two", keys["ann"])
    refused = complete(server, "", keys["ann"], model="private-name")
    assert "private-name" in row_of(server, refused, keys["ann"])["error"]
    assert (row_of(server, refused)["outcome"], row_of(server, refused)["error"]) == ("failed", None)
    assert row_of(server, reply)["departure"].keys() == {"token"}
    assert activity(server, keys["bob"])["requests"] == []
    assert row_of(server, complete(server, "The secret is", keys["bob"]), keys["bob"])["departure"] is None


def test_a_shared_cache_shows_no_text(candid):
    complete(candid, "Shared with one")
    assert row_of(candid, complete(candid, "Shared with two"))["departure"].keys() == {"token"}


def test_the_timeline_follows_a_reply_that_is_then_cancelled(server):
    def last():
        return activity(server)["samples"][-1]

    with server.http.stream("POST", "/v1/completions", json={"prompt": "Go", **ENDLESS}) as reply:
        busy = ("reply_tokens_per_second", "running", "pool_active_tokens")
        assert eventually(lambda: all(map(last().get, busy)))
    assert row_of(server, reply)["outcome"] == "cancelled"
    assert eventually(lambda: not any(map(last().get, busy)))
    assert 0 < last()["pool_cached_tokens"] <= last()["pool_tokens"]
    times = [sample["at"] for sample in activity(server)["samples"]]
    assert {later - earlier for earlier, later in itertools.pairwise(times)} == {1}


def test_the_tokens_of_a_long_step_are_spread_over_its_seconds():
    throughput = Throughput()
    throughput.count({"slow": ModelCounters(prompt_tokens=256, busy_seconds=8)}, now=1008.5)
    assert throughput.prompt_tokens == {1001: 16, **dict.fromkeys(range(1002, 1009), 32), 1009: 16}
    throughput.count({"slow": ModelCounters(prompt_tokens=256, busy_seconds=8)}, now=1009)
    throughput.count({"slow": ModelCounters(prompt_tokens=304, busy_seconds=9.5)}, now=1010)
    assert (throughput.prompt_tokens[1009], throughput.prompt_tokens[1010]) == (32, 32)


def test_replicas_that_step_at_once_add_their_speeds():
    throughput = Throughput()
    for second in (1, 2, 3):
        throughput.count(
            {"m": ModelCounters(reply_tokens=40 * second, busy_seconds=2 * second)}, 1000 + second
        )
    assert (throughput.reply_tokens[1002], throughput.reply_tokens[1003]) == (40, 40)


def test_a_worker_reports_how_long_its_steps_took(server):
    complete(server, "Count")
    assert eventually(
        lambda: server.http.get("/corral/models").json()["models"][0]["pulse"]["busy_seconds"] > 0
    )
