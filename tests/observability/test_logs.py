import json
import logging
import select
import shlex
import socket
import warnings

import pytest

from corral.config.server import LogConfig
from corral.server.observability import logging as output
from corral.server.observability.logging import logging_to_stderr
from tests.observability.asking import complete, line_of
from tests.processes import eventually

HELLO = [{"role": "user", "content": "Hello"}]
FORGERY = 'x" status=200\r\n\x1b[2J\u2028\x85time=now \\'


def fields_of(line):
    return dict(word.split("=", 1) for word in shlex.split(line))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", {"messages": HELLO, "max_tokens": 2}),
        ("/v1/messages", {"messages": HELLO, "max_tokens": 2}),
        ("/v1/responses", {"input": "Hello", "max_output_tokens": 2}),
        ("/api/chat", {"messages": HELLO, "options": {"num_predict": 2}}),
    ],
)
def test_each_request_has_one_line_with_the_id_of_its_reply(server, keys, path, body, stream):
    reply = server.http.post(path, json=body | {"model": "dense", "stream": stream}, headers=keys["ann"])
    fields = fields_of(line_of(server, reply))
    assert fields.items() >= {"path": path, "key": "ann", "status": "200", "outcome": "ok"}.items()
    assert int(fields["prompt_tokens"]) > 5


def test_the_official_clients_find_the_id(server, keys):
    asked = {"model": "dense", "messages": HELLO, "max_tokens": 1, "extra_headers": keys["ann"]}
    assert server.openai.chat.completions.create(**asked)._request_id.startswith("req_")
    assert server.anthropic.messages.create(**asked)._request_id.startswith("req_")


def test_the_log_holds_no_prompt_and_no_key(server, keys):
    replies = [
        complete(server, "SECRET"),
        complete(server, "a", grammar="root ::= SECRET"),
        complete(server, "a", model="SECRET"),
        complete(server, "a", {"Authorization": "Bearer SECRET"}),
        server.http.get("/v1/models?key=SECRET"),
    ]
    statuses = [fields_of(line_of(server, reply))["status"] for reply in replies]
    assert statuses == ["200", "400", "404", "401", "200"]
    for secret in ("SECRET", keys["boss"]["Authorization"].split()[1]):
        assert secret not in "".join(server.log)


def test_a_path_cannot_forge_a_line_or_a_field(server):
    reply = server.http.get("/" + "".join(f"%{byte:02x}" for byte in FORGERY.encode()))
    line = line_of(server, reply)
    assert line.removesuffix("\n").isprintable()
    assert fields_of(line)["status"] == "404"
    assert fields_of(line)["path"].endswith("time=now \\")


def test_prompts_are_logged_when_asked_for_and_every_line_is_json(candid):
    with socket.create_connection(("127.0.0.1", candid.http.base_url.port)) as raw:
        raw.sendall(b"not HTTP\r\n\r\n")
        assert b"400" in raw.recv(100)
    assert json.loads(line_of(candid, complete(candid, FORGERY)))["prompts"] == [[FORGERY]]
    assert {json.loads(line)["level"] for line in candid.log} == {"info", "warning"}


@pytest.fixture
def written(capfd, monkeypatch):
    """A function that returns what a log has written, once that log has ended."""
    monkeypatch.setattr(output, "_LAST_LINES_SECONDS", 60)
    return lambda: capfd.readouterr().err


def test_a_traceback_stays_on_one_line(written):
    with logging_to_stderr(LogConfig()):
        logging.getLogger("uvicorn.error").error("Failed.", exc_info=ValueError(FORGERY))
    assert written().removesuffix("\n").isprintable()


def test_a_python_warning_is_an_entry_like_any_other(written):
    with logging_to_stderr(LogConfig(log_format="json")):
        warnings.warn("Mind this.", stacklevel=1)
    assert "Mind this." in json.loads(written())["event"]


def test_a_log_that_has_ended_leaves_the_level_as_it_was(caplog):
    caplog.set_level(logging.ERROR, "corral")
    with logging_to_stderr(LogConfig()):
        assert logging.getLogger("corral").level == logging.INFO
    assert logging.getLogger("corral").level == logging.ERROR


def test_a_log_that_nothing_reads_drops_lines_and_says_so(monkeypatch):
    monkeypatch.setattr(output, "_BACKLOG_BYTES", 1000)
    log, (ours, theirs) = logging.getLogger("corral"), socket.socketpair()
    monkeypatch.setattr("sys.stderr", theirs)

    def takes_a_line():
        """Lines are dropped until the writer has counted what it wrote."""
        log.warning("Next.")
        return select.select([ours], [], [], 0)[0]

    with ours, theirs, logging_to_stderr(LogConfig()):
        for letters in (5_000_000, 1, 1):
            log.warning("x" * letters)
        with ours.makefile() as lines:
            assert len(lines.readline()) == 5_000_001
            assert eventually(takes_a_line)
            assert "lines of the log were dropped" in lines.readline()


def test_polls_and_the_pages_files_are_logged_only_when_they_fail(server):
    quiet = [server.http.get(path) for path in ("/health", "/page/main.js")]
    assert line_of(server, server.http.get("/page/absent.js"))
    assert not any(reply.headers["x-request-id"] in line for reply in quiet for line in server.log)
