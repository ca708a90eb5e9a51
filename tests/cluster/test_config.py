import subprocess
import sys

import pytest

from corral import InvalidRequestError
from corral.cluster.config import ClusterConfig


def test_each_keyword_reaches_its_own_part():
    config = ClusterConfig.of(
        {"model": "m", "replicas": 3, "api_key": ["k"], "max_queue": 5, "memory": "1GB", "num_ctx": 512}
    )
    assert (config.layout.replicas, config.access.api_key, config.limits.max_queue) == (3, ("k",), 5)
    assert config.engine_keywords == {"memory": 10**9, "context": 512}


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"model": None}, "model is required"),
        ({"replica": 2}, "Did you mean 'replicas'"),
        ({"replicas": 3, "max_replicas": 2}, "must not be less"),
        ({"keep_alive": "5m"}, "keep_alive cannot be set"),
        ({"max_loaded": 2}, "max_loaded cannot be set"),
    ],
)
def test_a_mistake_is_named(keywords, words):
    with pytest.raises(InvalidRequestError, match=words):
        ClusterConfig.of({"model": "m"} | keywords)


def test_without_ray_the_command_says_what_to_install():
    code = "import sys; sys.modules['ray'] = None; from corral.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", code, "cluster", "m"], capture_output=True, text=True)
    assert done.returncode == 1
    assert "pip install 'ray[serve]" in done.stderr
