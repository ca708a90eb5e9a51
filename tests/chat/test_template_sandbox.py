"""The sandbox limits the time that a template takes and the size of what it builds."""

import itertools
from types import SimpleNamespace

import pytest

from corral.chat.template import ChatTemplate
from corral.core.errors import InvalidRequestError

MANY = "{% set many = range(99999)|list %}"
DOUBLING = "{% set it = namespace(s='ab') %}{% for _ in range(60) %}{% set it.s = it.s OP it.s %}{% endfor %}"


@pytest.fixture(autouse=True)
def _small_limits(monkeypatch):
    """Each look at the clock takes a millisecond. On the real one, a garbage collection can use up the limit."""
    clock = SimpleNamespace(thread_time=itertools.count(step=0.001).__next__)
    monkeypatch.setattr("corral.chat.template.time", clock)
    monkeypatch.setattr("corral.chat.template._MAX_RENDER_SECONDS", 0.05)
    monkeypatch.setattr("corral.chat.template._MAX_CHARACTERS", 100_000)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (MANY + "{% for a in many %}{% for b in many if b < 0 %}{% endfor %}{% endfor %}", "seconds"),
        ("{% macro f(n) %}{{ n and f(n-1) and f(n-1) }}{% endmacro %}{{ f(60) }}", "seconds"),
        (DOUBLING.replace("OP", "~"), "characters"),
        (DOUBLING.replace("OP", "+"), "characters"),
        ("{% set all = [1] %}{% for _ in range(60) %}{{ all.extend(all) }}{% endfor %}", "characters"),
        ("{% macro f(text) %}{{ f(text ~ text) }}{% endmacro %}{{ f('ab') }}", "characters"),
        ("{% set all %}{% for _ in range(999) %}{{ 'a' * 999 }}{% endfor %}{% endset %}", "characters"),
        ("{{ 'a' * 10**12 }}", "characters"),
        ("{{ 10**12 * [1] }}", "characters"),
        ("{{ 9 ** (9 ** 99) }}", "number"),
    ],
)
def test_a_runaway_template_is_stopped(source, words):
    with pytest.raises(InvalidRequestError, match=words):
        ChatTemplate(source).render([], {})


def test_loops_keep_their_features_and_each_rendering_has_its_own_time():
    template = ChatTemplate(
        "{% for m in messages %}{{ loop.revindex }}{{ m }}{{ '-' * 2 if not loop.last }}{% else %}none{% endfor %}"
    )
    for _ in range(2000):
        assert template.render(["a", "b"], {}) == "2a--1b"
    assert template.render([], {}) == "none"
