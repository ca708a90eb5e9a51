"""Finding, pulling and removing models, also with a hub that fails or hangs."""

import os
import subprocess

import pytest
from playwright.sync_api import expect

from tests.processes import eventually
from tests.serving import CORRAL
from tests.webui.actions import button, field
from tests.webui.models_site import PHONE, models_site, row


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("pulls")


@pytest.fixture(scope="module")
def site(home, hub):
    with models_site(home, hub, "mine", "deleted") as site:
        yield site


@pytest.fixture
def publish(site, home, hub):
    """A function that puts a repository on the hub. Afterwards the hub behaves again."""
    sizes = {"m-Q4_K_M.gguf": 0.002, "m-Q8_0.gguf": 0.004, "m-F16.gguf": 9000}
    yield lambda name: hub.add(name, sizes, (home / "tiny.gguf").read_bytes(), downloads=1200)
    hub.cut_at, hub.refusal, hub.failures = None, None, {}
    hub.go_on.set()
    hub.awake.set()


def pull(page, name):
    field(page, "Model to pull").fill(name)
    page.keyboard.press("Enter")
    return download(page, name)


def download(page, name):
    return page.get_by_role("listitem", name=f"Download of {name}", exact=True)


def stall(hub):
    """Make the next download hang after 100 kB, until `hub.go_on` is set."""
    hub.go_on.clear()
    hub.cut_at, hub.cut_once = 100_000, True


def listed(site):
    return [model["id"] for model in site.server.http.get("/v1/models").json()["data"]]


def test_a_model_is_found_and_pulled_in_the_quant_that_is_chosen(visit, publish):
    publish("some/Found-8B-GGUF")
    page = visit("models", **PHONE)
    pull(page, "nothing 3b")
    expect(page.locator(".pull")).to_contain_text("No GGUF repository has “nothing 3b”")
    pull(page, "found:8b")
    result = page.get_by_role("listitem", name="some/Found-8B-GGUF", exact=True)
    expect(result).to_contain_text("1.2K downloads")
    expect(field(result, "Quant")).to_have_value("Q4_K_M")
    expect(result).to_contain_text("too large for this machine")
    assert page.locator(".models").evaluate("(sheet) => sheet.scrollWidth <= sheet.clientWidth")
    field(result, "Quant").select_option("Q8_0")
    button(result, "Pull").click()
    expect(download(page, "some/Found-8B-GGUF:Q8_0")).to_contain_text("is ready")
    expect(row(page, "some/Found-8B-GGUF:Q8_0")).to_be_visible()


def test_a_pull_survives_a_double_click_and_a_reload_and_another_browser_stops_and_resumes_it(
    visit, hub, publish
):
    publish(name := "some/slow")
    stall(hub)
    hub.downloads.clear()
    page = visit("models")
    field(page, "Model to pull").fill(name)
    button(page, "Pull").dblclick()
    expect(download(page, name)).to_contain_text("Downloading")
    page.reload()
    expect(download(page, name)).to_contain_text("Downloading")

    other = download(visit("models"), name)
    button(other, "Stop").dblclick()
    expect(download(page, name)).to_contain_text("Stopped at")
    hub.go_on.set()
    button(other, "Resume").dblclick()
    expect(download(page, name).get_by_role("status")).to_have_text(f"{name} is ready.")
    expect(row(page, name)).to_be_visible()
    assert [start for _, start in hub.downloads].count(0) == 1


def test_a_stopped_download_is_removed_even_while_its_hub_hangs(visit, hub, home, publish):
    publish(name := "some/unwanted")
    stall(hub)
    page = visit("models")
    stopped = pull(page, name)
    expect(stopped).to_contain_text("Downloading")
    button(stopped, "Stop").click()
    expect(stopped).to_contain_text("Stopped at")
    button(stopped, "Remove…").click()
    button(page.get_by_role("dialog"), "Remove").click()
    expect(stopped).to_be_hidden()
    hub.go_on.set()
    assert eventually(lambda: not list((home / "store/partial").glob("some-unwanted*")))


def test_a_model_is_removed_once_that_is_confirmed_unless_another_needs_it(visit, site, publish):
    publish(name := "some/spare")
    page = visit("models")
    dialog = page.get_by_role("dialog")
    pull(page, name)
    button(row(page, name), "Remove…").click()
    button(dialog, "Cancel").click()
    expect(button(row(page, "mine"), "Remove…")).to_have_count(0)
    site.server.http.post("/api/copy", json={"source": name, "destination": "twin"})
    site.server.http.post("/corral/load", json={"model": name})
    button(row(page, name), "Remove…").click()
    button(dialog, "Remove").click()
    expect(dialog.get_by_role("alert")).to_contain_text("twin would lose the weights")
    button(dialog, "Cancel").click()
    for model in ("twin", name):
        button(row(page, model), "Remove…").click()
        button(dialog, "Remove").click()
        expect(row(page, model)).to_be_hidden()
        assert model not in listed(site)
    expect(download(page, name)).to_be_hidden()


def test_a_loaded_model_that_is_removed_elsewhere_leaves_the_list_and_can_be_unloaded(
    visit, site, home, publish
):
    publish(name := "some/gone")
    page = visit("models")
    expect(pull(page, name)).to_contain_text("is ready")
    for model in (name, "deleted"):
        site.server.http.post("/corral/load", json={"model": model})
        expect(row(page, model)).to_contain_text("loaded")
    subprocess.run([*CORRAL, "rm", name], env=os.environ | {"CORRAL_HOME": str(home)}, check=True)
    (home / "models/deleted.gguf").unlink()
    removed = page.get_by_role("list", name="Removed but still loaded")
    for model in (name, "deleted"):
        expect(row(page, model)).to_be_hidden()
        assert model not in listed(site)
        button(removed.get_by_role("listitem", name=model), "Unload").click()
    expect(removed).to_be_hidden()
    assert "deleted" not in site.server.http.get("/corral/models").text


def test_a_hub_that_fails_says_why_and_can_be_tried_again(visit, hub, publish):
    publish(name := "some/gated")
    page = visit("models")
    missing = pull(page, "no/such")
    expect(missing.get_by_role("alert")).to_contain_text("no/such is not found")
    button(missing, "Dismiss").click()
    expect(missing).to_be_hidden()

    hub.refusal = (403, "GatedRepo")
    pull(page, "gated")
    expect(page.get_by_role("alert")).to_contain_text("refused the search with HTTP 403")
    expect(pull(page, name)).to_contain_text("accept its terms")
    hub.refusal = None
    button(download(page, name), "Try again").click()
    expect(row(page, name)).to_be_visible()


def test_a_hub_that_hangs_holds_up_nothing_else(visit, hub, publish):
    publish(name := "some/asleep")
    hub.awake.clear()
    page = visit("models")
    hanging = pull(page, name)
    pull(page, "asleep")
    button(row(page, "mine"), "Load…").click()
    button(page.get_by_role("dialog"), "Load").click()
    expect(row(page, "mine")).to_contain_text("loaded")
    expect(page.locator(".pull .outcome").get_by_role("alert")).to_contain_text("timed out")
    expect(hanging.get_by_role("alert")).to_contain_text("timed out")
    hub.awake.set()
    button(hanging, "Try again").click()
    expect(row(page, name)).to_be_visible()
