"""What the page stored in its first format, in which the release aed004a wrote."""

import base64

import pytest
from playwright.sync_api import expect

from tests import multimodal
from tests.webui.actions import button, delete, field, messages, say, sent, titles

IMAGE = f"data:image/png;base64,{base64.b64encode(multimodal.noise()).decode()}"
REPLY = {"role": "assistant", "model": "scripted", "reasoning": ""}
MESSAGES = [
    {"role": "user", "text": "Look", "images": [IMAGE]},
    REPLY | {"text": "A cat.", "reasoning": "It has fur.", "summary": "5 tokens", "warning": "It was cut."},
    {"role": "user", "text": "More", "images": []},
    REPLY | {"text": "", "error": "The reply was cut off."},
]
CHAT = {"id": "1-2", "kind": "chat", "model": "scripted", "changed": 2000, "messages": MESSAGES}
STORY = {"id": "3-4", "kind": "story", "model": "short", "changed": 1000, "text": "Good"}
OPTIONS = {
    "temperature": 0.5,
    "stop": "User:",
    "memory": "A tale.",
    "reasoning_effort": "high",
    "smart_context": True,
}

# Like the old page, this keeps its connection open, and does not answer a request to upgrade.
PUT = """async (record) => {
    window.database ??= await new Promise((resolve) => {
        const request = indexedDB.open("corral", 1);
        request.onupgradeneeded = () => request.result.createObjectStore("conversations", { keyPath: "id" });
        request.onsuccess = () => resolve(request.result);
    });
    const transaction = database.transaction("conversations", "readwrite");
    transaction.objectStore("conversations").put(record);
    await new Promise((resolve) => (transaction.oncomplete = resolve));
}"""
REMEMBER = "([name, value]) => localStorage.setItem(`corral.1.${name}`, JSON.stringify(value))"


def with_old_tab(page):
    """Open a tab that stands for the old page, store with it, and then reload `page` as after an upgrade."""
    expect(field(page, "Message")).to_be_visible()
    old, url = page.context.new_page(), page.url
    old.goto(url.replace("#chat", "health"))
    old.evaluate(REMEMBER, ["system", "Be brief."])
    old.evaluate(REMEMBER, ["options", OPTIONS])
    for record in (CHAT, STORY):
        old.evaluate(PUT, record)
    page.reload()
    expect(titles(page)).to_have_text(["Look", "Good"])
    return old


@pytest.fixture
def page(visit):
    return visit()


def test_conversations_open_whole_with_the_settings_that_they_can_take(page):
    with_old_tab(page)
    page.reload()
    assert say(page, "New")["messages"][0]["content"] == "Be brief."
    button(page, "Look").click()
    expect(messages(page)).to_have_text(["Look", "A cat.", "More", ""])
    for kept in ("It has fur.", "scripted · 5 tokens", "It was cut.", "The reply was cut off."):
        expect(page.get_by_role("log")).to_contain_text(kept)
    expect(page.get_by_role("log").locator("img")).to_have_attribute("src", IMAGE)
    asked = say(page, "Leave")
    assert [turn["role"] for turn in asked["messages"]] == ["system", "user", "assistant", "user", "user"]
    assert asked.keys() & OPTIONS.keys() == {"temperature", "stop", "reasoning_effort"}
    expect(messages(page).last).to_have_text("Goodbye.")

    button(page, "Good Story").click()
    asked = sent(page, button(page, "Continue").click)
    assert asked.keys() & OPTIONS.keys() == {"temperature", "stop", "memory", "smart_context"}
    assert asked["model"] == "short"
    expect(field(page, "Story")).to_have_value("Goodbye.")


def test_what_an_old_tab_writes_later_is_merged(page):
    old = with_old_tab(page)
    button(page, "Good Story").click()
    field(page, "Story").fill("Good, from the new tab")
    button(page, "Look").click()
    now = page.evaluate("Date.now()") + 10
    old.evaluate(PUT, CHAT | {"changed": now, "messages": [*MESSAGES[:3], REPLY | {"text": "A dog."}]})
    old.evaluate(PUT, STORY | {"changed": now, "text": "Good, from the old tab"})
    page.evaluate("dispatchEvent(new Event('focus'))")
    expect(messages(page)).to_have_text(["Look", "A cat.", "More", "A dog."])
    page.reload()
    expect(page.get_by_role("group", name="Versions")).to_have_text(["2/2"])
    button(page, "Good, from the old tab Story").click()
    button(page, "Undo").click()
    expect(field(page, "Story")).to_have_value("Good, from the new tab")


def test_a_deleted_conversation_comes_back_only_if_an_old_tab_adds_to_it(page):
    old = with_old_tab(page)
    delete(page, "Good")
    page.reload()
    expect(titles(page)).to_have_text(["Look"])
    old.evaluate(PUT, STORY | {"changed": page.evaluate("Date.now()"), "text": "Good again"})
    page.reload()
    expect(titles(page)).to_have_text(["Good again", "Look"])


def test_conversations_that_cannot_be_moved_open_and_stay_where_they_are(visit):
    full = "function () { throw new DOMException('', 'QuotaExceededError') }"
    page = visit(
        script=f"if (location.hash && !sessionStorage.hasRoom) IDBObjectStore.prototype.put = {full}"
    )
    with_old_tab(page)
    expect(page.get_by_role("alert")).to_contain_text("storage is full")
    page.evaluate("sessionStorage.hasRoom = true")
    page.reload()
    expect(titles(page)).to_have_text(["Look", "Good"])
    expect(page.get_by_role("alert")).to_have_count(0)
