"""User actions and locators that several tests share."""

from playwright.sync_api import expect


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


def set_option(page, group, name, value):
    button(page, "Settings").click()
    if not field(page, name).is_visible():
        page.locator("summary", has_text=group).click()
    control = field(page, name)
    control.select_option(value) if value in ("on", "off") else control.fill(value)
    page.keyboard.press("Escape")
