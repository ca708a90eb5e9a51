"""Hoperator's line protocol, through `Pipe` and through `corral pipe`."""

import io
import subprocess

import pytest

from corral import Options
from corral.compat.pipe import Pipe
from corral.core.events import Done
from tests import scripted, tiny
from tests.processes import workers_of
from tests.serving import CORRAL

SCRIPTS = {
    "colours": ["1.", " Red", "\n2. Blue"],
    "returns": ["DOS", " one\r", "\ntwo\r", "three\r"],
    "bytes": ["Café?", "<0xC3>", "<0xA9>"],
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(scripted.write(tmp_path_factory.mktemp("pipe") / "lists.gguf", SCRIPTS, template=tiny.CHATML))


def lines_of(prompt):
    """Encode a prompt as Hoperator's client does, which splits it at each of Python's line boundaries."""
    pieces = prompt.splitlines(keepends=True)
    lines = [f".appn${piece}" if piece.endswith("\n") else f".app${piece}\n" for piece in pieces]
    return "".join([*lines, ".gen$\n"]).encode()


def read_reply(stream):
    """Return the text of one reply, and fail on any line that is not part of the protocol."""
    text = ""
    while (line := stream.readline()) != ".done$\n":
        command, _, payload = line.removesuffix("\n").partition("$")
        text += payload + {".app": "", ".appn": "\n"}[command]
    return text


def as_client(output):
    return io.TextIOWrapper(output, encoding="utf-8")  # With universal newlines.


def serve(engine, model, sent, **options):
    output, notes = io.BytesIO(), []
    Pipe(engine, model, Options(temperature=0, **options), output, notes.append).serve(io.BytesIO(sent))
    output.seek(0)
    return output, notes


def test_the_reply_is_the_prompt_and_then_what_follows_it(engine, model):
    output, notes = serve(engine, model, b".appn$Colours:\n.app$1.\n.gen$\n.app$1.\n.gen$")
    client = as_client(output)
    assert [read_reply(client), read_reply(client)] == ["Colours:\n1. Red\n2. Blue", "1. Red\n2. Blue"]
    assert (client.read(), notes) == ("", [])


@pytest.mark.parametrize(
    "start", ["  spaces  \n\n", "a\fb\u2028c\x85d", "é日本🦙", ".done$\n.gen$\n$", "<s>"]
)
def test_the_echo_is_exact(engine, model, start):
    assert read_reply(as_client(serve(engine, model, lines_of(start + "1."))[0])) == start + "1. Red\n2. Blue"


def test_carriage_returns_never_shift_the_clients_count(engine, model):
    prompt = "a\r\nb\rDOS"
    assert (
        read_reply(as_client(serve(engine, model, lines_of(prompt))[0]))[len(prompt) :]
        == " one\ntwo\nthree\n"
    )


def test_no_line_splits_a_character(engine, model):
    assert serve(engine, model, lines_of("Café?"))[0].read().decode() == ".app$Café?\n.app$é\n.done$\n"


def test_other_lines_go_to_the_notes_and_quit_ends_it(engine, model):
    for quit in (b".quit", b".quit$"):
        output, notes = serve(engine, model, b".echo$hi\n.topn$3\n.app\n%s\n.gen$\n" % quit)
        assert output.read() == b""
        assert [note[:17] for note in notes] == ["hi", "Skipped '.topn$3'", "Skipped '.app': t"]


@pytest.mark.parametrize(("prompt", "cause"), [(b"x" * 3000, "2048 tokens"), (b"caf\xe9", "Unicode")])
def test_a_refused_prompt_is_echoed_and_done_and_the_next_is_answered(engine, model, prompt, cause):
    output, (note,) = serve(engine, model, b".app$%s\n.gen$\n" % prompt + lines_of("1."))
    assert [output.readline(), output.readline()] == [b".app$%s\n" % prompt, b".done$\n"]
    assert cause in note
    assert read_reply(as_client(output)) == "1. Red\n2. Blue"


def test_a_story_that_grows_is_not_computed_again(engine, model, monkeypatch):
    seen, events = [], engine.events
    monkeypatch.setattr(engine, "events", lambda *call: (seen.append(one) or one for one in events(*call)))
    serve(engine, model, lines_of("y" * 300) + lines_of("y" * 300 + " and on"))
    assert [event.usage.cached_tokens >= 300 for event in seen if isinstance(event, Done)] == [False, True]


def test_the_command_streams_and_outlives_its_worker(dense):
    command = [*CORRAL, "pipe", "-m", dense, "-t", "1", "-n", "5", "--temperature", "0", "--debug"]
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    with subprocess.Popen(command, bufsize=0, stderr=subprocess.DEVNULL, **pipes) as process:
        client = as_client(process.stdout)
        process.stdin.write(lines_of("Once"))
        first = read_reply(client)
        assert len("Once") < len(first) <= len("Once") + 5 * len("<|marker|>")

        (worker,) = workers_of(process.pid)
        worker.suspend()
        process.stdin.write(lines_of("Twice"))
        assert client.readline() == ".app$Twice\n"
        worker.kill()
        read_reply(client)

        process.stdin.write(lines_of("Once"))
        assert read_reply(client) == first
        process.stdin.close()
        assert (client.read(), process.wait()) == ("", 0)


def test_a_model_that_does_not_load_leaves_no_client_waiting(tmp_path):
    command = [*CORRAL, "pipe", "-m", tmp_path / "absent.gguf"]
    done = subprocess.run(command, input=lines_of("Once"), capture_output=True)
    assert (done.returncode, done.stdout) == (1, b".app$Once\n.done$\n")
    assert b"absent.gguf" in done.stderr


@pytest.mark.parametrize(("flags", "fills"), [([], False), (["-n", "-1"], True)])
def test_the_command_has_a_limit_unless_it_is_lifted(dense, tmp_path, flags, fills):
    (file := tmp_path / "endless.yaml").write_text(f"{{model: {dense}, context: 256, ignore_eos: true}}")
    done = subprocess.run([*CORRAL, "pipe", "-m", file, *flags], input=lines_of("Once"), capture_output=True)
    assert (done.returncode, b"context of 256" in done.stderr) == (0, fills)
