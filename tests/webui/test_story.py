import random

from playwright.sync_api import expect

from tests.webui.actions import button, field, pace_replies, release, sent, set_option, start_story


def test_a_story_is_continued_as_plain_text_and_a_retry_keeps_the_last_passage(visit):
    page = visit()
    story = start_story(page, "She said: Let me")
    assert sent(page, lambda: story.press("Control+Enter"))["prompt"] == "She said: Let me"
    whole = "She said: Let me see.</think>Hello there."
    expect(story).to_have_value(whole)
    set_option(page, "max_tokens", "1")
    assert sent(page, button(page, "Retry").click)["prompt"] == "She said: Let me"
    expect(story).to_have_value("She said: Let me see.")
    button(page, "Earlier version").click()
    expect(story).to_have_value(whole)

    page.route("**/completions", lambda route: route.abort())
    button(page, "Retry").click()
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    expect(story).to_have_value(whole)


def test_undo_outlasts_typing_and_the_keys_for_it_agree(visit):
    page = visit()
    story = start_story(page, "Good")
    story.press("Control+Enter")
    expect(button(page, "Retry")).to_be_enabled()
    page.keyboard.type("!")
    expect(story).to_have_value("Goodbye.!")
    story.press("Control+z")
    expect(story).to_have_value("Goodbye.")
    button(page, "Undo").click()
    expect(story).to_have_value("Good")
    page.reload()
    button(page, "Redo").click()
    field(page, "Story").press("Control+Shift+z")
    expect(story).to_have_value("Goodbye.!")


def test_what_was_undone_and_typed_over_stays_as_a_version(visit):
    page = visit()
    story = start_story(page, "Good")
    story.press("Control+Enter")
    button(page, "Undo").click()
    story.press("!")
    button(page, "Earlier version").click()
    expect(story).to_have_value("Goodbye.")


def test_random_editing_is_stored_exactly(visit):
    page = visit()
    story = start_story(page, "aa 😀 bb")
    keys = [
        "a",
        "b",
        "Enter",
        "Backspace",
        "Delete",
        "ArrowLeft",
        "Shift+ArrowLeft",
        "End",
        "Control+z",
        "Control+y",
    ]
    for key in random.Random(0).choices(keys, k=80):
        page.keyboard.press(key)
    shown = story.input_value()
    page.reload()
    expect(story).to_have_value(shown)


def test_a_double_click_continues_and_does_not_stop(visit):
    page = visit()
    story = start_story(page, "Good")
    pace_replies(page)
    button(page, "Continue").dblclick()
    release(page)
    expect(story).to_have_value("Goodbye.")
