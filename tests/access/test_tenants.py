"""What one tenant's requests leave is not there for another's."""

from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from corral.apis.common.errors import HttpError
from corral.apis.responses.store import ResponseStore
from corral.backends.inputs import answer_without_model
from corral.chat.images.processor import ImageProcessor
from corral.chat.input_processor import InputProcessor
from corral.chat.tools import formats
from corral.chat.tools.grammar import ToolCallGrammar
from corral.config.chat import ChatOptions, Tool
from corral.config.load_spec import LoadSpec
from corral.core.requests import Chat, Tokenize
from corral.engine.structured_output import constraint
from corral.llama.model import Model
from tests import tiny
from tests.processes import eventually
from tests.serving import serving

STORY = {"prompt": "a story that ann tells " * 5, "max_tokens": 1}


def reused(reply):
    return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"] > 20


def test_a_prompt_is_reused_within_its_tenant_alone(team):
    names = ["ann", "bob", "root", "laptop"]
    assert [reused(team.post(name, "/v1/completions", STORY)) for name in names] == [
        False,
        False,
        False,
        True,
    ]


@pytest.fixture(scope="module")
def sharing(dense):
    """Asks a server whose two tenants share the cache, and whose template can be made to run until it is stopped."""
    spin = "{% for _ in range(spin or 0) %}{% for _ in range(spin) %}{% endfor %}{% endfor %}"
    flags = ["--api-key", "one", "--api-key", "two", "--share-cache", "--chat-template", spin + tiny.CHATML]
    with serving(dense, *flags, "--threads", 1) as server:

        def ask(key, path, body=None):
            return server.http.request("POST" if body else "GET", path, json=body, headers={"x-api-key": key})

        ask.pid = server.process.pid
        yield ask


def test_the_operator_may_share_the_cache_and_that_shares_no_state(sharing):
    assert [reused(sharing(key, "/v1/completions", STORY)) for key in ("one", "two")] == [False, True]
    counting = STORY | {"grammar": "root ::= [1-2] [3-4] [5-6]", "grammar_retain_state": True}
    replies = [sharing(key, "/v1/completions", counting).json() for key in ("one", "two", "one")]
    assert [int(reply["choices"][0]["text"]) <= 2 for reply in replies] == [True, True, False]


def test_a_tenants_costly_requests_hold_up_no_others(sharing):
    def running():
        return sharing("two", "/corral/models").json()["models"][0]["running"]

    chat = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}
    costly = chat | {"chat_template_kwargs": {"spin": 99_999}}
    with ThreadPoolExecutor(3) as pool:
        for _ in range(3):
            pool.submit(sharing, "one", "/v1/chat/completions", costly)
        assert eventually(lambda: running() == 3)
        assert sharing("two", "/v1/chat/completions", chat).status_code == 200
        assert running() == 3
        (worker,) = psutil.Process(sharing.pid).children()
        worker.kill()  # Or the three would take their full time.


def test_kobolds_last_reply_and_the_activity_are_a_tenants_own(team):
    body = {"prompt": "a", "max_length": 3, "genkey": "KCPP1", "grammar": 'root ::= "abc"'}
    assert team.post("ann", "/api/v1/generate", body).status_code == 200

    def polled(name):
        return team.post(name, "/api/extra/generate/check", {"genkey": "KCPP1"}).json()["results"][0]["text"]

    assert [bool(polled(name)) for name in ("bob", "laptop")] == [False, True]
    seen = [
        "/api/v1/generate" in team.send(name, "GET", "/corral/activity").text for name in ("bob", "laptop")
    ]
    assert seen == [False, True]


def test_a_stored_response_is_its_tenants_alone(team):
    body = {"input": "a", "max_output_tokens": 1}
    stored = team.post("ann", "/v1/responses", body).json()["id"]
    for method in ("GET", "DELETE"):
        assert team.send("boss", method, f"/v1/responses/{stored}").status_code == 404
    continued = body | {"previous_response_id": stored}
    assert [team.post(name, "/v1/responses", continued).status_code for name in ("bob", "laptop")] == [
        400,
        200,
    ]


def test_a_flood_of_responses_pushes_out_only_its_own_tenants():
    store = ResponseStore(most_responses=4)
    for tenant, name in [("ann", "kept"), *(("bob", str(number)) for number in range(10))]:
        assert store.for_tenant(tenant).keep({"id": name, "output": []}, [])
    assert store.for_tenant("ann").response("kept") and store.for_tenant("bob").response("7")
    with pytest.raises(HttpError):
        store.for_tenant("bob").response("6")


def test_counting_a_chats_tokens_compiles_its_grammar_for_the_tenant_alone(dense):
    model, compiled = Model(dense), []
    load_spec = LoadSpec([dense], "chat", None, dense.parent, model.settings)
    processor = InputProcessor(model, model.settings, ImageProcessor(None, load_spec))
    chat = Chat([{"role": "user", "content": "Hi"}], ChatOptions(tools=[Tool(name="counted")]))
    for tenant in ("ann", "bob", "ann"):
        before = constraint._compiled.cache_info().misses
        answer_without_model(Tokenize(chat, tenant=tenant), "chat", model.vocab, processor)
        compiled.append(constraint._compiled.cache_info().misses > before)
    assert compiled == [True, True, False]


def test_a_grammar_is_compiled_once_for_each_tenant(dense):
    vocab, compiled = Model(dense).vocab, []
    for tenant in ("ann", "bob", "ann"):
        before = constraint._compiled.cache_info().misses
        grammar = ToolCallGrammar(
            vocab, formats.get_format("hermes"), [Tool(name="f")], tenant, parallel=False
        )
        grammar.name_constraint("")  # The step loop compiles this one later.
        compiled.append(constraint._compiled.cache_info().misses - before)
    assert compiled == [2, 2, 0]
