"""What is left when the page is reloaded or closed at a bad moment, or the browser will not store it."""

import os

import pytest
from playwright.sync_api import expect

from tests import multimodal
from tests.webui.actions import (
    another_tab,
    attach_image,
    button,
    close_and_reopen,
    converse,
    delete,
    field,
    last_reply,
    messages,
    pace_replies,
    release,
    say,
    start_story,
    titles,
)

# While this transaction lasts, no other can write.
HOLD_THE_DATABASE = """() => new Promise((resolve) => {
    indexedDB.open("corral.2").onsuccess = ({ target }) => {
        const store = target.result.transaction("entries", "readwrite").objectStore("entries");
        const hold = () => (store.count().onsuccess = hold);
        resolve(void hold());
    };
})"""
FILL_THE_STORAGE = """async () => {
    const { done, transact } = await import("./page/chat/store/database.js");
    const request = indexedDB.open("filler");
    request.onupgradeneeded = () => request.result.createObjectStore("filler", { autoIncrement: true });
    const database = await done(request);
    const add = (size) => (store) => store.add(new Blob([new Uint8Array(size)]));
    for (let size = 2 ** 19; size >= 1; ) {
        await transact(database, "filler", "readwrite", add(size)).catch(() => (size /= 2));
    }
}"""
REFUSE = "() => { throw new DOMException('Access is denied.', 'SecurityError') }"


def reload(page):
    page.reload()
    return page


@pytest.fixture(params=[reload, close_and_reopen])
def come_back(request):
    return request.param


def test_a_reply_is_kept_as_far_as_it_was_shown(visit, come_back):
    page = visit()
    pace_replies(page)
    say(page, "Hi")
    release(page, "Hello")
    expect(messages(page)).to_have_text(["Hi", "Hello"])
    page = come_back(page)
    expect(last_reply(page).locator("footer")).to_contain_text("Unfinished")
    assert [turn["content"] for turn in say(page, "Leave")["messages"]] == ["Hi", "Hello", "Leave"]


def test_a_reply_that_never_began_is_not_sent_as_an_empty_turn(visit):
    page = visit()
    pace_replies(page)
    say(page, "Hi")
    page.reload()
    expect(button(page, "Retry")).to_be_visible()
    assert [turn["role"] for turn in say(page, "Leave")["messages"]] == ["user", "user"]


def test_a_passage_is_kept_as_far_as_it_was_shown(visit, come_back):
    page = visit()
    start_story(page, "Let me")
    pace_replies(page)
    button(page, "Continue").click()
    release(page, "see.")
    expect(page.locator(".copy")).to_have_text("Let me see.")
    page = come_back(page)
    expect(field(page, "Story")).to_have_value("Let me see.")
    button(page, "Undo").click()
    expect(field(page, "Story")).to_have_value("Let me")


def test_the_last_keys_are_kept_though_the_database_had_no_time(visit, come_back):
    page = visit()
    expect(field(page, "Message")).to_be_focused()
    page.evaluate(HOLD_THE_DATABASE)
    page.keyboard.type("Just typed")
    page = come_back(page)
    expect(field(page, "Message")).to_have_value("Just typed")
    page.wait_for_function("() => !Object.keys(localStorage).some((name) => name.includes('unsaved'))")
    page.reload()
    expect(field(page, "Message")).to_have_value("Just typed")


def test_a_draft_and_its_image_outlast_leaving_a_new_chat(visit, come_back):
    page = visit()
    field(page, "Model").select_option("eyes")
    field(page, "Message").fill("Unsent")
    attach_image(page)
    expect(button(page, "Remove the image")).to_be_visible()
    button(page, "New chat").click()
    expect(field(page, "Message")).to_have_value("")
    page = come_back(page)
    button(page, "Unsent").click()
    expect(field(page, "Message")).to_have_value("Unsent")
    expect(page.locator(".composer img")).to_have_js_property("naturalWidth", 48)


def test_an_edit_under_way_is_kept_and_a_sent_draft_is_not(visit, come_back):
    page = visit()
    converse(page, "One")
    button(page, "Edit").last.click()
    field(page, "Edited message").fill("Half an edit")
    page = come_back(page)
    expect(field(page, "Edited message")).to_have_value("Half an edit")
    expect(field(page, "Message")).to_have_value("")


@pytest.fixture
def cramped(visit, site, tmp_path):
    """The page with a model that sees, in a browser that gives it 1 MB."""
    # The browser reads its quota when the database is opened, so at first the page must not open it.
    unopened = "if (location.hash === '#models') indexedDB.open = () => ({})"
    # In a profile in memory, Chromium may count a write that it refuses as stored, and then refuses all others.
    page = visit(section="models", script=unopened, profile=tmp_path)
    quota = {"origin": site.server.url, "quotaSize": 1_000_000}
    page.context.new_cdp_session(page).send("Storage.overrideQuotaForOrigin", quota)
    page.evaluate("location.hash = 'chat'")
    page.reload()
    field(page, "Model").select_option("eyes")
    return page


def test_full_storage_is_reported_and_text_is_stored_without_the_image(cramped):
    page = cramped
    attach_image(page, multimodal.noise() + os.urandom(4_500_000))
    expect(page.get_by_role("alert")).to_contain_text("storage is full")
    field(page, "Message").fill("Still kept")
    expect(titles(another_tab(page))).to_have_text(["Still kept"])

    with page.expect_event("dialog") as asked:
        page.close(run_before_unload=True)
    assert asked.value.type == "beforeunload"
    asked.value.dismiss()
    button(page, "Remove the image").click()
    expect(page.get_by_role("alert")).to_have_count(0)


def test_deleting_a_conversation_makes_room_when_not_a_byte_is_left(cramped):
    page = cramped
    attach_image(page, multimodal.noise() + os.urandom(400_000))
    field(page, "Message").fill("Large")
    expect(button(page, "Remove the image")).to_be_visible()
    with another_tab(page) as other:  # The image is stored by the time that it shows there.
        expect(button(other, "Remove the image")).to_be_visible()
    page.evaluate(FILL_THE_STORAGE)
    button(page, "New chat").click()
    field(page, "Message").fill("Small")
    expect(page.get_by_role("alert")).to_contain_text("Delete a conversation")
    delete(page, "Large")
    expect(page.get_by_role("alert")).to_have_count(0)
    page.reload()
    expect(titles(page)).to_have_text(["Small"])


def test_without_the_database_a_chat_works_and_outlasts_a_reload(visit):
    page = visit(script=f"indexedDB.open = {REFUSE}")
    expect(page.get_by_role("alert")).to_contain_text("cannot keep conversations")
    converse(page, "Hi")
    page.reload()
    expect(messages(page)).to_have_text(["Hi", "Hello there."])


def test_without_any_storage_a_chat_works_and_can_be_exported(visit):
    page = visit(script=f"indexedDB.open = Storage.prototype.setItem = {REFUSE}")
    converse(page, "Hi")
    with page.expect_download() as saved:
        button(page.get_by_role("alert"), "Export all").click()
    assert "Hello there." in saved.value.path().read_text()
