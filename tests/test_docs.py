import re
from pathlib import Path

import pytest

from scripts import reference

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize("path", reference.PAGES, ids=lambda path: path.name)
def test_the_generated_pages_are_current(path):
    assert path.read_text() == reference.PAGES[path](), "run scripts/reference.py"


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_file_and_heading_that_the_docs_name_exists():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        text = page.read_text()
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", text):
            target = page.parent / file if file else page
            assert target.exists() and (not anchor or anchor in anchors(target)), (
                f"{page.name}: {file}#{anchor}"
            )
        for path in re.findall(r"`(\w+/[\w/]+\.py)`", text):
            assert (ROOT / path).exists() or (ROOT / "src/corral" / path).exists(), f"{page.name}: {path}"
