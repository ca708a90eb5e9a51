import pytest
from playwright.sync_api import expect

from corral.config.options import Options
from corral.server.routes.admin import OPEN_SETTINGS
from tests.webui.actions import button, field, last_reply, say, text_of

PHONE = {"viewport": {"width": 340, "height": 640}, "is_mobile": True, "has_touch": True}


def test_only_a_browser_gets_the_page(site):
    http = site.server.http
    assert http.get("/").text == "Ollama is running"
    page = http.get("/", headers={"Accept": "text/html"})
    assert "<title>Corral</title>" in page.text
    policy = page.headers["Content-Security-Policy"]
    assert "default-src 'none'" in policy
    assert "unsafe" not in policy


@pytest.mark.parametrize("path", ["%2e%2e/files.py", "chat", "", "none.js", "%00", "x" * 300])
def test_only_the_static_files_are_served(site, path):
    assert site.server.http.get(f"/page/{path}").status_code == 404


def test_the_forms_hold_what_is_declared(site):
    forms = site.server.http.get("/corral/forms").json()
    options, settings = (
        {field["name"]: field for group in forms[kind] for field in group["fields"]}
        for kind in ("options", "settings")
    )
    assert settings.keys() == OPEN_SETTINGS
    assert Options.model_fields.keys() - options.keys() == {"n", "echo", "logprobs", "prompt_logprobs"}
    assert [options["top_p"][key] for key in ("type", "default", "min", "max")] == ["number", 0.95, 0, 1]
    assert settings["rope_scaling"]["choices"] == ["none", "linear", "yarn"]


def test_a_key_is_asked_for_when_needed_and_kept(visit, site):
    def enter(key):
        page.get_by_role("dialog").get_by_label("Key", exact=True).fill(key)
        page.keyboard.press("Enter")

    page = visit("models", key=None)
    advice = "This server needs an API key. Whoever runs the server can give you one."
    expect(page.get_by_role("dialog").locator("p")).to_have_text(advice)
    button(page, "Cancel").click()
    expect(page.get_by_role("heading", name="This server needs a key")).to_be_visible()
    expect(page.locator("main p")).to_have_text(advice)
    button(page, "Try again").click()
    with page.expect_response(
        lambda response: response.request.headers.get("authorization") == "Bearer wrong"
    ):
        enter("wrong")
    enter(site.keys["guest"])
    expect(page.get_by_role("list", name="Models")).to_be_visible()

    page.reload()
    field(page, "Model to pull").fill("no/such")
    button(page, "Pull").click()
    expect(page.get_by_role("dialog")).to_contain_text("admin")
    enter(site.keys["admin"])
    expect(page.get_by_role("alert")).to_contain_text("no/such")


def test_a_chat_needs_only_the_keyboard(visit):
    page = visit()
    expect(field(page, "Message")).to_be_focused()
    for key in ("H", "Shift+Enter", "i", "Enter"):
        page.keyboard.press(key)
    expect(text_of(last_reply(page))).to_have_text("Hello there.")
    assert page.locator(".bubble").text_content() == "H\ni"
    page.keyboard.press("Shift+Tab")
    expect(button(page, "Retry")).to_be_focused()


def test_the_theme_follows_the_system_until_switched(visit):
    def brightness():
        return int(page.evaluate("getComputedStyle(document.body).backgroundColor")[4:].split(",")[0])

    page = visit(color_scheme="dark")
    assert brightness() < 50
    button(page, "Switch between light and dark").click()
    page.reload()
    assert brightness() > 200


def test_a_phone_needs_no_sideways_scrolling(visit):
    def overflowing():
        places = page.locator("html, .scroller, .sheet, dialog")
        return places.evaluate_all("(all) => all.filter((one) => one.scrollWidth > one.clientWidth).length")

    page = visit(**PHONE)
    say(page, "Format " + "w" * 200)
    last_reply(page)
    assert not overflowing()
    button(page, "Conversations").tap()
    button(page, "New chat").tap()
    expect(button(page, "New chat")).to_be_hidden()
    for section, content in [("Activity", "Recent requests"), ("Models", "Models")]:
        page.get_by_role("link", name=section).tap()
        expect(page.get_by_role("list", name=content)).to_contain_text("scripted")
        assert not overflowing()


def test_a_lost_server_is_reported(visit):
    page = visit()
    expect(field(page, "Message")).to_be_visible()
    page.context.set_offline(True)
    say(page, "Hi")
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    page.context.set_offline(False)
    button(page, "Send").click()
    expect(text_of(last_reply(page))).to_have_text("Hello there.")


def test_the_page_waits_for_a_server_that_is_starting(visit):
    page = visit()
    page.route("**/corral/catalog", lambda route: route.fulfill(status=503))
    page.reload()
    expect(page.get_by_role("heading", name="Corral is starting")).to_be_visible()
    page.unroute("**/corral/catalog")
    expect(field(page, "Message")).to_be_visible()
