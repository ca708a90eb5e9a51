"""The chat of `corral run`, in a real terminal."""

import json

import pytest
from rich.console import Console

from corral.cli.chat import markdown
from corral.cli.chat.options import FIELDS, parse_options
from corral.core.errors import InvalidRequestError
from tests import scripted
from tests.cli.driving import chatting, invoke

TEXT = """# Title

List<String> and **bold**.
A second line.

1. one

2. two

```python
def f():

    return 1
```

[1]: http://example.com
"""
RENDERED = """Title

List<String> and bold.
A second line.

 1 one
 2 two

def f():

    return 1

[1]: http://example.com
"""


def test_a_chat_takes_commands_and_pastes_and_goes_on_past_the_context(tmp_path):
    model, file, mine = scripted.write(tmp_path / "m.gguf"), tmp_path / "chat.json", tmp_path / "mine.json"
    mine.write_text("[1]")
    with chatting(model, "--context", 256) as terminal:
        terminal.ask("")
        assert "\x1b[2mLet me" in terminal.ask("Think\r")
        assert "Did you mean /set?" in terminal.ask("/sett x\r")
        assert "less than or equal to 1" in terminal.ask("/set top_p 3\r")
        terminal.ask("/set parameter num_predict 1\r")
        terminal.ask('/set stop "a b" \\n\r')
        terminal.ask("/syst\t Be brief.\r")
        terminal.ask("\x1b[200~one\r/two\x1b[201~\r")
        terminal.ask('"""three\r\tfour"""\r')
        assert "not a saved chat" in terminal.ask(f"/save {mine}\r")
        terminal.ask(f"/save {file}\r")
        terminal.ask("/clear\r")
        assert "Loaded 6 messages" in terminal.ask(f"/load {file}\r")
        screen = terminal.ask("x" * 150 + "\r")
        assert "Hello" in screen and "no longer sees the oldest turns" in screen
    saved = json.loads(file.read_text())
    assert (saved["system"], saved["options"]) == ("Be brief.", {"max_tokens": 1, "stop": ["a b", "\n"]})
    texts = [message["content"] for message in saved["messages"]]
    assert texts == ["Think", "Hello there.", "one\n/two", "Hello", "three\n\tfour", "Hello"]
    assert mine.read_text() == "[1]"


@pytest.mark.parametrize("piece_length", [1, 7, len(TEXT)])
def test_markdown_loses_no_text_however_it_arrives(piece_length, capsys, monkeypatch):
    monkeypatch.setattr(markdown, "_LEAST_REST_SECONDS", 0)
    monkeypatch.setattr(markdown, "_REST_FACTOR", 0)
    monkeypatch.setattr(markdown, "Console", lambda **keywords: Console(force_terminal=False, **keywords))
    stream = markdown.MarkdownStream()
    for start in range(0, len(TEXT), piece_length):
        stream.add(TEXT[start : start + piece_length])
    stream.flush()
    assert capsys.readouterr().out == RENDERED


def test_every_option_is_a_flag_and_no_new_one_reads_a_servers_variable():
    shown = invoke("run", "--help-all")[0]
    assert [name for name in FIELDS if f"--{name.replace('_', '-')} " not in shown] == []
    assert "CORRAL_MEMORY" not in shown


def test_options_that_hold_objects_are_read_from_json_and_files(tmp_path):
    (file := tmp_path / "schema.json").write_text('{"type": "object"}', "utf-16")
    given = {"json_schema": str(file), "logit_bias": '{"5": 2}', "adapters": ['{"id": 1}'], "seed": "7"}
    expected = {"json_schema": {"type": "object"}, "logit_bias": {"5": 2}, "adapters": [{"id": 1}], "seed": 7}
    assert parse_options(given) == expected
    with pytest.raises(InvalidRequestError, match="logit_bias must be JSON"):
        parse_options({"logit_bias": "5:2"})


def test_a_request_for_a_new_seed_is_sent_so_that_it_beats_a_model_files():
    assert parse_options({"top_k": "3"}, parse_options({"seed": "-1"})) == {"seed": -1, "top_k": 3}
    assert parse_options({"seed": None}) == {"seed": None}
