"""What the fuzzers share. They run the same few examples each time, unless `FUZZ=5000` asks for a search."""

import os

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

_EXAMPLES = os.environ.get("FUZZ")

fuzzing = settings(
    max_examples=int(_EXAMPLES or 60),
    derandomize=not _EXAMPLES,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)


def soup(words, joint="", most=14):
    """A language's own words in any order, with a stray character now and then."""
    word = st.sampled_from([*words, None]).flatmap(lambda one: st.just(one) if one else st.text(max_size=2))
    return st.lists(word, max_size=most).map(joint.join)
