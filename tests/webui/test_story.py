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


def test_a_composed_word_is_undone_whole_and_what_it_replaced_comes_back(visit):
    def compose(*spellings):
        for text in spellings:
            browser.send("Input.imeSetComposition", {"text": text, "selectionStart": 1, "selectionEnd": 1})
        browser.send("Input.insertText", {"text": spellings[-1]})

    page = visit()
    story = start_story(page, "Good")
    story.press("Control+Enter")
    expect(button(page, "Retry")).to_be_enabled()
    browser = page.context.new_cdp_session(page)
    compose("t", "て", "てんき", "天気")
    story.press("Control+a")
    compose("a", "あめ", "雨")
    expect(story).to_have_value("雨")
    for earlier in ("Goodbye.天気", "Goodbye."):
        story.press("Control+z")
        expect(story).to_have_value(earlier)


def test_a_passage_shows_as_it_comes_and_can_be_edited_once_it_is_stopped(visit):
    page = visit()
    story = start_story(page, "Let me")
    pace_replies(page)
    story.press("Control+Enter")
    release(page, "see.")
    expect(page.locator(".copy")).to_have_text("Let me see.")
    expect(page.locator(".copy")).not_to_have_css("color", "rgba(0, 0, 0, 0)")
    story.press("Escape")
    expect(story).to_be_editable()
    page.keyboard.type("!")
    expect(story).to_have_value("Let me see.!")


def test_the_first_step_can_be_undone_too(visit):
    page = visit()
    story = start_story(page, "Pasted by mistake")
    story.press("Control+z")
    page.reload()
    expect(story).to_have_value("")
    expect(button(page, "Undo")).to_be_disabled()
    button(page, "Redo").click()
    expect(story).to_have_value("Pasted by mistake")
    button(page, "Undo").click()
    story.fill("Another start")
    button(page, "Earlier version").click()
    expect(story).to_have_value("Pasted by mistake")


def test_a_paste_is_undone_apart_from_the_keys_around_it(visit):
    page = visit()
    story = start_story(page, "A")
    page.keyboard.insert_text(" pasted text")
    page.keyboard.type("!")
    for earlier in ("A pasted text", "A"):
        story.press("Control+z")
        expect(story).to_have_value(earlier)
