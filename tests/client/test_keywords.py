from scripts import keywords


def test_the_typed_keywords_are_current():
    assert keywords.MODULE.read_text() == keywords.source(), "run scripts/keywords.py"
