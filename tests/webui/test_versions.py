"""Retries and edits, which add versions and replace nothing."""

import pytest
from playwright.sync_api import expect

from tests.webui.actions import (
    another_tab,
    button,
    converse,
    field,
    last_reply,
    messages,
    pace_replies,
    release,
    say,
    set_option,
)
from tests.webui.models_site import PHONE

CHAT = ["One", "Hello there.", "Leave", "Goodbye."]


@pytest.fixture
def page(visit):
    page = visit()
    converse(page, "One", "Leave")
    return page


def say_and_hold(page, text):
    """Send a message, and return the route on which its request waits."""
    held = []
    page.route("**/completions", lambda route: held.append(route))
    say(page, text)
    while not held:
        page.wait_for_timeout(10)  # Playwright calls a handler only while it waits.
    return held[0]


@pytest.mark.parametrize("cause", ["cannot be reached", "regex"])
def test_a_retry_or_an_edit_that_fails_changes_nothing(page, cause):
    if cause == "regex":
        set_option(page, "regex", "(")
    else:
        page.route("**/completions", lambda route: route.abort())
    button(page, "Retry").first.click()
    expect(page.get_by_role("alert")).to_contain_text(cause)
    expect(messages(page)).to_have_text(CHAT)

    button(page, "Edit").first.click()
    field(page, "Edited message").fill("Changed")
    button(page, "Save and send").click()
    expect(page.get_by_role("alert")).to_contain_text(cause)
    page.reload()
    expect(field(page, "Edited message")).to_have_value("Changed")
    button(page, "Cancel").click()
    expect(messages(page)).to_have_text(CHAT)


def test_an_earlier_version_comes_back_with_what_followed_it(page):
    set_option(page, "max_tokens", "1")
    button(page, "Retry").first.click()
    expect(messages(page)).to_have_text(["One", "Hello"])
    expect(last_reply(page).get_by_role("group", name="Versions")).to_have_text("2/2")
    button(page, "Earlier version").click()
    page.reload()
    expect(messages(page)).to_have_text(CHAT)
    button(page, "Later version").click()
    expect(messages(page)).to_have_text(["One", "Hello"])


def test_an_edited_reply_keeps_what_follows_and_its_original(page):
    button(page, "Edit").nth(1).click()
    field(page, "Edited message").fill("Hi.")
    button(page, "Save").click()
    expect(messages(page)).to_have_text(["One", "Hi.", "Leave", "Goodbye."])
    button(page, "Earlier version").click()
    expect(messages(page)).to_have_text(CHAT)


def test_a_new_message_that_fails_joins_what_was_typed_meanwhile(page):
    held = say_and_hold(page, "First")
    field(page, "Message").fill("Second")
    held.abort()
    expect(field(page, "Message")).to_have_value("First\n\nSecond")
    expect(messages(page)).to_have_text(CHAT)


def test_a_message_that_fails_stays_if_another_tab_answers_it(page):
    held = say_and_hold(page, "Hi")
    other = another_tab(page)
    pace_replies(other)
    button(other, "Retry").last.click()
    held.abort()
    expect(messages(page)).to_have_text(CHAT)
    release(other)
    expect(messages(page)).to_have_text([*CHAT, "Hi", "Hello there."])


def test_an_edit_that_another_tabs_retry_hides_is_offered(page):
    converse(page, "Many lines\n" * 60)
    other = another_tab(page)
    button(page, "Edit").nth(3).click()
    field(page, "Edited message").fill("Much work")
    expect(button(page, "Show it")).to_have_count(0)
    button(other, "Retry").first.click()
    expect(messages(page)).to_have_text(CHAT[:2])
    last_reply(other)
    button(page, "Show it").click()
    expect(field(page, "Edited message")).to_have_value("Much work")
    expect(field(page, "Edited message")).to_be_focused()
    expect(field(page, "Edited message")).to_be_in_viewport()
    expect(button(page, "Show it")).to_have_count(0)


def test_escape_closes_only_an_editor_in_which_nothing_was_changed(page):
    button(page, "Edit").last.click()
    editor = field(page, "Edited message")
    editor.fill("Much work")
    editor.press("Escape")
    expect(editor).to_have_value("Much work")
    editor.fill("Goodbye.")
    editor.press("Escape")
    expect(editor).to_have_count(0)


def test_a_message_that_is_edited_down_to_nothing_is_not_sent(page):
    button(page, "Edit").first.click()
    editor = field(page, "Edited message")
    editor.fill(" ")
    expect(button(page, "Save and send")).to_be_disabled()
    editor.press("Control+Enter")
    editor.fill("Leave")
    editor.press("Control+Enter")
    expect(messages(page)).to_have_text(["Leave", "Goodbye."])
    expect(page.get_by_role("group", name="Versions")).to_have_text("2/2")


def test_on_a_phone_the_arrows_do_not_squeeze_a_replys_caption(visit):
    page = visit(**PHONE)
    set_option(page, "max_tokens", "1")
    converse(page, "One")
    button(page, "Retry").click()
    arrows = last_reply(page).get_by_role("group", name="Versions")
    expect(arrows).to_have_text("2/2")
    caption = page.get_by_text("reached its limit")
    expect(caption).to_be_visible()
    assert caption.bounding_box()["width"] > 300
    assert arrows.bounding_box()["x"] == last_reply(page).bounding_box()["x"]
