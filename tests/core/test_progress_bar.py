"""The progress bar in a terminal and in a log."""

from corral.core.progress_bar import ProgressBar


def test_a_log_gets_each_tasks_first_line_and_a_final_one(capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "0")
    with ProgressBar("bytes") as bar:
        bar.update("a", 0, 3, label="", line=None)
        for done in (1, 2, 3):
            bar.update("a", done, 3, label="", line=f"[a] {done}", final=done == 3)
        bar.update("b", 0, None, label="", line="b")
    assert capsys.readouterr() == ("", "[a] 1\n[a] 3\nb\n")


def test_a_terminal_gets_a_bar_and_standard_output_is_left_alone(capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    with ProgressBar("rows") as bar:
        bar.update("batch", 1, 3, label="rows, 0 failed", line="for a log")
        print("a reply")
        bar.update("batch", 3, 3, label="rows, 1 failed", line="for a log")
    out, err = capsys.readouterr()
    assert out == "a reply\n"
    assert "3/3" in err
    assert "rows, 1 failed" in err
    assert "for a log" not in err
