"""Schemathesis sends what the OpenAPI description allows and forbids. `FUZZ=500` makes it a search."""

import os
import subprocess
import sys
from pathlib import Path

from tests import tiny
from tests.serving import serving

# A body with dozens of random fields is nearly always refused at once. So most are a valid one with a few of them.
HOOKS = """
import schemathesis

VALID = {"model": "dense", "prompt": "a", "input": "a", "messages": [{"role": "user", "content": "a"}], "max_tokens": 4}

@schemathesis.hook
def before_call(context, case, kwargs):
    if isinstance(case.body, dict) and len(case.body) % 4 != 3:
        case.body = VALID | dict([*case.body.items()][-3:]) | {"model": "dense"}
"""


def test_no_request_gets_a_5xx(tmp_path):
    (tmp_path / "hooks.py").write_text(HOOKS)
    model = tiny.write(tmp_path / "dense.gguf")
    # Routes that create and delete models find only this folder, and no hub.
    env = os.environ | dict.fromkeys(("HOME", "CORRAL_HOME"), str(tmp_path)) | {"HF_HUB_OFFLINE": "1"}
    examples = os.environ.get("FUZZ")
    flags = ["--max-examples", examples] if examples else ["--max-examples", "4", "--seed", "1"]
    flags += ["--phases", "fuzzing", "--checks", "not_a_server_error", "--suppress-health-check", "all"]
    flags += ["--generation-database", "none", "--no-shrink", "--request-timeout", "120"]
    limits = ["--context", 128, "--threads", 1, "--memory", "1GB", "--max-prompts", 16]
    with serving(model, *limits, env=env) as server:
        done = subprocess.run(
            [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json", *flags],
            cwd=tmp_path,
            env=env | {"SCHEMATHESIS_HOOKS": "hooks", "NO_PROXY": "127.0.0.1"},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        assert any("completion_tokens=" in line for line in server.log)
