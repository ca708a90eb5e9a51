"""The Activity tab's charts, on a server that has computed nothing yet: a chart holds the last speed that it knows."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect

from tests.webui.models_site import models_site


@pytest.fixture
def site(tmp_path, hub):
    with models_site(tmp_path, hub, "slow") as site:
        yield site


def test_a_long_first_step_is_not_charted_as_zero(visit, site):
    page, http = visit("activity"), site.server.http
    speed = page.get_by_role("figure").filter(has_text="Prompt speed")
    http.post("/corral/load", json={"model": "slow"}).raise_for_status()
    with ThreadPoolExecutor() as client, site.suspended("slow"):
        client.submit(
            http.post, "/v1/completions", json={"model": "slow", "prompt": "Go on " * 9, "max_tokens": 1}
        )
        expect(speed).to_contain_text("measuring…")
    expect(speed.get_by_role("img")).to_have_accessible_name(re.compile("at most [1-9]"))
    expect(speed).not_to_contain_text("measuring…")
