"""Corral on a Ray cluster that is already running. test_cluster.py runs this where there is only loopback."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import httpx
import pytest
import yaml

from tests.loopback import is_confined
from tests.processes import eventually
from tests.serving import CORRAL, serving

PROGRAMS = Path(sys.executable).parent
HEAD, DASHBOARD, PROXY = "127.0.0.1:6379", "http://127.0.0.1:8265", "http://127.0.0.1:8000"
ASKED = {"prompt": "Once", "max_tokens": 8, "ignore_eos": True}
# `ray start` would add a server for Ray Client, which ends the node if the dashboard takes over 30 s to start.
RUN_HEAD = """
import os, ray, sys
sizes = {"num_cpus": 4, "object_store_memory": 10**8}
ray.init("local", **sizes, include_dashboard=True, log_to_driver=False, _temp_dir=os.environ["HOME"])
print("Started", flush=True)
sys.stdin.read()
"""


@pytest.fixture(scope="module")
def ray_env():
    assert is_confined()
    with tempfile.TemporaryDirectory() as home:  # pytest's own folders are too long for Ray's sockets.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # Or Ray asks which cloud it is in.
        env = os.environ | {
            "HOME": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": "test",
            "RAY_GCS_SERVER_PORT": "6379",
            # On a busy machine, Ray would give up on its dashboard's many processes, and on Serve's proxy.
            "RAY_DASHBOARD_SUBPROCESS_MODULE_WAIT_READY_TIMEOUT": "180",
            "RAY_DASHBOARD_STARTUP_TIMEOUT_S": "180",
            "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60",
        }
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([sys.executable, "-c", RUN_HEAD], env=env, **pipes) as head:
            assert head.stdout.readline() == b"Started\n"
            wait_for(f"{DASHBOARD}/api/serve/applications/")
            yield env


def wait_for(url):
    for _ in range(900):
        with suppress(httpx.TransportError):
            if httpx.get(url, headers={"Authorization": "Bearer test"}).status_code == 200:
                return
        time.sleep(0.2)
    pytest.fail(f"{url} never answered.")


def test_serve_deploy_takes_the_application(ray_env, dense, tmp_path):
    args = {"model": str(dense), "max_replicas": 2, "threads": 1, "context": 8192, "api_key": ["test"]}
    config = tmp_path / "corral.yaml"
    config.write_text(
        yaml.dump(
            {
                "http_options": {"host": "127.0.0.1"},
                "applications": [{"name": "corral", "import_path": "corral.cluster:app", "args": args}],
            }
        )
    )
    subprocess.run([PROGRAMS / "serve", "deploy", "--address", DASHBOARD, config], env=ray_env, check=True)
    wait_for(f"{PROXY}/health")
    assert httpx.post(f"{PROXY}/v1/completions", json=ASKED, timeout=60).status_code == 401
    with httpx.Client(base_url=PROXY, headers={"Authorization": "Bearer test"}, timeout=60) as http:
        assert http.post("/v1/completions", json=ASKED).json()["usage"]["completion_tokens"] == 8
        assert http.post("/v1/completions", json=ASKED | {"stream": True}).text.endswith("data: [DONE]\n\n")
        assert "Corral" in http.get("/", headers={"Accept": "text/html"}).text
        endless = ASKED | {"stream": True, "max_tokens": 8000, "n": 64}
        with http.stream("POST", "/v1/completions", json=endless) as reply:
            next(reply.iter_lines())
        assert eventually(lambda: 'outcome="cancelled"' in http.get("/metrics").text)
        assert eventually(lambda: http.get("/corral/models").json()["models"][0]["running"] == 0)


def details():
    url = f"{DASHBOARD}/api/serve/applications/"
    return httpx.get(url, headers={"Authorization": "Bearer test"}, timeout=60).json()["applications"]


def applications():
    return {*details()}


def has_a_starting_replica():
    deployments = [one for application in details().values() for one in application["deployments"].values()]
    return any(replica["state"] == "STARTING" for one in deployments for replica in one["replicas"])


def test_the_command_joins_by_address_and_removes_only_its_own(ray_env, dense):
    before = applications()
    with serving(dense, "--address", HEAD, verb="cluster", env=ray_env) as server:
        assert server.http.post("/v1/completions", json=ASKED).json()["usage"]["completion_tokens"] == 8
        assert len(applications() - before) == 1
    assert applications() == before


def test_a_command_that_waits_for_room_stops_cleanly(ray_env, dense):
    before = applications()
    command = [*CORRAL, "cluster", dense, "--port", "0", "--address", HEAD, "--threads", "99"]
    with subprocess.Popen(command, env=ray_env, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert eventually(has_a_starting_replica, seconds=120)
        finally:
            process.terminate()
        assert "`serve status`" in process.stderr.readlines()[-1]
    assert (process.returncode, applications()) == (0, before)


def test_a_replicas_refusal_is_one_line(ray_env, dense):
    command = [*CORRAL, "cluster", dense, "--port", "0", "--address", HEAD, "--memory", "1MB"]
    done = subprocess.run(command, env=ray_env, capture_output=True, text=True)
    assert done.returncode == 1
    assert "Traceback" not in done.stderr
    assert "needs" in done.stderr.splitlines()[-1]
