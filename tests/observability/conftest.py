import pytest

from corral.core.keys import KeyFile
from tests.serving import serving


@pytest.fixture(scope="module")
def keys_file(tmp_path_factory):
    return KeyFile(tmp_path_factory.mktemp("watched") / "keys.json")


@pytest.fixture(scope="module")
def keys(keys_file):
    """The headers of each caller."""
    made = {name: keys_file.add(name, admin=name == "boss") for name in ("boss", "ann", "bob", "eve")}
    return {name: {"Authorization": f"Bearer {key}"} for name, key in made.items()}


@pytest.fixture(scope="module")
def server(dense, keys_file, keys):
    # The tests leave their endless streams unread, which must not end them.
    flags = ["--keys-file", keys_file.path, "--threads", 1, "--parallel", 2, "--max-unread", 10**6]
    with serving(dense, *flags) as server:
        server.http.headers.update(keys["boss"])
        yield server


@pytest.fixture(scope="module")
def candid(dense):
    """A server that logs prompts, as JSON, and whose tenants share the cache."""
    flags = ["--log-format", "json", "--log-prompts", "--share-cache", "--api-key", "k", "--threads", 1]
    with serving(dense, *flags) as server:
        server.http.headers["x-api-key"] = "k"
        yield server
