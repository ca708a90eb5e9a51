import re

from playwright.sync_api import expect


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
