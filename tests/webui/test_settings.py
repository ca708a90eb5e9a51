"""A conversation's settings, and the fields in which they are typed."""

from playwright.sync_api import expect

from tests.webui.actions import button, converse, field, messages, say, sent, set_option, start_story

ALWAYS_SENT = {"model", "truncate", "stream", "stream_options"}


def test_settings_belong_to_one_conversation(visit):
    page = visit()
    converse(page, "Older")
    story = start_story(page, "Good")
    set_option(page, "Memory", "A tale.")
    expect(field(page, "System prompt").or_(field(page, "reasoning_effort"))).to_have_count(0)
    button(page, "New chat").click()
    expect(field(page, "Memory")).to_have_count(0)
    set_option(page, "System prompt", "Be brief.")
    set_option(page, "Thinking effort", "high")
    set_option(page, "Stop at", '[" there"]')
    page.reload()
    asked = say(page, "Newer")
    assert [asked["messages"][0]["content"], asked["reasoning_effort"]] == ["Be brief.", "high"]
    expect(messages(page)).to_have_text(["Newer", "Hello"])

    button(page, "Older").click()
    asked = say(page, "Leave")
    assert asked.keys() == ALWAYS_SENT | {"messages"}
    assert asked["messages"][0]["role"] == "user"
    button(page, "Good Story").click()
    assert sent(page, button(page, "Continue").click).keys() == ALWAYS_SENT | {
        "prompt",
        "memory",
        "max_tokens",
    }
    expect(story).to_have_value("Goodbye.")


def test_the_common_settings_come_first_and_suit_the_model(visit):
    page = visit()
    button(page, "Settings").click()
    labels = page.locator(".panel .field > span").filter(visible=True)
    common = ["System prompt", "Temperature", "Longest reply", "Thinking effort", "Repeat penalty", "Stop at"]
    expect(labels).to_have_text(common)
    expect(field(page, "adapters")).to_have_count(0)
    field(page, "Thinking effort").select_option("high")
    field(page, "Model").select_option("eyes")
    expect(field(page, "adapters")).to_have_count(1)
    expect(labels).to_have_text([label for label in common if label != "Thinking effort"])
    expect(field(page, "Temperature")).to_have_attribute("placeholder", "0.25")
    assert "reasoning_effort" not in say(page, "Hi")


def test_settings_can_be_used_for_new_chats_and_reset(visit):
    page = visit()
    set_option(page, "Temperature", "0.5")
    button(page, "Settings").click()
    button(page, "Use for new chats").click()
    button(page, "Reset").click()
    expect(field(page, "Temperature")).to_have_value("")
    button(page, "New story").click()
    expect(field(page, "Temperature")).to_have_value("")
    button(page, "New chat").click()
    assert say(page, "Hi")["temperature"] == 0.5


def test_a_reset_keeps_a_storys_memory(visit):
    page = visit()
    start_story(page, "Good")
    set_option(page, "Memory", "A tale.")
    set_option(page, "Temperature", "0.5")
    button(page, "Settings").click()
    button(page, "Reset").click()
    expect(field(page, "Temperature")).to_have_value("")
    expect(field(page, "Memory")).to_have_value("A tale.")


def test_a_mistyped_value_says_what_is_wrong_and_nothing_is_sent(visit):
    page = visit()
    field(page, "Message").fill("Hi")
    for name, text, complaint in [
        ("top_k", "5-", "not a whole number"),
        ("temperature", "0,2", "not a number"),
        ("stop", '["a", "b', "not a complete list"),
        ("stop", '"a", "b"', "not a complete list"),
        ("stop", "\\n", "line breaks"),
        ("max_tokens", "1.000", "not a whole number"),
        ("seed", "12345678901234567890", "too many digits"),
        ("top_p", "7", "1 or less"),
        ("stop_token_ids", "1, x", "not a whole number"),
        ("json_schema", '{"type":', "not complete JSON"),
    ]:
        set_option(page, name, text)
        button(page, "Send").click()
        expect(field(page, name)).to_be_focused()
        expect(page.locator("[aria-invalid=true] + .verdict")).to_contain_text(complaint)
        field(page, name).fill("")
    expect(messages(page)).to_have_count(0)
    expect(field(page, "Message")).to_have_value("Hi")


def test_a_mistyped_value_outlasts_a_reload_and_other_notations_are_read(visit):
    page = visit()
    button(page, "Settings").click()
    field(page, "temperature").press_sequentially("0,2")
    page.reload()
    expect(field(page, "temperature")).to_have_value("0,2")
    expect(field(page, "temperature")).to_have_attribute("aria-invalid", "true")
    typed = {"temperature": " .2", "max_tokens": "-1", "stop": "User:\nBot:", "stop_token_ids": "5, 6"}
    for name, text in typed.items():
        set_option(page, name, text)
    asked = say(page, "Hi")
    assert [asked[name] for name in typed] == [0.2, -1, ["User:", "Bot:"], [5, 6]]
    expect(messages(page)).to_have_text(["Hi", "Hello there."])
