from playwright.sync_api import expect

from tests import tiny
from tests.webui.actions import button, field


def row(page, name):
    return page.get_by_role("listitem", name=name, exact=True)


def test_a_model_is_pulled_estimated_loaded_and_unloaded(visit, hub):
    (hub.root / "some/tiny").mkdir(parents=True)
    file = tiny.write(hub.root / "some/tiny/tiny-F32.gguf")
    page = visit("models")
    hub.go_on.clear()
    hub.cut_at, hub.cut_once = 100_000, True
    field(page, "Model to pull").fill("some/tiny")
    button(page, "Pull").click()
    expect(page.locator(".pull progress")).to_have_attribute("max", str(file.stat().st_size))
    hub.go_on.set()
    expect(page.get_by_role("status")).to_have_text("some/tiny is ready.")

    model = row(page, "some/tiny")
    button(model, "Load…").click()
    dialog = page.get_by_role("dialog")
    field(dialog, "context").fill("256")
    field(dialog, "kv_tokens").fill("128")
    expect(dialog.get_by_role("alert")).to_contain_text("lower the context or raise kv_tokens")
    field(dialog, "kv_tokens").fill("1024")
    expect(dialog.locator(".estimate")).to_contain_text("context 256 · KV cache 1,024")
    expect(model.locator(".state")).to_be_empty()

    button(dialog, "Load").click()
    expect(model.locator(".state")).to_have_text("loaded")
    expect(model).to_contain_text("context 256 · KV cache 1,024")
    button(model, "Unload").click()
    expect(model.locator(".state")).to_be_empty()


def test_what_cannot_be_had_says_why(visit):
    page = visit("models")
    expect(row(page, "broken")).to_contain_text("is an HTML page")
    expect(button(row(page, "broken"), "Load…")).to_have_count(0)
    field(page, "Model to pull").fill("no/such")
    button(page, "Pull").click()
    expect(page.get_by_role("alert")).to_contain_text("no/such")
