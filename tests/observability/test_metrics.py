import psutil

from tests.observability.asking import ENDLESS, complete, metrics
from tests.processes import eventually
from tests.serving import serving


def growth(before, after):
    return {name: value - before.get(name, 0) for name, value in after.items()}


def test_tokens_are_counted_as_the_replies_state_them(server):
    before = metrics(server)
    usages = [complete(server, "Count these tokens", max_tokens=9).json()["usage"] for _ in range(2)]
    complete(server, "No", model="absent")
    server.http.get("/made/up")
    # A scrape waits only briefly for the worker's own counts.
    assert eventually(lambda: growth(before, metrics(server))["corral_live_reply_tokens_total dense"] >= 18)
    grown = growth(before, metrics(server))
    reused = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    computed = sum(usage["prompt_tokens"] for usage in usages) - reused
    expected = {
        "corral_tokens_total reused dense": reused,
        "corral_tokens_total computed dense": computed,
        "corral_tokens_total generated dense": 18,
        "corral_live_prompt_tokens_total dense": computed,
        "corral_live_reply_tokens_total dense": 18,
        "corral_time_to_first_token_seconds_count dense": 2,
        "corral_time_between_tokens_seconds_count dense": 2,
        "corral_queue_seconds_count dense": 2,
        "corral_requests_total ok /v1/completions 200": 2,
        "corral_requests_total failed /v1/completions 404": 1,
        "corral_requests_total failed other 404": 1,
    }
    assert {name: grown[name] for name in expected} == expected
    assert not [name for name in grown if "absent" in name or "made" in name]


def test_a_request_with_no_room_counts_as_waiting(server):
    def queue():
        now = metrics(server)
        return now["corral_requests_running dense"], now["corral_requests_waiting dense"]

    body = {"prompt": "Go", **ENDLESS}
    with (
        server.http.stream("POST", "/v1/completions", json=body),
        server.http.stream("POST", "/v1/completions", json=body),
    ):
        assert eventually(lambda: queue() == (1, 1))
    assert eventually(lambda: queue() == (0, 0))


def test_a_crash_and_its_restart_are_counted(server):
    before = metrics(server)
    psutil.Process(server.http.get("/corral/models").json()["models"][0]["pid"]).kill()
    assert eventually(lambda: complete(server, "Again").is_success)
    grown = growth(before, metrics(server))
    names = ("model_loads", "worker_crashes", "worker_restarts")
    assert [grown[f"corral_{name}_total dense"] for name in names] == [1, 1, 1]


def test_embedded_tokens_are_counted_live(dense):
    with serving(dense, "--embeddings", "--threads", 1) as server:
        reply = server.http.post("/v1/embeddings", json={"input": ["One text", "and another"]})
        usage = reply.json()["usage"]
        assert eventually(
            lambda: metrics(server)["corral_live_prompt_tokens_total dense"] == usage["prompt_tokens"]
        )
