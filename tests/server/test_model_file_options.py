"""Each option of a model file reaches the engine through every API.

The server runs in this process, on a transport that records what a worker would have received.
"""

import json

import pytest
from starlette.testclient import TestClient

import corral
from corral.config.chat import ChatOptions
from corral.config.options import Options
from corral.config.server import AuthConfig, LogConfig, RequestLimits
from corral.core.requests import Generate
from corral.runtime import ipc
from corral.server.app import create_app
from corral.server.state import AppState
from tests.server.entrypoints import CHAT_ROUTES, ROUTES, user

OPTIONS = {
    "truncate": False, "n_keep": 3, "memory": "Once", "max_context_length": 99, "smart_context": True,
    "repeat_penalty": 1.3, "repeat_last_n": 7, "repeat_slope": 0.5, "frequency_penalty": 0.2, "presence_penalty": 0.3,
    "dry_multiplier": 0.4, "dry_base": 2.5, "dry_allowed_length": 5, "dry_penalty_last_n": 11,
    "dry_sequence_breakers": ["!"], "logit_bias": {"7": 1.5}, "custom_token_bans": [8], "banned_strings": ["delve"],
    "max_tokens": 13, "min_tokens": 2, "ignore_eos": True, "bypass_eos": True, "stop": ["END"], "stop_token_ids": [9],
    "trim_stop": False, "render_special": True, "reply_prefix": "So", "echo": True, "cutstrings": ["a+"],
    "extract_regex": ["b+"], "trimspace": ["c"], "trimsuffix": ["d"],
    "seed": 17, "temperature": 0.31, "top_k": 19, "top_a": 0.11, "tfs": 0.91, "typical_p": 0.92, "top_p": 0.61,
    "min_p": 0.13, "top_n_sigma": 1.5, "xtc_probability": 0.21, "xtc_threshold": 0.33, "dynatemp_range": 0.15,
    "dynatemp_exponent": 1.2, "smoothing_factor": 0.25, "smoothing_curve": 1.4, "adaptive_target": 0.45,
    "adaptive_decay": 0.8, "mirostat": 2, "mirostat_tau": 4.0, "mirostat_eta": 0.2, "samplers": ["top_k", "min_p"],
    "negative_prompt": "Dull", "guidance_scale": 1.5, "formulas": "koboldai",
    "n": 2, "deterministic": True, "grammar_retain_state": True, "prediction": "Hello",
    "adapters": [{"id": 0, "scale": 0.5}], "logprobs": 2, "prompt_logprobs": 3,
}  # fmt: skip
CONSTRAINTS = {
    "json_schema": {"type": "array"},
    "regex": "a+",
    "choices": ["a", "b"],
    "grammar": 'root ::= "a"',
}
CHAT_OPTIONS = {
    "reasoning_effort": "high", "reasoning_budget": 50, "chat_template_kwargs": {"tone": "dry"},
    "tools": [{"name": "look"}], "tool_choice": "required", "parallel_tool_calls": False,
    "continue_final_message": False,
}  # fmt: skip
FILES = {
    **{name: OPTIONS | {name: value} for name, value in CONSTRAINTS.items()},
    "chatty": CHAT_OPTIONS,
    "continuing": {"continue_final_message": True},
    "thoughtless": {"chat_template_kwargs": {"enable_thinking": False, "tone": "dry"}},
    "cutting": {"truncate": True},
    "refusing": {"truncate": False},
    "plain": {},
    "effortful": {"chat_template_kwargs": {"reasoning_effort": "high", "tone": "dry"}},
}

# These APIs have no place for a second reply.
ONE_REPLY = ("responses", "anthropic", "ollama chat", "ollama generate", "ollama raw")
CHATS = {
    **{name: route.request("Hi") for name, route in CHAT_ROUTES.items() if name != "localai edits"},
    "apply-template": ("/apply-template", {"messages": user("Hi")}),
    "openai count": ("/v1/chat/completions/input_tokens", {"messages": user("Hi")}),
    "anthropic count": ("/v1/messages/count_tokens", {"messages": user("Hi")}),
    "responses count": ("/v1/responses/input_tokens", {"input": "Hi"}),
}
RANKING = {"query": "a", "documents": ["b"]}
# For each route: a body, and whether its API truncates by default.
POOLING = {
    "/v1/embeddings": ({"input": "a"}, False),
    "/embedding": ({"content": "a"}, False),
    "/api/embed": ({"input": "a"}, True),
    "/api/embeddings": ({"prompt": "a"}, True),
    "/api/extra/embeddings": ({"input": "a"}, True),
    **dict.fromkeys(["/v1/rerank", "/v2/rerank", "/rerank"], (RANKING, False)),
}


@pytest.fixture(scope="module")
def received(tmp_path_factory, dense):
    """A function that posts a body, and returns the request that the model's worker would get."""
    folder, requests = tmp_path_factory.mktemp("files"), []
    for name, options in FILES.items():
        (folder / f"{name}.yaml").write_text(json.dumps({"model": str(dense), **options}))

    def record(handle):
        requests.append(ipc.unpack_request(handle.packed))
        raise corral.InvalidRequestError("Recorded.")

    def post(path, body, model):
        assert "Recorded." in http.post(path, json=body | {"model": model}).text
        return requests.pop()

    engine = corral.AsyncEngine(trust_names=False, models_dir=folder)
    engine.transport.submit = record
    state = AppState(engine, host="127.0.0.1", auth=AuthConfig(), limits=RequestLimits(), logs=LogConfig())
    state.ready = True
    http = TestClient(create_app(state), "http://127.0.0.1")
    yield post
    engine.close()


def chat_options(request):
    return (request.prompts[0] if isinstance(request, Generate) else request.prompt).options


def test_the_tables_have_every_option():
    assert OPTIONS.keys() | CONSTRAINTS.keys() == Options.model_fields.keys()
    assert CHAT_OPTIONS.keys() == ChatOptions.model_fields.keys()


@pytest.mark.parametrize("entrypoint", ROUTES)
def test_every_option_arrives(received, entrypoint):
    one_reply = {"n": 1} if entrypoint in ONE_REPLY else {}
    no_memory = {"memory": ""} if entrypoint in CHAT_ROUTES else {}
    for model in CONSTRAINTS:
        expected = Options(**FILES[model] | one_reply | no_memory)
        assert dict(received(*ROUTES[entrypoint].request("Hi"), model).options) == dict(expected)


@pytest.mark.parametrize("entrypoint", ROUTES)
def test_a_request_for_a_new_seed_beats_the_files_seed(received, entrypoint):
    for given in ({"seed": -1}, {"sampler_seed": 0}):
        assert received(*ROUTES[entrypoint].request("Hi", **given), "regex").options.seed != OPTIONS["seed"]


@pytest.mark.parametrize(
    ("entrypoint", "model", "fields", "name", "value"),
    [
        ("openai chat", "regex", {"response_format": {"type": "text"}}, "regex", None),
        ("openai chat", "plain", {"response_format": {"type": "text"}, "regex": "a"}, "regex", "a"),
        ("responses", "json_schema", {"text": {"format": {"type": "text"}}}, "json_schema", None),
        ("responses", "cutting", {"truncation": "disabled"}, "truncate", False),
        ("openai chat", "regex", {"logprobs": False}, "logprobs", None),
        ("ollama chat", "regex", {"logprobs": False}, "logprobs", None),
        ("kobold", "regex", {"logprobs": False}, "logprobs", None),
        ("llama-server", "regex", {"n_probs": 0}, "logprobs", None),
        ("openai completions", "regex", {"include_stop_str_in_output": False}, "trim_stop", True),
        ("openai completions", "regex", {"api_type": "koboldcpp"}, "formulas", "koboldai"),
        ("openai completions", "plain", {"api_type": "koboldcpp"}, "formulas", "koboldcpp"),
        ("kobold", "regex", {"grammar": ""}, "regex", "a+"),
        ("kobold", "regex", {"grammar": {}}, "regex", "a+"),
        ("ollama chat", "regex", {"format": ""}, "regex", "a+"),
        ("responses", "regex", {"text": {"verbosity": "medium"}}, "regex", "a+"),
    ],
)
def test_what_a_request_turns_off_is_off_and_what_it_leaves_blank_is_the_files(
    received, entrypoint, model, fields, name, value
):
    request = received(*ROUTES[entrypoint].request("Hi", fields=fields), model)
    assert getattr(request.options, name) == value


def test_a_requests_effort_beats_the_files_template_variable(received):
    request = received(*ROUTES["openai chat"].request("Hi", reasoning_effort="low"), "effortful")
    assert chat_options(request).chat_template_kwargs == {"tone": "dry"}


@pytest.mark.parametrize("entrypoint", CHATS)
def test_every_chat_option_arrives(received, entrypoint):
    assert dict(chat_options(received(*CHATS[entrypoint], "chatty"))) == dict(ChatOptions(**CHAT_OPTIONS))
    assert chat_options(received(*CHATS[entrypoint], "continuing")).continue_final_message
    assert chat_options(received(*CHATS[entrypoint], "thoughtless")).wants_reasoning is False


@pytest.mark.parametrize(
    ("entrypoint", "fields"),
    [
        ("openai chat", {"reasoning_effort": "low"}),
        ("openai chat", {"chat_template_kwargs": {"thinking": True}}),
        ("responses", {"reasoning": {"effort": "low"}}),
        ("anthropic", {"thinking": {"type": "enabled", "budget_tokens": 9}}),
        ("ollama chat", {"think": "low"}),
    ],
)
def test_a_request_turns_reasoning_on_and_keeps_the_files_other_variables(received, entrypoint, fields):
    options = chat_options(received(*ROUTES[entrypoint].request("Hi", fields=fields), "thoughtless"))
    assert (options.wants_reasoning, options.chat_template_kwargs["tone"]) == (True, "dry")


@pytest.mark.parametrize("path", POOLING)
def test_truncation_of_embeddings_and_documents(received, path):
    body, by_default = POOLING[path]
    cuts = [bool(received(path, body, model).truncate) for model in ("cutting", "refusing", "plain")]
    assert cuts == [True, False, by_default]


@pytest.mark.parametrize("entrypoint", ["openai chat", "responses", "anthropic", "ollama chat"])
def test_a_tools_schema_arrives_in_each_of_its_forms(received, entrypoint):
    def arriving(tool):
        [arrived] = chat_options(
            received(*ROUTES[entrypoint].request("Hi", fields={"tools": [tool]}), "chatty")
        ).tools
        return arrived.name, arrived.parameters

    name, typed = {"name": "look"}, {"type": "function"}
    schema = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}, "type": {"type": "string"}}}
    keys = ["parameters", "input_schema", "inputSchema", "parametersJsonSchema", "schema", "args_schema"]
    for form in [
        *({key: schema} for key in keys),
        {"parameters": {}, "inputSchema": schema},
        {"inputSchema": {"json": schema}},
        {"inputSchema": {"jsonSchema": schema}},
        {"parameters": schema["properties"]},
    ]:
        for tool in (
            name | form,
            typed | name | form,
            typed | {"function": name | form},
            {"function": name} | form,
        ):
            assert arriving(tool) == ("look", schema), tool
    assert arriving(name | {"outputSchema": schema}) == ("look", {})
    assert arriving(name | {"properties": schema["properties"]})[1] == {"properties": schema["properties"]}
    for unusual in (
        {"additionalProperties": {"type": "string"}},
        {"properties": {"type": {"type": "string"}}},
    ):
        assert arriving(name | {"parameters": unusual}) == ("look", unusual)
    for no_schema in (
        {"parameters": {}, "params": {"key": "k"}},
        {"args": ["-v"]},
        {"properties": ["cached"]},
    ):
        assert arriving(name | no_schema) == ("look", {})
    assert arriving(name | {"inputSchema": {"json": {"type": "object"}}})[1] == {"type": "object"}
    bare = {"url": {"type": "string"}, "json": schema}
    assert arriving(name | {"parameters": bare})[1] == {"type": "object", "properties": bare}


@pytest.mark.parametrize(
    ("given", "name", "value"),
    [
        ({"json": {"type": "array"}, "regex": None}, "json_schema", {"type": "array"}),
        ({"json": '{"type": "array"}'}, "json_schema", {"type": "array"}),
        ({"json_object": True, "disable_any_whitespace": False}, "json_schema", {"type": "object"}),
        ({"regex": "a"}, "regex", "a"),
        ({"choice": ["a"]}, "choices", ("a",)),
        ({"grammar": 'root ::= "a"'}, "grammar", 'root ::= "a"'),
    ],
)
def test_vllms_structured_outputs(received, given, name, value):
    request = received(*ROUTES["openai chat"].request("Hi", structured_outputs=given), "plain")
    assert getattr(request.options, name) == value
