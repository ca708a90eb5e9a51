"""A server of their own for the tests of the Models tab, since they change its models."""

import os
import shutil
from contextlib import contextmanager

from corral.core.keys import KeyFile
from tests import tiny
from tests.serving import serving
from tests.webui.conftest import Site

PHONE = {"viewport": {"width": 360, "height": 640}, "is_mobile": True, "has_touch": True}


@contextmanager
def models_site(home, hub, *names):
    """Serve a tiny model under each name, from `home/models`. The hub counts as hanging after two seconds."""
    (folder := home / "models").mkdir(exist_ok=True)
    model = tiny.write(home / "tiny.gguf")
    for name in names:
        shutil.copy(model, folder / f"{name}.gguf")
    (home / "keys.json").unlink(missing_ok=True)
    file = KeyFile(home / "keys.json")
    keys = {"admin": file.add("admin", admin=True), "guest": file.add("guest")}
    variables = {
        "CORRAL_HOME": str(home),
        "HF_ENDPOINT": hub.url,
        "HF_TOKEN": "none",
        "HF_HUB_ETAG_TIMEOUT": "2",
        "HF_HUB_DOWNLOAD_TIMEOUT": "300",  # A stalled download stays so until its test lets it go on.
    }
    with serving(
        "--models-dir", folder, "--threads", 1, "--memory", "2GB", env=os.environ | variables
    ) as server:
        server.http.headers["Authorization"] = f"Bearer {keys['admin']}"
        yield Site(server, keys)


def row(page, name):
    return page.get_by_role("list", name="Models").get_by_role("listitem", name=name, exact=True)
