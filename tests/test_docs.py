import inspect
import re
from functools import cached_property
from pathlib import Path

import pytest

import corral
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


def has_docstring(thing):
    """A dataclass without a docstring gets its signature as one, and that does not count."""
    return bool(thing.__doc__) and not thing.__doc__.startswith(f"{getattr(thing, '__name__', '')}(")


def public_members(kind):
    """Yield the methods and properties that a class has from Corral's own code, and not from pydantic or msgspec."""
    ours = [base for base in reversed(kind.__mro__) if base.__module__.startswith("corral.")]
    for name, member in {name: member for base in ours for name, member in vars(base).items()}.items():
        is_code = inspect.isfunction(member) or isinstance(member, property | cached_property | classmethod)
        if is_code and not name.startswith("_"):
            yield f"{kind.__name__}.{name}", member


def test_every_public_class_method_and_property_has_a_docstring():
    public = {name: getattr(corral, name) for name in corral.__all__}
    for kind in [*filter(inspect.isclass, public.values())]:
        public.update(public_members(kind))
    assert {"Engine.chat", "AsyncEngine.chat", "Stream.reply", "Reply.collect"} <= public.keys()
    assert [name for name, thing in public.items() if not has_docstring(thing)] == []


def test_every_field_of_a_result_has_a_docstring():
    kinds = [kind for section in reference.result_sections().values() for kind in section]
    assert [kind.__name__ for kind in kinds if not has_docstring(kind)] == []
    fields = [(kind, member) for kind in kinds for member in reference.members(kind)]
    assert [f"{kind.__name__}.{member.name}" for kind, member in fields if not member.docstring] == []
