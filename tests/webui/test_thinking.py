"""A model that thinks before it answers."""

from playwright.sync_api import expect

from tests.webui.actions import last_reply, pace_replies, release, say, set_option, text_of


def test_reasoning_is_folded_and_goes_back_with_the_history(visit):
    page = visit()
    say(page, "Think")
    reply = last_reply(page)
    expect(text_of(reply)).to_have_text("Hello there.")
    expect(reply.get_by_text("Let me see.")).to_be_hidden()
    reply.get_by_text("Reasoning").click()
    expect(reply.get_by_text("Let me see.")).to_be_visible()
    assert say(page, "Leave")["messages"][1] == {
        "role": "assistant",
        "content": "Hello there.",
        "reasoning_content": "Let me see.",
    }


def test_thoughts_are_shown_as_they_come_and_outlast_a_reload_without_becoming_a_turn(visit):
    page = visit()
    pace_replies(page)
    say(page, "Think")
    release(page, "Let me")
    page.get_by_text("Thinking…").click()
    release(page, "see.")
    expect(page.get_by_text("Let me see.")).to_be_visible()
    page.reload()
    expect(last_reply(page).locator(".reasoning")).to_contain_text("Let me see.")
    assert [turn["content"] for turn in say(page, "Leave")["messages"]] == ["Think", "Leave"]


def test_thinking_can_be_turned_off(visit):
    page = visit()
    set_option(page, "Thinking effort", "none")
    say(page, "Think")
    expect(text_of(last_reply(page))).to_have_text("Hello there.")
    expect(last_reply(page).locator(".reasoning")).to_be_hidden()
