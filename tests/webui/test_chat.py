from playwright.sync_api import expect

from tests.processes import eventually
from tests.webui.actions import (
    button,
    converse,
    delete,
    field,
    last_reply,
    messages,
    pace_replies,
    release,
    say,
    sent,
    set_option,
    text_of,
)
from tests.webui.sample_data import HOSTILE_NAME, HOSTILE_REPLY


def test_markdown_and_code(visit):
    page = visit(permissions=["clipboard-read", "clipboard-write"])
    say(page, "Format")
    text = text_of(last_reply(page))
    expect(text.locator("h1")).to_have_text("Title")
    expect(text.locator("p")).to_have_text("Some bold & code.")
    expect(text.locator("strong")).to_have_text("bold")
    expect(text.locator("ol[start='3'] > li > ul")).to_have_text("deep")
    expect(text.locator("td").last).to_have_css("text-align", "right")
    expect(text.locator(".hljs-keyword")).to_have_text("if")
    button(text, "Copy the code").click()
    code = "if a < b:\n    print('&')"
    assert page.evaluate("navigator.clipboard.readText()") == text.locator("pre").text_content() == code


def test_markdown_shown_bit_by_bit_ends_as_if_shown_whole(visit):
    text = "Title\n===\n[a][x] *b*\n\n- c\n\n  d\n- e\n\n> f\n\n---\n|g|\n|-|\n|h|\n\n```js\ni\n```\n[x]: https://j.test"
    piecewise, whole = visit().evaluate(
        """async (text) => {
            const { markdownIn } = await import("./page/chat/markdown.js");
            const [piecewise, whole] = [document.createElement("div"), document.createElement("div")];
            const show = markdownIn(piecewise);
            for (let length = 0; length <= text.length; length++) show(text.slice(0, length));
            markdownIn(whole)(text);
            return [piecewise.innerHTML, whole.innerHTML];
        }""",
        text,
    )
    assert piecewise == whole
    assert 'href="https://j.test"' in whole


def test_hostile_replies_messages_and_names_stay_text(visit):
    page = visit()
    field(page, "Model").select_option(HOSTILE_NAME)
    say(page, f"Misbehave {HOSTILE_REPLY[1]}")
    reply = last_reply(page)
    for markup in (*HOSTILE_REPLY[:3], "[run](javascript:", "<b>one</b>", '<span class="x">&lt;two</span>'):
        expect(reply).to_contain_text(markup.strip())
    expect(reply.locator("footer")).to_contain_text(HOSTILE_NAME)
    expect(reply.locator("a[href$='/b']")).to_have_text("Image: secret")
    assert all(
        link.get_attribute("href").startswith("http://127.0.0.1:9/") for link in reply.locator("a").all()
    )
    for section, place in [("Models", "Models"), ("Activity", "Recent requests")]:
        page.get_by_role("link", name=section).click()
        expect(page.get_by_role("list", name=place)).to_contain_text(HOSTILE_NAME)
    expect(page.locator("main :is(img, script, style, b)")).to_have_count(0)


def test_edit_retry_keep_and_delete(visit):
    page = visit()
    converse(page, "One", "Two")
    button(page, "Edit").first.click()
    field(page, "Edited message").fill("Leave")
    asked = sent(page, button(page, "Save and send").click)
    assert asked["messages"] == [{"role": "user", "content": "Leave"}]
    expect(messages(page)).to_have_text(["Leave", "Goodbye."])
    assert sent(page, button(page, "Retry").click) == asked

    button(last_reply(page), "Edit").click()
    field(page, "Edited message").fill("Farewell.")
    button(page, "Save").click()
    button(page, "New chat").click()
    button(page, "Leave").click()
    page.reload()
    expect(page.locator(".bubble, article > .prose")).to_have_text(["Leave", "Farewell."])

    delete(page, "Leave")
    expect(page.get_by_text("No conversations yet.")).to_be_visible()
    page.reload()
    expect(page.get_by_text("No conversations yet.")).to_be_visible()


def test_a_reply_streams_and_stopping_frees_the_model(visit, site):
    def running():
        return sum(model["running"] for model in site.server.http.get("/corral/models").json()["models"])

    page = visit()
    set_option(page, "ignore_eos", "on")
    say(page, "Hi")
    expect(page.locator("[aria-busy=true]")).to_contain_text("Hello there.")
    assert running() == 1
    button(page, "Stop").click()
    expect(last_reply(page)).to_contain_text("Hello there.")
    expect(last_reply(page).locator("footer")).to_contain_text("Stopped")
    assert eventually(lambda: running() == 0)


def test_a_double_click_sends_and_does_not_stop(visit):
    page = visit()
    pace_replies(page)
    field(page, "Message").fill("Hi")
    button(page, "Send").dblclick()
    release(page)
    expect(messages(page)).to_have_text(["Hi", "Hello there."])
    expect(last_reply(page).locator("footer")).to_contain_text("tokens")
