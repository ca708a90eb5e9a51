"""Corral on two Ray nodes, of which one is lost. test_cluster.py runs this where there is only loopback.

The head node is in this network namespace and the second in another, and a virtual cable joins only those two.
"""

import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.extras.cluster_command import LONG, begun_on_each, chat, ending, metric, one_to_each, user
from tests.loopback import is_confined
from tests.processes import eventually
from tests.serving import serving
from tests.worker_hooks import Brake

RAY_START = [Path(sys.executable).with_name("ray"), "start", "--block", "--num-cpus=1"]
RAY_START += ["--object-store-memory=100000000", '--resources={"TPU": 0}']
HEAD, SECOND = "10.0.0.1", "10.0.0.2"
KV_TOKENS = 32768


def ip(words):
    subprocess.run(["ip", *words.split()], check=True)


@contextmanager
def node(command, env, *namespaces):
    """Run a node in its own namespace of process ids, so that killing it ends all of its processes."""
    unshare = ["unshare", "--pid", "--mount-proc", "--kill-child", *namespaces]
    with subprocess.Popen([*unshare, *command], env=env, stdin=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def second_node(env):
    setup = (
        f'read go; ip link set lo up && ip address add {SECOND}/24 dev far && ip link set far up && exec "$@"'
    )
    start = [*RAY_START, f"--address={HEAD}:6379", f"--node-ip-address={SECOND}"]
    with node(["sh", "-c", setup, "sh", *start], env, "--net") as process:
        own, its = Path("/proc/self/ns/net"), Path(f"/proc/{process.pid}/ns/net")
        assert eventually(lambda: its.readlink() != own.readlink())
        ip(f"link add name near master switch type veth peer name far netns {process.pid}")
        ip("link set near up")
        process.stdin.close()
        yield process


def test_two_nodes_share_the_work_and_one_may_be_lost_and_come_back(dense, tmp_path):
    assert is_confined()
    ip("link add switch type bridge")
    ip(f"address add {HEAD}/24 dev switch")
    ip("link set switch up")
    with ExitStack() as stack:
        # pytest's folders are too long for Ray's sockets.
        home = stack.enter_context(tempfile.TemporaryDirectory())
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # Or Ray asks which cloud it is in.
        brake = Brake.on_steps(tmp_path)
        env = brake.env | {
            "HOME": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": "test",
            # A busy machine must not fail the start of Serve's proxies, which Corral does not use.
            "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60",
        }
        flags = ["--head", f"--node-ip-address={HEAD}", f"--temp-dir={home}", "--include-dashboard=false"]
        stack.enter_context(node([*RAY_START, *flags], env))
        assert eventually(Path(home, "ray_current_cluster").exists, 120)
        second = stack.enter_context(second_node(env))
        flags = ["--address", f"{HEAD}:6379", "--replicas", 2, "--context", 8192, "--kv-tokens", KV_TOKENS]
        cluster = stack.enter_context(serving(dense, *flags, "--threads", 1, verb="cluster", env=env))
        assert eventually(lambda: metric(cluster, "pool_tokens") == 2 * KV_TOKENS)

        talks = [[user(f"{number} " * 100)] for number in range(3)]
        lengths = [chat(cluster, talk).json()["usage"]["prompt_tokens"] for talk in talks]
        for talk, length in zip(talks, lengths, strict=True):
            assert chat(cluster, talk).json()["usage"]["prompt_tokens_details"]["cached_tokens"] >= length - 1

        with ThreadPoolExecutor(8) as pool, brake.applied():
            whole, begun = one_to_each(cluster, pool, "whole", **LONG), begun_on_each(cluster, pool)
            # As in a power cut, the node says nothing: the cable goes first.
            ip("link delete near")
            second.kill()
            lost_at = time.monotonic()
            later = [pool.submit(chat, cluster, talk) for talk in talks]
            assert cluster.http.get("/health").is_success
        print(f"Every request had ended {time.monotonic() - lost_at:.0f} s after the loss.")
        assert [one.result().json()["usage"]["completion_tokens"] for one in whole] == [
            LONG["max_tokens"]
        ] * 2
        assert [one.result().status_code for one in later] == [200] * 3
        error, done = sorted((ending(one.result()) for one in begun), key=len, reverse=True)
        assert (done, "died in the middle of the reply" in error) == ("[DONE]", True)
        assert eventually(lambda: metric(cluster, "pool_tokens") == KV_TOKENS)

        with second_node(env):
            assert eventually(lambda: metric(cluster, "pool_tokens") == 2 * KV_TOKENS, 120)
            cluster.process.terminate()
            assert cluster.process.wait(120) == 0
