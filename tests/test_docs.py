import re
from pathlib import Path

from scripts import reference

ROOT = Path(__file__).parent.parent


def test_the_reference_is_current():
    assert reference.PAGE.read_text() == reference.page(), "run scripts/reference.py"


def test_every_file_that_the_docs_name_exists():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        text = page.read_text()
        for link in re.findall(r"\]\((?!http)([^)#]+)", text):
            assert (page.parent / link).exists(), f"{page.name}: {link}"
        for path in re.findall(r"`(\w+/[\w/]+\.py)`", text):
            assert (ROOT / path).exists() or (ROOT / "src/corral" / path).exists(), f"{page.name}: {path}"
