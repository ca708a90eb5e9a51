"""Downloading models from a stand-in for Hugging Face that runs on loopback."""

import os
import resource
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from corral.catalog import Catalog
from corral.core.errors import DownloadError, ModelError, ModelNotFoundError
from tests.catalog.checkpoints import edit_json, save_checkpoint
from tests.catalog.ggufs import contents, write_gguf

FILE = "model-Q4_K_M.gguf"
PULL = """
import os, signal, sys
from corral.catalog import Catalog

def die_halfway(step):
    if step.action == sys.argv[3] and step.done_bytes > step.total_bytes / 2:
        os.kill(os.getpid(), signal.SIGKILL)

print(Catalog(sys.argv[1], progress=die_halfway).resolve(sys.argv[2]).path)
"""


@pytest.fixture
def served(hub):
    """The default file of the repository acme/model."""
    write_gguf(hub.root / "acme/model/model-Q8_0.gguf")
    return write_gguf(hub.root / "acme/model" / FILE, rows=1000)


@pytest.fixture
def served_checkpoint(hub, checkpoint):
    return shutil.copytree(checkpoint, hub.root / "acme/tiny")


def start_pull(home, model, die_while="", **environment):
    command = [sys.executable, "-c", PULL, home, model, die_while]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, env={**os.environ, **environment}, text=True, **pipes)


def kept_files(home):
    return sorted(path.name for path in contents(home) if path.suffix != ".lock")


def test_the_default_is_downloaded_once_and_then_needs_no_network(catalog, hub, served, steps, home):
    model = catalog.resolve("acme/model")
    assert (model.name, model.path.read_bytes()) == ("acme/model", served.read_bytes())
    assert steps[-1].done_bytes == steps[-1].total_bytes == served.stat().st_size
    assert kept_files(home) == ["corral.json", FILE]

    hub.requests = 0
    assert Catalog(home).resolve("ACME/model:q4_k_m") == catalog.find("acme/model") == model
    assert hub.requests == 0


def test_the_projector_comes_with_the_model(catalog, hub, served, home):
    for quant in ("F32", "F16"):
        write_gguf(hub.root / f"acme/model/mmproj-{quant}.gguf", "clip")
    model = catalog.resolve("acme/model")
    assert kept_files(home) == ["corral.json", "mmproj-F16.gguf", FILE]
    assert model.settings == {"mmproj": str(model.path.with_name("mmproj-F16.gguf"))}
    assert [info.name for info in catalog.list()] == ["acme/model"]


def test_a_quant_picks_its_file(catalog, hub, served):
    assert catalog.resolve("acme/model:q8_0").name == "acme/model:Q8_0"
    assert catalog.resolve("acme/model:Q4_K_M") == catalog.resolve("acme/model")
    assert [name for name, _ in hub.downloads] == ["model-Q8_0.gguf", FILE]
    with pytest.raises(ModelNotFoundError, match=r"has no F16; .* one of :Q4_K_M, :Q8_0\.$"):
        catalog.resolve("acme/model:F16")


def test_a_name_keeps_its_meaning_when_the_repository_grows(catalog, hub):
    write_gguf(hub.root / "acme/model/model-Q8_0.gguf")
    first = catalog.resolve("acme/model")
    write_gguf(hub.root / "acme/model" / FILE)
    assert catalog.resolve("acme/model:Q4_K_M").name == "acme/model:Q4_K_M"
    assert catalog.resolve("acme/model") == first


def test_split_files_in_a_subfolder(catalog, hub):
    write_gguf(hub.root / "acme/big/Q6_K/big.gguf", parts=2)
    assert catalog.resolve("acme/big:q6_k").path.name == "big-00001-of-00002.gguf"
    assert catalog.describe("acme/big").parameters == 2 * 8 * 512


def test_describing_never_downloads(catalog, hub, served):
    with pytest.raises(ModelNotFoundError, match="corral pull acme/model"):
        catalog.describe("acme/model")
    assert hub.requests == 0


def test_safetensors_are_converted_and_not_kept(catalog, hub, home, steps):
    save_checkpoint(hub.root / "acme/tiny", shard="100KB")
    (hub.root / "acme/tiny/pytorch_model.bin").write_bytes(b"unwanted")
    assert catalog.resolve("acme/tiny").name == "acme/tiny"
    assert list(dict.fromkeys(step.action for step in steps)) == ["downloading", "converting"]
    assert kept_files(home) == ["corral.json", "model.gguf"]
    assert "pytorch_model.bin" not in dict(hub.downloads)


def test_an_unknown_architecture_is_refused_before_its_weights_come(catalog, hub, served_checkpoint, home):
    edit_json(served_checkpoint / "config.json", architectures=["T5Model"], is_encoder_decoder=True)
    with pytest.raises(ModelError, match=r"^acme/tiny cannot be converted: its architecture, T5Model"):
        catalog.resolve("acme/tiny")
    assert "model.safetensors" not in dict(hub.downloads)
    assert kept_files(home) == []


def test_a_broken_connection_is_picked_up_where_it_broke(catalog, hub, served):
    hub.cut_at, hub.cut_once = 300_000, True
    assert catalog.resolve("acme/model").path.read_bytes() == served.read_bytes()
    assert hub.downloads == [(FILE, 0), (FILE, 300_000)]


@pytest.fixture
def interrupted(catalog, hub, served):
    hub.cut_at = 300_000
    with pytest.raises(DownloadError, match="the download resumes"):
        catalog.resolve("acme/model")
    assert catalog.list() == []
    hub.cut_at, hub.downloads = None, []


@pytest.mark.parametrize(("honours_ranges", "start"), [(True, 300_000), (False, 0)])
def test_a_failed_download_resumes(honours_ranges, start, interrupted, catalog, hub, served):
    hub.honours_ranges = honours_ranges
    assert catalog.resolve("acme/model").path.read_bytes() == served.read_bytes()
    assert hub.downloads == [(FILE, start)]


def test_a_download_starts_over_if_the_repository_has_changed(interrupted, catalog, served, home):
    write_gguf(served, rows=900)
    assert catalog.resolve("acme/model").path.read_bytes() == served.read_bytes()
    assert kept_files(home) == ["corral.json", FILE]


def test_an_unfinished_download_can_be_removed(interrupted, catalog, home):
    assert catalog.remove("acme/model") == 300_000
    assert kept_files(home) == []


def test_a_killed_download_resumes(catalog, hub, served, home):
    with start_pull(home, "acme/model", die_while="downloading") as process:
        assert process.wait() == -signal.SIGKILL
    assert catalog.list() == []
    assert catalog.resolve("acme/model").path.read_bytes() == served.read_bytes()
    assert hub.downloads[-1][1] > served.stat().st_size / 4


def test_a_killed_conversion_is_done_again_without_downloading(catalog, hub, served_checkpoint, home):
    with start_pull(home, "acme/tiny", die_while="converting") as process:
        assert process.wait() == -signal.SIGKILL
    assert catalog.list() == []
    hub.downloads.clear()
    model = catalog.resolve("acme/tiny")
    assert (hub.downloads, kept_files(home)) == ([], ["corral.json", "model.gguf"])
    assert model.path.read_bytes() == catalog.resolve(str(served_checkpoint)).path.read_bytes()


def test_processes_that_pull_at_once_download_once(hub, served_checkpoint, home):
    processes = [start_pull(home, "acme/tiny") for _ in range(3)]
    paths = {process.communicate()[0] for process in processes}
    assert ([process.returncode for process in processes], len(paths)) == ([0, 0, 0], 1)
    assert hub.downloads.count(("model.safetensors", 0)) == 1


def test_a_second_thread_waits_for_the_first(hub, served, home):
    hub.cut_at, hub.cut_once = 300_000, True
    hub.go_on.clear()
    catalog = Catalog(home, progress=lambda step: step.action == "waiting" and hub.go_on.set())
    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(catalog.resolve, ["acme/model"] * 2)
    assert hub.go_on.is_set()
    assert (first, hub.downloads) == (second, [(FILE, 0), (FILE, 300_000)])


def test_offline_mode_uses_what_is_stored_and_explains_the_rest(catalog, hub, served, home):
    model = catalog.resolve("acme/model")
    hub.requests = 0
    stored, absent = (start_pull(home, name, HF_HUB_OFFLINE="1") for name in ("acme/model", "acme/other"))
    assert stored.communicate()[0].strip() == str(model.path)
    assert "acme/other is not stored here and HF_HUB_OFFLINE is set" in absent.communicate()[1]
    assert hub.requests == 0


@pytest.mark.parametrize(
    ("refusal", "error", "remedy"),
    [
        ((401, "GatedRepo"), DownloadError, "gated; accept its terms"),
        ((403, "GatedRepo"), DownloadError, "gated; accept its terms"),
        ((401, "RepoNotFound"), ModelNotFoundError, "set HF_TOKEN if it is private"),
        ((404, "RepoNotFound"), ModelNotFoundError, "check the name"),
        ((403, ""), DownloadError, "HTTP 403; check the name, or set HF_TOKEN"),
        ((503, ""), DownloadError, "HTTP 503; try again later"),
    ],
)
def test_a_refusal_says_what_to_do_and_a_token_lifts_it(
    refusal, error, remedy, catalog, hub, served, monkeypatch, waits
):
    hub.refusal, hub.token = refusal, "a-member"
    with pytest.raises(error, match=remedy):
        catalog.resolve("acme/model")
    monkeypatch.setenv("HF_TOKEN", "a-member")
    assert catalog.resolve("acme/model").name == "acme/model"


@pytest.mark.parametrize("request_for", ["list", "HEAD", "GET"])
def test_a_busy_hub_is_waited_for_as_long_as_it_asks(request_for, catalog, hub, served, waits):
    hub.failures[request_for] = [408, 429, 500, 502, 503]
    assert catalog.resolve("acme/model").path.read_bytes() == served.read_bytes()
    assert (len(waits), waits[1] >= 7) == (5, True)


def test_a_file_that_is_too_large_for_one_response_comes_in_ranges(catalog, hub, served, monkeypatch):
    monkeypatch.setattr("corral.catalog.hub.transfer._RANGE_BYTES", 400_000)
    hub.max_response_bytes = 400_000
    assert catalog.resolve("acme/model").path.read_bytes() == served.read_bytes()
    assert hub.downloads == [(FILE, 0), (FILE, 400_000), (FILE, 800_000)]


def test_an_etag_may_be_a_files_id_in_git(catalog, hub, served):
    hub.has_git_ids = True
    assert catalog.resolve("acme/model").path.read_bytes() == served.read_bytes()


@pytest.fixture
def xet(hub, monkeypatch, tmp_path):
    """Make the hub offer its files through Xet storage too, on the same port."""
    hub.has_xet = True
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", False)
    monkeypatch.delenv("HF_HUB_DISABLE_XET", raising=False)
    monkeypatch.setenv("HF_XET_CACHE", str(tmp_path / "xet"))


def test_a_killed_download_through_xet_resumes(xet, catalog, hub, served, home, steps):
    with start_pull(home, "acme/model", die_while="downloading") as process:
        assert process.wait() == -signal.SIGKILL
    assert catalog.list() == []
    assert catalog.resolve("acme/model").path.read_bytes() == served.read_bytes()
    assert (hub.downloads, hub.xet_starts[-1] > served.stat().st_size / 4) == ([], True)
    assert hub.xet_starts[-1] <= steps[0].done_bytes < steps[-1].done_bytes == steps[-1].total_bytes


def test_a_stalled_download_through_xet_stops_when_its_caller_does(xet, catalog, hub, served):
    hub.go_on.clear()

    def stop(step):
        raise RuntimeError("Enough")

    with pytest.raises(RuntimeError, match="Enough"):
        catalog.resolve("acme/model", stop)
    assert (catalog.list(), hub.downloads, hub.xet_sent_bytes) == ([], [], 0)


@pytest.mark.parametrize("breaks_at", [0, 600_000])
def test_plain_http_takes_over_where_xet_fails(breaks_at, xet, catalog, hub, served, caplog):
    hub.xet_breaks_at = breaks_at
    assert catalog.resolve("acme/model").path.read_bytes() == served.read_bytes()
    assert (hub.downloads, "Xet failed" in caplog.text) == ([(FILE, hub.xet_starts[-1])], True)


def test_xet_can_be_turned_off(xet, catalog, hub, served, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", True)
    catalog.resolve("acme/model")
    assert (hub.downloads, hub.xet_starts) == ([(FILE, 0)], [])


def test_no_network(catalog, hub, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        with pytest.raises(DownloadError, match="check the network"):
            catalog.resolve("acme/model")


def test_a_login_page_in_place_of_the_hub(catalog, hub):
    hub.is_portal = True
    with pytest.raises(DownloadError, match="does not answer as a model hub"):
        catalog.resolve("acme/model")


def test_a_corrupted_download_is_not_kept(catalog, hub, served, home):
    hub.corrupts = True
    with pytest.raises(DownloadError, match="checksum"):
        catalog.resolve("acme/model")
    assert kept_files(home) == []


def test_a_bad_file_in_the_repository_is_not_kept(catalog, served, home):
    served.write_text("<html></html>")
    with pytest.raises(ModelError, match=f"^acme/model/{FILE} is an HTML page"):
        catalog.resolve("acme/model")
    assert kept_files(home) == []


def test_file_names_that_lead_outside_are_passed_over(catalog, hub):
    (hub.root / "acme/odd").mkdir(parents=True)
    (hub.root / "acme/odd/README.md").write_text("Nothing here")
    hub.extra_files = ["../../model.gguf", f"{hub.root}/model.gguf"]
    with pytest.raises(ModelError, match="has no GGUF or safetensors"):
        catalog.resolve("acme/odd")


def test_too_little_disk_space_is_found_before_downloading(catalog, hub, served, monkeypatch):
    usage = shutil.disk_usage(served)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(DownloadError, match=r"1,000 are free.*CORRAL_HOME"):
        catalog.resolve("acme/model")
    assert hub.downloads == []


@pytest.mark.parametrize("converts", [False, True])
def test_a_disk_that_fills_up_leaves_no_model(converts, catalog, served, checkpoint):
    model = str(checkpoint) if converts else "acme/model"
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(DownloadError, match="make room"):
            catalog.resolve(model)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert catalog.list() == []
    assert catalog.resolve(model).path.exists()


@pytest.mark.parametrize("terminal", ["0", "1"])
def test_progress_goes_to_stderr_only_while_there_is_work(terminal, served, home, capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", terminal)
    monkeypatch.setenv("TERM", "xterm")
    Catalog(home).resolve("acme/model")
    out, err = capsys.readouterr()
    title = "Downloading model" if terminal == "1" else "Downloading acme/model"
    assert (out, title in err, "\x1b[" in err) == ("", True, terminal == "1")
    Catalog(home).resolve("acme/model")
    assert capsys.readouterr() == ("", "")
