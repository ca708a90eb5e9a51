"""Whatever a release offered is still there. Additions pass, and `tests/surface.py` explains the files."""

import sys
from pathlib import Path

import pytest

from tests import surface

RELEASES = sorted(Path(__file__).with_name("released").glob("*.txt"))
# The default was False, and beat a model file's `truncate: true`. Without such a file, None does what False did.
CORRECTED = {
    f"python corral.{engine}.{method}(truncate)": {"= null", "by name"}
    for engine in ("Engine", "AsyncEngine")
    for method in ("embed", "rerank")
}


@pytest.mark.parametrize("file", RELEASES, ids=lambda file: file.stem)
def test_nothing_that_was_released_is_gone(file, tmp_path):
    released = surface.from_text(file.read_text()) | CORRECTED
    if sys.platform != "linux":  # Prometheus's client reads these from /proc.
        released = {name: one for name, one in released.items() if not name.startswith("metric process_")}
    if lines := surface.broken(released, surface.today(tmp_path, public=released)):
        pytest.fail("\n".join([f"Users of {file.stem} would miss these:", *lines]), pytrace=False)


@pytest.mark.parametrize(
    ("now", "expected"),
    [
        ("f\nf(a) | at 0 | required\nf(b) | = 1\nf(c) | = 2\ng\ng(a) | required", []),
        ("f\nf(a) | at 0 | = 0\nf(b) | = 1", []),
        ("f\nf(a) | at 0 | required", ["f(b): gone"]),
        ("f\nf(a) | at 1 | required\nf(b) | = 1", ["f(a): was ['at 0'], is ['at 1']"]),
        ("f\nf(a) | at 0 | required\nf(b) | = 1\nf(c) | required", ["f(c): newly required"]),
    ],
)
def test_only_what_breaks_a_caller_counts(now, expected):
    assert RELEASES
    released = surface.from_text("f\nf(a) | at 0 | required\nf(b) | = 1")
    assert surface.broken(released, surface.from_text(now)) == expected
