"""Corral's own routes that configure, find, download and remove models."""

import json
import shutil
import subprocess
import threading

import pytest
from filelock import FileLock

import corral
from corral.catalog import Catalog
from corral.catalog.hub.source import RemoteSource
from corral.core.keys import KeyFile
from tests.catalog.hub_server import Hub
from tests.processes import eventually
from tests.serving import CORRAL, serving
from tests.worker_hooks import Brake


@pytest.fixture(scope="module")
def hub(tmp_path_factory, dense):
    with Hub(tmp_path_factory.mktemp("hub")) as hub:
        for repository in ("acme/tiny", "acme/slow", "acme/used"):
            hub.add(repository, {"m-Q4_K_M.gguf": 0.001, "m-Q8_0.gguf": 0.002}, dense.read_bytes())
        threading.Thread(target=hub.serve_forever, args=(0.01,)).start()
        yield hub
        hub.go_on.set()
        hub.shutdown()


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


@pytest.fixture(scope="module")
def folder(tmp_path_factory, dense):
    folder = tmp_path_factory.mktemp("models")
    shutil.copy(dense, folder / "mine.gguf")
    (folder / "story.yaml").write_text("{name: story, model: mine.gguf, context_size: 96}")
    return folder


@pytest.fixture(scope="module")
def brake(tmp_path_factory):
    return Brake.on_loads(tmp_path_factory.mktemp("brake"))


@pytest.fixture(scope="module")
def env(home, hub, brake):
    return brake.env | {"CORRAL_HOME": str(home), "HF_ENDPOINT": hub.url, "HF_TOKEN": "none"}


@pytest.fixture(scope="module")
def http(home, folder, env):
    key = KeyFile(home / "keys.json").add("boss", admin=True)
    with serving("--models-dir", folder, "--threads", 1, "--memory", "2GB", env=env) as server:
        server.http.headers["x-api-key"] = key
        yield server.http


def load(http, model, **body):
    return http.post("/corral/load", json={"model": model, **body})


def settings_of(http, model):
    return http.get("/corral/settings", params={"model": model}).json()


def workers(http, model):
    return [one["pid"] for one in http.get("/corral/models").json()["models"] if one["name"] == model]


def pulls(http):
    return {pull["model"]: pull for pull in http.get("/corral/pulls").json()["pulls"]}


def pull(http, model):
    http.post("/corral/pull", json={"model": model})
    assert eventually(lambda: pulls(http)[model]["state"] != "running")
    return pulls(http)[model]


def lists_with(http, model):
    routes = ("/v1/models", "/models", "/api/tags", "/api/ps", "/corral/catalog")
    return [route for route in routes if f'"{model}' in http.get(route).text]


def test_a_refused_or_cancelled_load_changes_nothing_and_nor_do_ollamas_options(http, brake):
    load(http, "mine", settings={"context": 1024})
    before = workers(http, "mine")
    assert load(http, "mine", settings={"context": 2**24}).json()["error"]["code"] == "model_too_large"
    body = {"model": "mine", "settings": {"context": 256}, "stream": True}
    with brake.applied():
        with http.stream("POST", "/corral/load", json=body) as cancelled:
            next(cancelled.iter_lines())
        assert http.post("/api/generate", json={"model": "mine", "options": {"num_ctx": 2**24}}).is_success
    assert load(http, "mine").json()["facts"]["context"] == 1024
    assert eventually(lambda: workers(http, "mine") == before)
    assert settings_of(http, "mine")["settings"] == {"context": 1024}


def test_saved_settings_rank_over_the_file_and_every_entrypoint_sees_them(http, home, folder, env):
    chosen = {"context": 128, "keep_alive": -1, "lora_scale": [0.5], "parallel": 999}
    warnings = load(http, "story", settings=chosen, save=True).json()["facts"]["warnings"]
    assert [line.split(":")[0][:28] for line in warnings] == [
        "lora_scale does nothing here",
        "parallel is lowered from 999",
    ]
    before = workers(http, "story")
    layers = settings_of(http, "story")
    assert (layers["settings"], layers["saved"]) == (chosen, chosen)
    assert layers["defaults"] == {"context": 96, "threads": 1}
    assert (load(http, "story").is_success, workers(http, "story")) == (True, before)

    with corral.Engine(home=home, models_dir=folder, context=512) as engine:
        assert engine.estimate("story").context == 128
        assert engine.catalog.create("copy", "story").settings["context"] == 128
    shown = subprocess.run(
        [*CORRAL, "show", "story", "--models-dir", folder], env=env, capture_output=True, check=True
    )
    assert b"context 128, keep_alive" in shown.stdout

    assert load(http, "story", reset=True).json()["facts"]["context"] == 96
    assert settings_of(http, "story")["settings"] == {}
    http.post("/corral/unload", json={"model": "story"})
    assert http.get("/v1/models/story").json()["context"] == 128
    assert "128" in http.post("/api/show", json={"model": "story"}).json()["parameters"]
    load(http, "story", reset=True, save=True)
    assert not list((home / "settings").iterdir())
    assert (folder / "story.yaml").read_text().endswith("context_size: 96}")


@pytest.mark.parametrize("text", ["{", '{"version": 2, "model": "mine", "settings": {}}'])
def test_saved_settings_that_cannot_be_read_are_refused_and_left_whole(tmp_path, folder, text):
    catalog = Catalog(tmp_path, [folder])
    catalog.saved_settings.write(file := catalog.find("mine"), {"context": 64})
    (path := catalog.saved_settings.path_of(file)).write_text(text)
    with pytest.raises(corral.ModelError, match="damaged or from a newer Corral"):
        catalog.find("mine")
    assert str(path) in catalog.describe("mine").problem
    assert path.read_text() == text


def test_a_pulled_model_is_removed_by_the_rules_of_rm(http, home, folder):
    def remove(model):
        return http.post("/corral/remove", json={"model": model})

    assert pull(http, "acme/used")["state"] == "done"
    load(http, "acme/used", settings={"context": 64}, save=True)
    Catalog(home).create("user", "acme/used")
    assert "user would lose the weights" in remove("acme/used").text
    with Catalog(home).workspaces.locked(RemoteSource("acme/used")):
        assert remove("user").is_success
        assert remove("acme/used").status_code == 409
    Catalog(home).create("user", "acme/used")
    assert workers(http, "acme/used")
    assert [remove(name).status_code for name in ("mine", str(folder / "mine.gguf"), "user")] == [
        400,
        404,
        200,
    ]
    assert remove("acme/used").json()["freed_bytes"] > (folder / "mine.gguf").stat().st_size
    assert not (
        workers(http, "acme/used") or lists_with(http, "acme/used") or [*(home / "settings").iterdir()]
    )


def test_a_loaded_model_that_is_removed_otherwise_leaves_every_list(http, folder):
    entry = "- {{name: {}, model: mine.gguf, context_size: 32}}\n".format
    (folder / "pair.yaml").write_text(entry("first") + entry("second"))
    shutil.copy(folder / "mine.gguf", folder / "third.gguf")
    for name in ("first", "second", "third"):
        load(http, name)
        assert len(lists_with(http, name)) == 5
    (folder / "pair.yaml").write_text(entry("first"))
    (folder / "third.gguf").unlink()
    assert [len(lists_with(http, name)) for name in ("first", "second", "third")] == [5, 0, 0]


def test_a_pull_that_hangs_can_be_stopped_and_then_resumes(http, hub):
    name = "acme/slow:Q8_0"
    hub.go_on.clear()
    hub.cut_at, hub.cut_once = 100_000, True
    for _ in range(2):
        assert http.post("/corral/pull", json={"model": name}).json()["state"] == "running"
    assert eventually(lambda: pulls(http)[name]["done_bytes"])
    assert http.post("/corral/pull/stop", json={"model": name}).json()["stopped"]
    assert pulls(http)[name]["state"] == "stopped"
    hub.go_on.set()
    assert pull(http, name)["state"] == "done"
    first, *later = [start for file, start in hub.downloads if file == "m-Q8_0.gguf"]
    assert (first, all(later)) == (0, True)


def test_a_pull_that_a_restart_interrupts_is_listed_and_resumes(hub, env, tmp_path):
    name, env = "acme/slow:Q4_K_M", env | {"CORRAL_HOME": str(tmp_path)}
    hub.go_on.clear()
    hub.cut_at, hub.cut_once = 100_000, True
    with serving(env=env) as first:
        first.http.post("/corral/pull", json={"model": name})
        assert eventually(lambda: pulls(first.http)[name]["done_bytes"])
    hub.go_on.set()
    with serving(env=env) as second:
        left = pulls(second.http)[name]
        assert (left["state"], pull(second.http, name)["state"]) == ("stopped", "done")
    assert hub.downloads[-1] == ("m-Q4_K_M.gguf", left["done_bytes"])


def test_a_failed_pull_is_listed_by_any_process_and_discarding_it_spares_the_model(http, hub, home):
    def unfinished():
        return [one.name for one in Catalog(home).workspaces.unfinished()]

    name = "acme/tiny:Q8_0"
    assert "not found" in pull(http, "acme/none")["error"]
    hub.cut_at, hub.cut_once, hub.failures = 100_000, True, {"GET": [0, 403]}
    assert "HTTP 403" in pull(http, name)["error"]
    hub.failures = {"list": [403]}
    assert pull(http, name)["done_bytes"] == 100_000
    assert pull(http, "acme/tiny")["state"] == "done"
    assert unfinished() == [name]
    for model, freed_bytes in [(name, 100_000), ("acme/none", 0)]:
        assert http.post("/corral/pull/discard", json={"model": model}).json()["freed_bytes"] == freed_bytes
    assert not (unfinished() or pulls(http).keys() & {name, "acme/none"})
    assert lists_with(http, "acme/tiny")


def test_files_that_name_no_model_can_be_discarded_but_not_while_another_program_has_them(http, home):
    (left := home / "store/partial/old-1234/abcd").mkdir(parents=True)
    (left / "m.gguf.part").write_bytes(b"GGUF")
    with FileLock(home / "store/locks/old-1234.lock"):
        assert pulls(http)["old-1234"]["state"] == "elsewhere"
        assert http.post("/corral/pull/discard", json={"model": "old-1234"}).status_code == 409
    assert [pulls(http)["old-1234"][key] for key in ("state", "resumable")] == ["stopped", False]
    assert http.post("/corral/pull/discard", json={"model": "old-1234"}).json()["freed_bytes"] == 4
    assert http.post("/corral/pull/discard", json={"model": "old-1234"}).status_code == 404


def test_a_search_answers_as_the_terminals_does(http, hub, env):
    found = subprocess.run([*CORRAL, "search", "tiny", "--json"], env=env, capture_output=True, check=True)
    assert (
        http.get("/corral/search", params={"words": "tiny"}).json()["results"]
        == json.loads(found.stdout)
        != []
    )
    assert http.get("/corral/search", params={"words": "?"}).status_code == 400
    hub.refusal = (403, "Forbidden")
    assert http.get("/corral/search", params={"words": "tiny"}).status_code == 424
    hub.refusal = None


def test_changes_need_an_admin_key_and_the_servers_own_origin(http, home):
    guest = {"x-api-key": KeyFile(home / "keys.json").add("guest")}
    for headers in (guest, {"origin": "https://elsewhere.example"}):
        for route in ("pull", "pull/stop", "pull/discard", "remove"):
            assert http.post(f"/corral/{route}", json={"model": "a/b"}, headers=headers).status_code == 403
        for flag in ("reset", "save"):
            assert (
                http.post("/corral/load", json={"model": "mine", flag: True}, headers=headers).status_code
                == 403
            )
        assert http.get("/corral/search?words=tiny", headers=headers).status_code == 403
    assert not http.get("/corral/settings?model=mine", headers=guest).json()["may_change"]
    assert pull(http, "acme/secret")["error"]
    assert http.get("/corral/pulls", headers=guest).json() == {"pulls": []}
    assert http.get("/corral/pulls", headers={"x-api-key": "wrong"}).status_code == 401
    assert "cannot be set over HTTP" in load(http, "mine", settings={"mmproj": "x"}, save=True).text


def test_a_model_that_is_removed_while_a_client_keeps_asking_does_not_stay_loaded(http):
    def ask():
        return http.post("/v1/completions", json={"model": "acme/used", "prompt": "Hi", "max_tokens": 200})

    def keep_asking():
        for _ in range(500):
            if not ask().is_success:
                return

    assert pull(http, "acme/used")["state"] == "done"
    ask().raise_for_status()
    (client := threading.Thread(target=keep_asking)).start()
    assert http.post("/corral/remove", json={"model": "acme/used"}).is_success
    client.join()
    assert (ask().status_code, workers(http, "acme/used")) == (404, [])
