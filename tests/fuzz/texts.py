"""Hypothesis settings and a text strategy for all fuzz tests.

The tests run a few seeded examples, unless a variable such as `FUZZ=5000` asks for a random search.
"""

import os

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

_EXAMPLES = os.environ.get("FUZZ")

fuzzing = settings(
    max_examples=int(_EXAMPLES or 60),
    derandomize=not _EXAMPLES,
    suppress_health_check=list(HealthCheck),
)


def soup(words, joint="", most=14):
    """Return a strategy for texts of up to `most` of these words, in any order and with some stray characters."""
    word = st.sampled_from([*words, None]).flatmap(lambda one: st.just(one) if one else st.text(max_size=2))
    return st.lists(word, max_size=most).map(joint.join)
