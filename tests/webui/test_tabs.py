"""Two tabs of one browser, on a server that is reached over plain HTTP as on a LAN."""

import pytest
from playwright.sync_api import expect

from tests.webui.actions import (
    another_tab,
    button,
    converse,
    delete,
    field,
    last_reply,
    messages,
    pace_replies,
    release,
    say,
    set_option,
    start_story,
    titles,
)

HELLO = "Hello there."
# Each tab then acts before it has heard of the other's change, as if both acted at the same instant.
NO_BROADCASTS = "BroadcastChannel.prototype.postMessage = () => {}"


@pytest.fixture
def first(visit):
    page = visit(on_lan=True)
    assert page.evaluate("[isSecureContext, navigator.locks, crypto.randomUUID]") == [False, None, None]
    return page


def test_messages_from_both_tabs_are_kept(first):
    converse(first, "One")
    second = another_tab(first)
    converse(first, "Two")
    expect(messages(second)).to_have_count(4)
    converse(second, "Three")
    first.reload()
    expect(messages(first)).to_have_text(["One", HELLO, "Two", HELLO, "Three", HELLO])


def test_a_tab_writes_while_the_other_streams(first):
    pace_replies(first)
    say(first, "One")
    release(first, "Hello")
    second = another_tab(first)
    expect(messages(second)).to_have_text(["One", "Hello"])
    converse(second, "Leave")
    release(first)
    expect(button(first, "Send")).to_be_visible()
    second.reload()
    for page in (first, second):
        expect(messages(page)).to_have_text(["One", HELLO, "Leave", "Goodbye."])


def test_tabs_that_do_not_hear_each_other_make_versions(visit):
    first = visit(script=NO_BROADCASTS)
    converse(first, "One")
    second = another_tab(first)
    converse(first, "Two")
    converse(second, "Three")
    first.reload()
    expect(messages(first)).to_have_text(["One", HELLO, "Three", HELLO])
    button(first, "Earlier version").click()
    expect(messages(first)).to_have_text(["One", HELLO, "Two", HELLO])


def test_edits_of_a_story_that_do_not_know_of_each_other_are_both_kept(visit):
    first = visit(script=NO_BROADCASTS)
    story = start_story(first, "Once upon")
    second = another_tab(first)
    story.fill("Once more")
    field(second, "Story").fill("Twice upon")
    second.reload()
    first.reload()
    expect(story).to_have_value("Twice upon")
    button(first, "Earlier version").click()
    expect(story).to_have_value("Once more")


def test_a_story_is_edited_while_the_other_tab_continues_it(first):
    start_story(first, "She said: Hello")
    second = another_tab(first)
    pace_replies(first)
    field(first, "Story").fill("She said: Let me")
    button(first, "Continue").click()
    release(first, "see.")
    expect(field(second, "Story")).to_have_value("She said: Let me see.")
    field(second, "Story").press("Control+Home")
    second.keyboard.type("Then ")
    release(first)
    expect(button(first, "Continue")).to_be_visible()
    first.reload()
    for page in (first, second):
        expect(field(page, "Story")).to_have_value("Then She said: Let me see.</think>Hello there.")


def test_settings_from_both_tabs_are_kept(first):
    converse(first, "One")
    second = another_tab(first)
    set_option(first, "temperature", "0.5")
    set_option(second, "System prompt", "Be brief.")
    set_option(second, "max_tokens", "9")
    expect(field(first, "max_tokens")).to_have_value("9")
    asked = say(first, "Two")
    assert [asked["temperature"], asked["max_tokens"], asked["messages"][0]["content"]] == [
        0.5,
        9,
        "Be brief.",
    ]


def test_each_tab_keeps_its_own_draft(first):
    converse(first, "One")
    field(first, "Message").fill("Mine")
    # Such a tab starts with a copy of sessionStorage, as a duplicate does.
    with first.expect_popup() as opened:
        first.evaluate("void open(location.href)")
    second = opened.value
    expect(field(second, "Message")).to_have_value("Mine")
    field(second, "Message").fill("Yours")
    field(second, "Model").select_option("short")
    expect(field(first, "Model")).to_have_value("short")  # So it has heard that its draft was taken over.
    for page, draft in [(first, "Mine"), (second, "Yours"), (first, "Mine")]:
        page.reload()
        expect(field(page, "Message")).to_have_value(draft)


def test_the_list_follows_the_other_tab_and_each_reloads_into_its_own_chat(first):
    second = another_tab(first)
    converse(first, "One")
    expect(titles(second)).to_have_text(["One"])
    button(second, "New chat").click()
    converse(second, "Two")
    first.reload()
    expect(titles(first)).to_have_text(["Two", "One"])
    expect(messages(first)).to_have_text(["One", HELLO])


def test_a_chat_that_is_deleted_midway_stays_deleted_and_its_draft_survives(first):
    pace_replies(first)
    say(first, "One")
    release(first, "Hello")
    field(first, "Message").fill("Unsent")
    second = another_tab(first)
    delete(second, "One")
    expect(first.get_by_role("status").first).to_contain_text("deleted in another tab")
    release(first)
    first.reload()
    expect(titles(first)).to_have_text(["Unsent"])
    expect(field(first, "Message")).to_have_value("Unsent")


def test_a_tab_that_missed_a_deletion_does_not_bring_the_chat_back(visit):
    first = visit(script=NO_BROADCASTS)
    converse(first, "One")
    second = another_tab(first)
    delete(second, "One")
    converse(first, "Two")
    last_reply(first)
    first.reload()
    expect(first.get_by_text("No conversations yet.")).to_be_visible()


def test_what_another_tab_deleted_can_be_restored_where_it_was_open(first):
    start_story(first, "Once")
    delete(another_tab(first), "Once")
    button(first, "Restore it").click()
    first.reload()
    expect(field(first, "Story")).to_have_value("Once")
