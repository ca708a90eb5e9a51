import re
from itertools import islice

from playwright.sync_api import expect

ENDLESS = {"prompt": "Go", "max_tokens": 3000, "ignore_eos": True, "n": 64, "stream": True}


def test_a_slow_turn_is_explained(visit, site):
    def complete(prompt):
        headers = {"Authorization": f"Bearer {site.keys['writer']}"}
        body = {"prompt": prompt, "max_tokens": 3}
        return site.server.http.post("/v1/completions", json=body, headers=headers).json()["usage"]

    page = visit("activity", key="writer")
    expect(page.get_by_text("No requests yet")).to_be_visible()
    opening, rest = "A long story. " * 10, " And so on." * 10
    complete(f"{opening}It is 09:15.{rest}")
    usage = complete(f"{opening}It is 09:26.{rest}")

    rows = page.get_by_role("list", name="Recent requests").locator("> li")
    expect(rows).to_have_count(2)
    reused = usage["prompt_tokens_details"]["cached_tokens"]
    expect(rows.first.locator(".legend")).to_contain_text(
        f"{reused} reused{usage['prompt_tokens'] - reused} computed"
    )
    expect(rows.first).to_contain_text(f"left the cache at token {reused}.")
    expect(rows.first.locator("del")).to_have_text(re.compile(r"^15\."))
    expect(rows.first.locator("ins")).to_have_text(re.compile(r"^26\."))
    for title in ("KV cache", "Prompt speed"):
        expect(page.get_by_role("img", name=re.compile(f"^{title}: at most [1-9]"))).to_be_visible()


def test_a_request_that_is_cancelled_in_a_long_step_gets_its_stages_afterwards(visit, site):
    page = visit("activity")
    with site.server.http.stream("POST", "/v1/completions", json=ENDLESS | {"model": "eyes"}) as reply:
        row = page.get_by_role("listitem").filter(has_text=reply.headers["x-request-id"])
        lines = reply.iter_lines()
        assert len(list(islice(lines, 200))) == 200  # A reply of a token or two has no speed.
        with site.suspended("eyes"):
            reply.close()
            expect(row).to_contain_text("cancelled")
    expect(row).to_contain_text(re.compile(r"prompt \d.* · reply \d.*\stokens/s"))


def test_an_embedding_has_stages_and_a_refused_estimate_is_no_failure(visit, site):
    http = site.server.http
    estimate = http.post("/corral/estimate", json={"model": "eyes", "settings": {"context": -5}})
    assert estimate.status_code == 400
    http.post("/corral/load", json={"model": "eyes", "settings": {"embeddings": True}}).raise_for_status()
    embedding = http.post("/v1/embeddings", json={"model": "eyes", "input": ["One text", "and another"]})
    http.post("/corral/unload", json={"model": "eyes"}).raise_for_status()

    rows = visit("activity").get_by_role("list", name="Recent requests")
    row = rows.get_by_role("listitem").filter(has_text=embedding.headers["x-request-id"])
    expect(row).to_contain_text(f"{embedding.json()['usage']['prompt_tokens']} computed")
    expect(row).to_contain_text(re.compile(r"prompt \d.*\stokens/s"))
    expect(rows).not_to_contain_text(estimate.headers["x-request-id"])
