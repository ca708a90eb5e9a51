"""The list of conversations: names, search, export and import."""

import json

import pytest
from playwright.sync_api import expect

from tests.webui.actions import (
    attach_image,
    button,
    converse,
    field,
    messages,
    set_option,
    start_story,
    titles,
)


def downloaded(page, act):
    with page.expect_download() as saved:
        act()
    return saved.value.suggested_filename, saved.value.path().read_text()


def import_text(page, text):
    field(page, "File to import").set_input_files({"name": "a.json", "mimeType": "", "buffer": text.encode()})


def file_of(kind, *nodes):
    """Return an export of one conversation. Each node is its id, which is also its text, and its parent's."""
    entries, start = {"kind": kind, "title": "Torn"}, 0
    for created, (text, parent) in enumerate(nodes):
        node = {"id": text, "parent": parent, "created": created, "role": "user", "text": text}
        entries[f"node/{text}"] = node | {"start": start, "removed": 0}
        start += len(text)
    conversations = [{"id": "torn", "entries": entries}]
    return json.dumps({"format": "corral-conversations", "version": 1, "conversations": conversations})


def test_conversations_are_renamed_and_searched(visit):
    page = visit()
    converse(page, "One", "Leave (now)")
    set_option(page, "System prompt", "Talk like a pirate.")
    start_story(page, "A dark night")
    set_option(page, "Memory", "Åsa keeps the lighthouse.")
    button(page, "One").hover()
    button(page, "Rename One").click()
    field(page, "Name").fill("<b>Plans</b>")
    page.keyboard.press("Enter")
    page.reload()
    for query, found in [
        ("plans", ["<b>Plans</b>"]),
        ("(NOW", ["<b>Plans</b>"]),
        ("k ni", ["A dark night"]),
        ("pirate", ["<b>Plans</b>"]),
        ("åsa", ["A dark night"]),
        (".*", []),
    ]:
        field(page, "Search").fill(query)
        expect(titles(page)).to_have_text(found)
    expect(page.get_by_text("Nothing matches.")).to_be_visible()


def test_a_conversation_is_exported_as_text(visit):
    page = visit()
    converse(page, "Think")
    export = button(page.get_by_role("dialog"), "Export").click
    button(page, "Export").click()
    markdown = "# Think\n\n## You\n\nThink\n\n## scripted\n\n> Let me see.\n\nHello there.\n"
    assert downloaded(page, export) == ("Think.md", markdown)
    start_story(page, "Once\nupon")
    button(page, "Export").click()
    assert downloaded(page, export) == ("Once upon.txt", "Once\nupon")


def test_another_browser_imports_all_that_was_exported(visit):
    page = visit()
    start_story(page, "Once")
    button(page, "New chat").click()
    converse(page, "One")
    set_option(page, "max_tokens", "1")
    button(page, "Retry").click()
    expect(page.get_by_text("reached its limit")).to_be_visible()
    field(page, "Model").select_option("eyes")
    attach_image(page)
    expect(button(page, "Remove the image")).to_be_visible()
    _, exported = downloaded(page, button(page, "Export all").click)

    other = visit()
    for _ in range(2):
        import_text(other, exported)
        expect(other.get_by_text("Imported 2 conversations.")).to_be_visible()
        other.reload()
        expect(titles(other)).to_have_text(["One", "Once"])
    assert json.loads(downloaded(other, button(other, "Export all").click)[1])["conversations"] in (
        conversations := json.loads(exported)["conversations"],
        conversations[::-1],
    )
    button(other, "One").click()
    button(other, "Earlier version").click()
    expect(messages(other)).to_have_text(["One", "Hello there."])
    import_text(other, exported)
    expect(titles(other)).to_have_text(["One", "One", "Once"])


@pytest.mark.parametrize(
    "parents",
    [("", "a", "lost", "c"), ("lost", "a", "gone", "c"), ("", "a", "d", "c"), ("a", "d", "b", "c")],
    ids=["missing", "first missing", "cycle", "only cycles"],
)
def test_messages_that_have_lost_their_place_are_imported_in_the_order_of_writing(visit, parents):
    page = visit()
    for _ in range(2):
        import_text(page, file_of("chat", *zip("abcd", parents, strict=True)))
        expect(page.locator(".content .warning")).to_contain_text("Parts of “Torn” were missing")
        page.reload()
        expect(messages(page)).to_have_text(list("abcd"))
        expect(titles(page)).to_have_text(["Torn"])


def test_steps_of_a_story_that_have_lost_their_place_are_imported(visit):
    page = visit()
    import_text(page, file_of("story", ("Once", ""), (" upon", "lost"), (" a time", " upon")))
    expect(field(page, "Story")).to_have_value("Once upon a time")


def test_a_wrong_file_is_refused_whole(visit):
    def file(version=1, **entries):
        chats = [
            {"id": "a", "entries": {"kind": "chat"}},
            {"id": "b", "entries": {"kind": "chat", **entries}},
        ]
        return json.dumps({"format": "corral-conversations", "version": version, "conversations": chats})

    page = visit()
    for text, cause in [
        (file()[:-1], "not complete JSON"),
        (file(**{"node/1": None}), "damaged"),
        ("[]", "not a file that this page exported"),
        (file(**{"images/1": ["/health"]}), "damaged"),
        (file(version=2), "newer Corral"),
    ]:
        import_text(page, text)
        expect(page.get_by_role("alert")).to_contain_text(cause)
    expect(titles(page)).to_have_count(0)
