"""`run_table` and `corral batch --prompt`: formats, columns, files as spreadsheets save them, and resuming."""

import csv
import json
import subprocess
import sys
from queue import SimpleQueue

import duckdb
import pytest

import corral
from tests import scripted

SCRIPTS = {"sum": ["=SUM(A1)"], "cold": ["-5"], "": ["Hello", " there."]}
CELLS = [["id", "text"], ["007", 'a "b", c\r\nd'], ["1e3", "café; =1"]]
REPLIED = [["id", "text", "reply", "error"], *([*row, "Hello there.", ""] for row in CELLS[1:])]
CSV = 'id,text\n007,"a ""b"", c\r\nd"\n1e3,café; =1\n'


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return scripted.write(tmp_path_factory.mktemp("scripted") / "scripted.gguf", SCRIPTS)


@pytest.fixture
def run(engine, model, tmp_path):
    def run(content, source="in.csv", target="out.csv", **arguments):
        if content is not None:
            (tmp_path / source).write_bytes(content.encode() if isinstance(content, str) else content)
        arguments = {"model": model, "prompt": "Say: {text}", "progress": False} | arguments
        return corral.run_table(engine, tmp_path / source, tmp_path / target, **arguments)

    return run


@pytest.fixture
def output(tmp_path):
    def output(name="out.csv"):
        with (tmp_path / name).open(encoding="utf-8", newline="") as file:
            return list(csv.reader(file))

    return output


@pytest.mark.parametrize("ending", ["tsv", "jsonl", "parquet"])
def test_cells_come_through_every_format_unchanged(run, output, ending):
    run(CSV, target=f"it's [1].{ending}")
    result = run(None, source=f"it's [1].{ending}")
    assert [row[:4] for row in output()] == REPLIED
    assert result.columns == tuple(output()[0][4:]) == ("reply_2", "error_2")


def test_json_values_keep_their_types(run, tmp_path):
    rows = [
        {"text": "2020-01-01", "n": 1, "mixed": "1", "huge": 2**64 - 1, "tags": ["a"], "deep": {"a": [1]}},
        {"text": "b", "n": None, "mixed": 1, "huge": 1, "tags": [], "deep": {"b": None}},
    ]
    run("\n".join(map(json.dumps, rows)), "in.jsonl", "out.jsonl")
    written = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert written == [row | {"reply": "Hello there.", "error": None} for row in rows]
    run(None, "in.jsonl", "out.parquet")
    types = duckdb.read_parquet(str(tmp_path / "out.parquet")).types
    assert " ".join(map(str, types)) == "VARCHAR BIGINT JSON JSON VARCHAR[] JSON VARCHAR VARCHAR"


@pytest.mark.parametrize(
    ("content", "arguments"),
    [
        ('\ufeffid;text\r\n007;"a ""b"", c\r\nd"\r\n1e3;"café; =1"\r\n', {}),
        (CSV.encode("utf-16"), {}),
        (CSV.encode("cp1252"), {"encoding": "cp1252"}),
        (f"Reviews\n\n{CSV}\n", {"skip_rows": 1}),
        (f'"Reviews\r\nof May",\n{CSV}', {"skip_rows": 2}),
    ],
)
def test_files_as_spreadsheets_save_them(run, output, content, arguments):
    run(content, **arguments)
    assert output() == REPLIED


@pytest.mark.parametrize("title", ["", '"Prices\nin May";\r\n'])
def test_a_name_in_the_header_may_span_lines(run, output, title):
    run(f'{title}"Price\n(EUR)";text\r\n007;a\r\n', skip_rows=title.count("\n"))
    assert [row[:2] for row in output()] == [["Price\n(EUR)", "text"], ["007", "a"]]


def test_long_ids_and_lists_come_through_parquet(run, output):
    rows = [{"text": "a", "id": 10**30 + 1, "tags": ["a, b", "c"]}]
    run(json.dumps(rows[0]), "in.jsonl", "out.parquet")
    run(None, "out.parquet")
    assert output()[1][:3] == ["a", str(10**30 + 1), '["a, b","c"]']


@pytest.mark.parametrize(("kind", "cell"), [({}, "1"), ({"type": ["null"]}, "")])
def test_a_schema_with_fields_need_not_say_that_it_is_an_object(run, output, kind, cell):
    run(
        "text\na\n",
        json_schema={"properties": {"n": {"const": 1}}, "required": ["n"], **kind},
        reasoning_budget=0,
    )
    assert output()[1] == ["a", cell, ""]


def test_the_answers_outlast_a_failure_to_put_the_output_in_place(run, monkeypatch):
    def fail(_):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises(corral.InvalidRequestError, match="No space"):
        patch.setattr("os.fsync", fail)
        run(CSV)
    assert run(None).resumed == 2


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("id,txt\n1,a\n", "no column 'text', only 'id', 'txt'"),
        (f"Reviews,\n{CSV}", "only 'Reviews', ''.*--skip-rows"),
        ("text,text\na,b\n", "several columns named 'text'"),
        ("id,text\n1,a\n2,b,c\n3,d\n", "Line: 3.*Expected Number of Columns: 2 Found: 3"),
        (CSV.encode("cp1252"), "not UTF-8.*--encoding"),
        ("id,text\r\n1,a\n2,b\r\n", "mixes kinds of line ending"),
        ("", "is empty"),
    ],
)
def test_a_wrong_table_is_named_before_any_work(run, tmp_path, content, cause):
    with pytest.raises(corral.InvalidRequestError, match=cause):
        run(content, model="absent.gguf")
    assert not (tmp_path / "out.csv").exists()


def test_a_reply_that_looks_like_a_formula_stays_text_in_a_csv(run, output, tmp_path):
    run(",text\n=1,sum\n2,cold\n")
    assert output() == [
        ["", "text", "reply", "error"],
        ["=1", "sum", "'=SUM(A1)", ""],
        ["2", "cold", "-5", ""],
    ]
    run(None, target="out.jsonl")
    assert '"reply":"=SUM(A1)"' in (tmp_path / "out.jsonl").read_text()


def test_labels_give_what_classify_gives(engine, dense, run, output):
    run("text,label\na {text},x\n", model=dense, prompt="{{{text}}}", labels=["yes", "no"], system="Well?")
    (expected,) = engine.classify(dense, ["{a {text}}"], ["yes", "no"], "Well?")
    header, row = output()
    assert header == ["text", "label", "label_2", "probability", "error"]
    assert (row[1:3], float(row[3])) == (["x", expected.label], pytest.approx(expected.probability, abs=1e-3))


def test_a_schema_gives_a_column_for_each_field_and_failed_rows_are_retried(run, output):
    fields = {
        "age": {"type": "integer", "minimum": -7, "maximum": -7},
        "pets": {"const": ["cat"]},
        "note": {"const": "@x"},
    }
    schema = {"type": "object", "properties": fields, "required": [*fields]}
    assert run("text\na\n", json_schema=schema, reasoning_budget=0, max_tokens=2).failed == 1
    assert output()[1][:4] == ["a", "", "", ""] and "ran out of tokens" in output()[1][4]
    run(None, json_schema=schema, reasoning_budget=0)
    assert output() == [["text", "age", "pets", "note", "error"], ["a", "-7", '["cat"]', "'@x", ""]]


def test_a_row_fails_alone_and_a_cut_reply_is_counted(run, output):
    result = run(f"id,text\n1,\n2,{'a ' * 3000}\n3,c\n", max_tokens=1)
    assert (result.answered, result.failed, result.cut) == (1, 2, 1)
    empty, long, cut = output()[1:]
    assert "are empty" in empty[3] and "context length" in long[3] and cut[2:] == ["Hello", ""]


def test_only_new_rows_are_answered_again(run, output):
    assert (run("text\na\ncold\na\n", limit=2).answered, len(output())) == (2, 3)
    assert (run(None).resumed, run(None).resumed, run("text\nsum\na\ncold\na\n").resumed) == (2, 3, 3)
    assert [row[1] for row in output()[1:]] == ["'=SUM(A1)", "Hello there.", "-5", "Hello there."]


def test_an_output_is_replaced_only_when_that_loses_nothing(run, tmp_path):
    target = tmp_path / "out.csv"
    target.write_text("mine")
    with pytest.raises(corral.InvalidRequestError, match=r"exists already.*--overwrite"):
        run(CSV)
    with pytest.raises(corral.ModelNotFoundError):
        run(None, model="absent.gguf", overwrite=True)
    with pytest.raises(corral.InvalidRequestError, match="Line: 2"):
        run("text\na,b\n", overwrite=True)
    assert target.read_text() == "mine"
    run(CSV, overwrite=True)
    with pytest.raises(corral.InvalidRequestError, match="another prompt"):
        run(None, prompt="{text}?")
    target.write_text("corrected")
    with pytest.raises(corral.InvalidRequestError, match="has changed since"):
        run(None)
    target.unlink()
    assert run(None, prompt="{text}?").resumed == 0


def test_the_table_library_is_imported_only_for_a_table():
    code = "import sys, corral.cli, corral.batch; sys.exit('duckdb' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_table_resumes_while_the_traceback_of_a_ctrl_c_is_kept(engine, dense, tmp_path, monkeypatch):
    class Interrupted(SimpleQueue):
        def get(self):
            raise KeyboardInterrupt

    def run():
        files = tmp_path / "in.csv", tmp_path / "out.csv"
        return corral.run_table(engine, *files, model=dense, prompt="{text}", max_tokens=1, progress=False)

    (tmp_path / "in.csv").write_text("text\n" + "red\n" * 60)  # These are more rows than run at once.
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt) as _kept:
        patch.setattr("corral.client.bulk.SimpleQueue", Interrupted)
        run()
    assert run().answered == 60
