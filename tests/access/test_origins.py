"""Host and Origin: a foreign web page cannot drive the server."""

import pytest

from corral.apis.common.errors import HttpError
from corral.config.server import AuthConfig
from corral.core.errors import InvalidRequestError
from corral.server.middleware.auth import AccessPolicy


def refusal(policy, path="/v1/models", **headers):
    sent = {name.replace("_", "-").encode(): value.encode() for name, value in headers.items()}
    try:
        policy.check_site("GET", path, {b"host": b"localhost:8080"} | sent)
    except HttpError as error:
        return str(error)
    return None


@pytest.mark.parametrize(
    "host",
    [
        "localhost",
        "127.0.0.1:80",
        "[::1]:80",
        "192.0.2.1",
        "corral:8080",
        "host.docker.internal",
        "Box.local.",
    ],
)
def test_a_name_that_no_stranger_can_own_is_allowed(host):
    assert refusal(AccessPolicy(), host=host) is None


@pytest.mark.parametrize("host", ["other.example", "localhost.other.example", "127.0.0.1.other.example"])
def test_another_name_is_refused_with_the_flag_that_allows_it(host):
    assert f"--allow-host {host}." in refusal(
        AccessPolicy(), host=f"{host}:8080", origin=f"http://{host}:8080"
    )
    assert refusal(AccessPolicy(AuthConfig(allow_keyless=True), address="0.0.0.0"), host=host)
    assert refusal(AccessPolicy(AuthConfig(allow_host=(host.upper(),))), host=host) is None
    assert refusal(AccessPolicy(AuthConfig(api_key=("k",)), address="0.0.0.0"), host=host) is None


@pytest.mark.parametrize(
    "origin", ["http://localhost:5173", "http://[::1]:1", "vscode-webview://1", "app://."]
)
def test_this_machines_pages_and_programs_are_allowed(origin):
    assert refusal(AccessPolicy(), origin=origin) is None


@pytest.mark.parametrize(
    "origin", ["https://other.example", "http://localhost.other.example", "http://192.0.2.1", "null"]
)
def test_another_origin_is_refused_with_the_flag_that_allows_it(origin):
    assert f"--allow-origin {origin}." in refusal(AccessPolicy(), origin=origin)
    for allowed in (origin, "*"):
        assert refusal(AccessPolicy(AuthConfig(allow_origin=(allowed,))), origin=origin) is None


def test_another_site_may_link_to_the_page_and_to_nothing_else():
    assert refusal(AccessPolicy(), "/", sec_fetch_site="cross-site") is None
    assert refusal(AccessPolicy(), sec_fetch_site="cross-site")


def test_a_refusal_quotes_what_it_tells_the_operator_to_type():
    assert refusal(AccessPolicy(), origin="http://a;b\x1b").endswith(r"--allow-origin 'http://a;b\x1b'.")


@pytest.mark.parametrize(
    "wrong", [{"allow_origin": ["chat.example.com"]}, {"allow_host": ["https://a.example"]}]
)
def test_a_setting_that_could_never_match_is_refused(wrong):
    with pytest.raises(InvalidRequestError, match="such as"):
        AuthConfig.from_keywords(wrong)


def test_an_allowed_page_passes_its_preflight_and_can_read_even_a_refusal(team):
    page = {"Origin": "https://chat.friend.example", "Host": "llm.example.com"}
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    replies = [
        team.send(None, "OPTIONS", "/v1/chat/completions", headers=page | asking),
        team.send(None, "GET", "/v1/models", headers=page),
        team.send("ann", "GET", "/v1/models", headers=page),
    ]
    assert [reply.status_code for reply in replies] == [200, 401, 200]
    assert {reply.headers["Access-Control-Allow-Origin"] for reply in replies} == {page["Origin"]}
    assert replies[0].headers["Access-Control-Allow-Headers"] == "authorization"


@pytest.mark.parametrize(
    "headers", [{"Origin": "https://friend.example.other.example"}, {"Host": "other.example"}]
)
def test_a_foreign_page_is_refused_in_the_dialects_shape_even_with_a_key(team, headers):
    reply = team.post("ann", "/v1/messages", {}, headers=headers)
    assert (reply.status_code, reply.json()["error"]["type"]) == (403, "permission_error")
    assert "Access-Control-Allow-Origin" not in reply.headers
