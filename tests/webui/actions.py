"""User actions and locators that several tests share."""

from playwright.sync_api import expect

from tests import multimodal

# A tiny model answers at once. This passes on the server's text a character at a time, as far as `release` allows.
_PACE_REPLIES = r"""() => {
    const realFetch = fetch;
    const TEXT = /(?<="(?:text|content|reasoning_content)":)"(?:[^"\\]|\\.)+"/;
    window.lastText = "";

    async function* paced(response, signal) {
        let passed = "";
        for (const event of (await response.text()).split(/(?<=\n\n)/)) {
            if (!TEXT.test(event)) yield event;
            for (const character of JSON.parse(event.match(TEXT)?.[0] ?? '""')) {
                while (lastText !== null && passed.includes(lastText) && !signal.aborted) {
                    await new Promise((resolve) => setTimeout(resolve, 10));
                }
                signal.throwIfAborted();
                passed += character;
                yield event.replace(TEXT, () => JSON.stringify(character));
            }
        }
    }

    window.fetch = async (path, options) => {
        const response = await realFetch(path, options);
        if (!path.endsWith("completions") || !response.ok) return response;
        const events = paced(response, options.signal);
        const pull = async (stream) => {
            const { done, value } = await events.next();
            done ? stream.close() : stream.enqueue(new TextEncoder().encode(value));
        };
        return new Response(new ReadableStream({ pull }));
    };
}"""


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def field(scope, name):
    """Locate a control by its label, or by the name of the option or setting that it edits."""
    return scope.get_by_label(name, exact=True).or_(scope.locator(f'[name="{name}"]'))


def say(page, text):
    """Send a message, and return the request body that the page sent."""
    field(page, "Message").fill(text)
    return sent(page, lambda: button(page, "Send").click())


def sent(page, act):
    with page.expect_request("**/completions") as request:
        act()
    return request.value.post_data_json


def last_reply(page):
    """Wait until the last reply is complete, and return it."""
    reply = page.get_by_role("article", name="Reply").last
    expect(reply).to_have_attribute("aria-busy", "false")
    return reply


def text_of(reply):
    return reply.locator("> .prose")


def converse(page, *texts):
    for text in texts:
        say(page, text)
        expect(button(page, "Send")).to_be_visible()


def messages(page):
    return page.locator(".bubble, article > .prose")


def titles(page):
    return page.locator(".sidebar li div > span")


def start_story(page, text):
    button(page, "New story").click()
    story = field(page, "Story")
    story.fill(text)
    return story


def attach_image(page, image=None):
    picture = {"name": "a.png", "mimeType": "image/png", "buffer": image or multimodal.noise()}
    page.locator(".composer input[type=file]").set_input_files(picture)


def set_option(page, name, value):
    if not page.get_by_role("complementary", name="Settings").is_visible():
        button(page, "Settings").click()
    control = field(page, name)
    if not control.is_visible():
        page.locator("details", has=control).locator("summary").click()
    is_menu = control.evaluate("(control) => control.tagName") == "SELECT"
    control.select_option(value) if is_menu else control.fill(value)
    control.press("Escape")


def delete(page, title):
    button(page, f"Delete {title}").press("Enter")
    button(page, "Delete").click()


def another_tab(page):
    other = page.context.new_page()
    other.goto(page.url)
    expect(button(other, "New chat")).to_be_visible()
    return other


def close_and_reopen(page):
    context, url = page.context, page.url
    page.close()
    page = context.new_page()
    page.goto(url)
    return page


def pace_replies(page):
    page.evaluate(_PACE_REPLIES)


def release(page, last_text=None):
    """After `pace_replies`, let the reply through as far as `last_text`, or else to its end."""
    page.evaluate("(text) => { lastText = text }", last_text)
