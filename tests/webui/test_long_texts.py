"""Chats and stories that outgrow the window, or the model's context of 512 tokens."""

import pytest
from playwright.sync_api import expect

from tests.webui.actions import (
    button,
    converse,
    field,
    last_reply,
    messages,
    pace_replies,
    release,
    say,
    set_option,
    start_story,
)
from tests.webui.models_site import PHONE

DISTANCE_FROM_THE_END = "(box) => box.scrollHeight - box.scrollTop - box.clientHeight"
HEIGHT_OF_THE_TEXT = """(box) => {
    box.style.height = 0;
    const { scrollHeight } = box;
    box.style.height = "";
    return scrollHeight;
}"""


def test_a_long_chat_goes_on_and_shows_what_the_model_no_longer_sees(visit, site):
    page = visit()
    field(page, "Model").select_option("short")
    set_option(page, "System prompt", "Be brief.")
    converse(page, *(f"{number} {'#' * 80}" for number in range(5)))
    asked = say(page, "Leave")
    expect(messages(page).last).to_have_text("Goodbye.")
    last_reply(page)
    page.reload()
    expect(page.locator(".unseen + .boundary + article:not(.unseen)")).to_be_visible()
    expect(page.locator(".messages .warning")).to_have_count(0)

    def prompt_tokens(turns, *, truncate):
        body = {"model": "short", "messages": turns, "truncate": truncate}
        return site.server.http.post("/v1/chat/completions", json=body).json()["usage"]["prompt_tokens"]

    system, *turns = asked["messages"]
    seen = turns[page.locator(".unseen").count() :]
    assert prompt_tokens([system, *seen], truncate=False) == prompt_tokens([system, *turns], truncate=True)


@pytest.mark.parametrize(
    ("system", "message", "advice"),
    [
        ("", "#" * 600, "Shorten your message, or load the model with a longer context under Models."),
        ("", "# " * 100_000, "Shorten your message, or load the model"),
        ("#" * 600, "Hi", "Shorten your message or the system prompt"),
    ],
    ids=["message", "far too long to count", "system prompt"],
)
def test_a_message_that_cannot_fit_comes_back_and_the_chat_goes_on(visit, system, message, advice):
    page = visit()
    field(page, "Model").select_option("short")
    converse(page, "One")
    set_option(page, "System prompt", system)
    say(page, message)
    expect(page.get_by_role("alert")).to_contain_text(advice)
    page.reload()
    expect(field(page, "Message")).to_have_value(message)
    set_option(page, "System prompt", "")
    say(page, "Leave")
    expect(messages(page)).to_have_text(["One", "Hello there.", "Leave", "Goodbye."])
    expect(page.get_by_role("group", name="Versions")).to_have_count(0)


@pytest.mark.parametrize(
    ("option", "value", "advice"),
    [
        ("truncate", "off", "Turn on “Go on past the context” under Settings, or load the model"),
        ("max_context_length", "200", "Shorten your message, or raise “Context limit” under Settings."),
    ],
    ids=["truncate", "max_context_length"],
)
def test_a_setting_that_stops_a_long_chat_is_named(visit, option, value, advice):
    page = visit()
    field(page, "Model").select_option("short")
    converse(page, "#" * 300)
    set_option(page, option, value)
    say(page, "Leave" + "#" * 300)
    expect(page.get_by_role("alert")).to_contain_text(advice)
    set_option(page, option, "")
    button(page, "Send").click()
    expect(messages(page).last).to_have_text("Goodbye.")
    expect(page.get_by_role("alert")).to_have_count(0)


def test_a_refusal_leaves_send_in_view_above_a_phones_keyboard(visit):
    page = visit(**PHONE | {"viewport": {"width": 360, "height": 320}})
    field(page, "Model").select_option("short")
    say(page, "#" * 600)
    expect(page.get_by_role("alert")).to_be_in_viewport()
    expect(field(page, "Message")).to_have_value("#" * 600)
    expect(button(page, "Send")).to_be_in_viewport(ratio=1)


def test_a_memory_that_crowds_out_the_story_is_reported(visit):
    page = visit()
    start_story(page, "#" * 200 + "Good")
    field(page, "Model").select_option("short")
    set_option(page, "memory", "#" * 600)
    button(page, "Continue").click()
    expect(page.locator(".story .warning")).to_contain_text("The memory leaves almost no room")


def test_a_long_story_goes_on_and_fades_what_the_model_no_longer_sees(visit, site):
    page = visit()
    text = "".join(f"😀{number:03}#" for number in range(100)) + "Good"
    story = start_story(page, text)
    field(page, "Model").select_option("short")
    set_option(page, "memory", "A tale.")
    with page.expect_request("**/completions") as request:
        button(page, "Continue").click()
    expect(story).to_have_value(f"{text}bye.")
    expect(page.locator(".boundary")).to_contain_text("no longer sees")
    faded = page.locator("mark").text_content()
    assert text.startswith(faded)
    body = request.value.post_data_json | {"stream": False, "echo": True}
    echoed = site.server.http.post("/v1/completions", json=body).json()["choices"][0]["text"]
    assert echoed.replace("\ufffd", "") == f"A tale.{text.removeprefix(faded)}bye."

    expect(button(page, "Retry")).to_be_enabled()
    story.press("Control+Home")
    story.press("Delete")
    expect(page.locator("mark")).to_have_text(faded[1:])


def test_what_is_written_over_the_faded_text_is_not_faded(visit):
    page = visit()
    story = start_story(page, "#" * 600 + "Good")
    field(page, "Model").select_option("short")
    button(page, "Continue").click()
    expect(story).to_have_value("#" * 600 + "Goodbye.")
    story.fill("A fresh start")
    expect(page.locator("mark")).to_have_count(0)
    expect(page.locator(".boundary")).to_be_hidden()
    story.press("Control+z")
    expect(page.locator("mark")).to_have_count(1)


def test_a_storys_box_is_exactly_as_tall_as_its_text(visit):
    page = visit(viewport={"width": 1000, "height": 300})
    story = start_story(page, "\n".join(["", "word " * 90, "", "w" * 300, " " * 300, "\tend", ""]))
    for key in ("Enter", "Control+Home", "Delete", "Delete", "Control+z"):
        story.press(key)
        assert story.evaluate(HEIGHT_OF_THE_TEXT) == pytest.approx(story.bounding_box()["height"], abs=1)


@pytest.mark.parametrize(
    ("option", "value", "advice"),
    [("truncate", "off", "Turn on “Go on past the context”"), ("n_keep", "-1", "Clear “Opening to keep”")],
)
def test_a_setting_that_stops_a_long_story_is_named(visit, option, value, advice):
    page = visit()
    story = start_story(page, "#" * 600 + "Good")
    field(page, "Model").select_option("short")
    set_option(page, option, value)
    button(page, "Continue").click()
    expect(page.get_by_role("alert")).to_contain_text(f"{advice} under Settings, or load the model")
    set_option(page, option, "")
    button(page, "Continue").click()
    expect(story).to_have_value("#" * 600 + "Goodbye.")


@pytest.mark.parametrize("kind", ["chat", "story"])
def test_the_newest_text_stays_in_view_until_the_user_scrolls_back(visit, kind):
    def write(expected):
        release(page, expected)
        expect(scroller).to_contain_text(expected)
        page.evaluate("new Promise((resolve) => requestAnimationFrame(() => requestAnimationFrame(resolve)))")
        return scroller.evaluate(DISTANCE_FROM_THE_END)

    def turn_the_wheel(pixels):
        scroller.evaluate("(box) => { window.scrolled = new Promise((end) => (box.onscrollend = end)) }")
        page.mouse.wheel(0, pixels)
        page.evaluate("scrolled.then(() => {})")

    page = visit()
    pace_replies(page)
    if kind == "chat":
        say(page, "Format" + "\nline" * 60)
    else:
        start_story(page, "line\n" * 60 + "# Title\n\nSome **bo").press("Control+Enter")
    scroller = page.locator(".stage .scroller")
    assert write("four") < 2
    scroller.hover()
    turn_the_wheel(-20)
    top = scroller.evaluate("(box) => box.scrollTop")
    assert write("deep") > 20
    assert scroller.evaluate("(box) => box.scrollTop") == top
    turn_the_wheel(1000)
    assert write("if a < b") < 2
