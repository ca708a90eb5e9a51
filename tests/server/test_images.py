"""Images in a chat, through the Chat Completions, Responses and Messages APIs."""

import base64

import anthropic
import openai
import pytest

from tests import multimodal, scripted
from tests.serving import serving

REFUSALS = (openai.BadRequestError, anthropic.BadRequestError)
CELLS = 16


def chat(server, url, in_result=False, **options):
    parts = [{"type": "text", "text": "Hi"}]
    if url:
        parts.append({"type": "image_url", "image_url": {"url": url}})
    messages = [{"role": "user", "content": parts}]
    if in_result:
        call = {"id": "a", "type": "function", "function": {"name": "shot", "arguments": "{}"}}
        result = {"role": "tool", "tool_call_id": "a", "content": parts}
        messages = [{"role": "user", "content": "Go"}, {"role": "assistant", "tool_calls": [call]}, result]
    usage = server.openai.chat.completions.create(model="scripted", messages=messages, **options).usage
    return usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens


def responses(server, url, in_result=False, **options):
    parts = [{"type": "input_text", "text": "Hi"}]
    if url:
        parts.append({"type": "input_image", "image_url": url})
    items = [{"role": "user", "content": parts}]
    if in_result:
        call = {"type": "function_call", "call_id": "a", "name": "shot", "arguments": "{}"}
        result = {"type": "function_call_output", "call_id": "a", "output": parts}
        items = [{"role": "user", "content": "Go"}, call, result]
    usage = server.openai.responses.create(model="scripted", input=items, **options).usage
    return usage.input_tokens, usage.input_tokens_details.cached_tokens


def messages(server, url, in_result=False, **options):
    _, inline, data = url.partition(";base64,")
    source = (
        {"type": "base64", "media_type": "image/png", "data": data} if inline else {"type": "url", "url": url}
    )
    parts = [{"type": "text", "text": "Hi"}]
    if url:
        parts.append({"type": "image", "source": source})
    turns = [{"role": "user", "content": parts}]
    if in_result:
        turns = [
            {"role": "user", "content": "Go"},
            {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "shot", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": parts}]},
        ]
    usage = server.anthropic.messages.create(model="scripted", messages=turns, max_tokens=9, **options).usage
    return usage.input_tokens + usage.cache_read_input_tokens, usage.cache_read_input_tokens


APIS = [chat, responses, messages]
pytestmark = pytest.mark.parametrize("ask", APIS)


@pytest.fixture(scope="module")
def vision_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("multimodal")
    model, projector = (
        scripted.write(folder / "scripted.gguf"),
        multimodal.write_projector(folder / "mmproj.gguf"),
    )
    with serving(model, "--mmproj", projector, "--threads", 1) as server:
        yield server


def image_url(seed):
    return "data:image/png;base64," + base64.b64encode(multimodal.noise(seed)).decode()


@pytest.mark.parametrize("in_result", [False, True], ids=["from the user", "from a tool"])
def test_an_image_reaches_the_model_and_is_cached_by_its_content(vision_server, ask, in_result):
    new = image_url(APIS.index(ask))
    without, _ = ask(vision_server, "", in_result)
    (size, cached), again = ask(vision_server, new, in_result), ask(vision_server, new, in_result)
    assert min(size - without, size - cached) >= CELLS
    assert again == (size, size - 1)


def test_an_image_is_not_fetched_unless_the_operator_allows_it(vision_server, ask):
    with pytest.raises(REFUSALS, match="URL"):
        ask(vision_server, f"{vision_server.url}/health")


def test_a_text_only_model_refuses_images(server, ask):
    with pytest.raises(REFUSALS, match="cannot see"):
        ask(server, image_url(0))
