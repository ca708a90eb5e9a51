"""One browser and one server for all tests. Each test has a fresh profile, and is held to the page's promises."""

import json
import os
import shutil
import threading
from dataclasses import dataclass

import pytest
from playwright.sync_api import expect, sync_playwright

from corral.core.keys import KeyFile
from tests import multimodal, scripted, tiny
from tests.catalog.hub_server import Hub
from tests.processes import suspended
from tests.serving import Server, serving
from tests.webui.sample_data import HOSTILE_NAME, SCRIPTS

_PATIENCE_MILLISECONDS = 30_000
# The browser alone maps this name to loopback. A page there is no secure context, like one on another machine.
_LAN_HOST = "corral.internal"
_LAUNCH = {
    # The shell has no window to draw, and so takes under half the time.
    "executable_path": shutil.which("chromium-headless-shell") or shutil.which("chromium"),
    "args": [
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-quic",
        "--no-proxy-server",
        f"--host-resolver-rules=MAP {_LAN_HOST} 127.0.0.1",
    ],
}
_WATCH_THE_POLICY = (
    "addEventListener('securitypolicyviolation', (event) => reportFault(event.violatedDirective))"
)

expect.set_options(timeout=_PATIENCE_MILLISECONDS)


@dataclass
class Site:
    server: Server
    keys: dict[str, str]

    def suspended(self, name):
        """Return a context in which a model's worker is suspended."""
        models = self.server.http.get("/corral/models").json()["models"]
        (pid,) = [model["pid"] for model in models if model["name"] == name]
        return suspended(pid)


@pytest.fixture(scope="package")
def hub(tmp_path_factory):
    with Hub(tmp_path_factory.mktemp("hub")) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,)).start()
        yield hub
        hub.go_on.set()
        hub.shutdown()


@pytest.fixture(scope="package")
def site(tmp_path_factory, hub):
    folder, home = tmp_path_factory.mktemp("models"), tmp_path_factory.mktemp("page")
    model = scripted.write(folder / "scripted.gguf", SCRIPTS, context=2**16)
    shutil.copy(model, folder / f"{HOSTILE_NAME}.gguf")
    scripted.write(folder / "short.gguf", SCRIPTS, context=512)
    (folder / "broken.gguf").write_text("<!DOCTYPE html>")
    tiny.write(home / "eyes.gguf")
    multimodal.write_projector(home / "mmproj.gguf")
    tiny.write_lora(home / "lora.gguf")
    (home / "eyes.yml").write_text(
        "{name: eyes, mmproj: mmproj.gguf, lora_adapter: lora.gguf,"
        " parameters: {model: eyes.gguf, temperature: 0.25, max_tokens: 3}}"
    )
    file = KeyFile(home / "keys.json")
    keys = {"admin": file.add("admin", admin=True), "guest": file.add("guest"), "writer": file.add("writer")}
    flags = ["--models-dir", folder, "--config-file", home / "eyes.yml", "--default-model", "scripted"]
    variables = {"CORRAL_HOME": str(home), "HF_ENDPOINT": hub.url, "HF_TOKEN": "none"}
    with serving(*flags, "--threads", 1, env=os.environ | variables) as server:
        server.http.headers["Authorization"] = f"Bearer {keys['admin']}"
        yield Site(server, keys)


@pytest.fixture(scope="module")
def browser():
    """A browser for one file. Playwright holds this thread's event loop, which a later file may need."""
    assert _LAUNCH["executable_path"], "These tests need `chromium-headless-shell` or `chromium` on the PATH."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(**_LAUNCH)


@pytest.fixture
def visit(browser, site):
    """Opens the page. Afterwards, nothing may have been thrown, broken the policy or left the server.

    A `script` runs before the page's own, in each tab. The profile is in memory, as a private window's is, unless
    `profile` names a folder for it.
    """
    faults, contexts = [], []

    def visit(section="chat", key="admin", *, on_lan=False, script="", profile=None, **device):
        def check(request):
            if not request.url.removeprefix("blob:").startswith(f"{url}/"):
                faults.append(request.url)

        url = site.server.url.replace("127.0.0.1", _LAN_HOST) if on_lan else site.server.url
        stored = [{"name": "corral.1.key", "value": json.dumps(site.keys[key])}] if key else []
        if profile:
            context = browser.browser_type.launch_persistent_context(profile, **_LAUNCH, **device)
        else:
            context = browser.new_context(**device)
        contexts.append(context)
        context.set_storage_state({"origins": [{"origin": url, "localStorage": stored}]})
        context.set_default_timeout(_PATIENCE_MILLISECONDS)
        context.on("request", check)
        context.expose_function("reportFault", lambda fault: faults.append(fault))
        context.add_init_script(f"{_WATCH_THE_POLICY}; {script}")
        context.on("weberror", lambda thrown: faults.append(thrown.error.stack or thrown.error.message))
        page = context.new_page()
        page.goto(f"{url}/#{section}")
        return page

    yield visit
    for context in contexts:
        context.close()
    assert faults == []
