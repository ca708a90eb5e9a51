"""The recipes in examples/ run, and print what they promise."""

from examples import label_table, retrieve, tool_loop
from tests import scripted


def test_labelling_a_table(dense, tmp_path, capsys):
    (tmp_path / "in.csv").write_text("text\nI love it\nIt broke at once\n")
    label_table.main(tmp_path / "in.csv", tmp_path / "out.csv", dense)
    lines = capsys.readouterr().out.splitlines()
    assert lines == sorted(lines) and {line.split(": ")[1] for line in lines} == {
        "I love it",
        "It broke at once",
    }


def test_retrieval_with_reranking(embedder, reranker, tmp_path, capsys):
    (tmp_path / "notes.txt").write_text(
        "Tax is due in May.\n\nPenguins breed in Antarctica.\nCats eat fish.\n"
    )
    retrieve.main(tmp_path / "notes.txt", "Where do penguins live?", embedder, reranker)
    assert capsys.readouterr().out == "Penguins breed in Antarctica.\n"


def test_a_tool_loop(tmp_path, capsys):
    call = scripted.call("days_between", start="2024-02-01", end="2024-03-01")
    model = scripted.write(tmp_path / "scripted.gguf", {"<tool_response>": ["29 days."], "": [call]})
    tool_loop.main(model, "How long was February 2024?")
    assert capsys.readouterr().out == "A tool gave 29\n29 days.\n"
