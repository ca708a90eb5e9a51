"""A model that sees images, and one that does not."""

import io

from PIL import Image
from playwright.sync_api import expect

from tests.webui.actions import attach_image, button, field, last_reply, messages, say, sent


def test_an_image_reaches_a_model_that_sees(visit):
    def prompt_tokens(act):
        with page.expect_response("**/completions") as response:
            act()
        last_reply(page)
        asked = response.value.request
        again = page.request.post(
            asked.url, headers=asked.headers, data=asked.post_data_json | {"stream": False}
        )
        return again.json()["usage"]["prompt_tokens"]

    page = visit()
    field(page, "Model").select_option("eyes")
    attach_image(page)
    expect(button(page, "Remove the image")).to_be_visible()
    with_image = prompt_tokens(lambda: say(page, "What is it?"))
    page.reload()
    expect(page.get_by_role("article").locator("img")).to_have_js_property("naturalWidth", 48)

    button(page, "Edit").first.click()
    button(page, "Remove the image").click()
    assert prompt_tokens(button(page, "Save and send").click) < with_image
    button(page, "Earlier version").click()
    image, _ = sent(page, button(page, "Retry").click)["messages"][0]["content"]
    assert image["image_url"]["url"].startswith("data:image/png;base64,")


def test_an_image_that_is_too_large_comes_back_with_a_remedy_that_needs_no_flag(visit):
    Image.new("1", (8000, 7000)).save(large := io.BytesIO(), "PNG")
    page = visit()
    field(page, "Model").select_option("eyes")
    attach_image(page, large.getvalue())
    expect(button(page, "Remove the image")).to_be_visible()
    say(page, "What is it?")
    expect(page.get_by_role("alert")).to_contain_text("allowed. Scale it down.")
    expect(button(page, "Remove the image")).to_be_visible()


def test_no_image_is_taken_for_a_model_that_cannot_see(visit):
    page = visit()
    expect(field(page, "Message")).to_be_visible()
    expect(button(page, "Attach an image")).to_be_hidden()
    files = page.evaluate_handle(
        """() => {
            const transfer = new DataTransfer();
            transfer.items.add(new File(["x"], "a.png", { type: "image/png" }));
            return transfer;
        }"""
    )
    field(page, "Message").dispatch_event("drop", {"dataTransfer": files})
    expect(page.get_by_role("alert")).to_have_text("This model cannot see images.")

    field(page, "Model").select_option("eyes")
    expect(button(page, "Attach an image")).to_be_visible()
    attach_image(page)
    expect(button(page, "Remove the image")).to_have_count(1)
    field(page, "Model").select_option("scripted")
    button(page, "Send").click()
    expect(page.get_by_role("alert")).to_contain_text("Remove them, or choose another model.")
    expect(messages(page)).to_have_count(0)
